"""Calibration of data that arrives in batches or is stored in a query engine."""
