"""Compare `Calibrator` with probmetrics' best methods on the real labels of a corpus.

python benchmarks/calibrators.py CORPUS
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from peer_client import call_peer

import calibrant as cb
from calibrant._bench.corpus import TASK_TYPES, list_tasks
from calibrant._bench.outputs import format_markdown
from calibrant._utils.arrays import to_two_columns

PEER_METHODS = {"binary": "quadratic-scaling", "multiclass": "sms"}
SIZES = {"300": 300, "2,000": 2000, "all": None}


def compute_losses(probs, y):
    """Return the Brier score and the log loss. All methods share one floor, which keeps the log loss finite."""
    probs = to_two_columns(np.asarray(probs, float))
    probs = probs / probs.sum(axis=1, keepdims=True)
    return np.array([cb.brier_score(probs, y), -np.log(np.maximum(probs[np.arange(len(y)), y], 1e-15)).mean()])


def main(corpus):
    rows = []
    for task_type in TASK_TYPES:
        for index, task in enumerate(list_tasks(corpus, task_type, 0)):
            (probs, y), (test_probs, y_test) = task.load_split("cal"), task.load_split("test")
            raw_losses = compute_losses(test_probs, y_test)
            for size, n_samples in SIZES.items():
                indices = np.random.default_rng(index).permutation(len(y))[:n_samples]
                losses = compute_losses(
                    cb.Calibrator().fit(probs[indices], y[indices]).predict_proba(test_probs), y_test
                )
                arguments = to_two_columns(probs[indices]), y[indices], to_two_columns(test_probs)
                peer_losses = compute_losses(
                    call_peer("predict_probmetrics", PEER_METHODS[task_type], *arguments), y_test
                )
                rows.append(
                    (
                        task_type,
                        size,
                        *(losses < peer_losses),
                        *(losses > 1.01 * raw_losses),
                        *(peer_losses > 1.01 * raw_losses),
                    )
                )
    names = [f"{outcome}_{score}" for outcome in ("wins", "harms", "peer_harms") for score in ("brier", "log_loss")]
    frame = pl.DataFrame([[*row[:2], *map(float, row[2:])] for row in rows], ["modality", "rows", *names], orient="row")
    print(format_markdown(frame.group_by("modality", "rows", maintain_order=True).agg(pl.col(names).mean() * 100)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
