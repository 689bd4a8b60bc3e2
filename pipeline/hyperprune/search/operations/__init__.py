"""Searching for operations: costs and repair, samplers, supernet training, and the methods."""
