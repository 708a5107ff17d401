"""Risk-coverage curves for selective classification, and decision curves."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import NotionName, resolve_notion
from calibrant._inference.result import format_percentage_points
from calibrant._kernels.logistic import sigmoid
from calibrant._plotting.style import COLORS, GRAY, add_legend, create_axes, format_axes, format_percent_tick
from calibrant._summary.bins import aggregate_by_edges, aggregate_by_score
from calibrant._utils.arrays import Array, ArrayLike, round_to_bits, to_host

if TYPE_CHECKING:
    import polars as pl
    from matplotlib.axes import Axes

DEFAULT_THRESHOLDS = np.arange(1, 100) / 100

_MAX_PLOT_POINTS = 2000


@dataclass(frozen=True, eq=False)
class RiskCoverage:
    """The result of `risk_coverage`: the error rate among the samples whose confidence reaches each threshold.

    Attributes:
        area: The area under the curve (AURC), averaged over the orders of tied samples. Lower is better.
        best_area: The area if every error had a lower confidence than every correct prediction.
        thresholds: The distinct confidences in decreasing order. The other arrays have the same shape.
        coverage: The fraction of the samples whose confidence reaches the threshold.
        risk: The observed error rate among those samples.
        stated_risk: The error rate that their confidences predict.
    """

    area: float
    best_area: float
    thresholds: Array = field(repr=False)
    coverage: Array = field(repr=False)
    risk: Array = field(repr=False)
    stated_risk: Array = field(repr=False)

    def to_frame(self) -> "pl.DataFrame":
        """Return the curve as a Polars data frame, with a row per threshold."""
        import polars as pl

        names = ["threshold", "coverage", "risk", "stated_risk"]
        return pl.DataFrame([self.thresholds, self.coverage, self.risk, self.stated_risk], names, orient="col")

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Plot the observed and the predicted risk against coverage on `ax`, or on new axes, and return the axes."""
        ax = ax or create_axes((5.6, 3.8))
        indices = np.searchsorted(self.coverage, np.linspace(0, 1, _MAX_PLOT_POINTS))
        indices = np.unique(indices.clip(max=len(self.risk) - 1))
        x, marker = self.coverage[indices], "o" if len(indices) <= 30 else ""
        (observed,) = ax.plot(x, self.risk[indices], color=COLORS[0], linewidth=2, marker=marker, clip_on=False)
        (predicted,) = ax.plot(x, self.stated_risk[indices], color=GRAY, linestyle="--")
        ax.set(xlim=(0, 1), ylim=(0, None))
        ax.xaxis.set_major_formatter(format_percent_tick)
        ax.yaxis.set_major_formatter(format_percent_tick)
        add_legend(ax, [(observed, f"Seen (area {self.area:.3g})"), (predicted, "Stated")], "upper left")
        format_axes(ax, "Rows answered, surest first", "Mistakes among them")
        return ax

    def __str__(self) -> str:
        text = f"Mistakes are {format_percentage_points(self.risk[-1])}% of all rows"
        if (median := int(np.searchsorted(self.coverage, 0.5))) < len(self.risk) - 1:
            risk = format_percentage_points(self.risk[median])
            text += f", and {risk}% among the surest {self.coverage[median]:.0%}"
        return f"{text}. The area is {self.area:.3g}, where a perfect ranking would give {self.best_area:.3g}."


def _compute_aurc(counts: Array, errors: Array) -> float:
    """Return the mean over k of the error rate among the k most confident samples.

    Args:
        counts: The number of samples in each block of tied confidences, in decreasing order of confidence.
        errors: The number of errors in each block. They accrue linearly within it, so its sum over k is a constant plus
            a multiple of a harmonic sum, which is a difference of digamma values.
    """
    from scipy.special import digamma

    edges = np.append(0, np.cumsum(counts))
    error_rates, earlier_errors = errors / np.maximum(counts, 1e-300), np.cumsum(errors) - errors
    harmonic_sums = np.diff(digamma(edges + 1))
    return float((errors.sum() + (earlier_errors - error_rates * edges[:-1]) @ harmonic_sums) / edges[-1])


@add_row_options
def risk_coverage(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName = "top-label", **options: Unpack[RowOptions]
) -> RiskCoverage:
    """Compute the risk-coverage curve of a classifier that may abstain (El-Yaniv and Wiener, 2010).

    Args:
        probs: Predictions, of shape (n_samples,) or (n_samples, n_classes).
        y: Labels, of shape (n_samples,), or other outcomes such as `Counts`.
        notion: "top-label" predicts the most probable class. Pass "full" if `probs` are already confidences and `y`
            indicates the correct predictions.

    Returns:
        The curve and its area.

    Examples:
        >>> import calibrant as cb
        >>> cb.risk_coverage([0.99, 0.05, 0.8, 0.4], [1, 0, 0, 0]).risk.round(2)
        array([0.  , 0.  , 0.33, 0.25])
    """
    data = validate_inputs(probs, y, options, notion, purpose="average")
    binary_data = resolve_notion(notion, data, fits_model=False).reduce_to_single(data, "risk_coverage")
    scores, weights, correct_weights = (values[::-1] for values in aggregate_by_score(binary_data))
    scale = binary_data.sampling.n_observations / weights.sum()
    counts, errors = weights * scale, np.maximum(weights - correct_weights, 0) * scale
    n_covered, n_errors = np.cumsum(counts), errors.sum()
    confidences = sigmoid(scores) if binary_data.logits else scores
    return RiskCoverage(
        area=_compute_aurc(counts, errors),
        best_area=_compute_aurc(np.array([n_covered[-1] - n_errors, n_errors]), np.array([0, n_errors])),
        thresholds=scores,
        coverage=n_covered / n_covered[-1],
        risk=np.cumsum(errors) / n_covered,
        stated_risk=np.cumsum(counts * (1 - confidences)) / n_covered,
    )


def compute_net_benefit(binary_data: CalibrationData, thresholds: Array) -> dict[str, Array]:
    """Return the columns of `net_benefit` for increasing `thresholds`."""
    bins = aggregate_by_edges(binary_data, np.append(0, round_to_bits(thresholds, binary_data.precision_bits)))
    # Fractions of all samples at or above each edge. The first edge is 0, which selects every sample.
    selected = np.cumsum(bins.weight[::-1])[::-1] / bins.weight.sum()
    true_positives = np.cumsum(bins.events[::-1])[::-1] / bins.weight.sum()
    prevalence, odds = true_positives[0], thresholds / (1 - thresholds)
    benefit = true_positives[1:] - (selected - true_positives)[1:] * odds
    return {"threshold": thresholds, "model": benefit, "treat_all": prevalence - (1 - prevalence) * odds}


@add_row_options
def net_benefit(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    thresholds: ArrayLike | float | None = None,
    notion: NotionName = "full",
    **options: Unpack[RowOptions],
) -> "pl.DataFrame":
    """Compute a decision curve (Vickers and Elkin, 2006): the net benefit (TP - FP t / (1 - t)) / n at thresholds t.

    Args:
        probs: Predictions, of shape (n_samples,) or (n_samples, n_classes).
        y: Labels, of shape (n_samples,), or other outcomes such as `Counts`.
        thresholds: Probabilities strictly between 0 and 1; by default 0.01, 0.02, ..., 0.99.
        notion: Must be "top-label" for more than two classes.

    Returns:
        A Polars data frame with the columns "threshold", "model" (acting where the probability is at least the
        threshold) and "treat_all" (acting on every sample).

    Examples:
        >>> import calibrant as cb
        >>> cb.net_benefit([0.1, 0.2, 0.6, 0.9], [0, 0, 1, 1], thresholds=[0.2]).row(0, named=True)
        {'threshold': 0.2, 'model': 0.4375, 'treat_all': 0.375}
    """
    import polars as pl

    cutoffs = DEFAULT_THRESHOLDS if thresholds is None else np.unique(to_host(thresholds, "thresholds").astype(float))
    if not np.all((cutoffs > 0) & (cutoffs < 1)):
        raise ValueError("thresholds must lie strictly between 0 and 1.")
    data = validate_inputs(probs, y, options, notion, purpose="average")
    binary_data = resolve_notion(notion, data).reduce_to_single(data, "net_benefit")
    return pl.DataFrame(compute_net_benefit(binary_data, cutoffs))
