"""The Brier score and log loss, and their decomposition into miscalibration, discrimination and uncertainty."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Literal, Unpack, get_args

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.distances import resolve_distance
from calibrant._data.notions import CLASS_WISE, Notion, NotionName, resolve_notion
from calibrant._summary import losses
from calibrant._summary.bins import DEFAULT_N_BINS, BinStrategy, compute_bin_statistics, compute_isotonic_blocks
from calibrant._summary.losses import ScoreName
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array, ArrayLike, to_host

DecompositionMethod = Literal["isotonic", "binned"]


@dataclass(frozen=True)
class Decomposition:
    """The components of a proper score: score = miscalibration - discrimination + uncertainty.

    Attributes:
        score: The mean loss of the predictions.
        miscalibration: The loss that recalibration removes. With bins, it is Murphy's reliability.
        discrimination: The advantage of the recalibrated predictions over the base rate. With bins, it is Murphy's
            resolution plus `within_bins`.
        uncertainty: The mean loss of always predicting the base rate.
        within_bins: The reduction in loss that comes from the variation of the predictions within bins.
    """

    score: float
    miscalibration: float
    discrimination: float
    uncertainty: float
    within_bins: float = 0.0


def _compute_entropy_terms(probs: Array) -> Array:
    return -probs * np.log(np.maximum(probs, TINY))


def _compute_binary_entropy(score: ScoreName, probs: Array) -> Array:
    """Return the expected loss of predicting `probs` when they are the true probabilities."""
    if score == "brier":
        return probs * (1 - probs)
    return _compute_entropy_terms(probs) + _compute_entropy_terms(1 - probs)


def _compute_weighted_loss(data: CalibrationData, score: ScoreName) -> float:
    return float(losses.compute_total_loss(data, score)) / data.sampling.total_weight


def _decompose_by_rates(binary_data: CalibrationData, score: ScoreName, weights: Array, rates: Array) -> Decomposition:
    """Decompose `score` for the recalibration that predicts each bin's event rate. The bins' `weights` sum to 1."""
    # The Brier score against a soft label excludes that label's own variance, so the components must exclude it too.
    has_soft_labels = score == "brier" and binary_data.sampling.freq_weights is not None
    label_variance = binary_data.sampling.mean(losses.compute_gini_terms(binary_data)) if has_soft_labels else 0
    loss = _compute_weighted_loss(binary_data, score)
    recalibrated_loss = float(weights @ _compute_binary_entropy(score, rates)) - label_variance
    uncertainty = float(_compute_binary_entropy(score, weights @ rates)) - label_variance
    miscalibration, discrimination = max(loss - recalibrated_loss, 0.0), max(uncertainty - recalibrated_loss, 0.0)
    return Decomposition(loss, miscalibration, discrimination, uncertainty)


def decompose_isotonic(binary_data: CalibrationData, score: ScoreName = "brier") -> Decomposition:
    """Return the CORP decomposition of one binary problem."""
    blocks = compute_isotonic_blocks(binary_data)
    return _decompose_by_rates(binary_data, score, blocks.weight / blocks.weight.sum(), blocks.event_rate)


def _decompose_binned(
    binary_data: CalibrationData, score: ScoreName, n_bins: int, strategy: BinStrategy
) -> Decomposition:
    """Return Murphy's decomposition of one binary problem."""
    bins = compute_bin_statistics(binary_data, n_bins, strategy).drop_empty_bins()
    binned = _decompose_by_rates(binary_data, score, bins.weight_fraction, bins.event_rate)
    if binned.score == np.inf:
        return binned
    divergence = resolve_distance("brier" if score == "brier" else "kl")
    reliability = float(bins.weight_fraction @ divergence.value(bins.mean_prediction, bins.event_rate))
    within_bins = reliability + binned.uncertainty - binned.discrimination - binned.score
    discrimination = binned.discrimination + within_bins
    return Decomposition(binned.score, reliability, discrimination, binned.uncertainty, within_bins)


def _decompose_multiclass_log_loss(data: CalibrationData) -> Decomposition:
    """Decompose log loss with one-vs-rest isotonic regressions, normalized to sum to 1 for each sample."""

    def predict_isotonic(binary_data: CalibrationData) -> Array:
        blocks = compute_isotonic_blocks(binary_data)
        return blocks.event_rate[np.searchsorted(blocks.max_score, to_host(binary_data.scores))]

    class_probs = np.stack(CLASS_WISE.map_problems(data, predict_isotonic), axis=1)
    recalibrated = data.replace_probs(class_probs / class_probs.sum(axis=1)[:, None])
    loss = _compute_weighted_loss(data, "log_loss")
    uncertainty = float(_compute_entropy_terms(data.count_by_class() / data.sampling.effective_n).sum())
    # After normalization the fit is no longer optimal, so the identity or the base rate may be better.
    recalibrated_loss = min(_compute_weighted_loss(recalibrated, "log_loss"), loss, uncertainty)
    return Decomposition(loss, loss - recalibrated_loss, uncertainty - recalibrated_loss, uncertainty)


def aggregate_decompositions(
    data: CalibrationData, notion: Notion, decompose_problem: Callable[[CalibrationData], Decomposition]
) -> Decomposition:
    """Average the decompositions of a notion's binary problems, or sum them over classes for a full vector."""
    reduction = CLASS_WISE if notion.is_full_vector else notion
    components = np.array([astuple(result) for result in reduction.map_problems(data, decompose_problem)])
    return Decomposition(*(components.sum(axis=0) if notion.is_full_vector else components.mean(axis=0)).tolist())


@add_row_options
def decompose(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    score: ScoreName = "brier",
    method: DecompositionMethod = "isotonic",
    bins: int = DEFAULT_N_BINS,
    strategy: BinStrategy = "uniform",
    notion: NotionName = "full",
    **options: Unpack[RowOptions],
) -> Decomposition:
    """Decompose a proper score into miscalibration - discrimination + uncertainty.

    Miscalibration is the in-sample gain from recalibration, so it is biased high on small samples. With more than two
    classes, each class is recalibrated separately.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        score: "brier" or "log_loss".
        method: "isotonic" (CORP; Dimitriadis, Gneiting and Jordan, 2021) or "binned" (Murphy, 1973).
        bins: The number of bins of the "binned" method.
        strategy: "uniform" for bins of equal width, or "quantile" for bins of equal weight.
        notion: "full", "top-label", "class-wise" or "multi-label".

    Returns:
        The score and its components.

    Examples:
        >>> import calibrant as cb
        >>> result = cb.decompose([0.2] * 4 + [0.9] * 4, [1, 0, 0, 0, 1, 1, 1, 0])
        >>> round(result.miscalibration, 4), result.discrimination, result.uncertainty
        (0.0125, 0.0625, 0.25)
    """
    limits.check_choice(score, "score", losses.LOSS_FUNCTIONS)
    limits.check_choice(method, "method", get_args(DecompositionMethod))
    data = validate_inputs(probs, y, options, notion, purpose="average")
    reduction = resolve_notion(notion, data)
    if reduction.is_full_vector and score == "log_loss":
        if method == "binned":
            raise ValueError('Binned log loss with over 2 classes requires notion="top-label" or "class-wise".')
        return _decompose_multiclass_log_loss(data)
    if method == "isotonic":
        return aggregate_decompositions(data, reduction, lambda problem: decompose_isotonic(problem, score))
    return aggregate_decompositions(data, reduction, lambda problem: _decompose_binned(problem, score, bins, strategy))


@add_row_options
def brier_score(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName = "full", **options: Unpack[RowOptions]
) -> float:
    """Compute the mean squared error: of the positive class for binary input, and otherwise summed over classes.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        notion: "full", "top-label", "class-wise" or "multi-label". The last two average over classes.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.brier_score([0.2, 0.9], [0, 1]), 3)
        0.025
    """
    data = validate_inputs(probs, y, options, notion, purpose="average")
    return losses.compute_mean_loss(data, "brier", resolve_notion(notion, data, fits_model=False))


@add_row_options
def log_loss(probs: ArrayLike, y: OutcomesLike, *, notion: NotionName = "full", **options: Unpack[RowOptions]) -> float:
    """Compute the mean negative log probability of the labels, in nats.

    Probabilities are not clipped, so a label with predicted probability 0 makes the result infinite. The arguments
    are those of `brier_score`.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.log_loss([0.5, 0.5], [0, 1]), 3)
        0.693
    """
    data = validate_inputs(probs, y, options, notion, purpose="average")
    return losses.compute_mean_loss(data, "log_loss", resolve_notion(notion, data, fits_model=False))
