"""Write a pickle of every kind of estimator, with the results that later releases must reproduce from it.

    PYTHONPATH=tests python -c "from frozen import freeze_pickles; freeze_pickles.write_pickles()"

Run it once for each format version. It never overwrites a file.
"""

import pickle
from pathlib import Path

import numpy as np
from frozen import freeze
from sklearn.base import BaseEstimator, ClassifierMixin

import calibrant as cb
from calibrant._storage.document import FORMAT_VERSION


class IdentityClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that returns its input, so that the pickles contain no version-dependent scikit-learn state.

    The frozen pickles refer to this class by its module and name, so neither can change.
    """

    classes_ = np.arange(4)

    def fit(self, X, y):
        return self

    def predict_proba(self, X):
        return X


def load_inputs():
    probs, y, _ = freeze.load_data(4, {}, None)
    return probs, y, {"site": np.arange(len(y)) % 2}


def build_objects():
    probs, y, features = load_inputs()
    return {name: cls().fit(probs, y) for name, cls in freeze.CALIBRATOR_CLASSES.items()} | {
        "features": cb.Calibrator().fit(probs, y * features["site"], features=features),
        "partial": cb.TemperatureScaling().partial_fit(probs[:100], y[:100]),
        "classifier": cb.CalibratedClassifier(IdentityClassifier(), cb.VectorScaling()).fit(probs, y),
        "scorer": cb.make_scorer("ece", bins=5),
        "accumulator": cb.Accumulator().update(probs, y),
        "monitor": cb.Monitor().update(probs, y),
    }


def compute_values(name, instance):
    """Predict with, or update, the `instance` that `build_objects` made under `name`, and return the results."""
    probs, y, features = load_inputs()
    match name:
        case "features":
            return instance.predict_proba(probs, features=features)[:20]
        case "partial":
            return instance.partial_fit(probs[100:], y[100:]).temperature_
        case "scorer":
            return instance(IdentityClassifier(), probs, y)
        case "accumulator":
            return [instance.update(probs[:50], y[:50]).n, instance.ece(), instance.log_loss()]
        case "monitor":
            return [instance.n, instance.status.evidence]
    return instance.predict_proba(probs[:20])


def write_pickles():
    objects = build_objects()
    pickles = {name: pickle.dumps(instance) for name, instance in objects.items()}
    arrays = {f"pickle/{name}": np.frombuffer(pickled, np.uint8) for name, pickled in pickles.items()}
    arrays |= {f"expected/{name}": compute_values(name, instance) for name, instance in objects.items()}
    with Path(__file__).with_name(f"pickles-{FORMAT_VERSION}.npz").open("xb") as file:
        np.savez_compressed(file, **arrays)
