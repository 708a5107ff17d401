"""Multiclass V-ECE beside WS-CatBoost's, on classifiers outside the corpus. Both are lower bounds, so more is better.

    python benchmarks/recovery.py TABLES

TABLES is a directory of Parquet files. Each of their columns with 3 to 15 common values, other than `target`, is
predicted from the rest. The exact suites' classifiers follow.
"""

import sys
import warnings
from pathlib import Path

import exact
import polars as pl
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier

import calibrant as cb

N_SAMPLES, MIN_CLASS_COUNT = 5000, 300  # N_SAMPLES applies to the training split and to the test split
MODELS = {
    "linear": LogisticRegression(),
    "forest": RandomForestClassifier(n_jobs=-1, random_state=0),
    "boosted trees": HistGradientBoostingClassifier(max_iter=60, random_state=0),
    "network": MLPClassifier((64,), max_iter=60, random_state=0),
    "naive Bayes": GaussianNB(),
}


def iter_table_tasks(directory):
    for path in sorted(directory.glob("*.parquet")):
        table = pl.read_parquet(path).sample(fraction=1, shuffle=True, seed=exact.REPORTED_SEED)
        for column in table.drop("target").columns:
            selected = table.filter(pl.len().over(column) > MIN_CLASS_COUNT)
            if table[column].n_unique() <= 15 and selected[column].n_unique() >= 3:
                x = selected.drop(column).select(pl.all().rank() * 3 / pl.len() - 1.5).to_numpy()
                y = selected[column].rank("dense").to_numpy() - 1
                for name, model in MODELS.items():
                    yield (
                        name,
                        model.fit(x[:N_SAMPLES], y[:N_SAMPLES]).predict_proba(x[N_SAMPLES : 2 * N_SAMPLES]),
                        y[N_SAMPLES : 2 * N_SAMPLES],
                    )


def iter_exact_tasks():
    for suite in ("trained", "pooled"):
        for _, data in exact.iter_datasets(suite, exact.REPORTED_SEED, repeats=1):
            if data.probs.shape[1] > 2:
                yield f"exact, {suite}", data.probs, data.y


def main(directory):
    warnings.simplefilter("ignore")
    runs = [
        (name, cb.estimate_ce(probs, y), cb.estimate_ce(probs, y, recalibrator="ws-catboost"))
        for name, probs, y in (*iter_table_tasks(directory), *iter_exact_tasks())
    ]
    runs = pl.DataFrame(runs, ["classifiers", "calibrant", "ws_catboost"], orient="row")
    percentage = 100 * pl.sum("calibrant") / pl.sum("ws_catboost")
    print(
        runs.group_by("classifiers", maintain_order=True).agg(runs=pl.len(), percent_of_ws_catboost=percentage.round(1))
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
