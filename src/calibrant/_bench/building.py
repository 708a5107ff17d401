"""Training the classifiers of a benchmark corpus, and learning their true probabilities."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator
from sklearn.ensemble import ExtraTreesClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from calibrant._bench.corpus import TASK_TYPES, ResultCache, compute_cache_key, write_hdf5_groups
from calibrant._io.readers import expand_paths, open_table
from calibrant._io.table import ReadOptions
from calibrant._utils.arrays import Array, to_two_columns
from calibrant._utils.limits import import_optional

MAX_TRAINING_SAMPLES = 10_000


def fit_predict_proba(model: BaseEstimator, X: Array, y: Array, X_new: Array, n_classes: int) -> Array:
    """Fit `model` and return its probabilities for `X_new`, with zero columns for classes absent from `y`."""
    probs = np.zeros((len(X_new), n_classes))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        probs[:, np.unique(y)] = model.fit(X, y).predict_proba(X_new) if len(np.unique(y)) > 1 else 1
    return probs


def build_classifiers(seed: int) -> dict[str, BaseEstimator]:
    """Return eight unfitted classifiers by name, which together show most kinds of miscalibration."""
    scaled_models = {
        "LinearModel": LogisticRegression(max_iter=300),
        "NeuralNetDeep": MLPClassifier((128, 64), max_iter=40, random_state=seed),
        "NeuralNetShallow": MLPClassifier((32,), max_iter=15, random_state=seed),
        "Neighbours": KNeighborsClassifier(15),
        "NaiveBayes": GaussianNB(var_smoothing=1e-3),
    }
    return {
        "BoostedTrees": HistGradientBoostingClassifier(max_iter=60, early_stopping=False, random_state=seed),
        "RandomForest": RandomForestClassifier(n_jobs=-1, random_state=seed),
        "ExtraTrees": ExtraTreesClassifier(n_jobs=-1, random_state=seed),
    } | {name: make_pipeline(StandardScaler(), model) for name, model in scaled_models.items()}


def _predict_with_tabicl(probs: Array, y: Array, new_probs: Array, seed: int) -> Array:
    """Predict with TabICL. As in the V-ECE paper, binary input is the positive class's probability alone."""
    model = import_optional("tabicl", "tabicl").TabICLClassifier(random_state=seed)
    columns = slice(1 if probs.shape[1] == 2 else 0, None)
    return fit_predict_proba(model, probs[:, columns], y, new_probs[:, columns], probs.shape[1])


def _predict_with_ensemble(probs: Array, y: Array, new_probs: Array, seed: int) -> Array:
    """Average three networks and a forest, which share no code or prior with the model under evaluation."""
    X, X_new = (np.hstack([values, np.log(values + 1e-12)]) for values in (probs, new_probs))
    networks = [MLPClassifier((48,), learning_rate_init=0.01, max_iter=30, random_state=seed + i) for i in range(3)]
    networks = [make_pipeline(StandardScaler(), network) for network in networks]
    forest = ExtraTreesClassifier(min_samples_leaf=25, random_state=seed)
    return np.mean([fit_predict_proba(model, X, y, X_new, probs.shape[1]) for model in (*networks, forest)], axis=0)


GROUND_TRUTH_LEARNERS: dict[str, Callable[[Array, Array, Array, int], Array]] = {
    "tabicl": _predict_with_tabicl,
    "builtin": _predict_with_ensemble,
}


def estimate_true_probs(learner: str, probs: Array, y: Array, new_probs: Array, seed: int) -> Array:
    """Learn the calibration function from `probs` and `y`, and evaluate it at `new_probs`.

    Args:
        learner: A key of `GROUND_TRUTH_LEARNERS`. It is fitted to at most `MAX_TRAINING_SAMPLES` samples.

    Returns:
        Probabilities that experiments treat as the ground truth, shape (len(new_probs), n_classes).
    """
    indices = np.random.default_rng(seed).permutation(len(y))[:MAX_TRAINING_SAMPLES]
    return GROUND_TRUTH_LEARNERS[learner](
        to_two_columns(probs)[indices], y[indices].astype(int), to_two_columns(new_probs), seed
    )


def _encode_numeric(column: pl.Series) -> Array:
    """Return a column as floats: ordinal codes if it is mostly text, and the median for missing values."""
    values = column.cast(pl.String).cast(pl.Float64, strict=False).fill_nan(None)
    if values.null_count() > 0.5 * len(values):
        values = column.cast(pl.String).rank("dense").cast(pl.Float64)
    return values.fill_null(values.median() or 0).to_numpy()


def _load_labeled_table(path: str) -> tuple[Array, Array]:
    """Return the numeric feature matrix and the class indices of a table with a `target` column."""
    table = open_table([path], ReadOptions(["target"]))
    target = table.find_column("target", "--tables")
    frame = pl.concat(
        table.drop_blank_lines(batch).select(table.columns) for batch, _ in table.iter_batches(table.columns)
    )
    if frame[target].has_nulls() or frame[target].n_unique() < 2:
        raise ValueError(f"The target column of {path} needs a label in every row, and at least two classes.")

    X = np.column_stack([_encode_numeric(column) for column in frame.drop(target)])
    return X, frame[target].rank("dense").to_numpy().astype(int) - 1


def _train_and_predict(model: BaseEstimator, X: Array, y: Array, seed: int) -> dict[str, Array]:
    """Train on 35% of the samples, and return predictions for a 45% calibration and a 20% test split."""
    train, held_out = np.split(np.random.default_rng(seed).permutation(len(y)), [int(0.35 * len(y))])
    probs, n_cal = fit_predict_proba(model, X[train], y[train], X[held_out], y.max() + 1), int(0.45 * len(y))
    probs, labels = probs[:, 1] if probs.shape[1] == 2 else probs, y[held_out]
    calibration_split = {"probas_cal": probs[:n_cal], "labels_cal": labels[:n_cal]}
    return calibration_split | {"probas_test": probs[n_cal:], "labels_test": labels[n_cal:]}


def build_corpus(
    tables_path: Path, output_directory: Path, seed: int, cache: ResultCache, progress: Callable[[float], None]
) -> None:
    """Train each classifier on each table under `tables_path`, and write the predictions as HDF5 files."""
    paths, models = expand_paths([str(tables_path)]), build_classifiers(seed)
    groups: dict[str, dict[str, dict[str, Array]]] = {task_type: {} for task_type in TASK_TYPES}
    for table_index, path in enumerate(paths):
        X, y = _load_labeled_table(path)
        for index, (name, model) in enumerate(models.items(), 1):
            key = compute_cache_key("corpus", name, seed, X, y)
            arrays = cache.load_or_compute(key, partial(_train_and_predict, model, X, y, seed))
            groups[TASK_TYPES[int(y.max() > 1)]][f"{Path(path).stem}/{name}"] = arrays
            progress((table_index + index / len(models)) / len(paths))
    output_directory.mkdir(parents=True, exist_ok=True)
    for task_type, content in groups.items():
        if content:
            write_hdf5_groups(output_directory / f"built-{task_type}.h5", content)
