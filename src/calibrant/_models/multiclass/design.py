"""The design matrices of the multiclass model.

`build_design` chooses the features from the predictions alone, never from the labels, and evaluates them for every
class of those samples. `DesignInputs.to_design` evaluates the same features for other samples.

With many classes, `sample_alternatives` reduces each sample to its predicted class and a few random classes, one of
which is replaced by its label. Given that set of *alternatives*, the label follows the same softmax, with each logit
raised by the log of its class's importance weight. The conditional likelihood therefore estimates the same
coefficients (McFadden's sampling of alternatives). Without sampling, the alternatives are all classes.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from calibrant._kernels.logistic import MIN_RELATIVE_LOGIT, compute_host_probs
from calibrant._models.multiclass.features import F32, TAIL_KNOTS, Embedding, FeatureValues, MulticlassFeatureSpec
from calibrant._tuning import MulticlassFeatures
from calibrant._utils.arrays import Array, Tensor
from calibrant._utils.threads import BLOCK_SIZE, map_blocks

# The prior groups of the class features are the bias, the slope, and a linear and a kernel group for each embedding.
# The bias and the slope are also the first two class features.
CLASS_BIAS, CLASS_SLOPE = 0, 1
KERNEL_GROUPS = 3, 5

# These bound time and memory.
MAX_DENSE_VALUES = 3_000_000  # limit on n_samples * n_classes for a design with all classes
_MAX_FIT_VALUES = 50_000_000  # the same limit for a design with sampled alternatives
_MAX_FIT_SAMPLES, _MIN_DENSE_SAMPLES = 100_000, 400
_MAX_KERNEL_CLASSES = 256
_ACTIVE_CLASS_RANGE = 5, 8  # bounds on the mean number of active classes in a sample
_TARGET_ACTIVE_VALUES = 200_000  # total number of active entries, as far as those bounds allow
_N_SHARED_COMPONENTS, N_CLASS_COMPONENTS = 32, 16
_BASE_N_CENTERS = 32
_CENTER_GROWTH_SAMPLES = 6000  # above this, the number of centers grows as the cube root of n_samples, up to twofold
_N_MOMENT_SAMPLES = 2000  # enough to estimate a variance
_N_SAMPLED_CLASSES = 19  # m sampled classes retain about m / (m + 1) of the information

_PROPOSAL_EXPONENT = 0.7  # classes are sampled in proportion to f to this power, as C often has heavier tails than f
_PADDING_LOG_WEIGHT = -100  # log weight of an alternative that is only padding
_DESIGN_JITTER = 1e-3  # added to variances and weights that are used as divisors


def get_max_fit_samples(n_classes: int) -> int:
    """Return the largest number of samples to which the model is fitted."""
    return min(_MAX_FIT_SAMPLES, _MAX_FIT_VALUES // n_classes)


def get_max_dense_samples(n_classes: int) -> int:
    """Return the largest number of samples to which the model is fitted without sampling the classes."""
    return min(_MAX_FIT_SAMPLES, max(_MIN_DENSE_SAMPLES, MAX_DENSE_VALUES // n_classes))


@dataclass(frozen=True, eq=False)
class MulticlassDesign:
    """The features of a set of samples.

    Attributes:
        feature_spec: Defines the features.
        probs: Predictions, shape (n_alternatives, n_samples).
        base_logits: Logits at coefficients of 0, shape (n_alternatives, n_samples).
        shared_features: Shape (n_alternatives, N_SHARED_FEATURES, n_samples).
        active_indices: Flat indices into `probs` of the entries at which each class is active, shape
            (n_classes, n_active); None if every class is active in every sample.
        class_features: Class features at those entries, shape (n_classes, n_class_features, n_active). The bias also
            applies to all other entries of its class.
        group_index: Prior group of each class feature, shape (n_class_features,).
        nystrom_bases: For each embedding, the linear map from its kernel values to its kernel features.
        sampled_classes: Class of each alternative, in the shape of `probs`; None if they are all classes in order.
    """

    feature_spec: MulticlassFeatureSpec
    probs: Array
    base_logits: Array
    shared_features: Array
    active_indices: Array | None
    class_features: Array
    group_index: Array
    nystrom_bases: tuple[Array, ...]
    sampled_classes: Array | None = None

    @property
    def n_classes(self) -> int:
        return len(self.class_features)

    def gather_active(self, values: Array) -> Array:
        """Reduce `values`, shape (..., n_alternatives, n_samples), to the active ones, (..., n_classes, n_active)."""
        if self.active_indices is None:
            return values
        return values.reshape(*values.shape[:-2], -1).take(self.active_indices, axis=-1)

    def sum_by_class(self, values: Array) -> Array:
        """Sum `values`, shape (n_fits, n_alternatives, n_samples), to the shape (n_fits, n_classes)."""
        if self.sampled_classes is None:
            return values.sum(axis=2)
        return np.stack([np.bincount(self.sampled_classes.ravel(), fit.ravel(), self.n_classes) for fit in values])


def compute_principal_axes(covariance: Array, n_components: int) -> tuple[Array, Array]:
    """Return the largest eigenvalues of `covariance`, (..., d, d), and their eigenvectors, (..., n_components, d)."""
    variances, axes = np.linalg.eigh(covariance)
    return np.maximum(variances[..., ::-1][..., :n_components], 0), axes.mT[..., ::-1, :][..., :n_components, :]


def _select_active_samples(probs: Array) -> tuple[Array | None, Array]:
    """Select for each class the samples in which its probability is highest.

    Returns:
        The sample indices, shape (n_classes, n_active), or None for all samples; and the probability threshold that
        separates them from the remaining samples, shape (n_classes, 1).
    """
    n_classes, n_samples = probs.shape
    n_active = math.ceil(np.clip(_TARGET_ACTIVE_VALUES / n_samples, *_ACTIVE_CLASS_RANGE) * n_samples / n_classes)
    if n_active >= n_samples:
        return None, np.full((n_classes, 1), -1, F32)
    order = np.argpartition(-probs, n_active, axis=1)
    max_inactive = np.take_along_axis(probs, order[:, n_active : n_active + 1], axis=1)
    thresholds = max_inactive * F32(1 + 1e-5) + F32(1e-30)  # the margin exceeds float32's rounding error
    return np.sort(order[:, :n_active], axis=1), thresholds


def _gather_active_samples(values: Array, active_samples: Array | None) -> Array:
    return values if active_samples is None else np.take_along_axis(values, active_samples, axis=1)


def _build_feature_spec(probs: Array, thresholds: Array, effective_n: float) -> MulticlassFeatureSpec:
    """Return the spec without embeddings."""
    min_positive = float(probs.min(where=probs > 0, initial=1))
    min_prob = max(min_positive / 2, float(np.exp(MIN_RELATIVE_LOGIT)))
    log_prob_std = float(np.log(np.maximum(probs[:, :_N_MOMENT_SAMPLES], min_prob)).std())
    logit_scale = max(MulticlassFeatures.MIN_LOGIT_UNIT, log_prob_std)
    return MulticlassFeatureSpec(
        smoothing=MulticlassFeatures.PSEUDOCOUNT / (effective_n + 1),
        min_prob=min_prob,
        thresholds=thresholds,
        embeddings=(),
        has_centered_slopes=True,
        slope_scale=logit_scale,
        confidence_center=1.0,
        hinge_offset=math.log(len(probs)) + MulticlassFeatures.HINGE_OFFSET,
        temperature_weight=1 / MulticlassFeatures.POWER_WEIGHT,
        linear_weight=MulticlassFeatures.POWER_WEIGHT,
        sqrt_weight=MulticlassFeatures.POWER_WEIGHT,
        fourth_power_weight=MulticlassFeatures.POWER_WEIGHT,
        top_class_weight=1 / MulticlassFeatures.POWER_WEIGHT,
        neg_log_prob_weight=1 / logit_scale,
        hinge_weight=1 / MulticlassFeatures.POWER_WEIGHT,
        tail_knots=TAIL_KNOTS,
    )


def _choose_center_count(n_samples: int, n_classes: int, n_active: int) -> int:
    """Return the number of kernel centers for each class."""
    if n_classes > _MAX_KERNEL_CLASSES:
        return 0
    base_count = min(_BASE_N_CENTERS, 2 + MulticlassFeatures.CENTERS_PER_CLASS * (n_classes - 1))
    growth = np.clip((n_samples / _CENTER_GROWTH_SAMPLES) ** (1 / 3), 1, 2)
    return min(n_active // MulticlassFeatures.SAMPLES_PER_CENTER, round(base_count * growth))


def _fit_class_axes(projected: Array, active_probs: Array, whitening: float) -> tuple[Array, Array]:
    """Return `Embedding.axes` and `Embedding.origins`, from a PCA for each class weighted by its probability."""
    stride = math.ceil(active_probs.shape[1] / _N_MOMENT_SAMPLES)
    weights = active_probs[:, None, ::stride] + F32(_DESIGN_JITTER)
    weights /= weights.sum(axis=2, keepdims=True)
    means = projected[..., ::stride] @ weights.mT
    centered = projected[..., ::stride] - means
    variances, axes = compute_principal_axes(((centered * weights) @ centered.mT).astype(float), N_CLASS_COMPONENTS)
    axis_scales = (variances + _DESIGN_JITTER * variances[:, :1] + 1e-9) ** -whitening
    total_std = np.sqrt((variances * axis_scales**2).sum(axis=1, keepdims=True) + 1e-4)
    axis_scales /= MulticlassFeatures.KERNEL_LENGTH_SCALE * total_std
    axes = (axes * axis_scales[:, :, None]).astype(F32)
    return axes, axes @ means


def _fit_embedding(
    inputs: Array,
    active_samples: Array | None,
    active_probs: Array,
    whitening: float,
    n_centers: int,
    rng: np.random.Generator,
) -> tuple[Embedding, Array]:
    """Return an embedding, and each class's active samples on its shared axes.

    Args:
        inputs: The transformed predictions, shape (n_classes, n_samples).
        active_samples: From `_select_active_samples`.
        active_probs: Each class's probability in its active samples, shape (n_classes, n_active).
        whitening: Each class axis is divided by its variance to this power.
        n_centers: Number of kernel centers for each class.
        rng: Draws the centers.
    """
    projection = np.eye(len(inputs), dtype=F32)
    if len(inputs) > _N_SHARED_COMPONENTS:
        projection = compute_principal_axes(np.cov(inputs), _N_SHARED_COMPONENTS)[1].astype(F32)
        inputs = projection @ inputs
    projected = inputs[None] if active_samples is None else inputs[:, active_samples].swapaxes(0, 1)
    axes, origins = _fit_class_axes(projected, active_probs, whitening)

    # Weighted sampling without replacement, by exponential keys. It favors samples in which the class is uncertain.
    weights = active_probs * (1 - active_probs) + _DESIGN_JITTER
    keys = rng.standard_exponential(active_probs.shape, F32) / weights
    center_indices = np.argpartition(keys, n_centers - 1, axis=1)[:, None, :n_centers]
    centers = axes @ np.take_along_axis(projected, center_indices, axis=2) - origins
    return Embedding(*map(np.ascontiguousarray, (projection, axes, origins, centers.mT))), projected


def _compute_nystrom_basis(centers: Array) -> Array:
    """Return the Nyström map from kernel values to features whose inner products approximate the kernel."""
    centers = centers.astype(float)
    half_squared_norms = np.square(centers).sum(axis=2) / 2
    gram = np.exp(centers @ centers.mT - half_squared_norms[:, :, None] - half_squared_norms[:, None])
    variances, axes = compute_principal_axes(gram, centers.shape[1])
    return (axes / np.sqrt(variances + _DESIGN_JITTER)[:, :, None]).astype(F32)


def build_design(probs: Array, effective_n: float, rng: np.random.Generator) -> MulticlassDesign:
    """Choose features for the predictions `probs`, shape (n_samples, n_classes), and evaluate them for all classes."""
    n_samples, n_classes = probs.shape
    probs = np.ascontiguousarray(probs.T, dtype=F32)
    active_samples, thresholds = _select_active_samples(probs)
    active_probs = _gather_active_samples(probs, active_samples)
    values = FeatureValues(_build_feature_spec(probs, thresholds, effective_n), probs)

    slope_feature = _gather_active_samples(values.slope_feature, active_samples)
    groups = [np.ones_like(active_probs)[:, None], slope_feature[:, None]]
    embeddings, nystrom_bases = [], []
    if (n_centers := _choose_center_count(n_samples, n_classes, active_probs.shape[1])) >= 2:
        whitening_powers = 0.0, MulticlassFeatures.WHITENING_POWER
        for inputs, whitening in zip(values.compute_embedding_inputs(), whitening_powers, strict=True):
            embedding, projected = _fit_embedding(inputs, active_samples, active_probs, whitening, n_centers, rng)
            linear, kernel = embedding.compute_features(projected)
            embeddings.append(embedding)
            nystrom_bases.append(_compute_nystrom_basis(embedding.centers))
            groups += [linear, nystrom_bases[-1] @ kernel]
    features = np.concatenate(groups, axis=1)
    indices = None
    if active_samples is not None:
        # Samples that tie with an inactive one must be inactive too, as they are in the calibration map.
        features[:, CLASS_SLOPE:] *= (active_probs > thresholds)[:, None]
        indices = active_samples + n_samples * np.arange(n_classes)[:, None]

    group_index = np.repeat(np.arange(len(groups)), [group.shape[1] for group in groups])
    spec, shared = replace(values.spec, embeddings=tuple(embeddings)), values.stack_shared_features()
    return MulticlassDesign(
        spec, probs, values.base_logits, shared, indices, features, group_index, tuple(nystrom_bases)
    )


class DesignInputs(NamedTuple):
    """The quantities from which a design is computed, for a set of alternatives of each sample.

    They include everything that depends on the full probability vector. The samples are the last axis.

    Attributes:
        probs: Predictions, shape (n_alternatives, n_samples).
        slope_feature: Shape (n_alternatives, n_samples).
        projections: The samples on the shared axes, shape (n_embeddings, n_shared_components, n_samples).
        classes: Class of each alternative, shape (n_alternatives, n_samples).
        log_weights: Log importance weight of each alternative in its sample's softmax, in the same shape.
    """

    probs: Array
    slope_feature: Array
    projections: Array
    classes: Array
    log_weights: Array

    @classmethod
    def from_all_classes(cls, values: FeatureValues) -> DesignInputs:
        """Return the inputs in which every class is an alternative."""
        probs = values.probs
        classes = np.broadcast_to(np.arange(len(probs))[:, None], probs.shape)
        return cls(probs, values.slope_feature, _stack_projections(values), classes, np.zeros_like(probs))

    def take(self, sample_indices: Array) -> DesignInputs:
        return DesignInputs(*(field.take(sample_indices, axis=-1) for field in self))

    def to_design(self, template: MulticlassDesign) -> MulticlassDesign:
        """Return the design of these samples, with the same features as `template`."""
        spec, nystrom_bases = template.feature_spec, template.nystrom_bases
        is_active = (self.probs > spec.thresholds[self.classes, 0]) & (self.log_weights > _PADDING_LOG_WEIGHT)
        indices, is_valid = _group_indices_by_class(self.classes, is_active, template.n_classes)
        groups = [np.ones_like(is_valid, F32)[:, None], self.slope_feature.take(indices)[:, None]]
        for embedding, projected, basis in zip(spec.embeddings, self.projections, nystrom_bases, strict=True):
            linear, kernel = embedding.compute_features(projected[:, indices % self.probs.shape[1]].swapaxes(0, 1))
            groups += [linear, basis @ kernel]
        features = np.concatenate(groups, axis=1)
        features *= is_valid[:, None]
        values = FeatureValues(spec, self.probs)
        logits, shared = values.base_logits + self.log_weights, values.stack_shared_features()
        return MulticlassDesign(
            spec, self.probs, logits, shared, indices, features, template.group_index, nystrom_bases, self.classes
        )


def _stack_projections(values: FeatureValues) -> Array:
    projections = values.compute_projections()
    return np.stack(projections) if projections else np.empty((0, 0, values.probs.shape[1]), F32)


def _group_indices_by_class(classes: Array, is_active: Array, n_classes: int) -> tuple[Array, Array]:
    """Return the flat indices of each class's active entries, padded to (n_classes, n_active), and a validity mask."""
    active_classes = classes[is_active]
    counts = np.bincount(active_classes, minlength=n_classes)
    is_valid = np.arange(counts.max(initial=1)) < counts[:, None]
    # Padding points at an inactive entry, because an indexed `+=` applies only one update for each index.
    indices = np.full(is_valid.shape, is_active.argmin())
    indices[is_valid] = np.flatnonzero(is_active)[np.argsort(active_classes, kind="stable")]
    return indices, is_valid


def sample_alternatives(
    scores: Tensor, logits: bool, labels: Array, spec: MulticlassFeatureSpec, rng: np.random.Generator
) -> tuple[DesignInputs, Array]:
    """Sample the alternatives of each sample, reading `scores`, shape (n_samples, n_classes), block by block.

    Returns:
        The inputs of a design, and the index of each label among its sample's alternatives, shape (n_samples,).
    """
    uniforms = rng.random((len(labels), _N_SAMPLED_CLASSES))

    def sample_block(block: slice) -> DesignInputs:
        values = FeatureValues(spec, compute_host_probs(scores[block], logits, "float32").T)
        proposal = np.exp(values.base_logits.T * F32(_PROPOSAL_EXPONENT))
        classes, log_weights = sample_classes(proposal, labels[block], uniforms[block])
        probs = np.take_along_axis(values.probs, classes.T, axis=0)
        slope_feature = np.take_along_axis(values.slope_feature, classes.T, axis=0)
        return DesignInputs(probs, slope_feature, _stack_projections(values), classes.T, log_weights.T)

    blocks = map_blocks(sample_block, len(labels), 2 * BLOCK_SIZE // scores.shape[1])
    inputs = DesignInputs(*(np.concatenate(field, axis=-1) for field in zip(*blocks, strict=True)))
    return inputs, (inputs.classes == labels).argmax(axis=0)


def sample_classes(proposal: Array, labels: Array, uniforms: Array) -> tuple[Array, Array]:
    """Draw a set of classes for each sample that includes its most probable class and its label.

    Args:
        proposal: Unnormalized sampling probabilities, shape (n_samples, n_classes).
        labels: Class indices, shape (n_samples,).
        uniforms: Uniform random numbers, shape (n_samples, n_draws).

    Returns:
        The classes and their log importance weights, each of shape (n_samples, 1 + n_draws). The most probable class
        is first, with weight 1. Repeats of a class are padding, and its first occurrence carries their weight.
    """
    n_samples, n_classes = proposal.shape
    sample_index = np.arange(n_samples)[:, None]
    top_class = proposal.argmax(axis=1)
    proposal = proposal.astype(float)
    np.put_along_axis(proposal, top_class[:, None], 0, axis=1)
    cdf = proposal.cumsum(axis=1)
    totals = cdf[:, -1:].copy()
    cdf /= totals
    cdf += sample_index  # makes the flattened array sorted, so that one search serves all samples
    draws = np.searchsorted(cdf.ravel(), uniforms.clip(1e-9, 1 - 1e-9) + sample_index) - n_classes * sample_index
    draws[:, 0] = np.where(labels == top_class, draws[:, 0], labels)
    draws.sort(axis=1)

    counts = (draws[:, :, None] == draws[:, None]).sum(axis=2)
    expected_counts = draws.shape[1] * np.take_along_axis(proposal, draws, axis=1) / totals
    log_weights = np.where(np.diff(draws, prepend=-1) > 0, np.log(counts / expected_counts), _PADDING_LOG_WEIGHT)
    return np.column_stack([top_class, draws]), np.column_stack([np.zeros(n_samples), log_weights]).astype(F32)
