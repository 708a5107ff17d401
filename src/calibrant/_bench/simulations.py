"""Simulated classifiers whose true probabilities are known."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibrant._kernels.logistic import logit, sigmoid, softmax
from calibrant._utils.arrays import Array, to_two_columns

type Generator = np.random.Generator


@dataclass(frozen=True, eq=False)
class Simulation:
    """Predictions, the true probabilities behind them, and labels drawn from those."""

    probs: Array
    true_probs: Array
    y: Array
    weights: Array | None = None
    clusters: Array | None = None


def draw_labels(true_probs: Array, rng: Generator) -> Array:
    """Draw one class index per sample from `true_probs`, shape (n_samples,) or (n_samples, n_classes)."""
    cumulative = to_two_columns(true_probs).cumsum(axis=1)
    return np.minimum((cumulative <= rng.random((len(true_probs), 1))).sum(axis=1), cumulative.shape[1] - 1)


def _scale_logits(probs: Array, slope: float, shift: float | Array = 0.0) -> Array:
    with np.errstate(divide="ignore"):
        return sigmoid(slope * logit(probs) + shift) if probs.ndim == 1 else softmax(slope * np.log(probs) + shift)


def _sample_logit_shift(probs: Array, rng: Generator, std: float) -> float | Array:
    return rng.normal(0, std, probs.shape[1:])


def _transform_confidence(probs: Array, transform: Callable[[Array], Array]) -> Array:
    """Apply `transform` to the positive or the top class's probability, and rescale the other classes."""
    if probs.ndim == 1:
        return np.clip(transform(probs), 0.002, 0.998)
    confidence = probs.max(axis=1, keepdims=True)
    new_confidence = np.clip(transform(confidence), 0.002, 0.998)
    other_probs = np.where(probs == confidence, 0, probs + 1e-12)
    return np.where(
        probs == confidence, new_confidence, other_probs * (1 - new_confidence) / other_probs.sum(axis=1, keepdims=True)
    )


def _apply_step_function(probs: Array, rng: Generator) -> Array:
    n_steps = rng.integers(3, 9)
    return _transform_confidence(probs, lambda p: (np.floor(p * n_steps).clip(max=n_steps - 1) + 0.5) / n_steps)


def _add_gaussian_bump(probs: Array, rng: Generator) -> Array:
    center = np.quantile(probs if probs.ndim == 1 else probs.max(axis=1), rng.uniform(0.2, 0.8))
    width, height = rng.uniform(0.015, 0.05), rng.uniform(0.1, 0.3) * (1 if center < 0.5 else -1)
    return _transform_confidence(probs, lambda p: p + height * np.exp(-0.5 * ((p - center) / width) ** 2))


def _add_sinusoid(probs: Array, rng: Generator) -> Array:
    cycles, height, phase = rng.uniform(1.5, 7), rng.uniform(0.03, 0.12), rng.uniform(0, 7)
    return _transform_confidence(probs, lambda p: p + height * 4 * p * (1 - p) * np.sin(2 * np.pi * cycles * p + phase))


def _apply_vector_scaling(probs: Array, rng: Generator) -> Array:
    n_classes = probs.shape[1]
    return softmax(np.log(probs) * rng.lognormal(0, 0.2, n_classes) + rng.normal(0, 0.4, n_classes))


def _apply_class_mixing(probs: Array, rng: Generator) -> Array:
    mixing_rate = rng.uniform(0.05, 0.3)
    return (1 - mixing_rate) * probs + mixing_rate * np.roll(probs, 1, axis=1)


def _apply_small_error(probs: Array, rng: Generator) -> Array:
    return _scale_logits(probs, rng.choice([0.9, 1.1]), _sample_logit_shift(probs, rng, 0.05))


def _apply_moderate_error(probs: Array, rng: Generator) -> Array:
    return _scale_logits(probs, rng.choice([0.7, 0.85, 1.3]), _sample_logit_shift(probs, rng, 0.2))


def _apply_large_error(probs: Array, rng: Generator) -> Array:
    return _scale_logits(probs, rng.choice([0.25, 0.5, 2.5]), _sample_logit_shift(probs, rng, 0.6))


SIMULATION_FAMILIES: dict[str, Callable[[Array, Generator], Array]] = {
    "calibrated": lambda probs, rng: probs,
    "slightly off": _apply_small_error,
    "far off": _apply_large_error,
    "steps": _apply_step_function,
    "narrow bump": _add_gaussian_bump,
    "waves": _add_sinusoid,
    "class-specific": _apply_vector_scaling,
    "cross-class": _apply_class_mixing,
    "rare positives": _apply_moderate_error,
    "heavy ties": lambda probs, rng: _scale_logits(probs, 0.8, 0.3 * np.sin(probs * rng.uniform(50, 500))),
    "weights": _apply_moderate_error,
    "clusters": _apply_moderate_error,
}
MULTICLASS_FAMILIES = ("class-specific", "cross-class")


def _sample_predictions(family: str, n_samples: int, n_classes: int, rng: Generator) -> Array:
    """Return random predictions, shape (n_samples,) for two classes and otherwise (n_samples, n_classes)."""
    is_rare = family == "rare positives"
    if n_classes == 2:
        probs = sigmoid(
            rng.normal(-4.5, 1.2, n_samples)
            if is_rare
            else rng.normal(rng.normal(0, 0.7), rng.uniform(0.7, 3), n_samples)
        )
        return probs.round(1).clip(0.05, 0.95) if family == "heavy ties" else probs
    logits = rng.normal(0, rng.uniform(0.8, 2), (n_samples, n_classes))
    logits[np.arange(n_samples), rng.integers(n_classes, size=n_samples)] += (
        rng.uniform(0.5, 1.5) * np.log(n_classes) * rng.exponential(size=n_samples)
    )
    logits[:, 0] += (5 + np.log(n_classes)) * is_rare
    probs = softmax(logits)
    return probs[rng.integers(min(n_samples, 20), size=n_samples)] if family == "heavy ties" else probs


def simulate_dataset(family: str, n_samples: int, n_classes: int, seed: int, *, calibrated: bool = False) -> Simulation:
    """Simulate one data set.

    Args:
        family: A key of `SIMULATION_FAMILIES`.
        calibrated: Use the predictions as the true probabilities, with the family's weights and clusters.
    """
    rng = np.random.default_rng([seed, n_samples, n_classes, list(SIMULATION_FAMILIES).index(family)])
    probs = _sample_predictions(family, n_samples, n_classes, rng)
    true_probs = probs if calibrated else SIMULATION_FAMILIES[family](probs, rng)
    if family == "clusters":  # ten samples share a uniform draw, which leaves each one's marginal unchanged
        clusters = np.arange(n_samples) // 10
        uniforms = np.where(rng.random(n_samples) < 0.7, rng.random(n_samples)[clusters], rng.random(n_samples))
        y = (to_two_columns(true_probs).cumsum(axis=1) <= uniforms[:, None]).sum(axis=1).clip(max=n_classes - 1)
        return Simulation(probs, true_probs, y, clusters=clusters)
    weights = rng.lognormal(0, 1, n_samples) if family == "weights" else None
    return Simulation(probs, true_probs, draw_labels(true_probs, rng), weights)
