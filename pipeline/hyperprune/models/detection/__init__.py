"""Detectors, as networks that stop before their boxes are decoded."""
