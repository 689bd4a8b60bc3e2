"""Architectures, and loading of outside ones."""
