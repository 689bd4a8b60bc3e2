"""The one training loop, and what it needs: devices, optimisers, replicas and resume state."""
