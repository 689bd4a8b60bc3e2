"""Measuring latency, and a model of it that a search can descend."""
