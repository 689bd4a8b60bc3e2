"""Segmenters: the built-in U-Net, and what makes any network return one logit for each class and pixel."""
