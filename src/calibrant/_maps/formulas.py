"""The calibration maps that several calibrators use.

They contain only operations that `primitives` can trace. In the docstrings, f is the predicted probability. A field
`logits` says whether the input scores are logits or probabilities.
"""

from dataclasses import dataclass

import numpy as np

from calibrant._maps.primitives import (
    MAX_FINITE_LOGIT,
    CalibrationMap,
    clip_to_range,
    compute_log_odds,
    get_column,
    interpolate,
    lookup_bins,
    normalize_rows,
    sigmoid,
    softmax,
)
from calibrant._storage.schema import saved_as
from calibrant._utils.arrays import TINY, Array


@saved_as("scale", "logits", "floor", ceiling="complement_floor")
@dataclass(frozen=True)
class ScoreScale:
    """Converts scores to probabilities, log-probabilities or log-odds.

    Attributes:
        floor: Lower bound on f before a logarithm.
        complement_floor: Lower bound on 1 - f before a logarithm.
    """

    logits: bool
    floor: float = TINY
    complement_floor: float = TINY

    def to_binary_log_probs(self, scores: Array) -> tuple[Array, Array]:
        """Return log(1 - f) and log(f) for binary `scores`, shape (n_samples,)."""
        if not self.logits:
            return np.log(np.maximum(1 - scores, self.complement_floor)), np.log(np.maximum(scores, self.floor))
        log_odds = self.to_log_odds(scores)
        log_normalizer = np.log(1 + np.exp(-np.abs(log_odds)))
        return np.minimum(-log_odds, 0) - log_normalizer, np.minimum(log_odds, 0) - log_normalizer

    def to_log_odds(self, scores: Array) -> Array:
        """Return finite log-odds for binary `scores`."""
        if self.logits:
            return clip_to_range(scores, -MAX_FINITE_LOGIT, MAX_FINITE_LOGIT)
        return compute_log_odds(scores, self.floor, self.complement_floor)

    def to_log_probs(self, scores: Array) -> Array:
        """Return log(f), up to a constant per sample, for `scores` of shape (n_samples, n_classes)."""
        return np.maximum(scores, -MAX_FINITE_LOGIT) if self.logits else np.log(np.maximum(scores, self.floor))

    def to_probs(self, scores: Array, is_binary: bool) -> Array:
        if not self.logits:
            return scores
        return sigmoid(scores) if is_binary else softmax(scores)


@saved_as("polynomial", "scale", "coefficients", "low", "high")
@dataclass(frozen=True, eq=False)
class PolynomialMap:
    """sigmoid(c[0] + c[1] x + c[2] x^2 + ...) for the `coefficients` c and the log-odds x, clipped to [low, high]."""

    scale: ScoreScale
    coefficients: Array
    low: float
    high: float

    def __call__(self, scores: Array) -> Array:
        log_odds = clip_to_range(self.scale.to_log_odds(scores), self.low, self.high)
        polynomial = self.coefficients[-1]
        for coefficient in self.coefficients[-2::-1]:  # Horner's method
            polynomial = polynomial * log_odds + coefficient
        return sigmoid(polynomial)


@saved_as("logit-curve", "logits", "knots", "values")
@dataclass(frozen=True, eq=False)
class PiecewiseLogitMap:
    """A piecewise linear function from predicted log-odds (`knots`) to calibrated log-odds (`values`)."""

    logits: bool
    knots: Array
    values: Array

    def __call__(self, scores: Array) -> Array:
        return sigmoid(interpolate(ScoreScale(self.logits).to_log_odds(scores), self.knots, self.values))


@saved_as("broken-line", "knots", "values")
@dataclass(frozen=True, eq=False)
class PiecewiseLinearMap:
    """A piecewise linear function from scores (`knots`) to probabilities (`values`)."""

    knots: Array
    values: Array

    def __call__(self, scores: Array) -> Array:
        return interpolate(scores, self.knots, self.values)


@saved_as("histogram", "logits", "edges", "values")
@dataclass(frozen=True, eq=False)
class HistogramMap:
    """A step function of f, with the lower edge and the calibrated probability of each bin."""

    logits: bool
    edges: Array
    values: Array

    def __call__(self, scores: Array) -> Array:
        return lookup_bins(ScoreScale(self.logits).to_probs(scores, is_binary=True), self.edges, self.values)


@saved_as("tempered", "logits", "inverse_temperature", "bias", binary="is_binary")
@dataclass(frozen=True, eq=False)
class TemperatureMap:
    """softmax(inverse_temperature * log(f) + bias). `bias` has shape (n_classes,), also in the binary case."""

    logits: bool
    is_binary: bool
    inverse_temperature: float
    bias: Array | None = None

    def __call__(self, scores: Array) -> Array:
        scale = ScoreScale(self.logits)
        if self.is_binary:
            log_odds = scale.to_log_odds(scores) * self.inverse_temperature
            return sigmoid(log_odds if self.bias is None else log_odds + (self.bias[1] - self.bias[0]))
        log_probs = scale.to_log_probs(scores) * self.inverse_temperature
        return softmax(log_probs if self.bias is None else log_probs + self.bias)


@saved_as("tempered-mix", tempered="temperature_map", k="n_classes", shares="mixture_weights")
@dataclass(frozen=True, eq=False)
class TemperatureMixtureMap:
    """A mixture of the temperature-scaled, the original and the uniform distribution."""

    temperature_map: TemperatureMap
    n_classes: int
    mixture_weights: Array

    def __call__(self, scores: Array) -> Array:
        original = ScoreScale(self.temperature_map.logits).to_probs(scores, self.temperature_map.is_binary)
        weights = self.mixture_weights
        return self.temperature_map(scores) * weights[0] + original * weights[1] + weights[2] / self.n_classes


@saved_as("log-linear", "scale", "weights", "bias", first="temperature_map", mixing="smoothing")
@dataclass(frozen=True, eq=False)
class LogLinearMap:
    """softmax(W log(f) + bias), for vector and matrix scaling.

    Attributes:
        weights: W, shape (n_classes, n_classes), or its diagonal, shape (n_classes,).
        temperature_map: If set, f is the output of this map, mixed with the uniform distribution.
        smoothing: The weight of the uniform distribution in that mixture.
    """

    scale: ScoreScale
    weights: Array
    bias: Array
    temperature_map: TemperatureMap | None = None
    smoothing: float = 0.0

    def compute_log_probs(self, scores: Array) -> list[Array]:
        """Return [log(1 - f), log(f)] for two classes, or else [log(f)] with shape (n_samples, n_classes)."""
        n_classes, scale = len(self.bias), self.scale
        if self.temperature_map is not None:
            scores = self.temperature_map(scores) * (1 - self.smoothing) + self.smoothing / n_classes
            scale = ScoreScale(logits=False)
        if n_classes == 2:
            return list(scale.to_binary_log_probs(scores))
        return [np.log(np.maximum(scale.to_probs(scores, is_binary=False), scale.floor))]

    def __call__(self, scores: Array) -> Array:
        log_probs, weights = self.compute_log_probs(scores), self.weights
        is_diagonal = weights.ndim == 1
        if len(self.bias) > 2:
            return softmax((log_probs[0] * weights if is_diagonal else log_probs[0] @ weights.T) + self.bias)
        # The log-odds are the difference between the two classes' outputs.
        slopes = (-weights[0], weights[1]) if is_diagonal else weights[1] - weights[0]
        return sigmoid(log_probs[0] * slopes[0] + log_probs[1] * slopes[1] + (self.bias[1] - self.bias[0]))


@saved_as("one-vs-rest", "logits", "maps")
@dataclass(frozen=True, eq=False)
class OneVsAllMap:
    """A binary map of each class's probability, followed by normalization."""

    logits: bool
    maps: tuple[CalibrationMap, ...]

    def __call__(self, scores: Array) -> Array:
        probs = ScoreScale(self.logits).to_probs(scores, is_binary=False)
        columns = [binary_map(get_column(probs, index)) + TINY for index, binary_map in enumerate(self.maps)]
        return normalize_rows(np.stack(columns, axis=1))


@saved_as("per-label", "maps")
@dataclass(frozen=True, eq=False)
class PerLabelMap:
    """A binary map for each label of a multi-label problem."""

    maps: tuple[CalibrationMap, ...]

    def __call__(self, scores: Array) -> Array:
        return np.stack([binary_map(get_column(scores, index)) for index, binary_map in enumerate(self.maps)], axis=1)


@saved_as("offered-options", "logits", k="n_classes", inner="base_map")
@dataclass(frozen=True, eq=False)
class MaskedClassesMap:
    """`base_map` for multiple-choice samples that are padded to `n_classes`. The padding gets probability 0."""

    logits: bool
    n_classes: int
    base_map: CalibrationMap

    def compute_class_mask(self, scores: Array) -> Array:
        """Return False for padding, which is a logit of minus infinity or a trailing probability of 0."""
        if self.logits:
            return scores > np.float64(-MAX_FINITE_LOGIT)
        return scores @ np.tri(self.n_classes) > 0  # the product is a reverse cumulative sum

    def __call__(self, scores: Array) -> Array:
        probs = (self.base_map(scores) + TINY) * self.compute_class_mask(scores)
        return probs / (probs @ np.ones((self.n_classes, 1)))


@saved_as("rescaled", "factor", inner="base_map")
@dataclass(frozen=True, eq=False)
class RescaledMap:
    """`base_map` applied to logits that are multiplied by `factor`."""

    factor: float
    base_map: CalibrationMap

    def __call__(self, scores: Array) -> Array:
        return self.base_map(scores * self.factor)
