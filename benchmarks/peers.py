"""Each public function beside its fastest peer, in one run.

python benchmarks/peers.py [binary|classes|pieces]
"""

import sys
import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from peer_client import call_peer
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.isotonic import IsotonicRegression
from torchmetrics.classification import MulticlassCalibrationError
from torchmetrics.functional.classification import binary_calibration_error, multiclass_calibration_error

import calibrant as cb
from calibrant._bench.outputs import format_markdown
from calibrant._bench.simulations import draw_labels
from calibrant._bench.timing import measure_median_time

warnings.simplefilter("ignore")
SLOW_PEER_ROWS, BUDGET_SECONDS = 1_000_000, 0.4


class PeerCall(NamedTuple):
    """A call that the peer worker times."""

    timer: str
    method: str
    arguments: tuple


def time_peer(call):
    if isinstance(call, PeerCall):
        return call_peer(call.timer, call.method, BUDGET_SECONDS, *call.arguments)
    return measure_median_time(call, BUDGET_SECONDS)


def compare_times(size, name, run_calibrant, peers):
    run_calibrant()
    row = {
        "function": name,
        "input": size,
        "ms": 1000 * measure_median_time(run_calibrant, BUDGET_SECONDS),
        "peer": None,
        "peer_ms": None,
    }
    if peers:
        row["peer_ms"], row["peer"] = min((1000 * time_peer(call), peer) for peer, call in peers.items())
    return row | {"times_faster": row["peer_ms"] and row["peer_ms"] / row["ms"]}


def time_binary(n):
    rng = np.random.default_rng(n)
    x = rng.normal(-0.5, 2, n)
    p, y = expit(x), (rng.random(n) < expit(0.8 * x)).astype(np.int64)
    two_columns, fitted, isotonic = (
        np.column_stack([1 - p, p]),
        cb.Calibrator().fit(p, y),
        IsotonicRegression().fit(p, y),
    )

    censored = cb.Censored(np.where(y, rng.uniform(0, 5, n), rng.uniform(0, 15, n)), y, 5)

    def select_slow_peers(peers):
        return peers if n <= SLOW_PEER_ROWS else {}

    def make_probmetrics_call(name):
        return select_slow_peers({"probmetrics": PeerCall("time_probmetrics", name, (two_columns, y))})

    validating_peers = {
        "torchmetrics": lambda: binary_calibration_error(torch.from_numpy(p), torch.from_numpy(y)),
        "scikit-learn": lambda: calibration_curve(y, p, n_bins=15),
    }
    for name, run_calibrant, peers in [
        ("ece", lambda: cb.ece(p, y), validating_peers),
        ("ece", lambda: cb.ece(p, y), {"relplot (unchecked)": PeerCall("time_relplot", "binnedECE", (p, y, 15))}),
        ("smooth_ece", lambda: cb.smooth_ece(p, y), {"relplot": PeerCall("time_relplot", "smECE", (p, y))}),
        ("brier_score", lambda: cb.brier_score(p, y), {"scikit-learn": lambda: metrics.brier_score_loss(y, p)}),
        ("log_loss", lambda: cb.log_loss(p, y), {"scikit-learn": lambda: metrics.log_loss(y, p)}),
        (
            "reliability",
            lambda: cb.reliability(p, y),
            select_slow_peers({"relplot": PeerCall("time_relplot", "prepare_rel_diagram", (p, y))}),
        ),
        ("QuadraticScaling", lambda: cb.QuadraticScaling().fit(p, y), make_probmetrics_call("quadratic-scaling")),
        ("BetaCalibration", lambda: cb.BetaCalibration().fit(p, y), make_probmetrics_call("beta")),
        ("PlattScaling", lambda: cb.PlattScaling().fit(p, y), make_probmetrics_call("affine-scaling")),
        (
            "IsotonicCalibration",
            lambda: cb.IsotonicCalibration().fit(p, y),
            {"scikit-learn": lambda: isotonic.fit(p, y)},
        ),
        ("Calibrator", lambda: cb.Calibrator().fit(p, y), make_probmetrics_call("quadratic-scaling")),
        ("predict_proba", lambda: fitted.predict_proba(p), {"scikit-learn isotonic": lambda: isotonic.predict(p)}),
        ("calibration_error", lambda: cb.calibration_error(p, y), {}),
        ("estimate_ce", lambda: cb.estimate_ce(p, y), {}),
        ("mce", lambda: cb.mce(p, y), {}),
        ("decompose", lambda: cb.decompose(p, y), {}),
        ("clinical_panel", lambda: cb.clinical_panel(p, y), {}),
        ("kuiper_test", lambda: cb.kuiper_test(p, y), {}),
        ("hosmer_lemeshow_test", lambda: cb.hosmer_lemeshow_test(p, y), {}),
        ("Accumulator.update", lambda: cb.Accumulator().update(p, y), {}),
        ("compare", lambda: cb.compare({"a": p, "b": two_columns}, y), {}),
        ("compare_calibrators", lambda: cb.compare_calibrators(p, y), {}),
        ("report", lambda: cb.report(p, y), {}),
        ("validation_table", lambda: cb.validation_table(p, y), {}),
        ("calibration_error, censored", lambda: cb.calibration_error(p, censored), {}),
        ("clinical_panel, loess", lambda: cb.clinical_panel(p, y, smoother="loess"), {}),
        ("Monitor.update", lambda: cb.Monitor().update(p, y), {}),
    ]:
        yield compare_times(f"{n:,}", name, run_calibrant, peers)
    if n == 1000:
        yield compare_times("1", "predict_proba", lambda: fitted.predict_proba([0.3]), {})


def time_multiclass(n, k):
    rng = np.random.default_rng(k)
    x = rng.standard_normal((n, k), np.float32) * 2
    x[np.arange(n), rng.integers(k, size=n)] += 1.6 * np.log(k)
    y = draw_labels(softmax(0.8 * x + rng.normal(0, 0.2, k), axis=1), rng)
    scores, labels = torch.from_numpy(x), torch.from_numpy(y)

    def make_probmetrics_call(name):
        return {"probmetrics": PeerCall("time_probmetrics", name, (x, y, True))}

    calls = [
        (
            "ece",
            lambda: cb.ece(x, y, logits=True),
            {"torchmetrics": lambda: multiclass_calibration_error(scores, labels, k)},
        ),
        (
            "TemperatureScaling",
            lambda: cb.TemperatureScaling(logits=True).fit(x, y),
            make_probmetrics_call("temp-scaling"),
        ),
        (
            "StructuredVectorScaling",
            lambda: cb.StructuredVectorScaling(logits=True).fit(x, y),
            make_probmetrics_call("svs"),
        ),
        ("Calibrator", lambda: cb.Calibrator(logits=True).fit(x, y), {}),
        ("predict_proba", partial(cb.Calibrator(logits=True).fit(x, y).predict_proba, x), {}),
        ("calibration_error", lambda: cb.calibration_error(x, y, logits=True), {}),
        ("calibration_error, class-wise", lambda: cb.calibration_error(x, y, logits=True, notion="class-wise"), {}),
        ("report", lambda: cb.report(x, y, logits=True), {}),
    ]
    if k <= 100:
        calls.append(
            (
                "StructuredMatrixScaling",
                lambda: cb.StructuredMatrixScaling(logits=True).fit(x, y),
                make_probmetrics_call("sms"),
            )
        )
    for name, run_calibrant, peers in calls:
        yield compare_times(f"{n:,} x {k:,}", name, run_calibrant, peers)


def time_small_batches():
    """Yield the timings of many small batches and of many small groups."""
    rng = np.random.default_rng(0)
    probs = softmax(rng.normal(0, 2, (64_000, 10)), axis=1).astype(np.float32)
    batches = list(
        zip(*(torch.from_numpy(values).split(32) for values in (probs, draw_labels(probs, rng))), strict=True)
    )

    def run_epoch(metric, method_name):
        for batch in batches:
            metric.update(*batch)
        return getattr(metric, method_name)()

    peer = {"torchmetrics": lambda: run_epoch(MulticlassCalibrationError(10), "compute")}
    yield compare_times("2,000 x 32 x 10", "Accumulator", lambda: run_epoch(cb.Accumulator(), "ece"), peer)
    yield compare_times(
        "2,000 x 32 x 10", "Accumulator, top-label", lambda: run_epoch(cb.Accumulator(notions="top-label"), "ece"), peer
    )
    p, groups = rng.beta(2, 3, 200_000), rng.integers(1000, size=200_000)
    y = rng.random(200_000) < p**1.1
    yield compare_times("200,000", "report, 1,000 groups", lambda: str(cb.report(p, y, by=groups)), {})


if __name__ == "__main__":
    suites = sys.argv[1:] or ["binary", "classes", "pieces"]
    rows = [row for n in (1000, 100_000, 1_000_000, 10_000_000) * ("binary" in suites) for row in time_binary(n)]
    rows += [
        row
        for shape in [(6000, 10), (10_000, 100), (50_000, 1000)] * ("classes" in suites)
        for row in time_multiclass(*shape)
    ]
    rows += time_small_batches() if "pieces" in suites else []
    print(format_markdown(pl.DataFrame(rows, infer_schema_length=None).sort("function", maintain_order=True)))
