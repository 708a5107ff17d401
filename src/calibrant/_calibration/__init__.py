"""Post-hoc calibrators and their cross-validation.

A method is a function that fits a `CalibrationMap`; `methods.METHODS` lists them. `FittedCalibrator.fit_method` runs
one, and both the estimator classes and `calibrant fit` call it. Only the modules of the estimator classes (`base`,
`binary`, `multiclass`, `online` and `prior_shift`) import scikit-learn when they load.
"""

# The keys of `methods.METHODS`, which `calibrant --help` lists without importing NumPy.
CALIBRATOR_METHODS = (
    *("beta", "calibrant", "ets", "histogram", "isotonic", "matrix", "online", "platt", "prior-shift", "quadratic"),
    *("sms", "svs", "temperature", "vector"),
)
