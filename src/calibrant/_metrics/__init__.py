"""The public metrics and hypothesis tests, and the estimators of the V-ECE paper."""
