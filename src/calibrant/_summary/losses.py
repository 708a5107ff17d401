"""The Brier score and the log loss: per sample, summed and averaged."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.notions import Notion
from calibrant._kernels.logistic import compute_cross_entropy, subtract_row_max
from calibrant._utils.arrays import (
    Array,
    Tensor,
    as_dtype,
    gather_blocks,
    get_block_size,
    get_namespace,
    to_device_of,
    to_host,
)
from calibrant._utils.threads import sum_blocks

ScoreName = Literal["brier", "log_loss"]
# Returns the losses of a slice of the samples, on their device: shape (n,), or (n, n_labels) for multi-label data.
type _LossFunction = Callable[[CalibrationData, slice], Tensor]


def compute_gini_terms(data: CalibrationData, block: slice = slice(None)) -> Array:
    """Return each sample's contribution to the Gini impurity s (1 - s) of its soft label s.

    A soft label is stored as weighted hard labels, whose Brier score exceeds that of the soft label by this
    impurity. The terms are 0 for other outcomes, and have the shape of the losses.
    """
    freq_weights = data.sampling.freq_weights
    if freq_weights is None or data.sampling.is_censored:
        complements = np.zeros(data.n_samples)[block]
    else:
        complements = np.maximum(1 - freq_weights[block], 0)
    return complements if data.is_multiclass else (data.get_indicators(block).T * complements).T


def _compute_brier(data: CalibrationData, block: slice) -> Tensor:
    probs = as_dtype(data.get_probs(block), "float64")
    if data.is_multiclass:
        squared_norms = get_namespace(probs).einsum("ij,ij->i", probs, probs)
        losses = (squared_norms - 2 * data.gather_at_labels(probs, block) + 1).clip(0)
    else:
        losses = probs - to_device_of(data.get_indicators(block), probs)
        losses *= losses
    if data.sampling.freq_weights is None:
        return losses
    return losses - to_device_of(compute_gini_terms(data, block), losses)


def _compute_log_loss(data: CalibrationData, block: slice) -> Tensor:
    scores, xp = data.scores[block], get_namespace(data.scores)
    with np.errstate(divide="ignore"):
        if data.is_multiclass and data.logits:
            gather_at_labels = partial(data.gather_at_labels, block=block)
            return compute_cross_entropy(subtract_row_max(scores), gather_at_labels).compute_losses()
        if data.is_multiclass:
            return -xp.log(as_dtype(data.gather_at_labels(scores, block), "float64"))
        scores, y = as_dtype(scores, "float64"), as_dtype(to_device_of(data.get_indicators(block), scores), "float64")
        if not data.logits:
            return -xp.log(abs(scores - (1 - y)))
        negative_margins = scores * (1 - 2 * y)
        return negative_margins.clip(0) + xp.log1p(xp.exp(-abs(negative_margins)))  # softplus without overflow


LOSS_FUNCTIONS: dict[ScoreName, _LossFunction] = {"brier": _compute_brier, "log_loss": _compute_log_loss}


def _compute_masked_losses(data: CalibrationData, score: ScoreName, block: slice) -> Tensor:
    """Return the losses of the samples in `block`, with 0 for unobserved labels."""
    losses = LOSS_FUNCTIONS[score](data, block)
    if data.label_mask is not None:
        losses[to_device_of(~data.label_mask[block], losses)] = 0
    return losses


def compute_sample_losses(data: CalibrationData, score: ScoreName) -> Array:
    """Return the loss of each sample, shape (n_samples,).

    A multi-label loss is a mean over the labels, scaled so that each label has the same total weight however many
    of its values are unobserved.
    """
    compute_losses = partial(_compute_masked_losses, data, score)
    if not data.is_multi_label:
        return gather_blocks(compute_losses, data.scores)
    factors = np.full(data.n_classes, 1 / data.n_classes)
    if data.label_mask is not None:
        weights = data.sampling.weights_or_ones
        factors = weights.sum() / (weights @ data.label_mask) / data.n_classes
    return gather_blocks(lambda block: (compute_losses(block) * to_device_of(factors, data.scores)).sum(1), data.scores)


def compute_total_loss(data: CalibrationData, score: ScoreName) -> Array:
    """Return the weighted sum of the losses: a scalar, or shape (n_labels,) for multi-label data."""

    def sum_block(block: slice) -> Array:
        losses = _compute_masked_losses(data, score, block)
        if data.sampling.weights is not None:
            weights = to_device_of(data.sampling.weights[block], losses)
            losses = losses * (weights[:, None] if data.is_multi_label else weights)
        return to_host(losses.sum(0))

    return sum_blocks(sum_block, data.n_samples, get_block_size(data.scores))


def compute_mean_loss(data: CalibrationData, score: ScoreName, notion: Notion) -> float:
    """Return the weighted mean loss, averaged over the problems of `notion`."""
    return notion.average_problems(
        data, lambda problem: float(compute_total_loss(problem, score)) / problem.sampling.total_weight
    )
