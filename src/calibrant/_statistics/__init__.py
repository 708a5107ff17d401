"""Variances, intervals and tail probabilities under weights, clusters and rare events. Functions take arrays."""
