"""The table of calibration methods, and the fit functions of the binary ones."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from calibrant._calibration.class_ratios import fit_prior_shift
from calibrant._calibration.crossfit import fit_default_map
from calibrant._calibration.fit_linear import fit_log_linear
from calibrant._calibration.fit_scaling import (
    MapFitter,
    fit_score_regression,
    fit_score_scale,
    fit_temperature,
    fit_temperature_mixture,
    fit_with_rescaling,
)
from calibrant._data import CalibrationData
from calibrant._data.notions import CLASS_WISE
from calibrant._inference.adapters import update_online_model
from calibrant._maps.formulas import HistogramMap, LogLinearMap, OneVsAllMap, PiecewiseLinearMap, PolynomialMap
from calibrant._maps.primitives import MAX_FINITE_LOGIT, CalibrationMap
from calibrant._models.state_space.tracker import MAX_ONLINE_CLASSES
from calibrant._summary.bins import (
    DEFAULT_N_BINS,
    BinStrategy,
    aggregate_by_edges,
    compute_bin_edges,
    compute_isotonic_blocks,
)
from calibrant._utils.arrays import Array, to_host
from calibrant._utils.limits import MAX_CLASSES, MAX_MODELED_CLASSES
from calibrant._utils.threads import set_serial_blas


@dataclass(frozen=True)
class CalibrationMethod:
    """A fit function and its requirements.

    Attributes:
        class_name: The public estimator class of the method.
        fit: Maps `CalibrationData` to a `CalibrationMap`.
        param_names: The estimator's parameters that `fit` takes as keywords, with the same defaults.
        needs_two_classes: Whether the labels must include at least two classes.
        max_classes: Maximum number of score columns.
    """

    class_name: str
    fit: Callable[..., CalibrationMap]
    param_names: tuple[str, ...] = ()
    needs_two_classes: bool = True
    max_classes: int = MAX_MODELED_CLASSES

    def select_params(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the entries of `params` that `fit` takes."""
        return {name: params[name] for name in self.param_names if name in params}

    def configure(self, params: Mapping[str, Any]) -> CalibrationMethod:
        """Return a copy whose `fit` is bound to the entries of `params` that it takes."""
        return replace(self, fit=partial(self.fit, **self.select_params(params)))


def fit_polynomial(binary_data: CalibrationData, degree: int = 1) -> PolynomialMap:
    """Fit a logistic regression on the powers of the log-odds. Degree 1 is Platt scaling."""
    scale = fit_score_scale(binary_data)

    def compute_powers(scores: Array) -> list[Array]:
        log_odds = scale.to_log_odds(scores)
        return [np.ones_like(log_odds), log_odds, *(log_odds**power for power in range(2, degree + 1))]

    coefficients = fit_score_regression(binary_data, compute_powers).coefficients
    return PolynomialMap(scale, coefficients, -MAX_FINITE_LOGIT, MAX_FINITE_LOGIT)


def fit_quadratic(binary_data: CalibrationData) -> PolynomialMap:
    """Fit a parabola in the log-odds, with its input clipped so that it never decreases outside the training range."""
    parabola = fit_polynomial(binary_data, degree=2)
    _, slope, curvature = parabola.coefficients
    if curvature == 0:
        return parabola
    scores = to_host(binary_data.scores)
    scores = scores[np.isfinite(scores)]
    low, high = parabola.scale.to_log_odds(np.array([scores.min(), scores.max()], float)) if len(scores) else (0, 0)
    vertex = -slope / curvature / 2
    if curvature > 0:
        return replace(parabola, low=float(min(vertex, low)))
    return replace(parabola, high=float(max(vertex, high)))


def fit_beta(binary_data: CalibrationData) -> LogLinearMap:
    """Fit beta calibration with non-negative exponents on 1 - p (index 0) and p (index 1)."""
    scale = fit_score_scale(binary_data)

    def fit_exponents(free_indices: list[int]) -> tuple[float, LogLinearMap]:
        """Fix the other exponents at 0, and return the loss (infinite if an exponent is negative) and the map."""

        def compute_columns(scores: Array) -> list[Array]:
            log_complement, log_prob = scale.to_binary_log_probs(scores)
            return [np.ones_like(scores), *(log_prob if index else -log_complement for index in free_indices)]

        regression = fit_score_regression(binary_data, compute_columns)
        exponents = np.zeros(2)
        exponents[free_indices] = regression.coefficients[1:]
        loss = regression.loss if exponents.min() >= 0 else np.inf
        return loss, LogLinearMap(scale, exponents, np.array([0.0, regression.coefficients[0]]))

    loss, beta_map = fit_exponents([0, 1])
    if loss == np.inf:  # The loss is convex, so the constrained optimum is then on the boundary.
        _, beta_map = min(map(fit_exponents, ([0], [1], [])), key=lambda candidate: candidate[0])
    return beta_map


def _clip_event_rates(event_rates: Array, binary_data: CalibrationData, min_prob: float | None) -> Array:
    """Clip to [min_prob, 1 - min_prob]. The default `min_prob` is 1 / (2 (n + 1)), for n effective samples."""
    if min_prob is None:
        min_prob = 0.5 / (binary_data.sampling.effective_n + 1)
    return event_rates.clip(min_prob, 1 - min_prob)


def fit_isotonic(binary_data: CalibrationData, min_prob: float | None = None) -> PiecewiseLinearMap:
    """Fit isotonic regression, with a knot at both ends of each constant block."""
    blocks = compute_isotonic_blocks(binary_data)
    endpoints = np.column_stack([blocks.min_score, blocks.max_score]).clip(-MAX_FINITE_LOGIT, MAX_FINITE_LOGIT)
    knots, flat_indices = np.unique(endpoints, return_index=True)
    return PiecewiseLinearMap(knots, _clip_event_rates(blocks.event_rate[flat_indices // 2], binary_data, min_prob))


def fit_histogram(
    binary_data: CalibrationData, n_bins: int, strategy: BinStrategy, min_prob: float | None = None
) -> HistogramMap:
    """Fit the event rate of each bin. An empty bin gets the base rate."""
    edges = compute_bin_edges(binary_data, n_bins, strategy)
    bins = aggregate_by_edges(binary_data, edges)
    event_rates = np.where(bins.weight > 0, bins.event_rate, bins.sum(axis=0).event_rate)
    return HistogramMap(binary_data.logits, edges, _clip_event_rates(event_rates, binary_data, min_prob))


def _fit_one_vs_all(fit_binary: MapFitter, data: CalibrationData) -> CalibrationMap:
    """Apply `fit_binary` to binary data, or else to the probability of each class."""
    if data.is_binary:
        return fit_binary(data)
    prob_data = data.replace_probs(data.probs) if data.logits else data
    return OneVsAllMap(data.logits, tuple(CLASS_WISE.map_problems(prob_data, fit_binary)))


def _fit_binning(
    data: CalibrationData, bins: int = DEFAULT_N_BINS, strategy: BinStrategy = "uniform"
) -> CalibrationMap:
    return _fit_one_vs_all(partial(fit_histogram, n_bins=bins, strategy=strategy), data)


def _fit_unstructured(data: CalibrationData, is_matrix: bool) -> CalibrationMap:
    return fit_with_rescaling(data, partial(fit_log_linear, is_matrix=is_matrix, is_structured=False))


@set_serial_blas()
def _fit_online_step(data: CalibrationData) -> CalibrationMap:
    """Fit the online model to a single time step."""
    return update_online_model(None, data, 1.0).build_map(None, data.logits)


# The keys are the values of `calibrant fit --method` and of "method" in saved files.
METHODS = {
    "beta": CalibrationMethod("BetaCalibration", partial(_fit_one_vs_all, fit_beta)),
    "calibrant": CalibrationMethod(
        "Calibrator",
        fit_default_map,
        ("seed", "monotone", "keep_predicted_class"),
        needs_two_classes=False,
        max_classes=MAX_CLASSES,
    ),
    "ets": CalibrationMethod("EnsembleTemperatureScaling", fit_temperature_mixture, max_classes=MAX_CLASSES),
    "histogram": CalibrationMethod("HistogramBinning", _fit_binning, ("bins", "strategy")),
    "isotonic": CalibrationMethod("IsotonicCalibration", partial(_fit_one_vs_all, fit_isotonic)),
    "matrix": CalibrationMethod("MatrixScaling", partial(_fit_unstructured, is_matrix=True)),
    "online": CalibrationMethod(
        "OnlineCalibrator", _fit_online_step, needs_two_classes=False, max_classes=MAX_ONLINE_CLASSES
    ),
    "platt": CalibrationMethod("PlattScaling", partial(_fit_one_vs_all, fit_polynomial)),
    "prior-shift": CalibrationMethod(
        "PriorShift", fit_prior_shift, ("old_prior", "new_prior"), needs_two_classes=False
    ),
    "quadratic": CalibrationMethod("QuadraticScaling", partial(_fit_one_vs_all, fit_quadratic)),
    "sms": CalibrationMethod("StructuredMatrixScaling", partial(fit_log_linear, is_matrix=True, is_structured=True)),
    "svs": CalibrationMethod("StructuredVectorScaling", partial(fit_log_linear, is_matrix=False, is_structured=True)),
    "temperature": CalibrationMethod("TemperatureScaling", fit_temperature, max_classes=MAX_CLASSES),
    "vector": CalibrationMethod("VectorScaling", partial(_fit_unstructured, is_matrix=False)),
}
