"""Decisions based on probabilities: thresholds, abstention and net benefit."""
