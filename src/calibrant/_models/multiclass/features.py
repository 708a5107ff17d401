"""The features of the multiclass model, and the calibration map that applies fitted coefficients to them.

Calibrators are saved as these objects, so the objects store every tuned number that they use. The exporters trace
this code with a `TraceNode` in place of an array, which supports NumPy functions but neither indexing nor branching.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant._maps.formulas import ScoreScale, TemperatureMap
from calibrant._maps.primitives import TraceNode, as_dtype_of, softmax
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import Array

F32 = np.float32

TAIL_KNOTS = 3.0, 5.0, 7.0  # in -log(1 - confidence), so at the confidences 0.95, 0.993 and 0.999
N_SMOOTH_FEATURES = 8
N_SHARED_FEATURES = N_SMOOTH_FEATURES + len(TAIL_KNOTS)
_TAIL_KNOT_SPACING = 2
TOP_CLASS_MARGIN = 1e-5  # logit margin by which a preserved predicted class leads; above float32's rounding error
_MIN_KERNEL_EXPONENT = -30  # smaller kernel values lead to subnormal float32 products, which are slow


@saved_as("view", "projection", "axes", "origins", centres="centers")
@dataclass(frozen=True, eq=False)
class Embedding:
    """A PCA embedding of transformed probability vectors, with axes and kernel centers for each class.

    Attributes:
        projection: Principal axes that all classes share, shape (n_shared_components, n_classes).
        axes: Each class's axes in units of the kernel length, shape (n_classes, n_components, n_shared_components).
        origins: Each class's mean along its axes, shape (n_classes, n_components, 1).
        centers: Each class's kernel centers, shape (n_classes, n_centers, n_components).
    """

    projection: Array
    axes: Array
    origins: Array
    centers: Array

    def compute_features(self, projected: Array) -> tuple[Array, Array]:
        """Return each class's linear features and Gaussian kernel values.

        Args:
            projected: Samples on the shared axes, shape (n_shared_components, n_samples), optionally with a leading
                axis of classes.

        Returns:
            Arrays of shape (n_classes, n_components, n_samples) and (n_classes, n_centers, n_samples).
        """
        linear = self.axes @ projected - self.origins
        exponent = self.centers @ linear
        exponent -= np.expand_dims(np.einsum("kdn,kdn->kn", linear, linear), 1) / 2
        exponent -= np.square(self.centers).sum(axis=2, keepdims=True) / 2
        exponent = np.maximum(exponent, _MIN_KERNEL_EXPONENT, out=exponent)
        return linear, np.exp(exponent, out=exponent)

    def reorder_classes(self, order: Array) -> Embedding:
        """Return the embedding whose class `i` is class `order[i]` of this one."""
        projection = self.projection.take(order, axis=1)
        return Embedding(projection, self.axes[order], self.origins[order], self.centers[order])


@saved_as(
    "features",
    *("thresholds", "temperature_weight", "linear_weight", "fourth_power_weight", "top_class_weight", "tail_knots"),
    mixing="smoothing",
    floor="min_prob",
    views="embeddings",
    centred_slopes="has_centered_slopes",
    slope_unit="slope_scale",
    confidence_pivot="confidence_center",
    likely_knee="hinge_offset",
    root_weight="sqrt_weight",
    surprise_weight="neg_log_prob_weight",
    likely_weight="hinge_weight",
)
@dataclass(frozen=True, eq=False)
class MulticlassFeatureSpec:
    """The parameters that define the features of any predictions.

    Each `*_weight` field multiplies one shared feature; see `FeatureValues.iter_shared_features`.

    Attributes:
        smoothing: Weight of the uniform distribution that is mixed into the predictions, so that a 0 can be corrected.
        min_prob: Probabilities are clipped at this in `neg_log_prob`.
        thresholds: A class is *active* in a sample if its probability exceeds this, shape (n_classes, 1). Its class
            features other than the bias are 0 elsewhere.
        embeddings: One embedding for each of `FeatureValues.compute_embedding_inputs`, or none.
        has_centered_slopes: Whether a class's slope multiplies its centered logit rather than its log probability.
        slope_scale: Divisor of that slope feature.
        confidence_center: The confidence at which the confidence-dependent temperature has no effect.
        hinge_offset: The hinge feature is nonzero where the log probability exceeds minus this.
        tail_knots: Centers of the features that correct only very confident predictions.
    """

    smoothing: float
    min_prob: float
    thresholds: Array
    embeddings: tuple[Embedding, ...]
    has_centered_slopes: bool
    slope_scale: float
    confidence_center: float
    hinge_offset: float
    temperature_weight: float
    linear_weight: float
    sqrt_weight: float
    fourth_power_weight: float
    top_class_weight: float
    neg_log_prob_weight: float
    hinge_weight: float
    tail_knots: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class FeatureValues:
    """The features that `spec` defines for `probs`, shape (n_classes, n_samples). Each is computed on first use."""

    spec: MulticlassFeatureSpec
    probs: Array

    @cached_property
    def base_logits(self) -> Array:
        """The smoothed log probabilities, which are the prior mean of log C."""
        return np.log(self.probs * (1 - self.spec.smoothing) + self.spec.smoothing / len(self.spec.thresholds))

    @cached_property
    def neg_log_prob(self) -> Array:
        return np.maximum(-np.log(np.maximum(self.probs, self.spec.min_prob)), 0)

    @property
    def slope_feature(self) -> Array:
        """The feature that a class's slope multiplies. Unlike log f, a centered logit does not saturate near f = 1."""
        if not self.spec.has_centered_slopes:
            return self.base_logits / self.spec.slope_scale
        return (np.mean(self.neg_log_prob, axis=0) - self.neg_log_prob) / self.spec.slope_scale

    def iter_shared_features(self) -> Iterator[tuple[float, Array]]:
        """Yield the weight and the values of each feature that has one coefficient for all classes."""
        spec, probs = self.spec, self.probs
        confidence, squares = np.max(probs, axis=0), probs * probs
        is_top = probs >= confidence
        yield spec.temperature_weight, self.base_logits
        yield spec.linear_weight, probs
        yield spec.sqrt_weight, np.sqrt(probs)
        yield spec.fourth_power_weight, squares * squares
        yield 1.0, self.base_logits * (confidence - spec.confidence_center)
        yield float(F32(spec.top_class_weight)), is_top
        yield spec.neg_log_prob_weight, self.neg_log_prob
        yield spec.hinge_weight, np.maximum(self.base_logits + spec.hinge_offset, 0)
        if spec.tail_knots:
            # Triangular basis functions, of which the last is constant beyond its knot.
            position = -np.log(np.maximum(1 - confidence, math.exp(-spec.tail_knots[-1])))
            for knot in spec.tail_knots:
                yield 1.0, is_top * np.maximum(1 - np.abs(position - knot) / _TAIL_KNOT_SPACING, 0)

    def stack_shared_features(self) -> Array:
        """Return the weighted shared features, shape (n_classes, N_SHARED_FEATURES, n_samples)."""
        stacked = np.empty((len(self.probs), N_SHARED_FEATURES, self.probs.shape[1]), F32)
        for index, (weight, feature) in enumerate(self.iter_shared_features()):
            stacked[:, index] = feature * weight
        return stacked

    def compute_embedding_inputs(self) -> list[Array]:
        """Return the input of each embedding. The first resolves large probabilities, and the second small ones."""
        return [np.sqrt(self.probs), np.sqrt(self.neg_log_prob)]

    def compute_projections(self) -> list[Array]:
        """Return the samples on each embedding's shared axes, each of shape (n_shared_components, n_samples)."""
        inputs = self.compute_embedding_inputs() if self.spec.embeddings else []
        return [embedding.projection @ x for embedding, x in zip(self.spec.embeddings, inputs, strict=True)]


def _apply_to_active(function: Callable[[list[Array]], Array], inputs: list[Array], is_active: Array) -> Array:
    """Return `function(inputs)`, skipping inactive entries where possible. The caller must mask those entries.

    Args:
        function: Returns the shape (n_classes, n_samples). It also accepts inputs with a leading axis of classes.
        inputs: Arrays of shape (n_shared_components, n_samples).
        is_active: Shape (n_classes, n_samples). An export evaluates `function` everywhere.
    """
    if isinstance(is_active, TraceNode) or (n_active := is_active.sum(axis=1).max()) == is_active.shape[1]:
        return function(inputs)
    indices = np.argsort(~is_active, axis=1, kind="stable")[:, :n_active]
    active_values = function([x.take(indices, axis=1).swapaxes(0, 1) for x in inputs])
    values = np.zeros(is_active.shape, active_values.dtype)
    np.put_along_axis(values, indices, active_values, axis=1)
    return values


@saved_as(
    "vector-model",
    *("logits", "keep_predicted_class", "bias", "slope", "inverse_temperature"),
    features="feature_spec",
    shared="shared_coef",
    local="embedding_coef",
    lead="top_class_margin",
)
@dataclass(frozen=True, eq=False)
class MulticlassMap:
    """The calibration map of a fitted multiclass model. It maps (n_samples, n_classes) scores to probabilities.

    Attributes:
        logits: Whether the scores are logits.
        keep_predicted_class: Whether the class with the highest score always gets the highest probability.
        feature_spec: Defines the features.
        shared_coef: Shape (N_SHARED_FEATURES,).
        bias: Shape (n_classes, 1).
        slope: Shape (n_classes, 1).
        embedding_coef: Coefficients of the linear features and then of the kernel values of each embedding, each of
            shape (n_classes, 1, n_features).
        inverse_temperature: Applied to the scores before the features are computed.
        top_class_margin: Logit margin for `keep_predicted_class`. The default is for files that lack this field.
    """

    logits: bool
    keep_predicted_class: bool
    feature_spec: MulticlassFeatureSpec
    shared_coef: Array
    bias: Array
    slope: Array
    embedding_coef: tuple[Array, ...]
    inverse_temperature: float = 1.0
    top_class_margin: float = 1e-9

    keeps_single_precision = True

    def reorder_classes(self, order: Array) -> MulticlassMap:
        """Return the map whose class `i` is class `order[i]` of this one."""
        embeddings = tuple(embedding.reorder_classes(order) for embedding in self.feature_spec.embeddings)
        spec = replace(self.feature_spec, thresholds=self.feature_spec.thresholds[order], embeddings=embeddings)
        coef = tuple(block[order] for block in self.embedding_coef)
        return replace(self, feature_spec=spec, bias=self.bias[order], slope=self.slope[order], embedding_coef=coef)

    def _sum_embedding_terms(self, projections: list[Array]) -> Array:
        pairs = zip(self.feature_spec.embeddings, projections, strict=True)
        blocks = (block for embedding, projected in pairs for block in embedding.compute_features(projected))
        first, *remaining = (coef @ block for coef, block in zip(self.embedding_coef, blocks, strict=True))
        return np.squeeze(sum(remaining, first), 1)

    def _compute_logits(self, probs: Array) -> Array:
        """Return log C, up to a constant for each sample, in the shape of `probs`: (n_classes, n_samples)."""
        values, is_active = FeatureValues(self.feature_spec, probs), probs > self.feature_spec.thresholds
        logits = values.slope_feature * self.slope
        if self.feature_spec.embeddings:
            logits += _apply_to_active(self._sum_embedding_terms, values.compute_projections(), is_active)
        logits *= is_active
        logits += values.base_logits
        logits += self.bias
        for coef, (weight, feature) in zip(self.shared_coef.tolist(), values.iter_shared_features(), strict=True):
            logits += feature * as_dtype_of(probs, coef * weight)
        return logits

    def _to_probs(self, scores: Array) -> Array:
        if self.inverse_temperature == 1:
            return ScoreScale(self.logits).to_probs(scores, is_binary=False)
        return TemperatureMap(self.logits, False, self.inverse_temperature)(scores)

    def __call__(self, scores: Array) -> Array:
        logits = np.transpose(self._compute_logits(np.transpose(self._to_probs(scores))))
        if self.keep_predicted_class:  # raise the predicted class's logit to just above the maximum
            top = (scores >= np.max(scores, axis=1, keepdims=True)) * 1.0
            logits = logits * (1 - top) + top * np.max(logits, axis=1, keepdims=True) + top * self.top_class_margin
        return softmax(logits)
