"""Runs peer libraries in their own environment, for `peer_client.call_peer`. It cannot import Calibrant.

Each request on standard input is a pickled function name with its arguments. Each reply is the pickled result.
"""

import logging
import os
import pickle
import runpy
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np

TIMING = runpy.run_path(str(Path(__file__).parents[2] / "src/calibrant/_bench/timing.py"))
PROBCAL_MONITORS = []


def time_relplot(function_name, budget, *arguments):
    """Return the median seconds of a relplot function."""
    import relplot

    function = getattr(relplot, function_name, None) or getattr(relplot.metrics, function_name)
    return TIMING["measure_median_time"](partial(function, *arguments), budget)


def time_probmetrics(method, budget, scores, y, logits=False):
    """Return the median seconds of fitting a probmetrics calibrator, after one untimed fit to a few rows."""
    import torch
    from probmetrics.calibrators import get_calibrator
    from probmetrics.distributions import CategoricalLogits

    def fit_calibrator(rows=slice(None)):
        if logits:
            return get_calibrator(method).fit_torch(
                CategoricalLogits(torch.from_numpy(scores[rows])), torch.from_numpy(y[rows])
            )
        return get_calibrator(method).fit(scores[rows], y[rows])

    fit_calibrator(slice(1000))
    return TIMING["measure_median_time"](fit_calibrator, budget)


def predict_probmetrics(method, probs, y, new_probs):
    from probmetrics.calibrators import get_calibrator

    return np.asarray(get_calibrator(method).fit(probs, y.astype(np.int64)).predict_proba(new_probs))


def predict_mcgrad(probs, y, columns, new_probs, new_columns):
    """Return MCGrad's predictions, and the seconds of its fit and of its prediction. Features are dicts of arrays."""
    import pandas as pd
    from mcgrad.methods import MCGrad

    text_names = [name for name, values in columns.items() if values.dtype == object]
    names = {
        "categorical_feature_column_names": text_names,
        "numerical_feature_column_names": [name for name in columns if name not in text_names],
    }
    train, test = pd.DataFrame(columns | {"p": probs, "y": y}), pd.DataFrame(new_columns | {"p": new_probs})
    model, fit_seconds = TIMING["time_call"](lambda: MCGrad().fit(train, "p", "y", **names))
    predictions, predict_seconds = TIMING["time_call"](lambda: model.predict(test, "p", **names))
    return predictions, fit_seconds, predict_seconds


def start_probcal_monitor():
    from probcal.monitor import CalibrationMonitor

    PROBCAL_MONITORS[:] = [CalibrationMonitor(alpha=0.05)]


def update_probcal_monitor(probs, y):
    """Return whether the monitor that was started last has raised its alarm."""
    return bool(PROBCAL_MONITORS[0].update(y, probs).alarm)


def find_mapie_threshold(scores, y):
    """Return MAPIE's threshold for a precision of 0.9 at a confidence level of 0.9."""
    from mapie.risk_control import BinaryClassificationController

    control = BinaryClassificationController(lambda s: np.column_stack([1 - s[:, 0], s[:, 0]]), "precision", 0.9, 0.9)
    return control.calibrate(scores[:, None], y * 1).best_predict_param


def compute_survivaleval_ici(risk, time, event, horizon):
    from SurvivalEVAL.evaluations.calibration.single_time.integrated_calibration_index import (
        integrated_calibration_index,
    )

    return float(integrated_calibration_index(risk, time, event, horizon, draw_figure=False)["ICI"])


def serve_requests():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a peer prints must not reach the reply stream
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    while sys.stdin.buffer.peek(1):
        function_name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(globals()[function_name](*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve_requests()
