"""The scikit-learn meta-estimator and scorers."""
