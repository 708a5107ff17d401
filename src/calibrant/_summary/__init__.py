"""Mergeable sufficient statistics. Arrays, streams, query engines and files are all reduced to a `DataSummary`."""
