"""`n_jobs` limits the number of threads and does not affect results."""

import threading

import numpy as np
import polars as pl
import pytest
from samples import CALIBRATOR_CLASSES, PUBLIC_FUNCTIONS, make_dataset, make_fine_structure
from sklearn.naive_bayes import GaussianNB

import calibrant as cb
from calibrant._utils.threads import get_thread_count, map_parallel, set_thread_limit


@pytest.fixture
def started_threads(monkeypatch):
    """The list of started threads. Blocks are made so small that every loop over blocks could run in parallel."""
    threads, start_thread = [], threading.Thread.start

    def record_start(thread):
        threads.append(thread)
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", record_start)
    monkeypatch.setattr("calibrant._utils.threads._count_cpus", lambda: 4)
    monkeypatch.setattr("calibrant._utils.arrays.count_columns", lambda values: 5000)
    return threads


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_with_one_job_starts_no_thread_and_matches_parallel_result(name, started_threads):
    probs, y, _ = make_dataset(2, 3000)
    serial_result = PUBLIC_FUNCTIONS[name](probs, y, n_jobs=1)
    assert started_threads == []
    assert repr(PUBLIC_FUNCTIONS[name](probs, y, n_jobs=3)) == repr(serial_result)
    assert started_threads


@pytest.mark.parametrize("n_classes", [2, 7])
def test_estimators_with_one_job_start_no_thread(n_classes, started_threads):
    probs, y = make_dataset(2, 3000)[:2] if n_classes == 2 else make_fine_structure()
    table = pl.DataFrame({"p": probs, "y": y})
    for cls in CALIBRATOR_CLASSES:
        cls(n_jobs=1).fit(probs, y).predict_proba(probs)
    accumulator = cb.accumulate(table, "p", "y", n_jobs=1)
    for notion in ("full", "class-wise"):
        accumulator.calibration_error(notion=notion)
        cb.apply_calibrator(accumulator.calibrator(notion=notion).set_params(n_jobs=None), table, "p", n_jobs=1)
    accumulator.reliability(notion="class-wise")
    cb.report(probs, y, by=np.arange(len(y)) % 3, time=np.arange(len(y)), n_jobs=1)
    X = probs.reshape(len(y), -1)
    cb.CalibratedClassifier(GaussianNB(), n_jobs=1).fit(X, y).predict(X)
    assert started_threads == []


def test_thread_limit_when_nested_is_inherited_and_restored(monkeypatch):
    monkeypatch.setattr("calibrant._utils.threads._count_cpus", lambda: 8)
    with set_thread_limit(-2), set_thread_limit(None):
        assert get_thread_count() == 7
        assert map_parallel(lambda _: get_thread_count(), range(3)) == [1, 1, 1]
    assert get_thread_count() == 8


@pytest.mark.parametrize("n_jobs", [0, 1.5, "2"])
def test_ece_with_invalid_n_jobs_raises_value_error(n_jobs):
    with pytest.raises(ValueError, match="n_jobs"):
        cb.ece([0.5], [1], n_jobs=n_jobs)
