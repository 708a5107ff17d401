"""The alternative hypotheses of a monitor, their likelihood ratios, and the e-process that mixes them.

The null hypothesis is that each true logit is within `tolerance` of the predicted one. Under it, the likelihood ratio
of every alternative has an expectation of at most 1. The mixture weights, over streams, alternatives and start steps,
sum to at most 1, so the mixture is a nonnegative supermartingale. By Ville's inequality, the probability that it ever
reaches 1 / alpha is at most alpha.

A *stream* is one binary problem, evaluated either on all samples or on the samples of one group.
"""

from dataclasses import dataclass

import numpy as np

from calibrant._inference.result import Direction
from calibrant._kernels.logistic import logit, logsumexp, sigmoid
from calibrant._storage.schema import saved_as
from calibrant._summary.bins import BinStatistics
from calibrant._utils.arrays import TINY, Array

SHIFT, SLOPE, CURVATURE = range(3)

# Unnormalized mixture weight by shape and effect size, in logits. The sizes are spaced geometrically, so that some
# alternative is close to any true effect.
_ALTERNATIVE_WEIGHTS = {
    SHIFT: {0.02: 1, 0.05: 2, 0.1: 4, 0.2: 10, 0.4: 8, 0.8: 3, 1.6: 2},
    SLOPE: {0.03: 1, 0.08: 2, 0.16: 4, 0.32: 6, 0.64: 2},
    CURVATURE: {0.05: 1, 0.15: 2, 0.45: 2},
}
MAX_CENTERED_LOGIT = 4.0  # the slope and curvature features are constant beyond this distance from the center
_MIN_LIKELIHOOD_RATIO = 1e-6  # of a single sample
_START_WEIGHT_SCALE = 10  # in steps; see `_compute_log_start_weight`


@saved_as("bets", "shapes", sizes="effect_sizes", stakes="mixture_weights")
@dataclass(frozen=True, eq=False)
class Alternatives:
    """The alternative hypotheses, each a departure of the true logits from the predicted ones.

    Attributes:
        shapes: SHIFT, SLOPE or CURVATURE, shape (n_alternatives,).
        effect_sizes: Signed coefficient of each shape's feature, shape (n_alternatives,).
        mixture_weights: Shape (n_alternatives,). They sum to 1.
    """

    shapes: Array
    effect_sizes: Array
    mixture_weights: Array

    @classmethod
    def build_default(cls) -> Alternatives:
        """Return every entry of `_ALTERNATIVE_WEIGHTS` with both signs."""
        entries = [
            (shape, sign * effect_size, weight)
            for shape, weights_by_size in _ALTERNATIVE_WEIGHTS.items()
            for effect_size, weight in weights_by_size.items()
            for sign in (1, -1)
        ]
        shapes, effect_sizes, weights = np.array(entries).T
        return cls(shapes.astype(np.int64), effect_sizes, weights / weights.sum())

    def get_direction(self, index: int) -> Direction:
        """Return the direction of the miscalibration under alternative `index`."""
        is_positive = self.effect_sizes[index] > 0
        if self.shapes[index] == SHIFT:
            return "too low" if is_positive else "too high"
        if self.shapes[index] == SLOPE:
            return "under-confident" if is_positive else "over-confident"
        return "mixed"

    def _compute_logit_offsets(self, centered_logits: Array, tolerance: float) -> Array:
        """Return each alternative's logit minus the nearest logit in the null, shape (n_alternatives, n_bins)."""
        x = centered_logits.clip(-MAX_CENTERED_LOGIT, MAX_CENTERED_LOGIT)
        features = np.stack([np.ones_like(x), x, 2 * np.abs(x) - 1.6])
        effects = self.effect_sizes[:, None] * features[self.shapes]
        # The size of a shift is measured from the boundary of the null, and the other sizes from the prediction.
        thresholds = np.where(self.shapes == SHIFT, 0, tolerance)[:, None]
        return np.sign(effects) * np.maximum(np.abs(effects) - thresholds, 0)

    def compute_log_ratios(
        self, bin_stats: BinStatistics, centered_logits: Array, tolerance: float, max_weights: Array
    ) -> Array:
        """Compute the log likelihood ratio of each alternative against the boundary of the null.

        A sample with weight w and label y has the e-value 1 + t w (y - p), where p is the probability at the boundary.
        The coefficient t is chosen so that this equals the likelihood ratio for unweighted samples. The log e-value is
        concave in w, so its value at the largest weight, scaled linearly, is a lower bound for every smaller weight.

        Args:
            bin_stats: Shape (n_streams, n_bins).
            centered_logits: Logit of each bin minus the problem's logit center, shape (n_bins,).
            tolerance: Half-width of the null hypothesis, in logits.
            max_weights: Largest weight of a negative and of a positive sample, shape (2,).

        Returns:
            Shape (n_streams, n_alternatives).
        """
        stream_indices, bin_indices = np.nonzero(bin_stats.weight)
        nonempty = bin_stats[stream_indices, bin_indices]
        offsets = self._compute_logit_offsets(centered_logits, tolerance)[:, bin_indices]
        null_logits = logit(nonempty.mean_prediction.clip(1e-12, 1 - 1e-12)) + tolerance * np.sign(offsets)
        p = sigmoid(null_logits)

        negative_weight, positive_weight = max_weights
        variance = p * (1 - p) * (positive_weight * (1 - p) + negative_weight * p)
        t = (sigmoid(null_logits + offsets) - p) / (variance + TINY)
        max_decrease = 1 - _MIN_LIKELIHOOD_RATIO
        t = t.clip(-max_decrease / (positive_weight * (1 - p)), max_decrease / (negative_weight * p))

        log_ratios = nonempty.events * np.log1p(t * positive_weight * (1 - p)) / positive_weight
        log_ratios += (nonempty.weight - nonempty.events) * np.log1p(-t * negative_weight * p) / negative_weight
        n_streams = len(bin_stats.weight)
        return np.stack([np.bincount(stream_indices, values, n_streams) for values in log_ratios], axis=1)


def _compute_log_start_weight(steps: Array) -> Array:
    """Return the log mixture weight of the component that starts at each of `steps`, counted from 0.

    The components from step k on have the total weight (1 + k / _START_WEIGHT_SCALE) ** -0.5. The difference of two
    consecutive totals is written in a form that avoids cancellation.
    """
    lower = np.sqrt(1 + steps / _START_WEIGHT_SCALE)
    upper = np.sqrt(1 + (steps + 1) / _START_WEIGHT_SCALE)
    return -np.log(_START_WEIGHT_SCALE * lower * upper * (lower + upper))


@saved_as(
    "evidence",
    log_stakes="log_stream_weights",
    steps="n_active_steps",
    log_wealth="log_components",
    log_best="log_cusum",
    starts="change_points",
)
@dataclass(frozen=True, eq=False)
class EValueMixture:
    """A weighted sum of likelihood ratio processes, one for each stream, alternative and start step.

    Attributes:
        log_stream_weights: Log mixture weight of each stream, shape (n_streams,).
        n_active_steps: Number of steps in which each stream had samples, shape (n_streams,).
        log_components: Log of the weighted sum over start steps, shape (n_streams, n_alternatives).
        log_cusum: CUSUM statistic, the log likelihood ratio since the most likely change point, of the same shape.
        change_points: Step index and time of that change point, shape (n_streams, n_alternatives, 2).
    """

    log_stream_weights: Array
    n_active_steps: Array
    log_components: Array
    log_cusum: Array
    change_points: Array

    @classmethod
    def from_weights(cls, stream_weights: Array, n_alternatives: int) -> EValueMixture:
        """Return the mixture before the first step."""
        shape = len(stream_weights), n_alternatives
        step_counts = np.zeros(len(stream_weights), np.int64)
        return cls(np.log(stream_weights), step_counts, np.full(shape, -np.inf), np.zeros(shape), np.zeros((*shape, 2)))

    @property
    def log_stream_totals(self) -> Array:
        """Log of each stream's contribution to the e-value, shape (n_streams,)."""
        return logsumexp(np.maximum(self.log_components, -1e300))

    @property
    def log_e_value(self) -> float:
        return float(np.logaddexp.reduce(self.log_stream_totals, initial=-np.inf))

    def add_streams(self, stream_weights: Array) -> EValueMixture:
        """Return the mixture with one new stream for each of `stream_weights`."""
        added = self.from_weights(stream_weights, self.log_components.shape[1])
        return EValueMixture(**{name: np.concatenate([old, getattr(added, name)]) for name, old in vars(self).items()})

    def add_step(
        self, log_ratios: Array, is_active: Array, alternative_weights: Array, step: int, time: float
    ) -> EValueMixture:
        """Start a new component in each active stream, and multiply all components by the step's likelihood ratios.

        Args:
            log_ratios: Shape (n_streams, n_alternatives).
            is_active: Whether each stream had samples in this step, shape (n_streams,).
            alternative_weights: Mixture weights, shape (n_alternatives,).
            step: Index of this step.
            time: Its earliest time.
        """
        log_start_weights = self.log_stream_weights + _compute_log_start_weight(self.n_active_steps)
        log_new_components = log_start_weights[:, None] + np.log(alternative_weights)
        log_components = np.logaddexp(self.log_components, log_new_components) + log_ratios
        return EValueMixture(
            self.log_stream_weights,
            self.n_active_steps + is_active,
            np.where(is_active[:, None], log_components, self.log_components),
            np.maximum(self.log_cusum, 0) + log_ratios,
            np.where((self.log_cusum <= 0)[..., None], [step, time], self.change_points),
        )
