"""Fit functions for temperature scaling and its ensemble, and the logistic regression that binary methods share.

A margin is a class's logit minus the largest logit of its sample, so it is at most 0. The median absolute margin sets
the scale of the scores: bounds and penalties on the inverse temperature are relative to it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from calibrant._data import CalibrationData
from calibrant._kernels.logistic import MIN_RELATIVE_LOGIT, subtract_row_max
from calibrant._kernels.regression import LogisticFit, fit_logistic, warn_unconverged
from calibrant._kernels.solver import minimize_newton
from calibrant._maps.formulas import RescaledMap, ScoreScale, TemperatureMap, TemperatureMixtureMap
from calibrant._maps.primitives import CalibrationMap
from calibrant._storage.schema import saved_as
from calibrant._summary.losses import compute_sample_losses
from calibrant._utils.arrays import TINY, Array, gather_blocks, get_block_size, sum_rows, to_host, to_two_columns
from calibrant._utils.threads import BLOCK_SIZE, map_blocks, set_serial_blas, sum_blocks

type MapFitter = Callable[[CalibrationData], CalibrationMap]

RIDGE_PENALTY = 1e-3  # Negligible, except that it keeps a fit to separable data finite.
MIN_FLOAT32_VALUES = 200_000  # From this many scores, float32 rounding errors average out and speed matters.
N_PILOT_VALUES = 200_000  # A pilot fit to this many scores leaves few Newton steps for the full fit.

_INFINITE_LOGIT_SUBSTITUTE = 40
_PROB_FLOOR_FACTOR = 1e-9  # If no training probability is 0, the floor is this multiple of the smallest.
_ZERO_PROB_MARGIN = -1e15  # The margin of probability 0. Its square is finite in float32.
_MIN_INVERSE_TEMPERATURE = 1e-6  # The result for uninformative or reversed scores.
_TEMPERATURE_TOLERANCE = 3e-4  # On the relative step. Convergence is quadratic, so the error is about its square.
_MAX_TEMPERATURE_STEPS, _MAX_STEP_RATIO = 100, 8
_SATURATED_CONFIDENCE, _MAX_RESCALING_FACTOR = 0.999, 0.3

_INVERSE_TEMPERATURE_GRID = np.geomspace(2.0**-8, 2.0**10, 46)
_N_MARGIN_BINS = 1024  # Binning the margins of a large vocabulary changes the temperature by less than 1e-4.
_MAX_RELATIVE_MARGIN = 40  # Margins beyond this multiple of the median share the last bin.

_MAX_MIXTURE_STEPS, _MIXTURE_TOLERANCE = 200, 1e-10
_LOG_TEMPERATURE_BOUNDS, _LOG_TEMPERATURE_TOLERANCE = (-1.2, 1.2), 0.02  # Relative to temperature scaling's result.
_MIXTURE_PSEUDOCOUNTS = np.array([1.0, 1e-3, 1e-3])  # A Dirichlet prior, which identifies the weights when T = 1.


def fit_score_scale(data: CalibrationData) -> ScoreScale:
    """Choose floors that put probabilities of 0 and 1 just beyond the others, so that they do not dominate a fit."""
    if data.logits:
        return ScoreScale(True)

    def compute_floor(values: Array) -> float:
        if (smallest := float(values.min())) > 0:
            return max(smallest * _PROB_FLOOR_FACTOR, TINY)
        smallest_positive = float(values.min(where=values > 0, initial=1))
        return max(min(smallest_positive, 1 / data.sampling.effective_n) / 2, TINY)

    probs = to_host(data.scores)
    if not data.is_binary:
        return ScoreScale(False, compute_floor(probs))
    # Unless a probability is exactly 1, the largest alone determines the floor of the complement.
    largest = probs if probs.max() == 1 else probs.max(keepdims=True)
    return ScoreScale(False, compute_floor(probs), compute_floor(1 - largest.astype(float)))


def fit_score_regression(binary_data: CalibrationData, compute_columns: Callable[[Array], list[Array]]) -> LogisticFit:
    """Fit a logistic regression of the labels on functions of the scores.

    Args:
        compute_columns: Maps a block of float64 scores to the columns of the design matrix, each of the same shape.
    """
    scores = to_host(binary_data.scores)
    if binary_data.logits and not (is_finite := np.isfinite(scores)).all():
        if is_finite.any():  # An infinite logit carries no information about the coefficients.
            binary_data, scores = binary_data.take(is_finite), scores[is_finite]
        else:
            scores = np.sign(scores) * _INFINITE_LOGIT_SUBSTITUTE
    columns = np.empty((len(compute_columns(np.full(1, 0.5))), len(scores)))

    def fill_block(block: slice) -> None:
        for column, values in zip(columns, compute_columns(scores[block].astype(float, copy=False)), strict=True):
            column[block] = values

    map_blocks(fill_block, len(scores), get_block_size(scores))
    weights = None if binary_data.sampling.weights is None else binary_data.sampling.normalized_weights
    regression = fit_logistic(columns, binary_data.get_indicators(), weights, RIDGE_PENALTY)
    if not regression.has_converged:
        warn_unconverged()
    return regression


def compute_logit_margins(data: CalibrationData, block: slice) -> Array:
    """Return the margins of a block of samples as a NumPy array, shape (block_size, n_classes)."""
    scores = to_host(data.scores[block])
    if data.n_samples * data.n_classes < MIN_FLOAT32_VALUES:
        scores = scores.astype(float)
    with np.errstate(divide="ignore"):
        margins = subtract_row_max(scores if data.logits else np.log(scores))
    return np.maximum(margins, _ZERO_PROB_MARGIN, out=margins)


def _compute_median_margin(data: CalibrationData) -> float:
    """Return the median absolute value of the finite, non-zero margins among about 5,000 scores."""
    stride = max(1, data.n_samples * data.n_classes // 5000)
    margins = compute_logit_margins(data, slice(None, None, stride))
    margins = margins[(margins < 0) & (margins > _ZERO_PROB_MARGIN)]
    return -float(np.median(margins)) if len(margins) else 1.0


def _compute_loss_derivatives(
    inverse_temperature: float, margins: Array, label_margins: Array, weights: Array, class_counts: Array | None = None
) -> Array:
    """Return the first two derivatives of the summed log loss of softmax(inverse_temperature * margins), shape (2,).

    Args:
        margins: Shape (n_samples, n_columns).
        label_margins: The margin of each sample's label, shape (n_samples,).
        weights: Sample weights, shape (n_samples,).
        class_counts: If the margins are binned, the number of classes per bin, in the shape of `margins`.
    """
    terms = margins * margins.dtype.type(inverse_temperature)
    np.exp(np.maximum(terms, MIN_RELATIVE_LOGIT, out=terms), out=terms)
    terms -= margins.dtype.type(2 * np.exp(MIN_RELATIVE_LOGIT))  # Makes the clipped terms exactly 0.
    np.maximum(terms, 0, out=terms)
    if class_counts is not None:
        terms *= class_counts
    normalizers = sum_rows(terms)
    terms *= margins
    mean = sum_rows(terms) / normalizers
    variance = np.einsum("ij,ij->i", terms, margins) / normalizers - mean * mean
    weights = weights * (label_margins > _ZERO_PROB_MARGIN / 2)  # A label of probability 0 has infinite loss at any T.
    return np.array([weights @ (mean - label_margins), weights @ variance])


def sum_loss_derivatives(data: CalibrationData, inverse_temperature: float) -> Array:
    """Return the first two derivatives of the summed log loss in the inverse temperature, in one pass over `data`."""

    def sum_block(block: slice) -> Array:
        margins, weights = compute_logit_margins(data, block), data.sampling.normalized_weights[block]
        return _compute_loss_derivatives(inverse_temperature, margins, data.gather_at_labels(margins, block), weights)

    return sum_blocks(sum_block, data.n_samples, get_block_size(data.scores, 2 * BLOCK_SIZE))


def _solve_inverse_temperature(data: CalibrationData, start: float | None = None) -> float:
    """Minimize the multiclass log loss by Newton steps, with bisection whenever one leaves the bracket.

    SciPy's bracketing root finders need about three times as many passes over the data.
    """
    scale = _compute_median_margin(data)
    low, high = _MIN_INVERSE_TEMPERATURE / scale, np.inf

    def compute_derivatives(x: Array) -> Array:
        return sum_loss_derivatives(data, x[0]) + RIDGE_PENALTY * scale**2 * np.array([x[0], 1])

    def compute_step(x: Array, derivatives: Array) -> tuple[Array, float]:
        """Narrow the bracket, and return the step and a convergence measure of 0 or infinity."""
        nonlocal low, high
        current, (gradient, curvature) = x[0], derivatives
        low, high = (low, current) if gradient > 0 else (current, high)
        proposal = min(current - gradient / max(curvature, TINY), _MAX_STEP_RATIO * current)
        if low <= proposal <= high and abs(proposal - current) < _TEMPERATURE_TOLERANCE * current:
            return proposal - x, 0.0
        if high < low * (1 + 1e-6):  # The bracket has collapsed.
            return low - x, 0.0
        return (proposal if low < proposal < high else np.sqrt(low * high)) - x, np.inf

    if start is None:
        start = 1.0 if 0.5 < scale < 30 else 1 / scale  # T = 1 is the better start for logits of ordinary size.
    result = minimize_newton(
        compute_derivatives, compute_step, np.array([start]), max_iter=_MAX_TEMPERATURE_STEPS, tolerance=1.0
    )
    if not result.converged:
        warn_unconverged()
        return float(result.x[0])
    return float(result.x[0] + result.step[0])


def _fit_binary_inverse_temperature(binary_data: CalibrationData) -> float:
    scores, scale = binary_data.scores, ScoreScale(binary_data.logits)
    is_finite = np.isfinite(scores) if binary_data.logits else (scores > 0) & (scores < 1)
    if not is_finite.any():
        return 1.0
    finite_data = binary_data if is_finite.all() else binary_data.take(is_finite)
    (slope,) = fit_score_regression(finite_data, lambda values: [scale.to_log_odds(values)]).coefficients
    return float(slope if slope > 0 else _MIN_INVERSE_TEMPERATURE / max(1, np.abs(finite_data.scores).max()))


def fit_temperature(data: CalibrationData) -> TemperatureMap:
    """Fit temperature scaling by log loss. It preserves zeros, so samples whose label has probability 0 are ignored."""
    data = replace(data, scores=to_host(data.scores))
    if data.is_binary:
        return TemperatureMap(data.logits, True, _fit_binary_inverse_temperature(data))
    stride = data.scores.size // N_PILOT_VALUES
    use_pilot = stride >= 4 and data.n_samples >= 50 * stride
    with set_serial_blas():
        start = _solve_inverse_temperature(data.subsample(stride)) if use_pilot else None
        return TemperatureMap(data.logits, False, _solve_inverse_temperature(data, start))


def fit_with_rescaling(data: CalibrationData, fit: MapFitter) -> CalibrationMap:
    """Call `fit`, after temperature scaling if the logits are so large that most probabilities round to 0 or 1."""
    if data.logits and np.median(data.subsample(1 + data.n_samples // 1000).top_label.probs) > _SATURATED_CONFIDENCE:
        factor = fit_temperature(data).inverse_temperature
        if factor < _MAX_RESCALING_FACTOR:
            return RescaledMap(factor, fit(replace(data, scores=data.scores * factor)))
    return fit(data)


def _bin_margins(margins: Array, scale: float) -> tuple[Array, Array]:
    """Bin each sample's margins on a log scale, which resolves the probable classes most finely.

    Returns:
        The mean margin and the number of classes in each bin, both of shape (n_samples, _N_MARGIN_BINS).
    """
    margins = np.maximum(margins, -_MAX_RELATIVE_MARGIN * scale * 1e3)
    bins_per_unit = (_N_MARGIN_BINS - 2) / np.log1p(2 * _MAX_RELATIVE_MARGIN)
    indices = (np.log1p(margins * margins.dtype.type(-2 / scale)) * bins_per_unit).astype(np.intp)
    indices = np.minimum(indices + (margins < 0), _N_MARGIN_BINS - 1)  # Bin 0 is reserved for margins of exactly 0.
    indices += _N_MARGIN_BINS * np.arange(len(margins))[:, None]
    size = len(margins) * _N_MARGIN_BINS
    counts = np.bincount(indices.ravel(), minlength=size).reshape(-1, _N_MARGIN_BINS)
    totals = np.bincount(indices.ravel(), margins.ravel(), size).reshape(-1, _N_MARGIN_BINS)
    return totals / np.maximum(counts, 1), counts


@saved_as("temperature-profile", "derivatives", typical="median_margin")
@dataclass(frozen=True, eq=False)
class TemperatureLossProfile:
    """The state of `TemperatureScaling.partial_fit`: derivatives of the log loss on a grid, summed over batches.

    Attributes:
        median_margin: The scale of the first batch. The grid is `_INVERSE_TEMPERATURE_GRID / median_margin`.
        derivatives: First and second derivative at each grid point, shape (n_grid_points, 2).
    """

    median_margin: float
    derivatives: Array

    @classmethod
    def from_batch(cls, data: CalibrationData, previous: TemperatureLossProfile | None) -> TemperatureLossProfile:
        """Return the profile of `data`, added to that of the `previous` batches."""
        if data.is_binary:
            scores = to_host(data.scores).astype(float)
            columns = np.minimum(np.column_stack([-scores, scores]), 0) if data.logits else to_two_columns(scores)
            data = replace(data, scores=columns)
        scale = previous.median_margin if previous else max(_compute_median_margin(data), 1.0)
        weights, grid = data.sampling.weights_or_ones, _INVERSE_TEMPERATURE_GRID / scale

        def sum_block(block: slice) -> Array:
            margins, counts = compute_logit_margins(data, block), None
            observed = data.gather_at_labels(margins, block)
            if data.n_classes > 2 * _N_MARGIN_BINS:
                margins, counts = _bin_margins(margins, scale)
            return np.array([_compute_loss_derivatives(x, margins, observed, weights[block], counts) for x in grid])

        derivatives = sum_blocks(sum_block, data.n_samples, max(1, 4 * BLOCK_SIZE // data.n_classes))
        return cls(scale, derivatives + previous.derivatives if previous else derivatives)

    def find_inverse_temperature(self) -> float:
        """Return the root of the first derivative, by cubic Hermite interpolation in the log of the grid."""
        from scipy.interpolate import CubicHermiteSpline

        grid = _INVERSE_TEMPERATURE_GRID / self.median_margin
        ridge = RIDGE_PENALTY * self.median_margin**2 * np.column_stack([grid, np.ones(len(grid))])
        gradients, curvatures = (self.derivatives + ridge).T
        if gradients[0] >= 0 or gradients[-1] <= 0:
            return float(grid[0] if gradients[0] >= 0 else grid[-1])
        spline = CubicHermiteSpline(np.log(grid), gradients, curvatures * grid)
        return float(np.exp(spline.roots(extrapolate=False)[0]))


def _fit_mixture_weights(likelihoods: Array, sample_weight: Array) -> Array:
    """Return the maximum a posteriori mixture weights, shape (3,), for `likelihoods` of shape (n_samples, 3).

    The pseudocounts act as a log barrier. The Lagrange multiplier of the constraint that the weights sum to 1 is known
    to equal the total count, so the problem is unconstrained.
    """
    total_count = sample_weight.sum() + _MIXTURE_PSEUDOCOUNTS.sum()

    def compute_derivatives(weights: Array) -> tuple[Array, Array]:
        ratios = likelihoods / (likelihoods @ weights)[:, None]
        gradient = total_count - (sample_weight @ ratios + _MIXTURE_PSEUDOCOUNTS / weights)
        return gradient, (ratios.T * sample_weight) @ ratios + np.diag(_MIXTURE_PSEUDOCOUNTS / weights**2)

    def compute_step(weights: Array, derivatives: tuple[Array, Array]) -> tuple[Array, float]:
        gradient, hessian = derivatives
        step = np.linalg.solve(hessian, -gradient)
        # No weight loses over 80% of its value, or changes by over 0.5.
        damping = max(1, 1.25 * (-step / weights).max(), np.abs(step).max() * 2)
        return step / damping, float(-gradient @ step)

    weights = minimize_newton(
        compute_derivatives, compute_step, np.full(3, 1 / 3), max_iter=_MAX_MIXTURE_STEPS, tolerance=_MIXTURE_TOLERANCE
    ).x
    return weights / weights.sum()


def fit_temperature_mixture(data: CalibrationData) -> TemperatureMixtureMap:
    """Fit ensemble temperature scaling by a scalar search over the temperature, with the weights profiled out."""
    from scipy.optimize import minimize_scalar

    initial_map, scores, sample_weight = fit_temperature(data), to_host(data.scores), data.sampling.normalized_weights
    original_probs = np.exp(-compute_sample_losses(replace(data, scores=scores), "log_loss"))
    maps_by_loss = {}

    def compute_loss(log_ratio: float) -> float:
        scaling = replace(initial_map, inverse_temperature=initial_map.inverse_temperature * float(np.exp(log_ratio)))
        scaled_probs = gather_blocks(
            lambda block: data.gather_at_labels(to_two_columns(scaling(scores[block].astype(float))), block), scores
        )
        likelihoods = np.column_stack([scaled_probs, original_probs, np.full(data.n_samples, 1 / data.n_classes)])
        weights = _fit_mixture_weights(likelihoods, sample_weight)
        loss = float(-sample_weight @ np.log(likelihoods @ weights) - _MIXTURE_PSEUDOCOUNTS @ np.log(weights))
        maps_by_loss[loss] = TemperatureMixtureMap(scaling, data.n_classes, weights)
        return loss

    compute_loss(0)  # The profile need not be convex, so the initial temperature is always a candidate.
    minimize_scalar(compute_loss, bounds=_LOG_TEMPERATURE_BOUNDS, options={"xatol": _LOG_TEMPERATURE_TOLERANCE})
    return maps_by_loss[min(maps_by_loss)]
