"""Estimates, confidence intervals and hypothesis tests that are computed from a fitted posterior."""
