"""Files that earlier releases saved load without loss, and give the recorded results."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from frozen import freeze

import calibrant as cb
from calibrant._monitoring import correlation

FROZEN_DIRECTORY = Path(freeze.__file__).parent
VERSIONS = sorted(directory.name for directory in FROZEN_DIRECTORY.glob("v*"))
ACCUMULATOR_FILES = [
    (version, name)
    for version in VERSIONS
    for name in freeze.ACCUMULATOR_CASES
    if version != "v1" or name not in freeze.CLUSTERED_CASES
]
FORMAT1_CASES = json.loads((FROZEN_DIRECTORY / "v1" / "expected.json").read_text())


def load_frozen(version, name):
    return cb.load(FROZEN_DIRECTORY / version / f"{name}.json")


def load_expected(version, name):
    with np.load(FROZEN_DIRECTORY / version / "answers.npz") as arrays:
        return arrays[name]


def save_and_load(instance, directory):
    """Return `instance` after a round trip through the current format."""
    instance.save(directory / "current.json")
    return cb.load(directory / "current.json")


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("name", freeze.CALIBRATOR_CASES)
def test_frozen_calibrator_gives_recorded_predictions(version, name, tmp_path):
    method, n_classes, options, logit_scale = freeze.CALIBRATOR_CASES[name]
    cls, classes = freeze.CALIBRATOR_CLASSES[method], options.get("classes", list(range(n_classes)))
    loaded, expected = load_frozen(version, name), load_expected(version, name)
    for calibrator in (loaded, save_and_load(loaded, tmp_path)):
        assert type(calibrator) is cls
        assert calibrator.get_params() == cls(logits=logit_scale is not None, **options).get_params()
        assert calibrator.score_classes_ == classes
        assert calibrator.classes_.tolist() == (classes if version == "v1" else sorted(classes))
        assert calibrator.n_features_in_ == n_classes
        assert calibrator.columns_ == (list("abcd") if n_classes == 4 else None)
        assert calibrator.predict_proba(freeze.make_query_scores(name)) == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize(("version", "name"), ACCUMULATOR_FILES)
def test_frozen_accumulator_after_updates_matches_unsaved_accumulator(version, name, tmp_path):
    loaded = load_frozen(version, name)
    assert freeze.compute_exact_metrics(name, loaded) == pytest.approx(load_expected(version, name), rel=1e-12)
    actual = freeze.update_accumulator(name, save_and_load(loaded, tmp_path)).merge(freeze.update_accumulator(name))
    expected = freeze.update_accumulator(name, freeze.update_accumulator(name)).merge(freeze.update_accumulator(name))
    assert actual.n == expected.n
    assert freeze.compute_exact_metrics(name, actual) == pytest.approx(freeze.compute_exact_metrics(name, expected))
    for notion in freeze.list_notions(name) + ([] if actual.notions else ["full"]):
        expected_error = expected.calibration_error(notion=notion).to_dict()
        assert actual.calibration_error(notion=notion).to_dict() == pytest.approx(expected_error)


@pytest.mark.parametrize("version", VERSIONS)
def test_frozen_empty_accumulator_retains_options(version):
    accumulator = load_frozen(version, "accumulator-empty")
    assert (accumulator.n, accumulator.bins) == (0, 7)
    assert accumulator.update([0.2, 0.9], [0, 1]).ece() == pytest.approx(0.15)


@pytest.mark.parametrize(("name", "case"), FORMAT1_CASES.items())
def test_format1_files_with_two_or_three_classes_give_recorded_results(name, case):
    loaded = load_frozen("v1", name)
    if name.startswith("accumulator"):
        loaded.update(case["scores"], case["y"])
        assert [loaded.n, loaded.ece(), loaded.brier_score(), loaded.log_loss()] == pytest.approx(case["answer"])
        assert loaded.calibration_error().significant
    else:
        assert loaded.predict_proba(case["scores"]) == pytest.approx(np.array(case["answer"]), abs=1e-9)


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_frozen_maps_added_in_format2_give_recorded_predictions(version, tmp_path):
    for name, _, probs, _, features in freeze.iter_format2_cases():
        loaded, expected = save_and_load(load_frozen(version, name), tmp_path), load_expected(version, name)
        assert features is None or any(loaded.feature_map_.corrections)
        assert loaded.predict_proba(probs, features=features)[:40] == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("n_classes", [2, 4])
def test_format2_monitor_after_update_gives_recorded_evidence(n_classes, tmp_path, monkeypatch):
    # The release that recorded the evidence assumed that the samples within a day are independent.
    monkeypatch.setattr(correlation, "estimate_correlation", lambda moments, _: np.zeros(moments.shape[1]))
    monitor = save_and_load(load_frozen("v2", f"monitor-{n_classes}"), tmp_path)
    n_samples, evidence = load_expected("v2", f"monitor-{n_classes}")
    probs, y, weights = freeze.load_data(n_classes, {}, None)
    calibrated = monitor.calibrator().predict_proba(probs)
    assert monitor.n == n_samples
    assert cb.log_loss(calibrated, y, sample_weight=weights) < cb.log_loss(probs, y, sample_weight=weights)
    assert freeze.update_monitor(n_classes, monitor, day=4).status.evidence == pytest.approx(evidence)


@pytest.mark.parametrize("directory", sorted(FROZEN_DIRECTORY.glob("v*/commands")), ids=lambda path: path.parent.name)
def test_commands_with_frozen_files_give_recorded_output(directory, run, tmp_path):
    for expected in pl.read_parquet(directory / "expected.parquet"):
        output = tmp_path / f"{expected.name}.parquet"
        assert run("apply", directory / f"{expected.name}.json", directory / "table.parquet", "-o", output).status == 0
        assert pl.read_parquet(output)["calibrated"].head(50).to_list() == pytest.approx(expected.to_list(), abs=1e-12)
    state_path = shutil.copy(directory / "monitor.json", tmp_path)
    flags = "--prob", "percent", "--label", "label", "--percent", "--time", "day", "--json"
    status = run("monitor", state_path, directory / "table.parquet", *flags).json
    assert (status["n"], status["repeated"]) == (400, 400)
