"""Convex distances between predicted and true probabilities, which the `metric` option selects.

The notation follows docs/method.md: `f` is the prediction, `c` the true probability given `f`, `g` an estimate of
`c`, and `y` the label indicators. All have shape (n_samples,) for binary data, or (n_samples, n_classes).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calibrant._data.dataset import CalibrationData
from calibrant._data.notions import POSITIVE_CLASS, TOP_LABEL, Notion
from calibrant._storage.document import PublicPickleMixin
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, compute_row_max, gather_blocks, sum_rows, to_two_columns

_FINITE_DIFFERENCE_STEP = 1e-6
_N_CONVEXITY_SAMPLES = 200  # The number of samples on which a custom distance is checked for convexity.

type DistanceFunction = Callable[[Array, Array], Array]
type Metric = str | float | Distance | DistanceFunction


@dataclass(frozen=True)
class Distance(PublicPickleMixin):
    """A custom `metric`: a distance d(f, c) between the prediction f and the true probability c.

    The distance must be convex in c and zero at c = f. Both functions take f and c as arrays of shape (n_samples,)
    for binary input, or (n_samples, n_classes).

    Attributes:
        value: Returns the distances, shape (n_samples,).
        gradient: Returns a subgradient with respect to c, with the shape of c. By default it is estimated by finite
            differences.
        name: The name of the metric in results.
        linear_gap: Set for the built-in distances that depend only on c - f, which allows samples to be pooled.

    Examples:
        >>> import calibrant as cb
        >>> squared = cb.Distance(lambda f, c: (c - f) ** 2, lambda f, c: 2 * (c - f))
        >>> round(cb.estimate_ce([0.9] * 5000, [0, 1] * 2500, squared), 2)
        0.16
    """

    value: DistanceFunction
    gradient: DistanceFunction | None = None
    name: str = "custom"
    linear_gap: bool = field(default=False, repr=False)

    def compute_terms(self, f: Array, g: Array, y: Array) -> Array:
        """Evaluate the tangent of d(f, .) at the estimate `g` at the labels `y`, shape (n_samples,).

        By convexity, its expectation is a lower bound on d(f, c).
        """
        gradient = _estimate_gradient(self.value, f, g) if self.gradient is None else self.gradient(f, g)
        return self.value(f, g) + _sum_over_classes(gradient * (y - g))


def map_metrics[M: Metric, T](
    metric: Metric | list[M] | tuple[M, ...], function: Callable[[Sequence[Metric]], list[T]]
) -> T | dict[M, T]:
    """Call `function` with all metrics. Return a dict by metric if `metric` is a list or tuple, else the result."""
    if isinstance(metric, list | tuple):
        return dict(zip(metric, function(metric), strict=True))
    return function([metric])[0]


def compute_vece_terms(data: CalibrationData, recalibrated: Array, distance: Distance) -> Array:
    """Return the per-sample terms whose mean is the V-ECE, given `recalibrated` with the shape of `data.scores`."""

    def compute_block(block: slice) -> Array:
        g, y = recalibrated[block].astype(float, copy=False), data.get_indicators(block).astype(float)
        return distance.compute_terms(data.get_host_probs(block), g, y)

    return gather_blocks(compute_block, recalibrated)


def _sum_over_classes(values: Array) -> Array:
    return values if values.ndim == 1 else sum_rows(values)


def _estimate_gradient(function: DistanceFunction, f: Array, c: Array) -> Array:
    """Estimate the gradient of `function` with respect to `c` by central differences within [0, 1]."""
    gradient: Array = np.empty_like(c)
    columns: list[Any] = [np.s_[:]] if c.ndim == 1 else [np.s_[:, index] for index in range(c.shape[1])]
    for column in columns:
        values: Array = c[column]
        step = np.clip(np.minimum(values, 1 - values) / 100, 1e-12, _FINITE_DIFFERENCE_STEP)
        above, below = c.copy(), c.copy()
        above[column], below[column] = np.minimum(values + step, 1), np.maximum(values - step, 0)
        difference: Array = function(f, above) - function(f, below)
        gradient[column] = difference / (above[column] - below[column])
    return gradient


def _make_lp_distance(p: float) -> Distance:
    """Return the Lp norm of c - f, for p in [1, inf]."""

    def compute_value(f: Array, c: Array) -> Array:
        gap = np.abs(c - f)
        if p == 1 or gap.ndim == 1:
            return _sum_over_classes(gap)
        if p == 2:
            return np.sqrt(sum_rows(gap * gap))
        max_gap = compute_row_max(gap)
        if p == np.inf:
            return max_gap
        return max_gap * sum_rows((gap / np.maximum(max_gap, TINY)[:, None]) ** p) ** (1 / p)  # Avoids underflow.

    def compute_gradient(f: Array, c: Array) -> Array:
        gap = c - f
        if p == 1 or gap.ndim == 1:
            return np.sign(gap)
        if p == np.inf:
            return np.sign(gap) * (np.arange(gap.shape[1]) == np.abs(gap).argmax(axis=1)[:, None])
        return np.sign(gap) * (np.abs(gap) / np.maximum(compute_value(f, c), TINY)[:, None]) ** (p - 1)

    return Distance(compute_value, compute_gradient, "linf" if p == np.inf else f"l{p:g}", linear_gap=True)


def _make_one_sided_distance(name: str, is_top_label: bool) -> Distance:
    """Return the distance that counts only overconfidence (`name` is "over") or only underconfidence ("under")."""

    def get_sign(f: Array) -> Array:
        """Return the sign of f - c that is penalized. For a positive-class probability below 0.5 it is reversed."""
        if f.ndim == 2:
            raise ValueError(f'metric="{name}" is not defined for notion="full". Use "top-label" or "class-wise".')
        return (1 if name == "over" else -1) * (np.ones_like(f) if is_top_label else np.sign(f - 0.5))

    def compute_value(f: Array, c: Array) -> Array:
        return np.clip(get_sign(f) * (f - c), 0, None)

    def compute_gradient(f: Array, c: Array) -> Array:
        return np.where(compute_value(f, c) > 0, -get_sign(f), 0.0)

    return Distance(compute_value, compute_gradient, name, linear_gap=True)


def _compute_kl_log_ratios(f: Array, c: Array) -> tuple[Array, Array]:
    """Return `c` renormalized to the support of `f`, and log(c / f), each of shape (n_samples, n_classes).

    Mass outside the support makes the divergence infinite. Only an observed label establishes that, not an estimate.
    """
    f, c = to_two_columns(f), to_two_columns(c)
    c = np.where(f > 0, np.maximum(c, TINY), 0)
    c /= sum_rows(c)[:, None]
    return c, np.log(np.maximum(c, TINY)) - np.log(np.maximum(f, TINY))


def _compute_kl(f: Array, c: Array) -> Array:
    c, log_ratios = _compute_kl_log_ratios(f, c)
    return sum_rows(c * log_ratios)


class _KullbackLeibler(Distance):
    """KL(c || f). Its tangent is the log-likelihood ratio of g to f, which is infinite if f excludes the label."""

    def compute_terms(self, f: Array, g: Array, y: Array) -> Array:
        y = to_two_columns(y)
        is_outside_support = sum_rows(y * (to_two_columns(f) == 0)) > 0
        return np.where(is_outside_support, np.inf, sum_rows(y * _compute_kl_log_ratios(f, g)[1]))


L1 = _make_lp_distance(1)
_BRIER = Distance(lambda f, c: _sum_over_classes(np.square(c - f)), lambda f, c: 2 * (c - f), "brier", linear_gap=True)
_DISTANCES_BY_NAME = {
    distance.name: distance
    for distance in (L1, *map(_make_lp_distance, (2, np.inf)), _BRIER, _KullbackLeibler(_compute_kl, name="kl"))
}


def resolve_distance(metric: Metric, notion: Notion = POSITIVE_CLASS) -> Distance:
    """Convert the `metric` option to a `Distance`. `notion` determines the direction of "over" and "under"."""
    if isinstance(metric, Distance):
        is_builtin = metric.linear_gap or metric.name == "kl"
        return metric if is_builtin else _wrap_custom_distance(metric)
    if isinstance(metric, int | float | np.number) and not isinstance(metric, bool):
        if not float(metric) >= 1:
            raise ValueError(f"metric={metric!r} is not a convex distance: p must be at least 1.")
        return _make_lp_distance(float(metric))
    if callable(metric):
        return _wrap_custom_distance(Distance(metric))
    name = limits.check_choice(str(metric), "metric", [*_DISTANCES_BY_NAME, "over", "under"])
    return _DISTANCES_BY_NAME.get(name) or _make_one_sided_distance(name, notion == TOP_LABEL)


def _wrap_custom_distance(distance: Distance) -> Distance:
    """Return `distance` with checks, on every call, of its output shape, of d(f, f) = 0 and of midpoint convexity."""

    def compute_checked_value(f: Array, c: Array) -> Array:
        values = np.asarray(distance.value(f, c), dtype=float)
        if values.shape != (len(f),) or np.isnan(values).any():
            raise ValueError(f"A custom metric must return one number for each of {len(f)} rows, and no NaN.")
        start, end, at_end = (array[:_N_CONVEXITY_SAMPLES] for array in (f, c, values))
        at_start, at_midpoint = (np.asarray(distance.value(start, start + t * (end - start))) for t in (0, 0.5))
        if np.any(np.abs(at_start) > 1e-9) or np.any(at_midpoint > (0.5 + 1e-6) * at_end + 1e-9):
            raise ValueError("A custom metric must be 0 where c = f, and convex in c. This one is not.")
        return values

    return Distance(compute_checked_value, distance.gradient, distance.name)
