"""The recipe of structured pruning, on plain objects."""
