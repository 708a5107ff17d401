"""The logistic and softmax functions, and the cross-entropy loss that all fits and scores share.

A `Tensor` may be on any supported device, and results stay on that device. An `Array` is a NumPy array.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibrant._utils import arrays
from calibrant._utils.arrays import Array, Tensor, as_dtype, get_namespace, sum_rows, to_host

# Lower bound on a logit minus its sample's maximum. Lower logits do not affect any sum, and the squares of their
# exponentials are subnormal in float32, which is slow.
MIN_RELATIVE_LOGIT = -40


def sigmoid(logits: Tensor) -> Tensor:
    """Return 1 / (1 + exp(-logits)) elementwise."""
    with np.errstate(over="ignore"):
        return 1 / (1 + get_namespace(logits).exp(-logits))


def logit(probs: Tensor) -> Tensor:
    """Return the log-odds elementwise, which are infinite at 0 and 1."""
    with np.errstate(divide="ignore"):
        return get_namespace(probs).log(probs / (1 - probs))


def subtract_row_max(logits: Tensor) -> Tensor:
    """Return `logits`, shape (n_samples, n_classes), shifted so that each sample's maximum is 0."""
    return logits - arrays.compute_row_max(logits)[:, None]


def softmax(logits: Tensor) -> Tensor:
    """Return the softmax of `logits`, shape (n_samples, n_classes), in their precision."""
    probs = subtract_row_max(logits)
    get_namespace(probs).exp(probs, out=probs)
    probs /= sum_rows(probs)[:, None]
    return probs


def compute_probs(scores: Tensor, logits: bool, *, exclusive: bool = True) -> Tensor:
    """Return `scores` as probabilities, with the same shape and device.

    Args:
        scores: Probabilities or logits.
        logits: Whether `scores` are logits.
        exclusive: Whether the columns are mutually exclusive classes (softmax) or separate outcomes (sigmoid).
    """
    if not logits:
        return scores
    return softmax(scores) if exclusive else sigmoid(as_dtype(scores, "float64"))


def compute_host_probs(scores: Tensor, logits: bool, dtype: str = "float64", *, exclusive: bool = True) -> Array:
    """Return `compute_probs` as a NumPy array of `dtype`. Pass one block of a large input at a time."""
    scores = as_dtype(scores, dtype) if dtype == "float64" else scores
    return to_host(as_dtype(compute_probs(scores, logits, exclusive=exclusive), dtype))


def compute_all_probs(scores: Tensor, logits: bool, *, exclusive: bool = True) -> Array:
    """Return `compute_probs` as a float64 NumPy array. Logits are converted block by block to bound memory."""
    if not logits:
        return to_host(scores).astype(float, copy=False)
    return arrays.gather_blocks(lambda block: compute_host_probs(scores[block], logits, exclusive=exclusive), scores)


def normalize_log_weights(log_weights: Array) -> Array:
    """Return exp(`log_weights`), normalized to sum to 1 along the last axis."""
    weights = np.exp(log_weights - log_weights.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def logsumexp(values: Array) -> Array:
    """Return log(sum(exp(`values`))) along the last axis. `np.logaddexp.reduce` is several times slower."""
    maximum = values.max(axis=-1)
    return maximum + np.log(np.exp(values - maximum[..., None]).sum(axis=-1))


class CrossEntropy(NamedTuple):
    """The terms of a softmax cross-entropy.

    The probabilities are `exp_logits / normalizers`. That division is left to the caller, which can usually apply it
    to a smaller array.

    Attributes:
        exp_logits: Unnormalized probabilities, in the shape of the logits.
        normalizers: Their sum over the classes, for each sample.
        label_logits: The logit of each sample's label.
    """

    exp_logits: Tensor
    normalizers: Tensor
    label_logits: Tensor

    def compute_losses(self, dtype: str = "float64") -> Tensor:
        """Return the negative log probability of each sample's label."""
        xp = get_namespace(self.normalizers)
        return xp.log(xp.astype(self.normalizers, getattr(xp, dtype), copy=False)) - self.label_logits


def compute_cross_entropy(
    logits: Tensor, gather_at_labels: Callable[[Tensor], Tensor], classes_first: bool = False
) -> CrossEntropy:
    """Return the terms of the softmax cross-entropy, overwriting `logits`.

    Args:
        logits: Shape (n_samples, n_classes). Each sample's maximum must be 0.
        gather_at_labels: Maps an array in the shape of `logits` to its value at each sample's label.
        classes_first: Whether `logits` have the shape (n_classes, ...) instead.
    """
    xp = get_namespace(logits)
    label_logits = gather_at_labels(logits)
    xp.clip(logits, MIN_RELATIVE_LOGIT, None, out=logits)
    xp.exp(logits, out=logits)
    return CrossEntropy(logits, logits.sum(axis=0) if classes_first else sum_rows(logits), label_logits)
