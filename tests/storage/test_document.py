"""Saving and loading: round trips, damaged files, and independence from the current hyperparameters."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from samples import CALIBRATOR_CLASSES, make_binary, make_fitted_calibrator, make_multiclass

import calibrant as cb
from calibrant._storage.document import _compute_checksum
from calibrant._storage.schema import saved_as
from calibrant._summary.grid import LogitGrid
from calibrant._tuning import MulticlassFeatures

FROZEN_DIRECTORY = Path(__file__).parent.parent / "frozen"
LARGE_ARRAY = {"array": "float64", "shape": [10**8], "zlib": ""}


class RoundedPlattScaling(cb.PlattScaling):
    def predict_proba(self, X):
        return super().predict_proba(X).round(1)


@pytest.fixture
def saved_path(tmp_path):
    """The path of a saved `PlattScaling` calibrator."""
    calibrator, _ = make_fitted_calibrator(cb.PlattScaling, 2, False)
    calibrator.save(tmp_path / "calibrator.json")
    return tmp_path / "calibrator.json"


def edit_document(path, edit):
    """Apply the in-place function `edit` to the JSON document at `path`, and update its checksum."""
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document | {"sha256": _compute_checksum(document["kind"], document["content"])}))


@pytest.mark.parametrize("cls", CALIBRATOR_CLASSES)
@pytest.mark.parametrize(("n_classes", "logits"), [(2, False), (2, True), (3, False), (7, True)])
def test_calibrator_after_save_and_load_predicts_identically(cls, n_classes, logits, tmp_path):
    calibrator, new_scores = make_fitted_calibrator(cls, n_classes, logits)
    calibrator.save(tmp_path / "calibrator.json")
    loaded = cb.load(tmp_path / "calibrator.json")
    assert type(loaded) is cls
    assert loaded.get_params() == calibrator.get_params()
    assert np.array_equal(loaded.predict_proba(new_scores), calibrator.predict_proba(new_scores))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda text: text[:-40], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: "[" * 100_000, "not valid JSON"),
        (lambda text: '{"weights": [1]}', "not a file that Calibrant saved"),
        (lambda text: text.replace('"version": 3', '"version": 4'), "newer"),
        (lambda text: text.replace('"values": [', '"values": [1'), "damaged"),
        (lambda text: text.replace("platt", "beta"), "damaged"),
    ],
)
def test_load_of_corrupt_file_raises_value_error(corrupt, message, saved_path):
    saved_path.write_text(corrupt(saved_path.read_text()))
    with pytest.raises(ValueError, match=message):
        cb.load(saved_path)


def test_save_on_write_error_preserves_existing_file(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (path := tmp_path / "calibrator.json").write_text("old")
    monkeypatch.setattr("os.fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        make_fitted_calibrator(cb.PlattScaling, 2, False)[0].save(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_loaded_accumulator_after_default_grid_changes_uses_saved_grid(tmp_path, monkeypatch):
    probs, y, _ = make_binary(20_000)
    expected, path = cb.Accumulator().update(probs, y), tmp_path / "accumulator.json"
    cb.Accumulator().update(probs[:9000], y[:9000]).save(path)
    coarse_grid = LogitGrid(n_bins=2048, softsign_scale=1.0)
    monkeypatch.setattr("calibrant._summary.summary.select_grid", lambda notion, n_classes: coarse_grid)
    loaded = cb.load(path).update(probs[9000:], y[9000:])
    assert loaded.calibration_error().to_dict() == pytest.approx(expected.calibration_error().to_dict())
    assert loaded.calibrator().predict_proba(probs) == pytest.approx(expected.calibrator().predict_proba(probs))
    with pytest.raises(ValueError, match="different grids"):
        loaded.merge(cb.Accumulator().update(probs, y))


def test_loaded_calibrator_after_hyperparameters_change_predicts_identically(tmp_path, monkeypatch):
    probs, y, _ = make_multiclass(900, 7, bias=1)
    (calibrator := cb.Calibrator().fit(probs, y)).save(tmp_path / "calibrator.json")
    expected = calibrator.predict_proba(probs)
    for name in filter(str.isupper, dir(MulticlassFeatures)):
        monkeypatch.setattr(MulticlassFeatures, name, 2 * getattr(MulticlassFeatures, name))
    assert np.array_equal(cb.load(tmp_path / "calibrator.json").predict_proba(probs), expected)
    assert cb.Calibrator().fit(probs, y).predict_proba(probs) != pytest.approx(expected, abs=1e-3)


def test_accumulator_with_infinite_loss_round_trips(tmp_path):
    cb.Accumulator().update([[1, 0, 0]], [1]).save(tmp_path / "accumulator.json")
    assert cb.load(tmp_path / "accumulator.json").log_loss() == np.inf


def test_load_of_subclass_requires_matching_kind(tmp_path):
    calibrator, new_scores = make_fitted_calibrator(RoundedPlattScaling, 2, False)
    calibrator.save(path := tmp_path / "calibrator.json")
    loaded = cb.load(path, kind=RoundedPlattScaling)
    assert np.array_equal(loaded.predict_proba(new_scores), calibrator.predict_proba(new_scores))
    for kind in (None, cb.PlattScaling):
        with pytest.raises(ValueError, match=r"'RoundedPlattScaling'.*as kind"):
            cb.load(path, kind=kind)


def test_load_of_format1_file_validates_kind(tmp_path):
    (path := tmp_path / "calibrator.json").write_bytes((FROZEN_DIRECTORY / "v1" / "platt-2.json").read_bytes())
    with pytest.raises(ValueError, match="must be a class"):
        cb.load(path, kind="calibrator")
    with pytest.raises(ValueError, match="no Accumulator"):
        cb.load(path, kind=cb.Accumulator)
    edit_document(path, lambda document: document.update(kind="RoundedPlattScaling"))
    assert type(cb.load(path, kind=RoundedPlattScaling)) is RoundedPlattScaling


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda content: content.update(method="magic"), "unknown method"),
        (lambda content: content["map"].update(tag="os.system"), "damaged"),
        (lambda content: content["map"].pop("low"), "damaged"),
        (lambda content: content["map"]["coefficients"].update(array="object"), "damaged"),
        (lambda content: content.update(more=[LARGE_ARRAY] * 9), "above the limit"),
    ],
)
def test_load_of_content_outside_schema_raises_value_error(edit, message, saved_path):
    edit_document(saved_path, lambda document: edit(document["content"]))
    with pytest.raises(ValueError, match=message):
        cb.load(saved_path)


def test_saved_as_with_undeclared_field_raises_type_error():
    @dataclass
    class Example:
        declared: int
        undeclared: int

    with pytest.raises(TypeError, match="saved name"):
        saved_as("example", "declared")(Example)
