"""Estimation of prior shift: the ratio of each class's new frequency to its old one.

Throughout, `probs` has shape (n_samples, n_classes), `weights` has shape (n_samples,) and sums to 1, and priors and
ratios have shape (n_classes,).
"""

from collections.abc import Callable

import numpy as np

from calibrant._data import CalibrationData
from calibrant._kernels.regression import warn_unconverged
from calibrant._maps.formulas import TemperatureMap
from calibrant._utils.arrays import Array, ArrayLike, to_host, to_two_columns
from calibrant._utils.threads import set_serial_blas

type ClassPrior = float | ArrayLike

_MIN_CLASS_COUNT = 0.5  # Treats a class that never occurs as rare rather than impossible.
_MIN_CLASS_PROB = 1e-12  # Keeps logarithms finite when the predictions rule out a class.
_MAX_LOG_RATIO = 7  # Keeps the ratios of two classes within a factor of about a million.


def _compute_log_normalizer(probs: Array, weights: Array, ratios: Array) -> tuple[float, Array]:
    """Return the weighted mean of ln(probs @ ratios), and its gradient in `ratios`."""
    normalizers = probs @ ratios
    return float(weights @ np.log(normalizers)), (weights / normalizers) @ probs


def _minimize_convex(
    objective: Callable[[Array], tuple[float, Array]], start: Array, low: float, high: float, curvature: Array
) -> Array:
    """Return the minimizer of `objective` in [low, high], preconditioned by the Hessian diagonal `curvature`."""
    from scipy.optimize import Bounds, minimize

    scale = np.sqrt(curvature)

    def evaluate_scaled(x: Array) -> tuple[float, Array]:
        value, gradient = objective(x / scale)
        return value, gradient / scale

    bounds, options = Bounds(low * scale, high * scale), {"ftol": 1e-15, "gtol": 1e-9}
    result = minimize(evaluate_scaled, start * scale, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    if result.status == 1:  # The iteration limit was reached.
        warn_unconverged()
    return result.x / scale


def estimate_class_ratios(probs: Array, weights: Array, old_prior: Array) -> Array:
    """Return the maximum-likelihood ratios from unlabeled predictions. They satisfy ratios @ old_prior == 1."""
    probs = probs + _MIN_CLASS_PROB

    def compute_loss(ratios: Array) -> tuple[float, Array]:
        value, gradient = _compute_log_normalizer(probs, weights, ratios)
        return ratios @ old_prior - value, old_prior - gradient

    return _minimize_convex(compute_loss, np.ones(len(old_prior)), _MIN_CLASS_PROB, np.inf, old_prior)


def _match_class_frequencies(probs: Array, weights: Array, frequencies: Array) -> Array:
    """Return the ratios that make the mean prediction equal `frequencies`, which also minimize the log loss."""
    probs = probs + _MIN_CLASS_PROB

    def compute_loss(log_ratios: Array) -> tuple[float, Array]:
        value, gradient = _compute_log_normalizer(probs, weights, np.exp(log_ratios))
        return value - log_ratios @ frequencies, gradient * np.exp(log_ratios) - frequencies

    start = np.zeros(len(frequencies))
    ratios = np.exp(_minimize_convex(compute_loss, start, -_MAX_LOG_RATIO, _MAX_LOG_RATIO, frequencies))
    return ratios / ratios.sum()


def _validate_prior(prior: ClassPrior, n_classes: int, name: str) -> Array:
    probs = np.atleast_1d(to_host(prior, name).astype(float))
    if n_classes == 2 and probs.shape == (1,):
        probs = np.append(1 - probs, probs)
    if probs.shape != (n_classes,) or not probs.min() > 0 or abs(probs.sum() - 1) > 0.01:
        raise ValueError(
            f"{name} must be {n_classes} positive probabilities that sum to 1, or for two classes the probability of "
            f"the positive class; got {prior!r}."
        )
    return probs / probs.sum()


@set_serial_blas()
def fit_prior_shift(
    data: CalibrationData,
    old_prior: ClassPrior | None = None,
    new_prior: ClassPrior | None = None,
    has_labels: bool = True,
) -> TemperatureMap:
    """Fit the map of `PriorShift`. Without `has_labels`, `data.labels` are placeholders and `old_prior` is required."""
    frequencies = np.maximum(data.count_by_class(), _MIN_CLASS_COUNT)
    frequencies /= frequencies.sum()
    source_prior = frequencies if old_prior is None else _validate_prior(old_prior, data.n_classes, "old_prior")
    probs, weights = to_two_columns(data.probs), data.sampling.normalized_weights / data.sampling.effective_n
    if new_prior is not None:
        ratios = _validate_prior(new_prior, data.n_classes, "new_prior") / source_prior
    elif not has_labels:
        ratios = estimate_class_ratios(probs, weights, source_prior)
    elif old_prior is None:
        ratios = _match_class_frequencies(probs, weights, frequencies)
    else:
        ratios = frequencies / source_prior
    return TemperatureMap(data.logits, data.is_binary, 1.0, np.log(ratios))
