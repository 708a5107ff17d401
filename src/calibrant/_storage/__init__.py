"""The saved-file format: versioned JSON with a checksum. Loading a file never executes code."""
