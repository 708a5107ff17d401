"""The sampling design of a data set: weights, replication and dependence, without predictions or labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant._utils import limits
from calibrant._utils.arrays import Array, Index, concatenate_optional
from calibrant._utils.seeds import make_rng

N_FOLDS = 5
# The values of `censoring_status`. An imputed event is one that a censored subject may have had after follow-up ended.
IMPUTED_EVENT, NO_EVENT, OBSERVED_EVENT = range(3)
_MAX_SHUFFLED_FOLD_SIZE = 2000
_ARRAY_FIELDS = "weights", "freq_weights", "fold_keys", "dispersion", "censoring_status", "cluster_keys"


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """How a set of samples was drawn: everything that a weighted mean, its variance or a fold split depends on.

    `SamplingDesign(n_samples)` describes unweighted i.i.d. samples. Each optional array has shape (n_samples,) and
    describes one departure from that; None means that it does not apply. Instances are immutable.

    A *sample* is one entry of these arrays, and an *observation* is one independent draw of a label. They coincide
    unless `freq_weights` is set: 30 events in 100 trials are two samples that represent 30 and 70 observations.

    Most code needs only `mean`, `effective_n` and `assign_folds`, or passes the design to
    `variance.estimate_sampling_variance`, and then supports every design without special cases.

    Attributes:
        n_samples: Number of samples.
        weights: Positive weights for averages: the caller's `sample_weight` times `freq_weights`. They are relative,
            so scaling all of them does not change the precision. Always set if `freq_weights` is.
        freq_weights: Number of observations per sample, which does change the precision. It is an integer for
            `Counts`, and fractional for `SoftLabels` and `Censored`.
        fold_keys: Non-negative integers, independent of the labels. Samples with equal keys get the same fold, such as
            the samples of one soft label. Ignored if `cluster_keys` is set.
        dispersion: Factor by which censoring or class-dependent weights inflate the variance of each sample.
        censoring_status: `IMPUTED_EVENT`, `NO_EVENT` or `OBSERVED_EVENT`, for censored outcomes.
        cluster_keys: 64-bit hashes of the caller's `clusters`, which are consistent across batches. Samples with equal
            keys may be correlated.
        serial_design_effect: Factor by which autocorrelation inflates the variance of a mean.

    Examples:
        >>> SamplingDesign(2, weights=np.array([1.0, 3.0])).effective_n  # Unequal weights lose precision.
        1.6
        >>> counts = np.array([30.0, 70.0])
        >>> SamplingDesign(2, weights=counts, freq_weights=counts).effective_n
        100.0
    """

    n_samples: int
    weights: Array | None = None
    freq_weights: Array | None = None
    fold_keys: Array | None = None
    dispersion: Array | None = None
    censoring_status: Array | None = None
    cluster_keys: Array | None = None
    serial_design_effect: float = 1.0

    @property
    def is_weighted(self) -> bool:
        """Whether there are sample weights in addition to any frequency weights."""
        if self.weights is None:
            return False
        return self.freq_weights is None or not np.array_equal(self.weights, self.freq_weights)

    @property
    def is_censored(self) -> bool:
        """Whether the outcomes are right-censored, in which case `freq_weights` holds the censoring adjustment."""
        return self.censoring_status is not None

    @property
    def is_independent(self) -> bool:
        """Whether there are neither clusters nor autocorrelation."""
        return self.cluster_keys is None and self.serial_design_effect == 1

    @property
    def is_unweighted_iid(self) -> bool:
        """Whether the observations are independent and equally weighted, so that exact methods apply."""
        return self.is_independent and not (self.is_weighted or self.is_censored)

    @property
    def weights_or_ones(self) -> Array:
        return np.ones(self.n_samples) if self.weights is None else self.weights

    @property
    def freq_weights_or_ones(self) -> Array:
        return np.ones(self.n_samples) if self.freq_weights is None else self.freq_weights

    @property
    def total_weight(self) -> float:
        return float(self.n_samples if self.weights is None else self.weights.sum())

    @property
    def observation_counts(self) -> Array:
        """The unweighted number of observations per sample, which is 0 for an imputed event."""
        return self.freq_weights_or_ones if self.censoring_status is None else self.censoring_status != IMPUTED_EVENT

    @cached_property
    def n_observations(self) -> int:
        """The total number of observations, which results report as `n`."""
        return self.n_samples if self.freq_weights is None else max(1, round(self.observation_counts.sum()))

    @cached_property
    def effective_n(self) -> float:
        """Kish's effective sample size. It accounts for weights and dispersion, but not for dependence."""
        if self.weights is None:
            return float(self.n_samples)
        return float(self.total_weight**2 / self.scale_variance(np.square(self.weights)).sum())

    @cached_property
    def normalized_weights(self) -> Array:
        """The weights, rescaled to sum to `effective_n`."""
        if self.weights is None:
            return np.ones(self.n_samples)
        return self.weights * (self.effective_n / self.total_weight)

    @cached_property
    def cluster_codes(self) -> Array | None:
        """The cluster of each sample as an integer in [0, n_clusters), or None if there are no clusters."""
        if self.cluster_keys is None:
            return None
        if self.cluster_keys.max(initial=0) < self.n_samples:  # Small keys can be renumbered without sorting.
            codes = self.cluster_keys.astype(np.intp, copy=False)
            return (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
        return np.unique(self.cluster_keys, return_inverse=True)[1]

    def mean(self, values: Array) -> float:
        """Return the weighted mean of `values`, shape (n_samples,)."""
        return float(np.average(values, weights=self.weights))

    def scale_variance(self, squares: Array) -> Array:
        """Convert the squared weighted term of each sample, shape (n_samples,), to its contribution to a variance.

        A term t that is the sum of m independent observations contributes m (t / m)^2 = t^2 / m, times `dispersion`.
        """
        squares = squares if self.freq_weights is None else squares / self.freq_weights
        return squares if self.dispersion is None else squares * self.dispersion

    def assign_folds(self, n_folds: int, seed: int) -> Array:
        """Return a random fold index in [0, n_folds) for each sample. All samples of a cluster get the same fold.

        The split is not stratified, since that would leak held-out labels into the training set.
        """
        limits.check_integer(n_folds, "The number of folds", 2, limits.MAX_FOLDS)
        rng = make_rng(seed, "folds")
        group_codes = self.fold_keys if self.cluster_keys is None else self.cluster_codes
        if group_codes is not None:
            return (rng.permutation(group_codes.max() + 1) % n_folds)[group_codes]
        if self.n_samples <= _MAX_SHUFFLED_FOLD_SIZE * n_folds:
            return rng.permutation(self.n_samples) % n_folds
        # Independent draws are faster than shuffling, and give almost equal sizes when the folds are this large.
        return rng.integers(n_folds, size=self.n_samples, dtype=np.uint16)

    def take(self, index: Index) -> SamplingDesign:
        """Return the design of the samples at `index`, which is a slice, an integer array or a boolean mask."""
        arrays = {name: values[index] for name in _ARRAY_FIELDS if (values := getattr(self, name)) is not None}
        return replace(self, n_samples=len(np.broadcast_to(False, self.n_samples)[index]), **arrays)

    def clip_freq_weights(self) -> SamplingDesign:
        """Return the design with `freq_weights` capped at 1, for use after random subsampling.

        The observations of one sample are selected or dropped together, so they are no longer independent.
        """
        if self.freq_weights is None or self.is_censored:
            return self
        return replace(self, freq_weights=np.minimum(self.freq_weights, 1))

    @staticmethod
    def concatenate(designs: Sequence[SamplingDesign], labels: Sequence[Array]) -> SamplingDesign:
        """Return the design of consecutive batches. An array that only some batches have gets defaults in the others.

        Args:
            designs: The design of each batch.
            labels: The labels of each batch, which determine the `censoring_status` of an uncensored one.
        """
        sizes = [design.n_samples for design in designs]
        defaults = dict.fromkeys(("weights", "freq_weights", "dispersion"), lambda index: np.ones(sizes[index])) | {
            "fold_keys": lambda index: make_rng(0, "folds", sizes[index]).integers(N_FOLDS, size=sizes[index]),
            "censoring_status": lambda index: NO_EVENT + labels[index],
        }
        arrays = {
            name: concatenate_optional([getattr(design, name) for design in designs], defaults.get(name))
            for name in _ARRAY_FIELDS
        }
        return SamplingDesign(sum(sizes), serial_design_effect=designs[0].serial_design_effect, **arrays)
