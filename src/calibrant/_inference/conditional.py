"""The calibration error conditional on features x: the mean distance from the prediction f to E[y | f, x]."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.distances import Distance, compute_vece_terms
from calibrant._data.notions import NOTION_NAMES, Notion, NotionName
from calibrant._inference.binary_test import compute_min_pvalue
from calibrant._inference.estimate import Estimate, estimate_mean
from calibrant._inference.intervals import REFERENCE_LEVEL, compute_label_distances, is_significant
from calibrant._inference.result import CalibrationError, format_percentage_points
from calibrant._inference.segment_rules import RuleFamily
from calibrant._inference.segment_search import RuleSearch
from calibrant._utils import limits
from calibrant._utils.arrays import Array, Label, gather_blocks
from calibrant._utils.threads import set_serial_blas

_MAX_SEARCHED_CLASSES = 12  # those with the largest total predicted probability
_MARGINAL_ALPHA_FRACTION = 0.15  # of the significance level, for the test without features; the search gets the rest


class SearchTarget(NamedTuple):
    """A binary problem in which segments are searched."""

    data: CalibrationData
    label: Label | None  # the class of a one-vs-rest problem
    subject: str  # the problem's name in a segment's description; empty for the positive class of binary data


class OutOfFoldPredictions(NamedTuple):
    """Data with its out-of-fold probabilities, both in the shape of `data.scores`."""

    data: CalibrationData
    base_probs: Array  # from the calibrator without features
    conditional_probs: Array  # from the calibrator with features


@dataclass(frozen=True)
class FeatureError(CalibrationError):
    """The calibration error conditional on the features, which is at least the error without them.

    `estimate` is biased low, because it includes only the error that the learners detect. `high` needs no smoothness
    assumption and is usually far higher: it is the error if the features determined every outcome.

    Attributes:
        plain: The calibration error without features.
        needs_features: The error that remains after calibration without features. It can exceed `estimate` if that
            calibration spreads one segment's error over all samples.
        features_pvalue: The p-value of the search over the features. `pvalue` combines it with `plain.pvalue`.
    """

    plain: CalibrationError = field(kw_only=True, repr=False)
    needs_features: float = field(kw_only=True)
    features_pvalue: float = field(kw_only=True)

    def to_dict(self) -> dict[str, float | str | None]:
        """Return the public fields other than `per_class`, with `plain` reduced to its estimate."""
        return super().to_dict() | {"plain": self.plain.estimate}

    @property
    def plain_fixes(self) -> float:
        """The part of `estimate` that calibration without features removes."""
        return max(self.estimate - self.needs_features, 0.0)

    def __str__(self) -> str:
        if not self.needs_features:
            if is_significant(self.features_pvalue, self.confidence_level):
                return f"{self.plain} The features show a further error, but too few rows to measure it."
            return f"{self.plain} The features show no error beyond that." if self.enough_rows else str(self.plain)
        values = self.estimate, self.low, self.plain_fixes, self.needs_features
        if self.metric == "l1":
            total, low, removable, remaining = (format_percentage_points(value, self.estimate) for value in values)
            description = f"probabilities are off by {total} points on average"
        else:
            total, low, removable, remaining = (f"{value:.3g}" for value in values)
            description = f"the error ({self.metric}) is {total}"
        removable = removable if self.plain_fixes else "none"
        return (
            f"Given the features, {description} (at least {low}). A plain calibrator could fix "
            f"{removable} of that. It would leave {remaining}, which needs the features."
        )


def list_search_targets(data: CalibrationData, notion: NotionName) -> list[SearchTarget]:
    """Return the binary problems of `notion`. For "full" and k > 2, they are the top label and the largest classes."""
    limits.check_choice(notion, "notion", NOTION_NAMES)
    targets = [] if notion == "class-wise" else [SearchTarget(data.top_label, None, "the confidence")]
    if notion == "top-label":
        return targets
    if data.is_binary:
        return [SearchTarget(data, None, "")]
    class_totals = gather_blocks(lambda block: data.get_host_probs(block).sum(axis=0)[None], data.scores).sum(axis=0)
    for index in sorted(np.argsort(-class_totals)[:_MAX_SEARCHED_CLASSES].tolist()):
        label = data.class_names[index]
        targets.append(SearchTarget(data.select_class(index), label, f"class {label}"))
    return targets


@set_serial_blas()
def compute_search_pvalue(data: CalibrationData, notion: NotionName, level: float, seed: int) -> float:
    """Return the Bonferroni p-value of calibration given the features, from the target with the most evidence."""
    family, targets = RuleFamily.from_data(data), list_search_targets(data, notion)
    searches = (RuleSearch(family, target.data, target.data.probs, seed) for target in targets)
    best_search = max(searches, key=lambda search: search.log_bayes_factor)
    return min(1.0, len(targets) * best_search.compute_pvalue(compute_min_pvalue(level, len(targets))))


def _estimate_problem_mean(data: CalibrationData, terms: list[Array], level: float) -> Estimate:
    """Return the mean of `terms` over problems and samples. Each problem's terms have shape (n_samples,)."""
    return estimate_mean(data, lambda _: np.mean(terms, axis=0), level, adjust_rare=False)


def _estimate_vece(data: CalibrationData, notion: Notion, probs: Array, distance: Distance, level: float) -> Estimate:
    """Return unclipped V-ECE with its interval, for out-of-fold `probs` in the shape of `data.scores`."""
    if notion.is_per_class:
        terms = [compute_vece_terms(data.select_class(index), column, distance) for index, column in enumerate(probs.T)]
    else:
        terms = [compute_vece_terms(data, probs, distance)]
    return _estimate_problem_mean(data, terms, level)


def estimate_conditional_error(
    marginal: CalibrationError, search_pvalue: float, held_out: OutOfFoldPredictions, notion: Notion, distance: Distance
) -> FeatureError:
    """Return the calibration error conditional on the features.

    Args:
        marginal: The error without features.
        search_pvalue: The result of `compute_search_pvalue`.
        held_out: Its data are the notion's single problem or, for a per-class notion, the full vectors.
    """
    level, (data, base_probs, conditional_probs) = marginal.confidence_level, held_out
    vece = _estimate_vece(data, notion, conditional_probs, distance, level)
    pvalue = min(1.0, marginal.pvalue / _MARGINAL_ALPHA_FRACTION, search_pvalue / (1 - _MARGINAL_ALPHA_FRACTION))

    # The features matter if error remains after the base calibrator. Unless the search rejects too, that must hold at
    # the highest confidence level.
    search_rejects = is_significant(search_pvalue, REFERENCE_LEVEL)
    detection_level = REFERENCE_LEVEL if search_rejects else limits.MAX_CONFIDENCE_LEVEL
    remaining = _estimate_vece(data.replace_probs(base_probs), notion, conditional_probs, distance, detection_level)
    is_detected = remaining.low > 0

    estimate = max(marginal.estimate, vece.estimate) if is_detected else marginal.estimate
    if notion.is_per_class:
        label_distances = notion.map_problems(data, lambda problem: compute_label_distances(problem, distance))
    else:
        label_distances = [compute_label_distances(data, distance)]
    error = replace(
        marginal,
        estimate=estimate,
        low=min(max(marginal.low, vece.low, 0), estimate) if is_significant(pvalue, level) else 0.0,
        high=max(_estimate_problem_mean(data, label_distances, level).high, marginal.high, estimate),
        pvalue=pvalue,
        vece=max(vece.estimate, 0.0),
        _unclipped_vece=vece.estimate,
    )
    error = replace(error, ratio=None, ratio_low=None, ratio_high=None, per_class=None, _mean_prediction=None)
    if is_detected:
        error = replace(error, direction="mixed", enough_rows=True, rows_needed=None)
    needs_features = remaining.estimate if is_detected else 0.0
    return FeatureError(**vars(error), plain=marginal, needs_features=needs_features, features_pvalue=search_pvalue)
