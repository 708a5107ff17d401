"""`OnlineCalibrator` beside Platt scaling on windows and online Platt scaling.

    python benchmarks/online.py [losses|leave_out|speed]...

Each batch is predicted before its labels. The design was chosen on `load_real_streams` and on seeds 0 to 3.
"""

import sys
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from functools import partial
from unittest.mock import patch

import numpy as np
import polars as pl
from drifting_streams import DATA_DIRECTORY, load_forecast_streams, load_real_streams, simulate_streams
from scipy.special import expit, logit

import calibrant as cb
from calibrant._models.state_space import filters, tracker

DELAYS, WINDOWS, HELD_OUT_SEEDS = (0, 4), (1, 4, 16), range(100, 104)
CANDIDATES = {
    "default": {},
    "no cycles": {(filters, "_SEASONAL_PERIODS"): ()},
    "no discount": {(filters, "_EVIDENCE_DISCOUNT"): 1.0},
    "own evidence only": {(filters, "_SHARED_EVIDENCE_WEIGHT"): 0.0},
    "full strength": {(tracker, "_STRENGTH_LOG_PRIOR"): np.array([-np.inf, -np.inf, 0])},
}


def compute_gain(stream, probs):
    """Return the reduction in log loss, in percent."""

    def compute_loss(values):
        values = values.clip(1e-6, 1 - 1e-6)
        return -np.log(
            values[np.arange(len(values)), stream.labels] if values.ndim == 2 else abs(1 - stream.labels - values)
        ).mean()

    return 100 * (1 - compute_loss(probs) / compute_loss(stream.probs))


def run_stream(stream, build_learner):
    """Return the gain for each delay. A learner takes a batch's index and rows, and returns a function to predict."""
    bounds = np.searchsorted(stream.batches, np.arange(stream.batches.max() + 2))
    batches, learn = [*map(slice, bounds[:-1], bounds[1:], strict=True)], build_learner(stream)
    outputs = [stream.probs.astype(float) for _ in DELAYS]
    for index, rows in enumerate(batches):
        predict = learn(index, rows)
        for delay, output in zip(DELAYS, outputs, strict=True):
            if predict and (target := index + 1 + delay) < len(batches):
                probs = predict(stream.probs[batches[target]], target)
                output[batches[target]] = probs if output.ndim == probs.ndim else probs[:, 1]
    return [compute_gain(stream, output) for output in outputs]


def build_online_calibrator(stream):
    calibrator = cb.OnlineCalibrator()

    def learn(index, rows):
        calibrator.partial_fit(stream.probs[rows], stream.labels[rows], time=index)
        return lambda probs, target: calibrator.predict_proba(probs, time=target)

    return learn


def build_window(size, stream):
    def learn(index, rows):
        rows = slice(np.searchsorted(stream.batches, index + 1 - size), rows.stop)
        method = cb.PlattScaling if stream.probs.ndim == 1 else cb.TemperatureScaling
        with suppress(ValueError):  # a window may hold one class
            calibrator = method().fit(stream.probs[rows].clip(1e-6, 1 - 1e-6), stream.labels[rows])
            return lambda probs, target: calibrator.predict_proba(probs.clip(1e-6, 1 - 1e-6))

    return learn


def build_online_platt(stream):
    """Online Newton steps on Platt's two parameters, with gamma 0.1 and rho 100 (Gupta and Ramdas, 2023)."""
    parameters, inverse = np.array([1.0, 0.0]), np.eye(2) / 100

    def build_features(probs):
        return np.column_stack([logit(probs.astype(float).clip(1e-6, 1 - 1e-6)), np.ones(len(probs))])

    def learn(index, rows):
        for features, label in zip(build_features(stream.probs[rows]), stream.labels[rows], strict=True):
            gradient = (expit(features @ parameters) - label) * features
            direction = inverse @ gradient
            inverse[:] -= np.outer(direction, direction) / (1 + gradient @ direction)
            parameters[:] -= inverse @ gradient / 0.1
        return lambda probs, target: expit(build_features(probs) @ parameters)

    return learn


def print_losses():
    gains = defaultdict(list)
    for stream in (*load_real_streams(), *load_forecast_streams(), *simulate_streams(HELD_OUT_SEEDS)):
        windows = np.max([run_stream(stream, partial(build_window, size)) for size in WINDOWS], axis=0)
        platt = run_stream(stream, build_online_platt) if stream.probs.ndim == 1 else [np.nan] * 2
        gains[stream.family].append([run_stream(stream, build_online_calibrator), platt, windows])
    print("family: mean gain with prompt and late labels, of Calibrant, online Platt and the best window; worst task")
    for family, values in gains.items():
        print(family, np.mean(values, axis=0).round(2).tolist(), np.min(values, axis=0)[0].round(2))
    reference = pl.read_csv(DATA_DIRECTORY / "streams/reference.csv")
    losses = {"online Platt": pl.col("online_platt"), "best window": pl.min_horizontal("^window_.*$")}
    print(
        reference.group_by("delay").agg(
            **{name: 100 * (1 - loss / pl.col("raw")).mean() for name, loss in losses.items()}
        )
    )


def print_leave_out():
    """Choose among the candidates without each real stream, and report that stream's gain."""
    streams, gains = [*load_real_streams(), *simulate_streams(range(2))], {}
    for name, constants in CANDIDATES.items():
        with ExitStack() as stack:
            for (module, attribute), value in constants.items():
                stack.enter_context(patch.object(module, attribute, value))
            gains[name] = np.array([run_stream(stream, build_online_calibrator) for stream in streams])
        print(name, gains[name].mean(axis=0).round(2), "worst", gains[name].min(axis=0).round(2), flush=True)
    for family in ("electricity", "nebraska_rain", "robot"):
        is_left_out = np.array([stream.family == family for stream in streams])
        choice = max(gains, key=lambda name: gains[name][~is_left_out].mean())
        print(family, choice, gains[choice][is_left_out].mean(axis=0).round(2))


def print_speed():
    rng = np.random.default_rng(0)
    for class_count in (2, 4, 10, 100):
        calibrator, seconds = cb.OnlineCalibrator(), []
        for day in range(150):
            probs = rng.dirichlet(np.full(class_count, 0.5), 500)
            labels, start = rng.multinomial(1, probs).argmax(axis=1), time.perf_counter()
            calibrator.partial_fit(probs[:, 1] if class_count == 2 else probs, labels, time=day)
            seconds.append(time.perf_counter() - start)
        print(f"partial_fit, 500 x {class_count}: {1000 * np.median(seconds):.2f} ms")
    row_count = 1_000_000
    for id_type in ("rising integers", "random text"):
        monitor, seconds = cb.Monitor(), []
        for day in range(10):
            probs, ids = rng.random(row_count), day * row_count + np.arange(row_count)
            ids = (
                pl.Series(rng.integers(2**62, size=row_count)).cast(str) + "-abcdef-012345"
                if "text" in id_type
                else ids
            )
            labels, start = rng.random(row_count) < probs, time.perf_counter()
            monitor.update(probs, labels, time=day, ids=ids)
            seconds.append(time.perf_counter() - start)
        print(f"Monitor.update, ten batches of a million {id_type}: {np.round(seconds, 2)} s")


if __name__ == "__main__":
    for step in sys.argv[1:] or ["losses", "leave_out", "speed"]:
        globals()[f"print_{step}"]()
