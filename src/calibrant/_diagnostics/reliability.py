"""Reliability curves: the observed event rate as a function of the predicted probability."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Literal, NamedTuple, Unpack, get_args, overload

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import TOP_LABEL, Notion, NotionName, resolve_notion
from calibrant._inference.adapters import map_binary_posteriors
from calibrant._inference.intervals import compute_credible_band
from calibrant._kernels.logistic import logit, sigmoid
from calibrant._models.binary.bins import FineBins, compute_midranks
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._plotting.reliability import draw_curves, select_axis_scale
from calibrant._plotting.style import MAX_LEGEND_ENTRIES, add_legend, create_axes
from calibrant._summary.bins import (
    DEFAULT_N_BINS,
    BinStatistics,
    BinStrategy,
    compute_bin_edges,
    compute_isotonic_blocks,
)
from calibrant._summary.grid import GridStatistics
from calibrant._summary.summary import DataSummary, select_grid
from calibrant._summary.trials import BinomialCounts, count_bin_trials, pool_trials
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, ArrayLike, Label

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.axes import Axes

ReliabilityMethod = Literal["smooth", "binned", "isotonic"]

_MAX_DISCRETE_LEVELS = 21
# A smooth curve is evaluated on the union of a grid that is uniform in probability and one that is uniform in log-odds.
_N_LINEAR_POINTS = 101
_N_LOGIT_POINTS = 60
_MAX_CURVE_LOGIT = 16
_MIN_ADAPTIVE_BIN_SIZE = 30  # Minimum mean number of observations per bin.


class CurveColumns(NamedTuple):
    """The columns of a curve, each of shape (n_points,). `Reliability` documents them."""

    predicted: Array
    observed: Array
    low: Array
    high: Array
    share: Array


@dataclass(frozen=True, eq=False)
class Reliability:
    """One reliability curve. The arrays from `predicted` to `share` have shape (n_points,).

    Attributes:
        method: "smooth", "levels", "binned" or "isotonic".
        predicted: Predicted probabilities, in increasing order.
        observed: Estimated true probability at each point.
        low: Lower bound of the pointwise interval; NaN for "isotonic".
        high: Upper bound of the pointwise interval; NaN for "isotonic".
        share: Fraction of the samples that each point represents.
        top_label: Whether the probability is the confidence in the predicted class.
        scores: Predicted probabilities of the non-empty bins of a fine histogram.
        density: Fraction of the samples at each of `scores`.
    """

    method: str
    predicted: Array
    observed: Array
    low: Array
    high: Array
    share: Array
    top_label: bool
    scores: Array
    density: Array

    def to_dict(self) -> dict[str, str | list[float]]:
        """Return `method` and the columns of `to_frame`, as built-in Python values."""
        return {"method": self.method} | {name: getattr(self, name).tolist() for name in CurveColumns._fields}

    def to_frame(self) -> "pl.DataFrame":
        """Return a Polars table with the columns `predicted`, `observed`, `low`, `high` and `share`."""
        import polars as pl

        return pl.DataFrame({name: getattr(self, name) for name in CurveColumns._fields})

    def plot(self, ax: "Axes | None" = None, *, logit_axis: bool | None = None) -> "Axes":
        """Draw the curve and return the axes. See `plot_reliability` for the parameters."""
        return plot_reliability(self, ax, logit_axis=logit_axis)


class Reliabilities(dict[Label, Reliability]):
    """Reliability curves by model name or by class."""

    def to_frame(self) -> "pl.DataFrame":
        """Return all curves as one Polars table, with an additional `name` column."""
        import polars as pl

        frames = [curve.to_frame().select(pl.lit(str(name)).alias("name"), pl.all()) for name, curve in self.items()]
        return pl.concat(frames)

    def plot(self, ax: "Axes | None" = None, *, logit_axis: bool | None = None) -> "Axes":
        """Draw all curves in one diagram and return the axes. See `plot_reliability` for the parameters."""
        return plot_reliability(self, ax, logit_axis=logit_axis)


def plot_reliability[Name: Label](
    curves: Reliability | Mapping[Name, Reliability], ax: "Axes | None" = None, *, logit_axis: bool | None = None
) -> "Axes":
    """Draw a reliability diagram with a histogram of the predictions. The axis limits adapt to the predictions.

    Args:
        curves: One curve, or several by name.
        ax: Axes to draw on; by default those of a new figure. The curves are added to any diagram already there.
        logit_axis: Whether to use a logit scale, which resolves probabilities near 0 and 1. By default it is used for
            rare events.

    Returns:
        The axes of the diagram.

    Examples:
        >>> import calibrant as cb
        >>> from matplotlib.figure import Figure
        >>> curve = cb.reliability([0.2, 0.4, 0.9], [0, 1, 1])
        >>> cb.plot_reliability({"mine": curve}, Figure().subplots()).get_xlabel()
        'Predicted probability'
    """
    curve_list = list(curves.values()) if isinstance(curves, Mapping) else [curves]
    ax = create_axes((5.4, 5.8)) if ax is None else ax
    handles = draw_curves(ax, curve_list, select_axis_scale(ax, curve_list, logit_axis))
    if isinstance(curves, Mapping) and len(curves) <= MAX_LEGEND_ENTRIES:
        add_legend(ax, list(zip(handles, curves, strict=True)), "upper left", 1 + len(curves) // 8, anchor=(0, 0.94))
    return ax


def _build_reliability(method: str, columns: CurveColumns, fine_bins: FineBins, notion: Notion) -> Reliability:
    return Reliability(method, *columns, notion == TOP_LABEL, fine_bins.probs, fine_bins.stats.weight_fraction)


def compute_bin_frequencies(
    stats: BinStatistics, trials: BinomialCounts, design_effect: float, level: float
) -> CurveColumns:
    """Return the event rate of each non-empty bin, with its confidence interval."""
    with np.errstate(divide="ignore", invalid="ignore"):  # Empty bins divide by zero.
        low, high = trials.compute_interval(design_effect, level)
    rate = stats.event_rate
    columns = stats.mean_prediction, rate, np.minimum(low, rate), np.maximum(high, rate), stats.weight_fraction
    return CurveColumns(*(column[stats.weight > 0] for column in columns))


def pool_frequencies(posterior: BinaryPosterior, starts: Array, level: float) -> CurveColumns:
    """Merge the posterior's fine bins into runs that begin at the indices `starts`, and return their event rates."""
    stats = posterior.fine_bins.stats
    return compute_bin_frequencies(stats.merge_bins(starts), pool_trials(stats, starts), posterior.design_effect, level)


def compute_adaptive_bins(posterior: BinaryPosterior, max_bins: int, level: float) -> CurveColumns:
    """Return the event rates in bins that compromise between equal size, equal information and equal width."""
    weights, probs = posterior.fine_bins.stats.weight, posterior.fine_bins.probs
    information = weights * (probs * (1 - probs) + 1e-12)
    rank_sum = compute_midranks(weights) + compute_midranks(information) + (probs - probs[0]) / (np.ptp(probs) + TINY)
    n_bins = int(np.clip(posterior.n_observations // _MIN_ADAPTIVE_BIN_SIZE, 1, max_bins))
    bin_indices = np.arange(len(probs)) if len(probs) <= n_bins else (rank_sum * n_bins / 3).astype(int)
    return pool_frequencies(posterior, np.flatnonzero(np.diff(bin_indices, prepend=-1)), level)


def compute_smooth_curve(posterior: BinaryPosterior, notion: Notion, level: float) -> Reliability:
    """Return the posterior mean and credible band or, for few distinct predictions, the event rate at each."""
    fine_bins, probs = posterior.fine_bins, posterior.fine_bins.probs
    if len(probs) <= _MAX_DISCRETE_LEVELS:
        columns = pool_frequencies(posterior, np.arange(len(probs)), level)
        return _build_reliability("levels", columns, fine_bins, notion)
    min_logit, max_logit = logit(probs[[0, -1]]).clip(-_MAX_CURVE_LOGIT, _MAX_CURVE_LOGIT)
    logit_grid = np.linspace(min_logit, max_logit, _N_LOGIT_POINTS + 2)[1:-1]
    grid = np.union1d(np.linspace(probs[0], probs[-1], _N_LINEAR_POINTS), sigmoid(logit_grid))
    predict_on_grid = partial(posterior.predict_at, grid, fine_bins.grid.to_position(logit(grid)))
    mean = predict_on_grid(posterior.offset_draws).mean(axis=0)
    low, high = compute_credible_band(posterior, predict_on_grid, level)
    nearest_points = np.searchsorted((grid[1:] + grid[:-1]) / 2, probs)
    fractions = np.bincount(nearest_points, fine_bins.stats.weight_fraction, len(grid))
    columns = CurveColumns(grid, mean, np.minimum(low, mean), np.maximum(high, mean), fractions)
    return _build_reliability("smooth", columns, fine_bins, notion)


def _compute_isotonic_curve(binary_data: CalibrationData) -> CurveColumns:
    """Return the isotonic regression as a step function, with a point at both ends of each block."""
    blocks = compute_isotonic_blocks(binary_data)
    scores = np.column_stack([blocks.min_score, blocks.max_score]).ravel()
    probs = sigmoid(scores) if binary_data.logits else scores
    no_bound = np.full(len(scores), np.nan)
    fractions = blocks.weight.repeat(2) / blocks.weight.sum() / 2
    return CurveColumns(probs, blocks.event_rate.repeat(2), no_bound, no_bound, fractions)


def _collect_curves(curves: list[Reliability], summary: DataSummary, notion: Notion) -> Reliability | Reliabilities:
    return Reliabilities(zip(summary.schema.class_names, curves, strict=True)) if notion.is_per_class else curves[0]


def compute_smooth_curves(summary: DataSummary, notion: Notion, level: float) -> Reliability | Reliabilities:
    """Return the smooth curve of `notion`, or one for each class if it is a per-class notion."""
    curves = map_binary_posteriors(summary, notion, partial(compute_smooth_curve, notion=notion, level=level))
    return _collect_curves(curves, summary, notion)


class _ReliabilityOptions(RowOptions, total=False):
    method: ReliabilityMethod
    bins: int
    strategy: BinStrategy
    confidence_level: float
    seed: int


@overload
def reliability[Name: Label](
    probs: Mapping[Name, ArrayLike],
    y: OutcomesLike,
    *,
    notion: NotionName | None = ...,
    **options: Unpack[_ReliabilityOptions],
) -> Reliabilities: ...
@overload
def reliability(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    notion: Literal["full", "top-label"] | None = ...,
    **options: Unpack[_ReliabilityOptions],
) -> Reliability: ...
@overload
def reliability(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName, **options: Unpack[_ReliabilityOptions]
) -> Reliability | Reliabilities: ...
@add_row_options
def reliability[Name: Label](
    probs: ArrayLike | Mapping[Name, ArrayLike],
    y: OutcomesLike,
    *,
    method: ReliabilityMethod = "smooth",
    bins: int = DEFAULT_N_BINS,
    strategy: BinStrategy = "uniform",
    notion: NotionName | None = None,
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Reliability | Reliabilities:
    """Estimate the true probability as a function of the predicted probability.

    Args:
        probs: Predictions of shape (n_samples,) or (n_samples, n_classes), or a dict of them by model name.
        y: Observed outcomes, shape (n_samples,).
        method: "smooth" for the posterior mean and credible band of Calibrant's model, "binned" or "isotonic". If
            there are few distinct predictions, "smooth" gives the event rate at each of them.
        bins: Number of bins for "binned", as in `ece`.
        strategy: Binning strategy for "binned", as in `ece`.
        notion: By default the positive class for binary input, and "top-label" for more than two classes.
        confidence_level: Pointwise coverage of the intervals.
        seed: Seed for the posterior draws.

    Returns:
        A `Reliability`, or `Reliabilities` for several models or a per-class notion. Both have `plot` and `to_frame`.

    Examples:
        >>> import calibrant as cb
        >>> curve = cb.reliability([0.2] * 4 + [0.9] * 4, [1, 0, 0, 0, 1, 1, 1, 0])
        >>> curve.predicted, curve.observed
        (array([0.2, 0.9]), array([0.25, 0.75]))
    """
    limits.check_choice(method, "method", get_args(ReliabilityMethod))
    level = limits.check_confidence_level(confidence_level)

    def compute_model_curves(model_probs: ArrayLike) -> Reliability | Reliabilities:
        data = validate_inputs(model_probs, y, options, notion)
        summary = DataSummary.from_data(data, seed)
        resolved_notion = resolve_notion(notion, data).require_binary("reliability")
        if method == "smooth":
            return compute_smooth_curves(summary, resolved_notion, level)

        def compute_empirical_curve(binary_data: CalibrationData) -> Reliability:
            grid_stats = GridStatistics.from_data(binary_data, select_grid(resolved_notion, data.n_classes))
            if method == "isotonic":
                columns = _compute_isotonic_curve(binary_data)
            else:
                stats, trials = count_bin_trials(binary_data, compute_bin_edges(binary_data, bins, strategy))
                columns = compute_bin_frequencies(stats, trials, grid_stats.design_effect, level)
            return _build_reliability(method, columns, FineBins.from_grid(grid_stats), resolved_notion)

        return _collect_curves(resolved_notion.map_problems(data, compute_empirical_curve), summary, resolved_notion)

    if not isinstance(probs, Mapping):
        return compute_model_curves(probs)
    curves = Reliabilities()
    for name, model_probs in probs.items():
        result = compute_model_curves(model_probs)
        if isinstance(result, Reliabilities):
            curves.update({f"{name}: {class_name}": curve for class_name, curve in result.items()})
        else:
            curves[name] = result
    return curves
