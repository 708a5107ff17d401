"""Paired comparison of several models on the same samples."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING, Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options
from calibrant._data.distances import Distance, Metric, compute_vece_terms, resolve_distance
from calibrant._data.notions import Notion, NotionName, resolve_notion
from calibrant._data.validation import validate_models
from calibrant._inference.error import estimate_summary_errors
from calibrant._inference.estimate import Estimate, estimate_mean
from calibrant._inference.result import CalibrationError
from calibrant._metrics.variational import compute_oof_probs
from calibrant._models.multiclass.design import get_max_dense_samples
from calibrant._statistics.intervals import compute_critical_z
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.losses import LOSS_FUNCTIONS, ScoreName, compute_sample_losses
from calibrant._summary.summary import DataSummary, select_grid
from calibrant._tuning import Comparisons
from calibrant._utils.arrays import TINY, Array, ArrayLike, Label
from calibrant._utils.text import join_with_and, to_printable
from calibrant._utils.threads import set_serial_blas

if TYPE_CHECKING:
    import polars as pl

COMPARISON_METRICS = {"calibration_error": "calibration error", "brier": "Brier score", "log_loss": "log loss"}


@dataclass(frozen=True)
class Difference(Estimate):
    """The second model's value of a measure minus the first's. A negative difference favors the second.

    Attributes:
        first: Name of the first model.
        second: Name of the second model.
        measure: "calibration_error", "brier" or "log_loss". Lower is better in each.
    """

    first: Label
    second: Label
    measure: str

    @property
    def better(self) -> Label | None:
        """The name of the significantly better model, or None if the interval includes 0."""
        if self.low > 0:
            return self.first
        return self.second if self.high < 0 else None


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        errors: Each model's calibration error, by name.
        differences: One `Difference` per measure and pair of models. Their intervals hold simultaneously.
    """

    errors: dict[Label, CalibrationError]
    differences: list[Difference]

    def to_frame(self) -> "pl.DataFrame":
        """Return the differences (`second` minus `first`) as a Polars table. `clear` marks the significant ones."""
        import polars as pl

        rows = []
        for diff in self.differences:
            is_clear = diff.better is not None
            rows.append((str(diff.first), str(diff.second), diff.measure, diff.estimate, diff.low, diff.high, is_clear))
        return pl.DataFrame(rows, ["first", "second", "measure", "difference", "low", "high", "clear"], orient="row")

    def findings(self) -> list[str]:
        """Return the significant differences as sentences. Within a measure, the model with most wins is first."""
        titles_by_result = defaultdict(list)
        for measure, title in COMPARISON_METRICS.items():
            losers_by_winner = defaultdict(list)
            for diff in self.differences:
                if diff.measure == measure and diff.better is not None:
                    losers_by_winner[diff.better].append(diff.second if diff.low > 0 else diff.first)
            for winner, losers in sorted(losers_by_winner.items(), key=lambda item: -len(item[1])):
                beats_all = len(losers) > 2 and len(losers) == len(self.errors) - 1
                titles_by_result[winner, "every other model" if beats_all else join_with_and(losers)].append(title)
        sentences = [
            f"{winner} has a lower {join_with_and(titles)} than {loser_names}."
            for (winner, loser_names), titles in titles_by_result.items()
        ]
        return sentences or ["No model is clearly better than another."]

    def __str__(self) -> str:
        lines = [f"{name}: {error}" for name, error in self.errors.items()] + self.findings()
        return "\n".join(map(to_printable, lines))


def _compute_vece_influence(data: CalibrationData, distance: Distance, notion: Notion, seed: int) -> Array:
    """Return the influence of each label on V-ECE, for a subsample that is the same for every model.

    The correlation of two models' influence values estimates that of their calibration error estimates.
    """

    def compute_influence(problem: CalibrationData) -> Array:
        recalibrated = compute_oof_probs(problem, None, N_FOLDS, seed, select_grid(notion, data.n_classes))
        terms = compute_vece_terms(problem, recalibrated, distance)
        influence = np.nan_to_num(terms - distance.value(problem.probs, recalibrated), posinf=0)
        return influence * np.sqrt(problem.sampling.freq_weights_or_ones)

    subsample = data.subsample(math.ceil(data.n_samples / get_max_dense_samples(data.n_classes)))
    influences = notion.map_problems(subsample, compute_influence)
    return np.mean([subsample.expand_masked(column, values, 0) for column, values in enumerate(influences)], axis=0)


def _estimate_error_difference(
    first: CalibrationError, second: CalibrationError, correlation: float, level: float
) -> tuple[float, float, float]:
    """Return `second` minus `first` and its bounds at `level`, by the MOVER method of Zou and Donner."""
    level_factor = compute_critical_z(level) / compute_critical_z(first.confidence_level)

    def combine_margins(left: float, right: float) -> float:
        return level_factor * max(left * left + right * right - 2 * correlation * left * right, 0) ** 0.5

    difference = second.estimate - first.estimate
    lower_margin = combine_margins(second.estimate - second.low, first.high - first.estimate)
    upper_margin = combine_margins(second.high - second.estimate, first.estimate - first.low)
    return difference, difference - lower_margin, difference + upper_margin


def _average_censoring_weights(first: CalibrationData, second: CalibrationData) -> CalibrationData:
    """Return `first` with the mean of both models' censoring weights.

    Censoring weights depend on a model's predictions, but a paired difference needs a single set of weights.
    """
    if not first.sampling.is_censored:
        return first
    names = "weights", "freq_weights", "dispersion"
    means = {name: (getattr(first.sampling, name) + getattr(second.sampling, name)) / 2 for name in names}
    return replace(first, sampling=replace(first.sampling, **means))


def _iter_score_differences(
    models: Mapping[Label, CalibrationData], score: ScoreName, level: float
) -> Iterator[Difference]:
    """Yield the difference in mean `score` for each pair of models."""
    observed_losses = {name: compute_sample_losses(data, score) for name, data in models.items()}

    def compute_differences(first: Label, second: Label, data: CalibrationData) -> Array:
        losses = observed_losses
        if data.labels is not models[first].labels:  # `estimate_mean` also evaluates counterfactual labels.
            relabeled = {name: replace(models[name], labels=data.labels) for name in (first, second)}
            losses = {name: compute_sample_losses(model, score) for name, model in relabeled.items()}
        return losses[second] - losses[first]

    for first, second in combinations(models, 2):
        data = _average_censoring_weights(models[first], models[second])
        mean = estimate_mean(data, partial(compute_differences, first, second), level)
        # One sample is enough to make the log loss infinite, so an infinite difference is not significant.
        low, high = (mean.low, mean.high) if np.isfinite(mean.estimate) else (-np.inf, np.inf)
        yield Difference(mean.estimate, low, high, first, second, score)


@set_serial_blas()
def compare_models(
    summaries: Mapping[Label, DataSummary],
    errors: dict[Label, CalibrationError],
    metric: Metric,
    notion: Notion,
    alpha: float,
) -> Comparison:
    """Compare all pairs of models in all measures, with a Bonferroni correction to family-wise error rate `alpha`."""
    pairs = list(combinations(summaries, 2))
    level = 1 - alpha / len(pairs) / len(COMPARISON_METRICS)
    distance = resolve_distance(metric, notion)
    influences = {
        name: _compute_vece_influence(summary.sample, distance, notion, summary.seed)
        for name, summary in summaries.items()
    }
    differences = []
    for first, second in pairs:
        norm_product = np.linalg.norm(influences[first]) * np.linalg.norm(influences[second])
        correlation = float(influences[first] @ influences[second] / (norm_product + TINY))
        # The uncertainty that comes from the prior does not cancel, so a positive correlation is shrunk.
        correlation = min(correlation, Comparisons.LABEL_VARIANCE_FRACTION * correlation)
        interval = _estimate_error_difference(errors[first], errors[second], correlation, level)
        differences.append(Difference(*interval, first, second, "calibration_error"))
    models = {name: summary.sample for name, summary in summaries.items()}
    for score in LOSS_FUNCTIONS:
        differences += _iter_score_differences(models, score, level)
    return Comparison(errors, differences)


@add_row_options
def compare[Name: Label](
    probs: Mapping[Name, ArrayLike],
    y: OutcomesLike,
    *,
    metric: Metric = "l1",
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Comparison:
    """Compare models on the same samples by calibration error, Brier score and log loss.

    Args:
        probs: The predictions of two or more models by name, each of shape (n_samples,) or (n_samples, n_classes).
        y: Observed outcomes, shape (n_samples,).
        metric: Distance that defines the calibration error, as in `calibration_error`.
        notion: Notion of calibration, as in `calibration_error`.
        confidence_level: Simultaneous coverage of the intervals of all differences.
        seed: Seed for the cross-validation folds and the posterior draws.

    Returns:
        Each model's calibration error, and the paired differences.

    Examples:
        >>> import calibrant as cb
        >>> cb.compare({"old": [0.9] * 1000, "new": [0.5] * 1000}, [0, 1] * 500).findings()[0]
        'new has a lower calibration error, Brier score and log loss than old.'
    """
    if not isinstance(probs, Mapping) or len(probs) < 2:
        raise ValueError('compare needs a dict of two or more models, such as {"old": a, "new": b}.')
    models = validate_models(probs, y, options, notion)
    summaries = {name: DataSummary.from_data(data, seed) for name, data in models.items()}
    resolved_notion = resolve_notion(notion, next(iter(summaries.values())))
    errors = {
        name: estimate_summary_errors(summary, [metric], resolved_notion, confidence_level)[0]
        for name, summary in summaries.items()
    }
    return compare_models(summaries, errors, metric, resolved_notion, 1 - confidence_level)
