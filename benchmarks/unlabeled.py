"""`estimate_performance` beside NannyML's CBPE, on real predictions that are resampled into shifts.

    python benchmarks/unlabeled.py [development|held-out|multiclass] [PYTHON_WITH_NANNYML]

The rules were chosen on the development tables. A covariate shift selects rows by a feature or by the score.
"""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
from drifting_streams import DATA_DIRECTORY
from scipy.special import softmax
from scipy.stats import norm, rankdata
from sklearn import metrics

import calibrant as cb

TABLES = {"development": ("adult", "magic"), "held-out": ("credit_default", "electricity", "online_shoppers")}
MULTICLASS_FILES = "ferrer_agnews_gpt2", "ferrer_cifar10_resnet20"
SHIFTS, RUN_COUNT = ("none", "label", "covariate"), 8


def load_models(name):
    """Yield each model's scores, the labels, and numeric features."""
    if name == "multiclass":
        for file_name in MULTICLASS_FILES:
            with np.load(DATA_DIRECTORY / "predictions" / f"{file_name}.npz") as arrays:
                yield softmax(arrays["logits"].astype(float), axis=1), arrays["labels"].astype(int), arrays["logits"]
        return
    for table in TABLES[name]:
        frame = pl.read_parquet(DATA_DIRECTORY / "segments" / f"{table}.parquet")
        features = frame.select(pl.selectors.numeric() - pl.selectors.matches("^(p_|label$)")).fill_null(0).to_numpy()
        for model in ("p_linear", "p_forest", "p_boosted", "p_partial"):
            yield frame[model].to_numpy().astype(float), frame["label"].to_numpy().astype(int), features


def draw_task(probs, labels, features, shift, rng):
    """Return a reference and a shifted sample, from disjoint rows."""
    order = rng.permutation(len(labels))
    reference, pool = order[: min(rng.choice([2000, 5000]), len(order) // 3)], order[len(order) // 3 :]
    log_weights = np.zeros(len(pool))
    if shift == "label":
        log_ratios = rng.choice([-1, 1], labels.max() + 1) * rng.uniform(0.5, 1.5, labels.max() + 1)
        log_weights = log_ratios[labels[pool]] * (labels[pool] if probs.ndim == 1 else 1)
    elif shift == "covariate":
        confidence = np.abs(probs - 0.5) if probs.ndim == 1 else probs.max(axis=1)
        values = confidence if rng.random() < 0.5 else features[:, rng.integers(features.shape[1])]
        log_weights = rng.choice([-1, 1]) * rng.uniform(0.4, 1) * norm.ppf(rankdata(values[pool]) / (len(pool) + 1))
    new = pool[np.argsort(-log_weights - rng.gumbel(size=len(pool)))[: min(2000, len(pool) // 4)]]
    return probs[reference], labels[reference], probs[new], labels[new]


def compute_true_metrics(probs, labels):
    if probs.ndim == 2:
        predicted, options = probs.argmax(axis=1), {"average": "macro", "zero_division": np.nan}
        values = {"auroc": metrics.roc_auc_score(labels, probs, multi_class="ovr")}
    else:
        predicted, options = (probs >= 0.5) * 1, {"zero_division": np.nan}
        values = {"auroc": metrics.roc_auc_score(labels, probs), "prevalence": labels.mean()}
    return values | {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "precision": metrics.precision_score(labels, predicted, **options),
        "recall": metrics.recall_score(labels, predicted, **options),
        "brier": metrics.brier_score_loss(labels, probs),
    }


def run_cbpe(tasks, python):
    request = pickle.dumps([[array.tolist() for array in task[:3]] for task in tasks])
    script, environment = Path(__file__).parent / "peer_environment/cbpe.py", {"NML_DISABLE_USAGE_LOGGING": "1"}
    reply = subprocess.run(
        [python, script], input=request, stdout=subprocess.PIPE, env=os.environ | environment, check=True
    )
    return pickle.loads(reply.stdout)


def main(name="held-out", python=None):
    rng, records = np.random.default_rng([1, len(name)]), []
    run_count = 4 * RUN_COUNT if name == "multiclass" else RUN_COUNT
    tasks = [(shift, draw_task(*model, shift, rng)) for model in load_models(name) for shift in SHIFTS * run_count]
    peer_results = run_cbpe([task for _, task in tasks], python) if python else [None] * len(tasks)
    for (shift, (probs, labels, new_probs, new_labels)), peer in zip(tasks, peer_results, strict=True):
        start, result = time.perf_counter(), cb.estimate_performance(new_probs, reference=(probs, labels))
        seconds, true_metrics = time.perf_counter() - start, compute_true_metrics(new_probs, new_labels)
        for metric, value in true_metrics.items():
            records.append(
                (metric, shift, result.shift == shift, value, *vars(getattr(result, metric)).values(), seconds)
            )
        if peer:
            records.append(("accuracy by CBPE", shift, None, true_metrics["accuracy"], *peer))
    columns = ["metric", "shift", "named", "true", "estimate", "low", "high", "seconds"]
    frame = pl.DataFrame(records, columns, orient="row").drop_nans()
    summaries = {
        "error": 100 * (pl.col("estimate") - pl.col("true")).abs().mean(),
        "coverage": 100 * pl.col("true").is_between("low", "high").mean(),
        "width": 100 * (pl.col("high") - pl.col("low")).mean(),
        "shift named": 100 * pl.col("named").mean(),
        "ms": 1000 * pl.col("seconds").median(),
    }
    with pl.Config(tbl_rows=-1, float_precision=2, tbl_formatting="MARKDOWN"):
        print(len(tasks), "tasks", frame.group_by("metric").agg(**summaries).sort("metric"))
        accuracy = frame.filter(pl.col("metric").str.starts_with("accuracy"))
        print(accuracy.group_by("metric", "shift").agg(**summaries).sort("metric", "shift"))


if __name__ == "__main__":
    main(*sys.argv[1:])
