"""The entries of architecture search."""
