"""Fitted maps from scores to probabilities. Each formula is written once, in NumPy, and the exporters trace it."""
