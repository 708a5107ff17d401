"""Calibration of each grade of a rating scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.censored import add_censoring_strata
from calibrant._data.columns import check_alignment, factorize
from calibrant._data.notions import NotionName, resolve_notion
from calibrant._data.outcomes import get_outcome_columns
from calibrant._data.validation import align_column
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import estimate_cluster_design_effect
from calibrant._summary.trials import BinomialCounts, count_trials
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Grade:
    """The calibration of one rating grade. Counts are unweighted; rates account for weights and censoring.

    Attributes:
        grade: Name of the grade.
        n: Number of observations.
        events: Number of observed events.
        stated: Mean predicted probability.
        observed: Observed event rate.
        low: Lower bound of the Wilson interval for the event rate.
        high: Upper bound of that interval.
        pvalue: The p-value of the one-sided Jeffreys test, without a multiple-testing correction. It is small if the
            predicted probability is too low.
    """

    grade: Label
    n: int
    events: int
    stated: float
    observed: float
    low: float
    high: float
    pvalue: float


def count_by_grade(binary_data: CalibrationData, grade_codes: Array) -> Array:
    """Return the unweighted numbers of observations and of events, shape (2, n_grades)."""
    return np.stack([np.bincount(grade_codes, counts) for counts in binary_data.count_observed()])


def build_grades(
    stats: BinStatistics,
    trials: BinomialCounts,
    counts: Array,
    names: Sequence[Label],
    design_effect: float,
    level: float,
) -> list[Grade]:
    """Return the grades in order of predicted probability.

    Args:
        stats: Weighted sums for each grade, shape (n_grades,).
        trials: Equivalent binomial counts, shape (n_grades,).
        counts: The result of `count_by_grade`.
    """
    from scipy.special import betainc

    predicted, observed = stats.mean_prediction, stats.event_rate
    n_trials = trials.n_trials / design_effect
    pvalues = betainc(n_trials * trials.event_rate + 0.5, n_trials * (1 - trials.event_rate) + 0.5, trials.probs)
    pvalues = np.where(observed + predicted > 0, pvalues, 1)  # No events do not contradict a prediction of 0.
    rates = np.column_stack([predicted, observed, *trials.compute_interval(design_effect, level), pvalues]).tolist()
    sizes = np.rint(counts.T).astype(int).tolist()
    return [Grade(names[index], *sizes[index], *rates[index]) for index in np.argsort(predicted, kind="stable")]


@add_row_options
def grade_table(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    grades: ArrayLike | None = None,
    notion: NotionName = "full",
    confidence_level: float = 0.95,
    **options: Unpack[RowOptions],
) -> "pl.DataFrame":
    """Test the predicted probability of each grade of a rating scale.

    With D events in N observations, the p-value is the CDF of Beta(D + 1/2, N - D + 1/2) at the predicted probability.

    Args:
        probs: Predicted probabilities, shape (n_samples,); with `notion="top-label"`, also (n_samples, n_classes).
        y: Observed outcomes, shape (n_samples,).
        grades: Grade of each sample. By default each distinct prediction is a grade, numbered from 1.
        notion: "full" for the positive class, or "top-label" for the confidence in the predicted class.
        confidence_level: Coverage of each grade's interval.

    Returns:
        A Polars table with one row per grade, in order of predicted probability. `Grade` defines the columns.

    Examples:
        >>> import calibrant as cb
        >>> table = cb.grade_table([0.01, 0.05], cb.Counts([9, 20], [300, 400]), grades=["A", "B"])
        >>> table["events"].to_list(), table["pvalue"].round(3).to_list()
        ([9, 20], [0.002, 0.486])
    """
    import polars as pl

    check_alignment(probs, *get_outcome_columns(y), grades)
    data = validate_inputs(probs, add_censoring_strata(y, grades), options, notion)
    level = limits.check_confidence_level(confidence_level)
    binary_data = resolve_notion(notion, data).reduce_to_single(data, "grade_table")
    names, codes = factorize(binary_data.probs if grades is None else align_column(grades, "grades", data), "grade")
    limits.check_limit(len(names), limits.MAX_GROUPS, "grades", "Pass each row's grade as grades=.")
    if grades is None:
        names = list(range(1, len(names) + 1))
    stats, trials = count_trials(binary_data, codes, len(names))
    counts = count_by_grade(binary_data, codes)
    results = build_grades(stats, trials, counts, names, estimate_cluster_design_effect(binary_data), level)
    return pl.DataFrame([vars(grade) for grade in results], strict=False)
