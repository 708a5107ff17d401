"""Bayesian models of the calibration function C(f) = E[y | f], where f is the prediction and y the outcome.

Every model adds an offset r to the logit or the logarithm of f, with a prior that shrinks r toward 0. Models take
arrays or binned statistics; `_inference.adapters` converts validated data to those.

- `posterior`: the interface that intervals, tests and calibrators use.
- `binary`: one probability for each sample.
- `multiclass`: one probability vector for each sample.
- `features`: an offset that also depends on the samples' features.
- `state_space`: an offset that changes over time.
"""
