"""WS-CatBoost, the recalibrator of the V-ECE paper: boosting that starts from temperature-scaled logits."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from calibrant._calibration.crossfit import split_folds
from calibrant._calibration.fit_scaling import fit_temperature
from calibrant._data import CalibrationData
from calibrant._kernels.logistic import logit, sigmoid, softmax
from calibrant._utils.arrays import Array
from calibrant._utils.limits import import_optional
from calibrant._utils.threads import get_thread_count, map_parallel, set_serial_blas

# Each CatBoost call resets global state, which crashes a call in another thread. Parallel fits use processes.
_CATBOOST_LOCK = threading.Lock()

# The hyperparameters of the paper.
_CATBOOST_PARAMS = {
    "iterations": 100,
    "early_stopping_rounds": 20,
    "learning_rate": 0.2,
    "bootstrap_type": "Bernoulli",
    "subsample": 0.5,
    "border_count": 32,
    "thread_count": 1,
    "logging_level": "Silent",
    "allow_writing_files": False,
}
_CATBOOST_ALIASES = {
    **dict.fromkeys(("n_estimators", "num_boost_round", "num_trees"), "iterations"),
    **dict.fromkeys(("verbose", "silent"), "logging_level"),
    "eta": "learning_rate",
    "max_bin": "border_count",
    "random_state": "random_seed",
}


@dataclass(frozen=True)
class WSCatBoostConfig:
    """The hyperparameters of WS-CatBoost. The defaults are the paper's.

    Attributes:
        n_inner: The number of inner folds, each of which is the early stopping set of one model.
        overrides: CatBoost parameters that replace the defaults.
    """

    n_inner: int = 8
    overrides: Mapping[str, object] = field(default_factory=dict)

    def build_params(self, is_binary: bool, seed: int) -> dict[str, object]:
        """Return CatBoost's parameters, without any default that an alias overrides: CatBoost rejects duplicates."""
        defaults = {"loss_function": "Logloss" if is_binary else "MultiClass", "random_seed": seed, **_CATBOOST_PARAMS}
        aliased = {_CATBOOST_ALIASES.get(name) for name in self.overrides}
        return {name: value for name, value in defaults.items() if name not in aliased} | dict(self.overrides)


def smooth_toward_uniform(data: CalibrationData, n_train: int) -> CalibrationData:
    """Mix the predictions with the uniform distribution at weight 1 / (n_train + 1), as the paper does."""
    smoothing = 1 / (n_train + 1)
    return data.replace_probs(data.probs * (1 - smoothing) + smoothing / data.n_classes)


def _to_features(probs: Array) -> Array:
    return probs.reshape(len(probs), -1).astype(np.float32)


def _fit_predict_catboost(
    train: CalibrationData,
    validation: CalibrationData,
    test: CalibrationData,
    inverse_temperature: float,
    params: Mapping[str, object],
) -> Array:
    """Boost from temperature-scaled logits with early stopping on `validation`, and return probabilities for `test`."""
    catboost = import_optional("catboost", "catboost")

    def compute_baseline(probs: Array) -> Array:
        return inverse_temperature * (logit(probs) if probs.ndim == 1 else np.log(probs))

    def build_pool(data: CalibrationData, absent_classes: Array) -> object:
        # CatBoost requires every class in the training data, so each absent class gets a sample of weight 0.
        probs = np.concatenate([data.probs, data.probs[:1].repeat(len(absent_classes), axis=0)])
        labels, weights = np.append(data.labels, absent_classes), None
        if len(absent_classes) or data.sampling.weights is not None:
            weights = np.append(data.sampling.normalized_weights, np.zeros(len(absent_classes)))
        baseline = compute_baseline(probs)
        return catboost.Pool(_to_features(probs), labels, baseline=baseline, weight=weights, thread_count=1)

    logits = compute_baseline(test.probs)
    if np.ptp(_to_features(train.probs), axis=0).any():  # CatBoost rejects constant features, which allow no split
        model = catboost.CatBoost(dict(params))
        absent_classes = np.flatnonzero(np.bincount(train.labels, minlength=train.n_classes) == 0)
        with _CATBOOST_LOCK:
            model.fit(build_pool(train, absent_classes), eval_set=build_pool(validation, np.zeros(0, int)))
            logits += model.predict(_to_features(test.probs), prediction_type="RawFormulaVal", thread_count=1)
    return sigmoid(logits) if train.is_binary else softmax(logits)


def cross_predict_catboost(data: CalibrationData, n_outer: int, seed: int, config: WSCatBoostConfig) -> Array:
    """Return out-of-fold probabilities in the shape of `data.probs`, each the mean of `config.n_inner` models."""
    from joblib import Parallel, delayed

    import_optional("catboost", "catboost")
    outer_splits, params = split_folds(data, n_outer, seed), config.build_params(data.is_binary, seed % 2**32)

    def prepare_fold(split: tuple[Array, Array]) -> tuple[CalibrationData, CalibrationData, float]:
        train, test = (smooth_toward_uniform(data.take(indices), len(split[0])) for indices in split)
        return train, test, fit_temperature(train).inverse_temperature

    with set_serial_blas():
        folds = map_parallel(prepare_fold, outer_splits)
    inner_splits = [split_folds(train, config.n_inner, seed) for train, _, _ in folds]
    tasks = (
        delayed(_fit_predict_catboost)(train.take(fit_indices), train.take(stop_indices), test, scale, params)
        for (train, test, scale), splits in zip(folds, inner_splits, strict=True)
        for fit_indices, stop_indices in splits
    )
    predictions, oof_probs = iter(Parallel(get_thread_count(), backend="loky")(tasks)), np.empty(data.probs.shape)
    for (_, test_indices), splits in zip(outer_splits, inner_splits, strict=True):
        oof_probs[test_indices] = np.mean([next(predictions) for _ in splits], axis=0)
    return oof_probs
