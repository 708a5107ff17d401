"""The result of `calibration_error`: its fields, its severity, sample size planning, and its text."""

import math
from bisect import bisect_right
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from calibrant._data.notions import NotionName
from calibrant._inference.estimate import Estimate
from calibrant._inference.intervals import is_significant
from calibrant._utils.arrays import Label
from calibrant._utils.text import get_repr_fields

Direction = Literal["over-confident", "under-confident", "too high", "too low", "mixed"]

# Severity thresholds of the absolute and the relative error. Data that cannot exclude a severe error are insufficient.
SEVERE_ERROR, SEVERE_RATIO = 0.05, 2.0
_SLIGHT_ERROR, _SLIGHT_RATIO = 0.02, 1.25

MIN_EFFECTIVE_SAMPLES = 30  # with fewer samples, or fewer of the rarer outcome, the prior determines the upper bound
MIN_CLUSTERS = 10  # with fewer, the number of clusters determines an interval's width, and their size hardly matters
_TARGET_MINORITY_COUNT = 100  # the conventional minimum for a validation study (Vergouwe et al., 2005)
_CONVERGENCE_EXPONENT = 0.4  # the estimation error of a smooth curve is proportional to n**-0.4
_TARGET_LIMIT_FRACTION = 0.8  # planning aims a bound at this fraction of its limit, so that most data sets meet it

_METRIC_DESCRIPTIONS = {
    "brier": "The squared calibration error",
    "kl": "The KL calibration error",
    "over": "Over-confidence",
    "under": "Under-confidence",
    "custom": "The calibration error",
}
_NOTION_SUBJECTS = {
    "top-label": "Confidence in the predicted class is",
    "class-wise": "Each class's probability is",
    "multi-label": "Each label's probability is",
}
_NOTION_QUALIFIERS = {"top-label": " in the confidence alone", "class-wise": " in each class's probability alone"}


@dataclass(frozen=True)
class CalibrationError:
    """The mean distance between predicted and true probabilities, with its interval and a hypothesis test.

    `str()` gives a summary in one or two sentences.

    Attributes:
        estimate: The point estimate of the error.
        low: The lower confidence bound. It is 0 unless the test rejects.
        high: The upper confidence bound. It assumes that the true probability is a fairly smooth function of the
            prediction.
        vece: The variational estimate, which needs no such assumption and is a lower bound in expectation.
        pvalue: The p-value of the null hypothesis of perfect calibration.
        metric: The name of the distance.
        notion: The notion of calibration.
        confidence_level: The level of the interval and the test.
        n: The number of observations.
        n_classes: The number of classes.
        effective_n: The equivalent number of independent samples, after weights, clusters and subsampling.
        direction: The dominant kind of error: "over-confident", "under-confident", "too high", "too low" or "mixed".
        enough_rows: False if the data show neither an error, nor that the error is below both 5 percentage points
            and a factor of 2.
        rows_needed: If `enough_rows` is False, the approximate sample size that would suffice. It is None if more
            samples would not help.
        ratio: For a binary problem, the factor by which the rarer outcome's probability is wrong: 10 if risks are
            10 times too low or too high.
        ratio_low: The lower confidence bound of `ratio`.
        ratio_high: The upper confidence bound of `ratio`.
        per_class: For the class-wise and multi-label notions, the result of each class.
    """

    estimate: float
    low: float
    high: float
    vece: float
    pvalue: float
    metric: str
    notion: NotionName
    confidence_level: float
    n: int
    n_classes: int
    effective_n: float
    direction: Direction
    enough_rows: bool
    rows_needed: int | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    per_class: dict[Label, CalibrationError] | None = field(default=None, repr=False)
    _few_clusters: bool = field(default=False, repr=False)
    _mean_prediction: float | None = field(default=None, repr=False)  # only for a binary problem
    _unclipped_vece: float = field(default=0.0, repr=False)  # a mean over classes is clipped after averaging

    @property
    def significant(self) -> bool:
        """Whether the test rejects perfect calibration at `confidence_level`."""
        return is_significant(self.pvalue, self.confidence_level)

    def to_dict(self) -> dict[str, float | str | None]:
        """Return the public fields other than `per_class`."""
        return get_repr_fields(self)

    def __str__(self) -> str:
        if self.significant:
            return _format_significant_error(self)
        upper_bound = _format_upper_bound(self)
        if self.enough_rows:
            qualifier = _NOTION_QUALIFIERS.get(self.notion, "")
            return f"No sign of miscalibration. Any error{qualifier} is likely under {upper_bound}."
        sample_size = "1 row" if self.n == 1 else f"{self.n:,} rows"
        if self.effective_n < 0.9 * self.n:
            sample_size += f" (worth {self.effective_n:,.0f} independent ones)"
        minority_count = get_expected_minority_count(self)
        if self.notion != "top-label" and minority_count < MIN_EFFECTIVE_SAMPLES <= self.effective_n / 2:
            sample_size += f" and {minority_count:.2g} of the rarer outcome expected"
        sentence = f"Too few rows to tell: with {sample_size}, the error could be anything from 0 to {upper_bound}."
        return f"{sentence} {format_sample_size_hint(self, self.rows_needed)}".rstrip()


def has_few_clusters(error: CalibrationError) -> bool:
    return error._few_clusters


def get_expected_minority_count(error: CalibrationError) -> float:
    """Return the expected effective count of the rarer outcome, or infinity unless the problem is binary."""
    rate = error._mean_prediction
    return math.inf if rate is None else min(rate, 1 - rate) * error.effective_n


def _is_summed_over_classes(error: CalibrationError) -> bool:
    """Return whether the error is between full vectors, where L1 counts misplaced probability twice."""
    return error.notion == "full" and error.n_classes > 2


# Severity


class Severity(IntEnum):
    """The practical importance of an L1 error."""

    SLIGHT = 0
    MISCALIBRATED = 1
    SEVERE = 2


def _classify_absolute(error: CalibrationError, value: float) -> Severity:
    """Return the severity of `value`, which is the estimate of `error` or one of its bounds."""
    return Severity(bisect_right([_SLIGHT_ERROR, SEVERE_ERROR], value / 2 if _is_summed_over_classes(error) else value))


def _classify_relative(error: CalibrationError, ratio: float | None) -> Severity:
    """Return the severity of `ratio`. A top-label ratio is ignored, since a misclassification is no forecast event."""
    if ratio is None or error.notion == "top-label":
        return Severity.SLIGHT
    return Severity(bisect_right([_SLIGHT_RATIO, SEVERE_RATIO], ratio))


def classify_severity(error: CalibrationError) -> Severity:
    """Return the higher of an L1 error's absolute and relative severity. With few events, `ratio_low` is used."""
    ratio = error.ratio if get_expected_minority_count(error) >= MIN_EFFECTIVE_SAMPLES else error.ratio_low
    return max(_classify_absolute(error, error.estimate), _classify_relative(error, ratio))


# Sample size planning. A size factor is the required sample size divided by the current one.


def compute_bound_size_factor(high: float, limit: float) -> float:
    """Return the size factor that would take a calibrated model's upper bound from `high` to below `limit`."""
    return (high / (_TARGET_LIMIT_FRACTION * limit)) ** (1 / _CONVERGENCE_EXPONENT)


def compute_minority_size_factor(minority_count: float) -> float:
    """Return the size factor that gives enough of the rarer outcome to bound the ratio, or 1 if there are enough."""
    if minority_count >= MIN_EFFECTIVE_SAMPLES:
        return 1.0
    return _TARGET_MINORITY_COUNT / minority_count if minority_count else math.inf


def compute_decision_size_factor(interval: Estimate, limit: float) -> float:
    """Return the size factor at which `interval` would exclude `limit`, if its estimate stayed the same."""
    if interval.low == 0:  # no error has been detected, so the upper bound must fall below the limit
        return compute_bound_size_factor(interval.high, limit)
    if interval.estimate == limit:
        return math.inf
    margin = interval.high - interval.estimate if interval.estimate < limit else interval.estimate - interval.low
    return (margin / (_TARGET_LIMIT_FRACTION * abs(limit - interval.estimate))) ** 2


def round_sample_size(n_samples: float) -> int | None:
    """Round `n_samples` up to two significant digits, or return None if it is not finite."""
    if not math.isfinite(n_samples):
        return None
    unit = 10 ** max(0, math.floor(math.log10(n_samples)) - 1)
    return math.ceil(n_samples / unit) * unit


# Text


def format_percentage_points(value: float, scale: float | None = None) -> str:
    """Format a probability difference in percentage points, with enough decimals for `scale` (default: `value`)."""
    magnitude = abs(100 * (value if scale is None else scale))
    decimals = 4 - bisect_right([0.0095, 0.095, 0.95], magnitude) if magnitude else 1
    return f"{100 * value:.{decimals}f}"


def format_ratio(ratio: float) -> str:
    """Format a ratio with two decimals below 2, and otherwise with two significant digits."""
    if ratio == math.inf:
        return "infinity"
    if ratio < 9.95:
        return f"{ratio:.2f}" if ratio < 2 else f"{ratio:.1f}"
    return f"{float(f'{ratio:.2g}'):,.0f}"


def format_sample_size_hint(error: CalibrationError, n_samples: int | None) -> str:
    """Return a sentence on the data that would settle an inconclusive result, or an empty string."""
    if has_few_clusters(error):
        return "More clusters are needed, not more rows in these."
    return f"About {n_samples:,} rows would do." if n_samples else ""


def _format_error_unit(error: CalibrationError) -> str:
    return "points on average, summed over classes" if _is_summed_over_classes(error) else "points on average"


def _format_upper_bound(error: CalibrationError) -> str:
    """Format `error.high`, followed by `error.ratio_high` if that is more severe."""
    if error.metric != "l1":
        return f"{error.high:.3g} ({error.metric})"
    bound = f"{format_percentage_points(error.high)} {_format_error_unit(error)}"
    if error.ratio_high is None or _classify_relative(error, error.ratio_high) <= _classify_absolute(error, error.high):
        return bound
    factor = f"a factor of {format_ratio(error.ratio_high)}" if error.ratio_high < math.inf else "any factor"
    return f"{bound} ({factor})"


def _format_relative_error(error: CalibrationError) -> str | None:
    """Describe the ratio if it is more severe than the absolute error, or is a severe shift of small risks."""
    ratio, low, high, rate = error.ratio, error.ratio_low, error.ratio_high, error._mean_prediction
    if ratio is None or low is None or high is None or rate is None or ratio == math.inf:
        return None
    severity, is_shift = _classify_relative(error, ratio), error.direction in ("too low", "too high")
    is_severe_risk_shift = is_shift and rate < 0.5 and severity == Severity.SEVERE
    if severity <= _classify_absolute(error, error.estimate) and not is_severe_risk_shift:
        return None
    subject = "Probabilities of the other outcome" if rate > 0.5 else "Probabilities"
    interval = f"({format_ratio(low)} to {format_ratio(high)})"
    if not is_shift:
        return f"{subject} are off by a factor of {format_ratio(ratio)} {interval}"
    is_too_low = (error.direction == "too low") != (rate > 0.5)
    return f"{subject} are about {format_ratio(ratio)} times too {'low' if is_too_low else 'high'} {interval}"


def _format_significant_error(error: CalibrationError) -> str:
    suffix = "." if error.direction == "mixed" else f"; mostly {error.direction}."
    if error.metric != "l1":
        name = _METRIC_DESCRIPTIONS.get(error.metric, f"The {error.metric.capitalize()} calibration error")
        return f"{name} is {error.estimate:.3g} ({error.low:.3g} to {error.high:.3g}){suffix}"
    values = error.estimate, error.low, error.high
    estimate, low, high = (format_percentage_points(value, error.high) for value in values)
    absolute_text = f"off by {estimate} {_format_error_unit(error)} ({low} to {high})"
    if relative_text := _format_relative_error(error):
        return f"{relative_text}. They are {absolute_text}{'.' if error.direction.startswith('too') else suffix}"
    return f"{_NOTION_SUBJECTS.get(error.notion, 'Probabilities are')} {absolute_text}{suffix}"
