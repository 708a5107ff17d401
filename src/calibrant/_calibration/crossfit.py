"""Fitting of maps, including the default method's, and estimation of their loss reduction by cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from calibrant._calibration.fit_scaling import (
    MapFitter,
    compute_logit_margins,
    fit_temperature,
    fit_temperature_mixture,
    fit_with_rescaling,
)
from calibrant._data import CalibrationData
from calibrant._data.notions import MULTI_LABEL
from calibrant._inference.adapters import SubsampledPosterior, fit_feature_map, fit_posterior
from calibrant._inference.conditional import OutOfFoldPredictions
from calibrant._inference.estimate import Estimate, estimate_mean
from calibrant._maps.features import FeatureCorrectionMap, apply_with_features, complement_scores
from calibrant._maps.formulas import MaskedClassesMap, PerLabelMap, TemperatureMap
from calibrant._maps.primitives import CalibrationMap, apply_map, clip_probabilities
from calibrant._models.multiclass.design import get_max_fit_samples
from calibrant._models.multiclass.posterior import subsample_indices
from calibrant._models.posterior import compute_shrinkage_factor
from calibrant._statistics.sampling import N_FOLDS
from calibrant._statistics.variance import estimate_max_design_effect
from calibrant._summary.losses import ScoreName, compute_sample_losses
from calibrant._summary.sampling import find_class_order, is_mostly_positive, reorder_classes, sort_by_hash
from calibrant._tuning import STRONG_LOG_BAYES_FACTOR, BinaryCalibrator
from calibrant._utils import limits
from calibrant._utils.arrays import Array, gather_blocks, to_host, to_two_columns
from calibrant._utils.threads import map_parallel, set_serial_blas

# Maps training data and test data to calibrated probabilities, in the shape of the test scores.
type Learner = Callable[[CalibrationData, CalibrationData], Array]

_MAX_MASKED_CLASSES = 1000  # With more classes, a zero is taken for underflow rather than for padding.
_MAX_TEMPERATURE_VALUES = 3_000_000  # Enough scores for an initial temperature, which the model then refines.
_MAX_FEATURE_SAMPLES = 200_000  # Bounds the time of cross-validating a feature correction.
_MAX_FULL_CV_VALUES, _N_PARTIAL_CV_FOLDS = 10_000_000, 2  # With more multiclass scores, only two folds are evaluated.


class Recalibrator(Protocol):
    """An unfitted Calibrant calibrator, or a classifier with scikit-learn's interface."""

    @property
    def fit(self) -> Callable[..., object]: ...
    @property
    def predict_proba(self) -> Callable[..., object]: ...


@dataclass(frozen=True)
class Gain:
    """Out-of-fold losses after recalibration, and their reductions. A positive gain is an improvement.

    Attributes:
        brier: The Brier score of the recalibrated predictions.
        brier_gain: The original Brier score minus `brier`, with a confidence interval.
        log_loss: The log loss of the recalibrated predictions.
        log_loss_gain: The original log loss minus `log_loss`, with a confidence interval.
    """

    brier: float
    brier_gain: Estimate
    log_loss: float
    log_loss_gain: Estimate


def split_by_label(data: CalibrationData) -> list[CalibrationData]:
    """Return the binary problem of each label of multi-label `data`, without converting logits to probabilities."""
    return MULTI_LABEL.map_problems(replace(data, logits=False), partial(replace, logits=data.logits))


def _has_masked_classes(data: CalibrationData, masked_map: MaskedClassesMap) -> bool:
    """Return whether the scores look like padded multiple-choice input, and no label is among the padding."""
    scores = to_host(data.scores)
    if not data.logits and scores[:, -1].all():
        return False
    class_mask = masked_map.compute_class_mask(scores)
    if class_mask.all() or not data.gather_at_labels(class_mask).all():
        return False
    return data.logits or bool(scores[class_mask].all())  # Padding gives only trailing zeros.


def fit_calibration_map(data: CalibrationData, fit: MapFitter) -> CalibrationMap:
    """Call `fit`, once per label for multi-label data, and wrap the map so that padded classes keep probability 0."""
    if data.is_multi_label:
        return PerLabelMap(tuple(map_parallel(fit, split_by_label(data))))
    base_map = fit(data)
    # Temperature scaling preserves zeros without a mask.
    if data.is_binary or data.n_classes > _MAX_MASKED_CLASSES or isinstance(base_map, TemperatureMap):
        return base_map
    masked_map = MaskedClassesMap(data.logits, data.n_classes, base_map)
    return masked_map if _has_masked_classes(data, masked_map) else base_map


def fit_feature_correction(data: CalibrationData, base_map: CalibrationMap, seed: int) -> FeatureCorrectionMap:
    """Fit a correction to the output of `base_map` from `data.features`."""
    if not (data.is_binary and is_mostly_positive(data.sampling.mean(data.labels), data.sampling.mean(data.probs))):
        data = sort_by_hash(data)
        return fit_feature_map(data, apply_map(base_map, data.scores), seed)
    # Always model the rarer class, so that the fit does not depend on which class is positive.
    mirrored_scores = complement_scores(to_host(data.scores).astype(float), data.logits)
    data = sort_by_hash(replace(data, scores=mirrored_scores, labels=1 - data.labels))
    probs = 1 - apply_map(base_map, complement_scores(data.scores, data.logits))
    return replace(fit_feature_map(data, probs, seed), is_mirrored=True)


def _scale_logits(data: CalibrationData, factor: float) -> CalibrationData:
    """Return multiclass `data` with its logits multiplied by `factor`."""
    if factor == 1:
        return data
    logits = gather_blocks(lambda block: compute_logit_margins(data, block) * factor, data.scores)
    return replace(data, scores=logits, logits=True, precision_bits=53)


def _fit_shrunk_inverse_temperature(data: CalibrationData) -> float:
    """Return the fitted inverse temperature, shrunk toward 1, or exactly 1 if its likelihood ratio is small."""
    data = data.subsample(data.n_samples * data.n_classes // _MAX_TEMPERATURE_VALUES)
    inverse_temperature = fit_temperature(data).inverse_temperature
    before = compute_sample_losses(data, "log_loss")
    after = compute_sample_losses(_scale_logits(data, inverse_temperature), "log_loss")
    reductions = np.subtract(before, after, out=np.zeros(data.n_samples), where=np.isfinite(before + after))
    design_effect = estimate_max_design_effect(data.sampling, data.labels, [reductions])
    log_likelihood_ratio = data.sampling.normalized_weights @ reductions / design_effect
    if log_likelihood_ratio <= STRONG_LOG_BAYES_FACTOR:
        return 1.0
    shrinkage = compute_shrinkage_factor(log_likelihood_ratio, BinaryCalibrator.HALF_SHRINKAGE_GAIN)
    return float(inverse_temperature**shrinkage)


def _fit_multiclass_map(data: CalibrationData, seed: int, keep_predicted_class: bool) -> CalibrationMap:
    # Canonical orders make the fit invariant to permutations of the samples and of the classes.
    class_order = find_class_order(data)
    data = sort_by_hash(reorder_classes(replace(data, features=()), class_order))
    # The prior is centered on the temperature-scaled scores, so that it does not shrink the temperature as well.
    inverse_temperature = _fit_shrunk_inverse_temperature(data)
    posterior = SubsampledPosterior(_scale_logits(data, inverse_temperature), seed)
    fitted_map = posterior.to_map(data.logits, keep_predicted_class)
    return replace(fitted_map.reorder_classes(np.argsort(class_order)), inverse_temperature=inverse_temperature)


def fit_default_map(
    data: CalibrationData, seed: int = 0, monotone: bool = True, keep_predicted_class: bool = False
) -> CalibrationMap:
    """Fit the posterior mean of the Calibrant model to binary or multiclass data. `Calibrator` lists the parameters."""
    if keep_predicted_class and data.is_binary:
        raise ValueError("keep_predicted_class=True needs three or more classes. For two, use TemperatureScaling.")
    if keep_predicted_class and data.features:
        raise ValueError("keep_predicted_class=True cannot be used with features, which may change that class.")
    if data.is_multiclass and data.n_classes > limits.MAX_MODELED_CLASSES:
        return fit_temperature_mixture(data)  # Most classes of so large a vocabulary are never observed.
    with set_serial_blas():
        if data.is_multiclass:
            return _fit_multiclass_map(data, seed, keep_predicted_class)
        return fit_with_rescaling(data, lambda scaled: fit_posterior(scaled, seed).to_map(data.logits, monotone))


def make_map_learner(fit: MapFitter) -> Learner:
    """Return the learner of a fit function."""
    return lambda train, test: apply_map(fit_calibration_map(train, fit), test.scores)


def make_learner(recalibrator: Recalibrator, seed: int) -> Learner:
    """Return the learner of a calibrator or classifier. `seed` replaces each `random_state` parameter that is None."""
    from sklearn.base import clone

    if isinstance(recalibrator, type) or not (hasattr(recalibrator, "fit") and hasattr(recalibrator, "predict_proba")):
        raise ValueError(f"A recalibrator must be an object with fit and predict_proba; got {recalibrator!r}.")
    if hasattr(recalibrator, "fit_map"):
        return make_map_learner(recalibrator.fit_map)

    def fit_predict(train: CalibrationData, test: CalibrationData) -> Array:
        train_classes, y = np.unique(train.labels, return_inverse=True)
        probs = np.zeros((test.n_samples, train.n_classes))
        if len(train_classes) == 1:
            probs[:, train_classes] = 1
        else:
            model = clone(recalibrator, safe=False)
            for name, value in model.get_params().items() if hasattr(model, "get_params") else ():
                if name.endswith("random_state") and value is None:
                    model.set_params(**{name: seed})
            fit_params = {} if train.sampling.weights is None else {"sample_weight": train.sampling.normalized_weights}
            model.fit(to_two_columns(train.probs), y, **fit_params)
            probs[:, train_classes] = model.predict_proba(to_two_columns(test.probs))
        return probs[:, 1] if train.is_binary else probs

    return fit_predict


def split_folds(data: CalibrationData, n_folds: int, seed: int) -> list[tuple[Array, Array]]:
    """Return the training and test indices of each non-empty fold."""
    folds = data.sampling.assign_folds(n_folds, seed)
    nonempty_folds = np.flatnonzero(np.bincount(folds))
    if len(nonempty_folds) < 2:
        raise ValueError("Cross-fitting needs at least two rows, or two clusters.")
    return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in nonempty_folds]


def cross_predict(data: CalibrationData, learner: Learner, n_folds: int, seed: int) -> Array:
    """Return out-of-fold probabilities, in the shape of `data.scores`."""
    probs = np.empty(tuple(data.scores.shape))

    def predict_fold(split: tuple[Array, Array]) -> None:
        train_indices, test_indices = split
        probs[test_indices] = learner(data.take(train_indices), data.take(test_indices))

    with set_serial_blas():
        map_parallel(predict_fold, split_folds(data, n_folds, seed))
    return probs


def cross_predict_with_features(data: CalibrationData, seed: int, fit: MapFitter | None = None) -> OutOfFoldPredictions:
    """Cross-validate `fit` (by default `fit_default_map`) without and with features, on a bounded subsample."""
    data = data.take_subsample(subsample_indices(data.n_samples, _MAX_FEATURE_SAMPLES, seed))
    if data.sampling.n_observations < 2 * N_FOLDS:
        return OutOfFoldPredictions(data, data.probs, data.probs)
    fit = fit or partial(fit_default_map, seed=seed)

    def fit_predict(train: CalibrationData, test: CalibrationData) -> Array:
        base_map = fit_calibration_map(train, fit)
        return apply_with_features(base_map, fit_feature_correction(train, base_map, seed), test.scores, test.features)

    marginal_probs = clip_probabilities(cross_predict(data, make_map_learner(fit), N_FOLDS, seed))
    conditional_probs = clip_probabilities(cross_predict(data, fit_predict, N_FOLDS, seed))
    return OutOfFoldPredictions(data, marginal_probs, conditional_probs)


def compute_loss_reduction(data: CalibrationData, calibrated_probs: Array | None, confidence_level: float) -> Gain:
    """Compare `calibrated_probs`, in the shape of `data.scores`, with the original predictions. None gives gain 0."""
    calibrated = data if calibrated_probs is None else data.replace_probs(clip_probabilities(calibrated_probs))

    def compute_reductions(loss: ScoreName, relabeled: CalibrationData) -> Array:
        original_losses = compute_sample_losses(relabeled, loss)
        return original_losses - compute_sample_losses(replace(calibrated, labels=relabeled.labels), loss)

    def evaluate_loss(loss: ScoreName) -> tuple[float, Estimate]:
        mean_loss = data.sampling.mean(compute_sample_losses(calibrated, loss))
        if calibrated_probs is None:
            return mean_loss, Estimate(0.0, 0.0, 0.0)
        return mean_loss, estimate_mean(data, partial(compute_reductions, loss), confidence_level)

    return Gain(*evaluate_loss("brier"), *evaluate_loss("log_loss"))


def estimate_default_loss_reduction(data: CalibrationData, confidence_level: float, seed: int) -> Gain | None:
    """Return the out-of-fold gain of `Calibrator`, or None if there are too few samples to cross-validate."""
    if data.sampling.n_observations < 2 * N_FOLDS:
        return None
    if data.is_multiclass:  # A multiclass fit subsamples, so larger training folds would only add time.
        max_samples = get_max_fit_samples(data.n_classes) * N_FOLDS // (N_FOLDS - 1)
        data = data.take_subsample(subsample_indices(data.n_samples, max_samples, seed))
    learner = make_map_learner(partial(fit_default_map, seed=seed))
    if data.n_samples * data.n_classes <= _MAX_FULL_CV_VALUES or not data.is_multiclass:
        return compute_loss_reduction(data, cross_predict(data, learner, N_FOLDS, seed), confidence_level)
    splits = split_folds(data, N_FOLDS, seed)[:_N_PARTIAL_CV_FOLDS]
    fold_probs = map_parallel(lambda split: learner(*map(data.take, split)), splits)
    test_data = data.take(np.concatenate([test_indices for _, test_indices in splits]))
    return compute_loss_reduction(test_data, np.vstack(fold_probs), confidence_level)
