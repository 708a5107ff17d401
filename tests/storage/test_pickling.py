"""Pickles refer only to public names and contain the versioned saved format, so later releases can load them."""

import copy
import datetime
import io
import pickle
from dataclasses import dataclass
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from frozen import freeze_pickles
from samples import make_binary, make_multiclass
from sklearn import config_context
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import calibrant as cb
from calibrant._calibration import CALIBRATOR_METHODS
from calibrant._calibration.fitted import get_calibrator_class

FROZEN_FILES = sorted(Path(freeze_pickles.__file__).parent.glob("pickles-*.npz"))


def copy_via_pickle(instance):
    """Pickle and unpickle `instance`, asserting that the pickle refers to no private module."""
    buffer = io.BytesIO()
    joblib.dump(instance, buffer)
    assert b"calibrant._" not in buffer.getvalue()
    return joblib.load(io.BytesIO(buffer.getvalue()))


@dataclass
class ConstantMap:
    probability: float

    def __call__(self, scores):
        return np.full(len(scores), self.probability)


class BaseRateCalibrator(cb.BaseCalibrator):
    def fit_map(self, data):
        return ConstantMap(data.labels.mean())


@pytest.mark.parametrize("path", FROZEN_FILES, ids=lambda path: path.stem)
def test_frozen_pickles_when_loaded_give_recorded_values(path):
    with np.load(path) as arrays:
        names = [key.removeprefix("pickle/") for key in arrays if key.startswith("pickle/")]
        assert len(names) >= 18
        for name in names:
            pickled = arrays[f"pickle/{name}"].tobytes()
            assert b"calibrant._" not in pickled
            actual = freeze_pickles.compute_values(name, pickle.loads(pickled))
            assert actual == pytest.approx(arrays[f"expected/{name}"], rel=1e-9), name


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("method", CALIBRATOR_METHODS)
def test_calibrator_after_pickling_or_copying_predicts_identically(method, n_classes):
    probs, y, _ = make_binary(300) if n_classes == 2 else make_multiclass(300)
    unfitted = get_calibrator_class(method)(classes=list("dcba"[:n_classes]))
    assert copy_via_pickle(unfitted).get_params() == unfitted.get_params()
    calibrator = unfitted.fit(probs, np.array(list("dcba"))[y])
    for duplicate in (copy_via_pickle(calibrator), copy.copy(calibrator), copy.deepcopy(calibrator)):
        assert (type(duplicate), repr(duplicate)) == (type(calibrator), repr(calibrator))
        assert np.array_equal(duplicate.predict_proba(probs), calibrator.predict_proba(probs))
        assert np.array_equal(duplicate.predict(probs), calibrator.predict(probs))


def test_grid_search_over_pipeline_after_pickling_predicts_identically():
    X, y = make_classification(200, 5, random_state=0)
    pipeline = make_pipeline(StandardScaler(), cb.CalibratedClassifier(LogisticRegression(), cv=2))
    grid = {"calibratedclassifier__calibrator": [cb.PlattScaling(), cb.Calibrator()]}
    search = GridSearchCV(pipeline, grid, scoring=cb.make_scorer("auroc"), cv=2).fit(X, y)
    loaded = copy_via_pickle(search)
    assert np.array_equal(loaded.predict_proba(X), search.predict_proba(X))
    assert loaded.score(X, y) == search.score(X, y) > 0.9


def test_sklearn_config_and_non_json_labels_after_pickling_are_preserved():
    probs, y, _ = make_binary(300)
    dates = np.array([datetime.date(2026, 1, 1), datetime.date(2026, 2, 1)])
    with config_context(enable_metadata_routing=True):
        calibrator = cb.PlattScaling(classes=dates).set_output(transform="pandas").set_fit_request(clusters="site")
        loaded = copy_via_pickle(calibrator.fit(probs, dates[y]))
    assert loaded.get_metadata_routing().fit.requests["clusters"] == "site"
    assert isinstance(loaded.transform(probs), pd.DataFrame) and loaded.classes_.tolist() == dates.tolist()


def test_subclass_with_custom_map_round_trips():
    loaded = copy_via_pickle(BaseRateCalibrator().fit([0.2, 0.4, 0.6, 0.8], [0, 1, 1, 1]))
    assert (type(loaded), loaded.predict_proba([0.1])[0, 1]) == (BaseRateCalibrator, 0.75)


def test_unpickling_newer_format_raises_value_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("calibrant._storage.document.FORMAT_VERSION", 99)
        pickled = pickle.dumps(cb.PlattScaling().fit(*make_binary(300)[:2]))
    with pytest.raises(ValueError, match="newer format version 99"):
        pickle.loads(pickled)
