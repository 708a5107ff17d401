"""File input and output for the command line. The Python API never imports this package.

A file is read in four stages:

1. `readers` and `formats` expose it as an `InputTable`, which yields batches of named columns.
2. `inference` completes the user's `InputSpec` from the first rows.
3. `dataset` converts each batch to `CalibrationData`, with the parsers in `values`, `dates`, `labels` and `columns`.
4. `loading` reduces the batches to a summary or a sample in bounded memory.

The behavior is specified in docs/reference/input-files.md.
"""
