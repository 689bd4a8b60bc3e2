"""The entries of structured pruning."""
