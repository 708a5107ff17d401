"""`Censored`: right-censored outcomes for predictions of the risk of an event by a time horizon.

Each subject gets a weight for "no event" and a weight for "event", from pseudo-values or from inverse probability of
censoring weighting (IPCW). Within a stratum of predicted risk, the mean event weight is the Aalen-Johansen estimate.
The formulas are in docs/method.md, under "Censoring".
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Literal, get_args

import numpy as np

from calibrant._data.columns import RowError, factorize, raise_if_any, validate_column
from calibrant._data.outcomes import LabeledSamples, Outcomes, OutcomesLike, PredictionInput
from calibrant._data.scores import check_scores
from calibrant._statistics.sampling import IMPUTED_EVENT, NO_EVENT, OBSERVED_EVENT
from calibrant._tuning import Censoring
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, ArrayLike, split_by_code, to_host
from calibrant._utils.text import format_list

CensoringMethod = Literal["pseudo-values", "ipcw"]

_N_RISK_NEIGHBORS = 16  # Negative pseudo-values cancel among this many subjects, far fewer than a model bin holds.
_MIN_FREQ_WEIGHT = 1e-12  # No sample is dropped for a zero weight, so every model gets the same samples.
_MAX_FOLLOW_UP_RATIO = 150  # A larger ratio of median follow-up to horizon suggests mixed units, as days and years.


@dataclass(frozen=True, eq=False)
class _FollowUp:
    """The state of each subject at the horizon. All arrays have shape (n_subjects,)."""

    risk: Array  # The prediction, as a probability or a logit.
    time: Array
    is_censored: Array  # Censored before the horizon.
    has_event: Array  # Had the event of interest by the horizon.
    weights: Array


def _sum_subsequent(values: Array) -> Array:
    """Return `values[i + 1:].sum()` for each index i."""
    return np.append(np.cumsum(values[:0:-1])[::-1], 0)


class _Stratum:
    """The subjects at `indices`, with their Kaplan-Meier estimate G(t) of the probability of remaining uncensored.

    The arrays are sorted by time. At equal times, events precede censoring.

    Attributes:
        inverse_survival: 1 / G just after each subject's time, or 0 where G is 0.
        ipc_weights: `inverse_survival` for subjects with a known outcome, and 0 for censored ones.
        n_uncensored: The expected number of subjects at the horizon if only censoring removed them.
        event_rate: The estimated risk by the horizon.
        binomial_variance: The variance of the number of events without censoring.
    """

    def __init__(self, follow_up: _FollowUp, indices: Array) -> None:
        self.indices = indices = indices[np.lexsort([follow_up.is_censored[indices], follow_up.time[indices]])]
        self.risk = follow_up.risk[indices]
        self.is_censored, self.has_event = follow_up.is_censored[indices], follow_up.has_event[indices]
        self.weights = follow_up.weights[indices] / follow_up.weights[indices].mean()
        remaining_weight = _sum_subsequent(self.weights)
        survival = np.cumprod(np.where(self.is_censored, remaining_weight / (remaining_weight + self.weights), 1))
        self.inverse_survival = 1 / np.where(survival > 0, survival, np.inf)
        self.ipc_weights = self.inverse_survival * ~self.is_censored
        self.n_uncensored = float(survival[-1] * len(indices))
        self.event_rate = float(np.mean(self.weights * self.ipc_weights * self.has_event))
        self.binomial_variance = len(indices) * self.event_rate * (1 - self.event_rate)

    def compute_ipcw(self) -> tuple[Array, float]:
        """Return the IPCW label weights, shape (2, n_subjects), and the variance that censoring adds.

        The variance treats G as known, which is conservative.
        """
        excess_weights = self.weights * self.ipc_weights * (self.ipc_weights - 1)
        added_variance = excess_weights @ np.square(self.has_event - self.event_rate)
        return self.ipc_weights * np.stack([~self.has_event, self.has_event]), float(added_variance)

    def compute_pseudo_values(self) -> tuple[Array, float]:
        """Return the pseudo-value label weights, shape (2, n_subjects), and the variance that censoring adds.

        This is augmented IPCW, whose zero-mean augmentation removes most of the noise. A censored subject is credited
        with its conditional risk, and the same amount is subtracted from the subjects at risk at that time.
        """
        weights, previous_inverse = self.weights * self.ipc_weights, np.append(1, self.inverse_survival[:-1])
        # The probability of the event by the horizon, given survival beyond each subject's time.
        future_risk = _sum_subsequent(weights * self.has_event) / np.maximum(_sum_subsequent(weights), TINY)
        pseudo_values = np.where(self.is_censored, future_risk, self.has_event) * self.inverse_survival
        pseudo_values -= np.cumsum(future_risk * (self.inverse_survival - previous_inverse))
        greenwood_terms = self.weights * future_risk * (1 - future_risk) * previous_inverse * self.inverse_survival
        label_weights = _remove_negative_weights(np.stack([1 - pseudo_values, pseudo_values]), self.risk, self.weights)
        return label_weights, float(greenwood_terms @ self.is_censored)


def _remove_negative_weights(label_weights: Array, risk: Array, weights: Array) -> Array:
    """Clip `label_weights`, shape (2, n_subjects), at 0, and rescale them to preserve the totals at similar risks."""

    def sum_by_code(codes: Array, values: Array) -> Array:
        return np.stack([np.bincount(codes, label_values * weights) for label_values in values])

    bin_indices = np.searchsorted(np.unique(np.sort(risk)[::_N_RISK_NEIGHBORS]), risk, "right") - 1
    cumulative = sum_by_code(bin_indices, label_weights).cumsum(axis=1)
    # Adjacent bins are merged into blocks with non-negative totals. So a block can end only where both cumulative
    # sums are at their running maximum and do not exceed their final value.
    is_running_max = cumulative >= np.maximum.accumulate(cumulative.clip(0), axis=1)
    is_block_end = (is_running_max & (cumulative <= cumulative[:, -1:])).all(axis=0)
    block_indices, clipped = np.append(0, np.cumsum(is_block_end))[bin_indices], label_weights.clip(0)
    scales = sum_by_code(block_indices, label_weights).clip(0) / np.maximum(sum_by_code(block_indices, clipped), TINY)
    return clipped * scales[:, block_indices]


def _stratify_by_risk(follow_up: _FollowUp, indices: Array) -> list[_Stratum]:
    """Split the subjects at `indices` at quantiles of risk, without separating ties.

    A stratum with too few uncensored subjects is merged into the next one, or into the previous one if it is the last.
    """
    n_subjects, risk = len(indices), follow_up.risk[indices]
    n_strata = int(max(1, min(n_subjects // Censoring.MIN_STRATUM_SIZE, Censoring.STRATA_FACTOR * n_subjects**0.5)))
    edges = np.sort(risk)[np.arange(n_strata) * n_subjects // n_strata]
    strata: list[_Stratum] = []
    for members in split_by_code(np.searchsorted(edges, risk, "right")).values():
        carried_over = [strata.pop().indices] if strata and strata[-1].n_uncensored < Censoring.MIN_UNCENSORED else []
        strata.append(_Stratum(follow_up, np.concatenate([*carried_over, indices[members]])))
    while len(strata) > 1 and strata[-1].n_uncensored < Censoring.MIN_UNCENSORED:
        strata.append(_Stratum(follow_up, np.append(strata.pop().indices, strata.pop().indices)))
    return strata


def _estimate_dispersions(strata: list[_Stratum], added_variances: Array) -> Array:
    """Return the factor by which censoring inflates each stratum's variance, shrunk toward the pooled factor."""
    variances = np.array([stratum.binomial_variance for stratum in strata])
    if not (variances > 1e-9).any():  # With only one outcome the variances are 0, so use the fraction censored.
        return np.array([len(stratum.indices) / stratum.n_uncensored for stratum in strata])
    pooled_ratio, prior_variance = added_variances.sum() / variances.sum(), Censoring.POOLED_VARIANCE_WEIGHT
    return 1 + (added_variances + prior_variance * pooled_ratio) / (variances + prior_variance)


@dataclass(frozen=True, eq=False)
class Censored(Outcomes):
    """Right-censored outcomes for predictions of the risk of an event by a time horizon, to pass as `y`.

    The outcome of a subject who was censored before the horizon is estimated from the subjects with a similar
    predicted risk and longer follow-up. A competing event counts as no event. Censoring may depend on the predicted
    risk and on `by`, and must otherwise be independent of the outcome.

    Args:
        time: The time of each subject's event or last follow-up, shape (n_samples,).
        event: 0 for a censored subject; otherwise 1, or the integer code of the cause. Shape (n_samples,).
        horizon: The time to which the predictions refer, in the unit of `time`.
        cause: The code of the predicted event. Required if there are competing events.
        by: Groups with different censoring distributions, such as sites, shape (n_samples,). The `by` argument of a
            report or table is added automatically.
        method: "pseudo-values" estimates censoring within strata of risk. "ipcw" weights the subjects by a single
            Kaplan-Meier curve, as R's riskRegression does; it is noisier, and assumes that censoring is independent
            of the risk.

    Examples:
        >>> import calibrant as cb
        >>> outcomes = cb.Censored(time=[1, 2, 3, 6], event=[1, 0, 1, 0], horizon=5)
        >>> cb.clinical_panel([0.5] * 4, outcomes).observed_expected.estimate  # Kaplan-Meier gives 62.5%
        1.25
    """

    time: ArrayLike
    event: ArrayLike
    horizon: float
    _: KW_ONLY
    cause: int | None = None
    by: ArrayLike | None = None
    method: CensoringMethod = "pseudo-values"

    def __post_init__(self) -> None:
        limits.check_choice(self.method, "method", get_args(CensoringMethod))
        if not (isinstance(self.horizon, Real) and 0 < float(self.horizon) < math.inf):
            raise ValueError(f"horizon must be a positive number, in the unit of time; got {self.horizon!r}.")
        if self.cause is not None and not (isinstance(self.cause, Real) and self.cause >= 1 and self.cause % 1 == 0):
            raise ValueError(f"cause must be a positive integer, since 0 means censored; got {self.cause!r}.")

    @property
    def columns(self) -> tuple[object, ...]:
        return self.time, self.event, self.by

    def describe(self) -> str:
        """Return the note on censoring that reports and tables display."""
        cause = "the event" if self.cause is None else f"the event {self.cause}"
        return f"Each risk is of {cause} by the time {self.horizon:g}. Every figure allows for censoring."

    def within(self, groups: ArrayLike | None) -> Censored:
        """Return these outcomes with censoring estimated within each of `groups`, crossed with any `by`."""
        if groups is None or self.by is groups:
            return self
        if self.by is None:
            return replace(self, by=groups)
        pairs = zip(to_host(self.by).ravel().tolist(), to_host(groups).ravel().tolist(), strict=False)
        return replace(self, by=[str(old) if old == new else f"{old}, {new}" for old, new in pairs])

    def _resolve_cause(self, event: Array) -> int:
        """Return the code of the event of interest, or raise ValueError if the codes in `event` are ambiguous."""
        codes = np.unique(event).astype(int).tolist()
        if codes == [1, 2]:
            raise ValueError(
                "The events are all 1 or 2. If 1 means censored, as it may in R, subtract 1, "
                "or on the command line pass --positive 2. "
                "If no row is censored, give binary labels of whether the event occurred by the horizon."
            )
        causes = [code for code in codes if code]
        if self.cause is None and causes not in ([], [1]):
            reason, hint = f"The events have the codes {format_list(codes, 8)}, such as", "Name the predicted one"
            raise RowError(reason, int(event.argmax()), f"{hint} with cause=.", f"{hint} with --cause.")
        if self.cause not in (None, 1, *causes):
            raise ValueError(f"No event has the cause {self.cause}. The codes are {format_list(codes, 8)}.")
        return self.cause or 1

    def _validate_follow_up(self, predictions: PredictionInput, mask: Array) -> _FollowUp:
        """Return the state of all subjects at the horizon, validating only those in `mask`."""
        time, event = predictions.validate_numbers(self.time, "time"), predictions.validate_numbers(self.event, "event")
        is_valid_time = (time >= 0) & (time < np.inf)
        raise_if_any(mask & ~is_valid_time, "A follow-up time is missing or negative", "Correct that row.")
        is_valid_event = (event >= 0) & (event < 2**31) & (event == event.round())
        raise_if_any(mask & ~is_valid_event, "An event is missing or not a code", "Use 0 for censored.")
        if (median_time := np.median(time[mask])) > _MAX_FOLLOW_UP_RATIO * self.horizon:
            raise ValueError(
                f"The horizon is {self.horizon:g}, and the median follow-up time is {median_time:g}. Give both in one "
                "unit. If they already are, censor the follow-up at a few times the horizon."
            )
        has_event = (event == self._resolve_cause(event[mask])) & (time <= self.horizon)
        weights = np.ones(len(time)) if predictions.weights is None else predictions.weights
        risk = to_host(check_scores(predictions.scores, logits=predictions.logits))
        return _FollowUp(risk, time, (event == 0) & (time < self.horizon), has_event, weights)

    def _estimate_label_weights(self, follow_up: _FollowUp, groups: list[tuple[object, Array]]) -> tuple[Array, Array]:
        """Return the label weights, shape (2, n_subjects), and the dispersion, given each group's name and indices."""
        label_weights, dispersion = np.zeros((2, len(follow_up.time))), np.ones(len(follow_up.time))
        is_ipcw = self.method == "ipcw"
        for name, indices in groups:
            strata = [_Stratum(follow_up, indices)] if is_ipcw else _stratify_by_risk(follow_up, indices)
            if not strata[-1].n_uncensored:
                raise self._build_no_follow_up_error(name, follow_up.time[indices].max())
            added_variances = np.empty(len(strata))
            for index, stratum in enumerate(strata):
                estimate = stratum.compute_ipcw() if is_ipcw else stratum.compute_pseudo_values()
                label_weights[:, stratum.indices], added_variances[index] = estimate
            for stratum, factor in zip(strata, _estimate_dispersions(strata, added_variances), strict=True):
                dispersion[stratum.indices] = factor
        return label_weights, dispersion

    def _build_no_follow_up_error(self, group: object, max_time: float) -> ValueError:
        reason = f"was followed to the horizon of {self.horizon:g}, so the risk by then is unknown"
        if group is None:
            return ValueError(f"No row {reason}. The longest follow-up is {max_time:g}.")
        hint = "Join that group to another, or leave it out."
        return ValueError(f"No row of group {group} {reason}. The longest follow-up there is {max_time:g}. {hint}")

    def to_samples(self, predictions: PredictionInput) -> LabeledSamples:
        if predictions.n_classes != 2 or predictions.is_multi_label or predictions.ignore_label is not None:
            raise ValueError("Censored outcomes are for one risk at a time, and take no ignore_label.")
        if (mask := predictions.sample_mask) is None:
            mask = np.ones(math.prod(predictions.sample_shape), bool)
        if not mask.any():
            return LabeledSamples(np.zeros(0, int), np.zeros(0, int))
        follow_up, indices = self._validate_follow_up(predictions, mask), np.flatnonzero(mask)
        groups: list[tuple[object, Array]] = [(None, indices)]
        if self.by is not None:
            names, codes = factorize(validate_column(self.by, "by", predictions.sample_shape), "group")
            groups = [(names[code], indices[members]) for code, members in split_by_code(codes[mask]).items()]
        label_weights, dispersion = self._estimate_label_weights(follow_up, groups)

        # A subject with a known outcome becomes one sample, and a censored subject one sample for each label.
        has_label = np.column_stack([~follow_up.has_event, follow_up.has_event | follow_up.is_censored])
        subjects, labels = np.nonzero(has_label & mask[:, None])
        is_censored = follow_up.is_censored[subjects]
        freq_weights = np.maximum(label_weights[labels, subjects], _MIN_FREQ_WEIGHT)
        status = np.where(labels == 0, NO_EVENT, np.where(is_censored, IMPUTED_EVENT, OBSERVED_EVENT))
        # An imputed label must not contradict a risk of exactly 0 or 1, which would make the log loss infinite.
        for label, certain_risk in enumerate((-np.inf, np.inf) if predictions.logits else (0, 1)):
            labels[is_censored & (follow_up.risk[subjects] == certain_risk)] = label
        fold_keys = subjects if is_censored.any() else None
        samples = LabeledSamples(labels, subjects, freq_weights, fold_keys, predictions.classes)
        return replace(samples, dispersion=dispersion[subjects], censoring_status=status)


def check_uncensored(y: object, analysis_name: str, hint: str) -> None:
    """Raise ValueError if `y` is `Censored`, for an analysis of subsets whose censoring distributions may differ."""
    if isinstance(y, Censored):
        raise ValueError(f"{analysis_name} cannot allow for censoring. {hint}")


def add_censoring_strata(y: OutcomesLike, groups: ArrayLike | None) -> OutcomesLike:
    """If `y` is `Censored`, cross its `by` with `groups`, so that censoring is estimated within each group."""
    return y.within(groups) if isinstance(y, Censored) else y
