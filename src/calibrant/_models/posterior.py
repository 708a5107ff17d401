"""The interface of the binary and multiclass posteriors, on which intervals, tests and calibrators are built.

f is the prediction, C the calibration function E[y | f], and d a `Distance`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from calibrant._data.distances import Distance
from calibrant._maps.primitives import CalibrationMap
from calibrant._utils.arrays import Array


@dataclass(frozen=True, eq=False)
class PosteriorDistances:
    """The posterior of d(f, C) at a set of points, which are bins or samples.

    Attributes:
        draws: d(f, C) for each posterior draw of C, shape (n_draws, n_points).
        plugin: d(f, posterior mean of C), shape (n_points,).
        weight_fraction: Each point's fraction of the total sample weight, shape (n_points,).
    """

    draws: Array
    plugin: Array
    weight_fraction: Array

    @property
    def error_draws(self) -> Array:
        """Posterior draws of the calibration error, shape (n_draws,)."""
        return self.draws @ self.weight_fraction

    @property
    def jensen_gap(self) -> float:
        """The posterior mean error minus the plug-in error: the part whose location or sign is undetermined."""
        return float((self.draws.mean(axis=0) - self.plugin) @ self.weight_fraction)


class Posterior(ABC):
    """The posterior of the calibration function, given predictions and their outcomes.

    Attributes:
        seed: Seed of the posterior draws.
        df: Degrees of freedom of the design effect: about the number of clusters minus 1, or infinite without clusters.
    """

    seed: int
    df: float

    @property
    @abstractmethod
    def effective_n(self) -> float:
        """The effective sample size, allowing for weights, clusters and subsampling."""

    @abstractmethod
    def compute_distances(self, distance: Distance) -> PosteriorDistances:
        """Return the posterior of the `distance` between the predictions and the calibration function."""

    @abstractmethod
    def compute_vece(self, distance: Distance) -> float:
        """Return the variational estimate (V-ECE) from the out-of-fold predictions. It may be negative."""

    @abstractmethod
    def to_map(self, logits: bool, keep_order: bool) -> CalibrationMap:
        """Return the posterior mean, shrunk toward the identity, as a map for new scores.

        Args:
            logits: Whether the map takes logits instead of probabilities.
            keep_order: Whether a binary map preserves the samples' ranking, and a multiclass map the predicted class.
        """


def compute_shrinkage_factor(log_likelihood_ratio: float, half_saturation: float) -> float:
    """Return the fraction of a fitted correction that a map applies.

    Fitting pure noise gains 1 or 2 nats, and applying such a correction in full increases the held-out loss.

    Args:
        log_likelihood_ratio: In-sample log likelihood of the fit minus that of the predictions.
        half_saturation: The `log_likelihood_ratio` at which the result is 1/2.
    """
    improvement = max(log_likelihood_ratio, 0.0)
    return improvement / (improvement + half_saturation)
