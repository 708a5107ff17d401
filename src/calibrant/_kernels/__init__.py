"""Numerical routines on arrays: logistic functions, small regressions and the Newton solver."""
