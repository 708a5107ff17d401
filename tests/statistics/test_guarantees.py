"""A seeded, quick subset of the guarantee matrix in benchmarks/guarantees."""

import importlib
from pathlib import Path

import pytest
from samples import is_within_binomial_bound

pytestmark = pytest.mark.simulation

# The statistical check, the sampling design and the number of simulated data sets.
CASES = [
    ("binary_test", "label weights 500", 150),
    ("binary_test", "label + score weights", 100),
    ("binary_test", "score weights + 30 clusters", 100),
    ("binary_test", "1% events + stratum weights", 200),
    ("classic_tests", "1% events + 10 clusters", 200),
    ("classic_tests", "50 rows + 1% events", 200),
    ("classic_tests", "label + survey weights", 150),
    ("panel", "50 rows + 1% events", 100),
    ("panel", "label weights 500", 100),
    ("panel", "10 clusters, scores", 150),
    ("panel", "graded", 150),
    ("curves", "score weights 20", 60),
    ("grades", "label weights + graded", 150),
    ("thresholds", "30 clusters, scores", 200),
    ("thresholds", "score weights 20", 200),
    ("comparison", "1% events", 60),
    ("calibrator_gain", "label weights 500", 60),
    ("segments", "1% events + score weights", 60),
    ("feature_test", "1% events + score weights", 100),
    ("report_flags", "label weights 500", 30),
    ("report_flags", "50 rows + 1% events", 60),
    ("multiclass_tests", "label weights 500", 40),
    ("multiclass_interval", "label + survey weights", 25),
    ("accumulator", "label + score weights", 30),
    ("monitor", "label weights + graded", 40),
]


@pytest.mark.parametrize(("check_name", "design_name", "n_runs"), CASES)
def test_failure_rate_under_sampling_design_does_not_exceed_alpha(check_name, design_name, n_runs, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks" / "guarantees")
    results = importlib.import_module("matrix").run_cell(check_name, design_name, n_runs, seed=0)
    failure_rates = {name: rate for name, rate in results.items() if not name.startswith(("power", "width"))}
    assert failure_rates
    for name, rate in failure_rates.items():
        assert is_within_binomial_bound(round(rate * n_runs), n_runs), name
