"""The network that a run is given: built for the data, and checked on it before any training."""
