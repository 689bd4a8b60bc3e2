"""The entries that score whole videos, and the video network that a run starts from."""
