"""What is learnt: each task turns a batch into a loss and metrics."""
