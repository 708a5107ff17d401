"""Diagnostics that locate calibration error: by predicted probability, group, time, feature segment and model.

`unlabeled` and `shift` estimate a model's performance on samples whose labels are not yet available.
"""
