"""Running and timing networks in ONNX Runtime and PyTorch, and the latency table."""
