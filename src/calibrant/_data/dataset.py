"""`CalibrationData`: validated predictions and labels, with their sampling design."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from calibrant._data.features import Feature
from calibrant._kernels.logistic import compute_all_probs, compute_host_probs, compute_probs
from calibrant._statistics.sampling import OBSERVED_EVENT, SamplingDesign
from calibrant._utils import arrays
from calibrant._utils.arrays import Array, Index, Label, Tensor, as_dtype, concatenate_optional, gather_blocks, to_host
from calibrant._utils.seeds import hash_uint64, make_rng


class ExtraColumns(Protocol):
    """Auxiliary per-sample data, such as line numbers in a file, that is indexed and concatenated with the samples."""

    def take(self, index: Index) -> Self: ...
    def concatenate(self, batches: Sequence[Self], /) -> Self: ...


@dataclass(frozen=True, eq=False)
class Provenance:
    """The mapping from validated samples back to the caller's input.

    Attributes:
        input_indices: Input index of each sample, shape (n_samples,); None if samples and predictions correspond one
            to one.
        n_input_samples: Number of predictions in the input, if `input_indices` is set.
        sample_shape: Shape of the input without its class axis.
        extra_columns: Auxiliary data. It is the only field that `CalibrationData.take` and `concatenate` preserve.
    """

    input_indices: Array | None = None
    n_input_samples: int | None = None
    sample_shape: tuple[int, ...] = ()
    extra_columns: ExtraColumns | None = None


@dataclass(frozen=True, eq=False)
class CalibrationData:
    """A validated data set in which each sample has a prediction, a hard label and a weight.

    `validate_inputs` creates it, and everything downstream relies on its invariants instead of checking again. Counts,
    soft labels and censored outcomes are already expanded to weighted samples, so `n_samples` can differ from the
    number of predictions in the input. The shapes depend on the task:

    | Task             | `scores`                           | `labels`                       |
    |------------------|------------------------------------|--------------------------------|
    | `is_binary`      | (n_samples,), the positive class   | (n_samples,), 0 or 1           |
    | `is_multiclass`  | (n_samples, n_classes), 3 or more  | (n_samples,), column indices   |
    | `is_multi_label` | (n_samples, n_classes)             | (n_samples, n_classes), 0 or 1 |

    Use `probs` to read the predictions, or `get_probs(block)` for inputs that are too large to copy in float64. Use
    `top_label` and `select_class` to reduce the data to a binary problem, which is again a `CalibrationData`.

    Instances are immutable, and derived values are cached. Never modify the arrays, which may be the caller's.

    Attributes:
        scores: Probabilities or logits in float32 or float64. A tensor on an accelerator stays there; all other fields
            are on the host.
        labels: Observed outcomes. The integer dtype varies, and may be as narrow as uint8.
        sampling: Weights, clusters and everything else that determines variances.
        logits: Whether `scores` are logits.
        label_mask: For multi-label data, whether each label was observed, shape (n_samples, n_classes); None if all
            were.
        groups: Zero-based code of each sample's `by` group, shape (n_samples,).
        features: Covariates for conditional calibration, each with one value per sample.
        classes: The caller's label for each class, shape (n_classes,); None for 0 to n_classes - 1.
        precision_bits: Significand bits of the input probabilities. Bin edges are rounded to the same precision.
        provenance: The mapping back to the caller's input.

    Examples:
        >>> from calibrant._data import validate_inputs
        >>> data = validate_inputs([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]], [0, 1], {})
        >>> data.n_samples, data.n_classes, data.is_multiclass
        (2, 3, True)
        >>> data.top_label.probs.tolist(), data.top_label.labels.tolist()
        ([0.7, 0.6], [1, 0])
    """

    scores: Tensor
    labels: Array
    sampling: SamplingDesign
    logits: bool = False
    label_mask: Array | None = None
    groups: Array | None = None
    features: tuple[Feature, ...] = ()
    classes: Array | None = None
    precision_bits: int = 53
    provenance: Provenance = Provenance()

    def __post_init__(self) -> None:
        if not len(self.scores) == self.n_samples == self.sampling.n_samples:
            lengths = f"{len(self.scores)}, {self.n_samples} and {self.sampling.n_samples}"
            raise ValueError(f"scores, labels and sampling differ in length: {lengths}.")

    # Shape and task

    @property
    def n_samples(self) -> int:
        return len(self.labels)

    @property
    def n_classes(self) -> int:
        return 2 if self.is_binary else self.scores.shape[1]

    @property
    def is_binary(self) -> bool:
        return self.scores.ndim == 1

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def is_multiclass(self) -> bool:
        """Whether each prediction is a distribution over three or more mutually exclusive classes."""
        return not (self.is_binary or self.is_multi_label)

    @property
    def class_names(self) -> list[Label]:
        """The caller's label for each class."""
        return list(range(self.n_classes)) if self.classes is None else self.classes.tolist()

    # Predictions and labels

    @cached_property
    def probs(self) -> Array:
        """All probabilities as a float64 host array, with the shape of `scores`."""
        return compute_all_probs(self.scores, self.logits, exclusive=self.is_multiclass)

    def get_probs(self, block: slice) -> Tensor:
        """Return the probabilities of the samples in `block`, on the device of `scores`."""
        return compute_probs(self.scores[block], self.logits, exclusive=self.is_multiclass)

    def get_host_probs(self, block: slice) -> Array:
        """Return `probs[block]` without computing the probabilities of the other samples."""
        return compute_host_probs(self.scores[block], self.logits, "float64", exclusive=self.is_multiclass)

    @cached_property
    def unique_scores(self) -> tuple[Array, Array]:
        """For binary data, the sorted distinct scores and the index of each sample's score among them."""
        return np.unique(to_host(self.scores), return_inverse=True)

    def get_indicators(self, block: slice = slice(None)) -> Array:
        """Return the labels of the samples in `block` as 0/1 indicators, with the shape of their predictions."""
        return arrays.encode_one_hot(self.labels[block], self.n_classes) if self.is_multiclass else self.labels[block]

    def gather_at_labels(self, values: Tensor, block: slice = slice(None)) -> Tensor:
        """Select the observed class's entry for each sample in `block` from `values`, shape (block_size, n_classes)."""
        return arrays.take_at_labels(values, self.labels[block])

    def count_by_class(self) -> Array:
        """Return the effective number of samples with each label, shape (n_classes,)."""
        return np.bincount(self.labels, self.sampling.normalized_weights, self.n_classes)

    def count_observed(self) -> tuple[Array, Array]:
        """Return the unweighted number of observations and of observed events per sample, each shape (n_samples,).

        For multi-label data, the events are those of the first label.
        """
        counts = self.sampling.observation_counts
        if self.sampling.censoring_status is not None:
            return counts, self.sampling.censoring_status == OBSERVED_EVENT
        return counts, counts * (self.labels == 1).reshape(self.n_samples, -1)[:, 0]

    # Selection and copies

    def take(self, index: Index) -> CalibrationData:
        """Return the samples at `index`, which is a slice, an integer array or a boolean mask."""
        extra_columns = self.provenance.extra_columns
        return replace(
            self,
            scores=self.scores[index],
            labels=self.labels[index],
            sampling=self.sampling.take(index),
            label_mask=None if self.label_mask is None else self.label_mask[index],
            groups=None if self.groups is None else self.groups[index],
            features=tuple(feature.take(index) for feature in self.features),
            provenance=Provenance(extra_columns=extra_columns and extra_columns.take(index)),
        )

    def take_subsample(self, index: Index | None) -> CalibrationData:
        """Return the samples at `index` with the design of a random subsample, or all samples if `index` is None."""
        if index is None:
            return self
        subsample = self.take(index)
        return replace(subsample, sampling=subsample.sampling.clip_freq_weights())

    def subsample(self, stride: int) -> CalibrationData:
        """Return every `stride`-th sample or, with frequency weights, a random subsample of that size.

        The expanded samples of one prediction are ordered by label, so a fixed stride could select only one label.
        """
        if stride <= 1 or self.sampling.freq_weights is None:
            return self.take(slice(None, None, max(1, stride)))
        indices = make_rng(0, "sample").choice(self.n_samples, math.ceil(self.n_samples / stride), replace=False)
        return self.take_subsample(np.sort(indices))

    def copy_to_host(self) -> CalibrationData:
        """Return a host copy that stays valid if the caller reuses its buffers for the next batch."""
        weights = self.sampling.weights
        sampling = replace(self.sampling, weights=None if weights is None else weights.copy())
        return replace(self, scores=to_host(self.scores).copy(), labels=self.labels.astype(np.int64), sampling=sampling)

    def replace_probs(self, probs: Tensor) -> CalibrationData:
        """Return the same outcomes with `probs` as the predictions."""
        return replace(self, scores=probs, logits=False, precision_bits=53)

    def replace_input_indices(self, input_indices: Array) -> CalibrationData:
        """Return the data with `provenance.input_indices` replaced."""
        return replace(self, provenance=replace(self.provenance, input_indices=input_indices))

    @staticmethod
    def concatenate(batches: Sequence[CalibrationData]) -> CalibrationData:
        """Concatenate batches that are on the host and have no features. An unweighted batch gets weights of 1."""
        if len(batches) == 1:
            return batches[0]
        labels, label_masks = [batch.labels for batch in batches], [batch.label_mask for batch in batches]
        extra_columns, *later_columns = (batch.provenance.extra_columns for batch in batches)
        if extra_columns:
            extra_columns = extra_columns.concatenate([columns for columns in later_columns if columns])
        return replace(
            batches[0],
            scores=np.concatenate([batch.scores for batch in batches]),
            labels=np.concatenate(labels),
            sampling=SamplingDesign.concatenate([batch.sampling for batch in batches], labels),
            label_mask=concatenate_optional(label_masks, lambda index: np.ones_like(labels[index], bool)),
            groups=concatenate_optional([batch.groups for batch in batches]),
            provenance=Provenance(extra_columns=extra_columns),
        )

    # Mapping per-sample values back

    def expand_to_input(self, values: Array) -> Array:
        """Map `values` of shape (n_samples, ...) to the caller's predictions, shape (n_input_samples, ...).

        An excluded prediction gets NaN, and one with several samples gets their frequency-weighted mean.
        """
        input_indices, n_input_samples = self.provenance.input_indices, self.provenance.n_input_samples
        if input_indices is None or n_input_samples is None:
            return values
        if not (np.diff(input_indices) > 0).all():
            starts, weights = np.flatnonzero(np.diff(input_indices, prepend=-1)), self.sampling.freq_weights_or_ones
            values = (np.add.reduceat(values.T * weights, starts, axis=-1) / np.add.reduceat(weights, starts)).T
            input_indices = input_indices[starts]
        expanded = np.full((n_input_samples, *values.shape[1:]), np.nan)
        expanded[input_indices] = values
        return expanded

    def expand_masked(self, class_index: int, values: Array, fill_value: float = np.nan) -> Array:
        """Map the per-sample `values` of `select_class(class_index)` to shape (n_samples,), filling masked labels."""
        if self.label_mask is None:
            return values
        expanded = np.full(self.n_samples, fill_value)
        expanded[self.label_mask[:, class_index]] = values
        return expanded

    # Reductions to binary problems

    @cached_property
    def top_label(self) -> CalibrationData:
        """The binary data of the highest probability, and whether its class is correct. The first class wins a tie."""
        if self.is_binary:
            confidence, predicted = np.maximum(self.probs, 1 - self.probs), self.probs > 0.5
            if not self.logits:  # Remove the rounding error of the subtraction, so that 1 - 0.33 ties with 0.67.
                confidence = np.where(predicted, self.probs, confidence.round(15 if self.precision_bits > 24 else 7))
        else:
            confidence, predicted = gather_blocks(self._compute_top_label, self.scores).T.copy()
        return self._to_binary(confidence, predicted == self.labels)

    def _compute_top_label(self, block: slice) -> Tensor:
        """Return the highest probability and its class index for the samples in `block`, shape (block_size, 2)."""
        scores, xp = self.scores[block], arrays.get_namespace(self.scores)
        sample_indices, predicted = arrays.to_device_of(np.arange(len(scores)), scores), scores.argmax(axis=1)
        confidence = scores[sample_indices, predicted]
        if self.logits:
            shifted = scores - confidence[:, None]
            # The top class's exp(0) = 1 is added in float64, because in float32 it would absorb small terms.
            shifted[sample_indices, predicted] = -np.inf
            confidence = 1 / (1 + as_dtype(arrays.sum_rows(xp.exp(shifted, out=shifted)), "float64"))
        return xp.stack([as_dtype(confidence, "float64"), as_dtype(predicted, "float64")], axis=1)

    @cached_property
    def _device_probs(self) -> Tensor:
        """All probabilities, with the device and dtype of `scores`."""
        if self.logits and isinstance(self.scores, np.ndarray):
            return gather_blocks(self.get_probs, self.scores)
        return self.get_probs(slice(None))

    def select_class(self, class_index: int) -> CalibrationData:
        """Return the one-vs-rest binary data of one class of multiclass or multi-label data, without masked labels."""
        probs = self._device_probs[:, class_index]
        is_event = self.labels[:, class_index] == 1 if self.is_multi_label else self.labels == class_index
        binary_data = self._to_binary(np.ascontiguousarray(probs) if isinstance(probs, np.ndarray) else probs, is_event)
        if self.label_mask is None:
            return binary_data
        return binary_data.take(np.flatnonzero(self.label_mask[:, class_index]))

    def to_multi_label(self) -> CalibrationData:
        """Return the one-vs-rest problems of all classes as multi-label data."""
        return self if self.is_multi_label else self._to_binary(self.get_probs(slice(None)), self.get_indicators())

    @cached_property
    def pooled_binary(self) -> CalibrationData:
        """Multi-label data flattened to one binary sample per observed label, clustered by the original sample."""
        sampling = self.sampling
        if sampling.cluster_keys is None:
            sampling = replace(sampling, cluster_keys=hash_uint64(np.arange(self.n_samples, dtype=np.uint64)))
        is_observed: Array = np.ones(self.labels.shape, bool) if self.label_mask is None else self.label_mask
        sample_indices, class_indices = np.nonzero(is_observed)
        # Repeat the per-sample fields. The placeholder column avoids repeating the 2-D arrays too.
        placeholder = self.labels[:, 0]
        repeated = replace(self, scores=placeholder, labels=placeholder, sampling=sampling, label_mask=None)
        repeated = repeated.take(sample_indices)
        return replace(
            repeated,
            scores=to_host(self.scores)[sample_indices, class_indices],
            labels=self.labels[sample_indices, class_indices],
            classes=None,
            provenance=replace(repeated.provenance, input_indices=sample_indices, n_input_samples=self.n_samples),
        )

    def _to_binary(self, probs: Tensor, is_event: Array) -> CalibrationData:
        """Return the same samples with `probs` as the predictions and the boolean `is_event` as the labels."""
        labels, bits = is_event.view(np.uint8), 53 if self.logits else self.precision_bits
        return replace(
            self, scores=probs, labels=labels, logits=False, classes=None, precision_bits=bits, label_mask=None
        )
