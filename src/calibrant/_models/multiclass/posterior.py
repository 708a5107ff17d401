"""The posterior of the multiclass calibration function C.

`MulticlassFitter` fits the model to fixed samples under any sample weights. `MulticlassPosterior` runs it without each
fold and on all samples, and computes out-of-fold predictions, distances and calibration maps from those fits.
"""

import math
from functools import cached_property

import numpy as np

from calibrant._data.distances import Distance
from calibrant._kernels.logistic import compute_all_probs, compute_host_probs
from calibrant._kernels.regression import warn_unconverged
from calibrant._models.multiclass import design, refinements
from calibrant._models.multiclass.features import F32, MulticlassMap
from calibrant._models.multiclass.solver import MulticlassFit, sample_probs, solve_batch, solve_to_convergence
from calibrant._models.multiclass.variogram import NuggetPosterior, Variogram
from calibrant._models.posterior import Posterior, PosteriorDistances, compute_shrinkage_factor
from calibrant._statistics.sampling import SamplingDesign
from calibrant._statistics.variance import estimate_max_design_effect, summarize_clusters
from calibrant._tuning import STRONG_LOG_BAYES_FACTOR
from calibrant._utils.arrays import TINY, Array, Tensor, encode_one_hot, gather_blocks, sum_rows, take_at_labels
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import make_blocks, map_parallel, set_thread_limit

_FIT_BATCH_SIZE = 3  # fits in one solver, if the design is small
# Draws are independent over the samples, so one draw for each sample suffices when there are many samples.
_TARGET_TOTAL_DRAWS, _MAX_DRAWS_PER_SAMPLE = 2000, 20
_N_CONTRAST_CLASSES = 8
_MAX_MARGIN_SAMPLES = 1000
# Beyond either limit, the variogram is computed only if the kernels find structure. With many classes the neighbors are
# too distant to be informative, and with many samples the kernels detect any structure that the neighbors would.
_MAX_VARIOGRAM_CLASSES, _MAX_VARIOGRAM_SAMPLES = 32, 20_000
# With fewer classes the embeddings resolve each class, and with more the confusion matrix takes too much memory.
_CONFUSION_CLASS_RANGE = range(33, 5001)


def subsample_indices(n_samples: int, size: int, seed: int) -> Array | None:
    """Return the sorted indices of a random subsample of `size` samples, or None if `n_samples` <= `size`."""
    return None if n_samples <= size else np.sort(make_rng(seed, "sample").choice(n_samples, size, replace=False))


class MulticlassFitter:
    """Fits the multiclass model to fixed samples. The arguments are those of `MulticlassPosterior`.

    A fit uses all samples, but holds probabilities only for the *evaluation* samples. Those are all samples, unless a
    design with all classes would be too large. Then they are a subsample, and the fit uses sampled alternatives.

    Attributes:
        eval_indices: Indices of the evaluation samples, or None for all samples.
        design: The features of the evaluation samples, for all classes.
    """

    def __init__(self, scores: Tensor, logits: bool, labels: Array, sampling: SamplingDesign, seed: int) -> None:
        self.scores, self.logits, self.labels, self.seed = scores, logits, labels, seed
        indices = subsample_indices(sampling.n_samples, design.get_max_dense_samples(scores.shape[1]), seed)
        self.eval_indices = indices
        self.eval_sampling = sampling if indices is None else sampling.take(indices).clip_freq_weights()
        self.eval_labels = self.select_eval(labels)
        self.eval_probs = compute_all_probs(self.select_eval(scores), logits)
        self.design = design.build_design(self.eval_probs, sampling.effective_n, make_rng(seed, "features"))

    def select_eval(self, values: Array) -> Array:
        """Return the evaluation samples' part of `values`, shape (n_samples, ...)."""
        return values if self.eval_indices is None else values[self.eval_indices]

    @cached_property
    def _alternatives(self) -> tuple[design.DesignInputs, Array]:
        rng = make_rng(self.seed, "features", 1)
        return design.sample_alternatives(self.scores, self.logits, self.labels, self.design.feature_spec, rng)

    def _build_solver_inputs(self, weights: Array) -> tuple[design.MulticlassDesign, Array, Array]:
        """Return the design, labels and weights of one fit."""
        if self.eval_indices is None:
            return self.design, self.labels, weights
        # A sample's alternatives depend on its label, so held-out samples must be removed, not just given weight 0.
        indices = np.flatnonzero(weights)
        inputs, label_positions = self._alternatives
        return inputs.take(indices).to_design(self.design), label_positions[indices], weights[indices]

    def _fit_alternatives(self, weights: Array) -> MulticlassFit:
        sampled_design, labels, weights = self._build_solver_inputs(weights)
        (fit,) = solve_batch(sampled_design, labels, weights[None])
        return fit.apply_to_design(self.design)

    def fit_batch(self, weights: Array) -> list[MulticlassFit]:
        """Return one fit for each row of `weights`, shape (n_fits, n_samples)."""
        # Each concurrent fit holds several arrays of this size, so large designs are fitted one at a time.
        size = (self.design if self.eval_indices is None else self._alternatives[0]).probs.size
        with set_thread_limit(None if size <= design.MAX_DENSE_VALUES // 2 else 1):
            if self.eval_indices is not None:
                return map_parallel(self._fit_alternatives, weights)
            blocks = make_blocks(len(weights), _FIT_BATCH_SIZE if size <= design.MAX_DENSE_VALUES // 8 else 1)
            batches = map_parallel(lambda block: solve_batch(self.design, self.labels, weights[block]), blocks)
        return [fit for batch in batches for fit in batch]

    def fit_to_convergence(self, weights: Array) -> tuple[MulticlassFit, bool]:
        """Return a fit for a calibration map under `weights`, shape (n_samples,), and whether it converged."""
        return solve_to_convergence(*self._build_solver_inputs(weights))

    @cached_property
    def unique_inverse(self) -> Array | None:
        """Each evaluation sample's index among the distinct predictions, or None if there are few duplicates."""
        sampling = self.eval_sampling
        return refinements.find_unique_inverse(self.design.probs, sampling.n_observations, sampling.cluster_codes)

    def fit_random_effect(self, fit: MulticlassFit, weights: Array) -> refinements.DirichletRandomEffect | None:
        """Return the random effect of each distinct prediction around `fit`, or None if there are few duplicates."""
        if self.unique_inverse is None:
            return None
        eval_weights = self.select_eval(weights)
        return refinements.DirichletRandomEffect.fit(fit.probs, self.unique_inverse, self.eval_labels, eval_weights)

    @cached_property
    def _neighbors(self) -> tuple[Array, Array]:
        return refinements.find_nearest_neighbors(self.design)

    @property
    def _dependence_keys(self) -> Array | None:
        """Evaluation samples with equal keys have dependent labels: they share a cluster or an observation."""
        sampling = self.eval_sampling
        return sampling.fold_keys if sampling.cluster_keys is None else sampling.cluster_keys

    def compute_variogram(self, probs: Array) -> Variogram:
        """Return the variogram of the residuals from `probs`, shape (n_eval_samples, n_classes)."""
        distances, neighbors = self._neighbors
        weights, keys = self.eval_sampling.weights_or_ones, self._dependence_keys
        pair_weights = weights[:, None] * weights[neighbors]
        if keys is not None:
            pair_weights *= keys[:, None] != keys[neighbors]
        return Variogram.from_residuals(probs, self.eval_labels, pair_weights, neighbors, distances)

    def refine_probs(self, fit: MulticlassFit, weights: Array) -> Array:
        """Return `fit.probs` after the correction from duplicates or from nearest neighbors, if either applies."""
        if random_effect := self.fit_random_effect(fit, weights):
            return random_effect.compute_posterior_mean(fit.probs)
        if not refinements.should_apply_knn(fit.scales):
            return fit.probs
        labels, clusters, weights = self.eval_labels, self._dependence_keys, self.select_eval(weights)
        return refinements.apply_knn_correction(fit.probs, labels, clusters, weights, self._neighbors[1])


class MulticlassPosterior(Posterior):
    """The multiclass model, fitted lazily to arrays. Distances are averaged over the fitter's evaluation samples.

    Args:
        scores: Probabilities or logits on any device, shape (n_samples, n_classes). They are read block by block.
        logits: Whether `scores` are logits.
        labels: Class indices, shape (n_samples,).
        sampling: Weights and clusters of the samples.
        folds: Fold index in [0, n_folds) of each sample, shape (n_samples,).
        n_folds: Number of folds.
        seed: Seed of the subsample, the features and the posterior draws.
    """

    def __init__(
        self,
        scores: Tensor,
        logits: bool,
        labels: Array,
        sampling: SamplingDesign,
        folds: Array,
        n_folds: int,
        seed: int,
    ) -> None:
        self.scores, self.logits, self.labels, self.sampling = scores, logits, labels, sampling
        self.folds, self.n_folds, self.seed, self.n_classes = folds, n_folds, seed, scores.shape[1]
        clusters = summarize_clusters(sampling, labels)
        self.df = np.inf if clusters is None else clusters.df
        self._fitter = MulticlassFitter(scores, logits, labels, sampling, seed)
        self.design = self._fitter.design
        self._vece_term_cache: dict[Distance, Array] = {}

    def _compute_probs(self, block: slice) -> Array:
        return compute_host_probs(self.scores[block], self.logits)

    @property
    def unique_fraction(self) -> float:
        """The number of distinct predictions per observation, or 1 if there are few duplicates."""
        inverse = self._fitter.unique_inverse
        return 1.0 if inverse is None else float(inverse.max() + 1) / self._fitter.eval_sampling.n_observations

    @cached_property
    def _fold_weights(self) -> Array:
        """Sample weights of the fit without each fold and, last, of the fit to all; shape (n_folds + 1, n_samples)."""
        return self.sampling.normalized_weights * (self.folds != np.arange(self.n_folds + 1)[:, None])

    @cached_property
    def _fold_fits(self) -> list[MulticlassFit]:
        return self._fitter.fit_batch(self._fold_weights)

    @cached_property
    def _refined_probs(self) -> list[Array]:
        pairs = zip(self._fold_fits[:-1], self._fold_weights[:-1], strict=True)
        return map_parallel(lambda pair: self._fitter.refine_probs(*pair), pairs)

    @cached_property
    def oof_probs(self) -> Array:
        """The out-of-fold predictions of C, shape (n_samples, n_classes)."""
        eval_folds = self._fitter.select_eval(self.folds)
        probs = np.empty((len(eval_folds), self.n_classes))
        for fold, fold_probs in enumerate(self._refined_probs):
            mask = eval_folds == fold
            probs[mask] = fold_probs.T[mask]
        probs /= sum_rows(probs)[:, None]
        if self._fitter.eval_indices is None:
            return probs
        return self._extend_oof_probs(probs.astype(F32), self._fitter.eval_indices, self.scores, self.folds)

    def _extend_oof_probs(self, known_probs: Array, known_indices: Array, scores: Tensor, folds: Array) -> Array:
        """Return out-of-fold predictions for all `scores`, whose folds are `folds`.

        Those at `known_indices` are `known_probs`. The remaining ones are computed without the refinements.
        """
        probs = np.empty((len(folds), self.n_classes), known_probs.dtype)
        is_missing = np.ones(len(folds), bool)
        probs[known_indices], is_missing[known_indices] = known_probs, False
        for fold, fit in enumerate(self._fold_fits[:-1]):
            indices = np.flatnonzero(is_missing & (folds == fold))
            for block in make_blocks(len(indices), design.get_max_dense_samples(self.n_classes)):
                probs[indices[block]] = fit.predict(scores[indices[block]], self.logits)
        return probs

    def get_vece_terms(self, distance: Distance) -> Array:
        """Return each sample's term of V-ECE, shape (n_samples,). V-ECE is their weighted mean."""

        def compute_terms(block: slice) -> Array:
            one_hot = encode_one_hot(self.labels[block], self.n_classes).astype(float)
            return distance.compute_terms(
                self._compute_probs(block), self.oof_probs[block].astype(float, copy=False), one_hot
            )

        if distance not in self._vece_term_cache:
            self._vece_term_cache[distance] = gather_blocks(compute_terms, self.oof_probs)
        return self._vece_term_cache[distance]

    def compute_vece(self, distance: Distance) -> float:
        return self.sampling.mean(self.get_vece_terms(distance))

    @cached_property
    def design_effect(self) -> float:
        """The largest design effect among five contrasts of the residuals.

        The contrasts are the prediction vector, a set of frequent classes, and each of the three most frequent classes.
        """
        if self.sampling.cluster_keys is None:
            return self.sampling.serial_design_effect
        frequent = np.argsort(-self._fitter.eval_probs.sum(axis=0))[:_N_CONTRAST_CLASSES]

        def compute_contrasts(block: slice) -> Array:
            residuals = encode_one_hot(self.labels[block], self.n_classes) - self.oof_probs[block]
            along_predictions = sum_rows(residuals * self._compute_probs(block))
            in_class_set = sum_rows(residuals[:, frequent[::2]])
            return np.column_stack([along_predictions, in_class_set, residuals[:, frequent[:3]]])

        contrasts = gather_blocks(compute_contrasts, self.oof_probs)
        return estimate_max_design_effect(self.sampling, self.labels, contrasts.T)

    @property
    def effective_n(self) -> float:
        return self.sampling.effective_n / self.design_effect

    @property
    def _effective_weights(self) -> Array:
        """Sample weights that sum to `effective_n`."""
        return self.sampling.normalized_weights / self.design_effect

    @cached_property
    def _full_fit(self) -> MulticlassFit:
        """The fit to all samples, under `_effective_weights`."""
        if self.sampling.is_independent:
            return self._fold_fits[-1]
        return self._fitter.fit_batch(self._effective_weights[None])[0]

    @cached_property
    def _random_effect(self) -> refinements.DirichletRandomEffect | None:
        return self._fitter.fit_random_effect(self._full_fit, self._effective_weights)

    @cached_property
    def mean_probs(self) -> Array:
        """The fitted C of each evaluation sample, shape (n_eval_samples, n_classes).

        It omits the nearest-neighbor correction, because the nugget accounts for the same structure.
        """
        if self._random_effect:
            return self._random_effect.compute_posterior_mean(self._full_fit.probs).T
        probs = self._full_fit.probs.T
        if self.n_classes not in _CONFUSION_CLASS_RANGE:
            return probs
        predicted = gather_blocks(lambda block: self.scores[block].argmax(axis=1), self.scores)
        excess = refinements.estimate_excess_confusion(predicted, self.labels, self._effective_weights, self.oof_probs)
        if excess is None:
            return probs
        return refinements.apply_confusion_correction(probs, excess[self._fitter.select_eval(predicted)])

    @cached_property
    def _logit_variances(self) -> Array:
        return self._full_fit.compute_logit_variances()

    @cached_property
    def _nugget(self) -> NuggetPosterior:
        fitter, variogram = self._fitter, None
        is_small = self.n_classes <= _MAX_VARIOGRAM_CLASSES and 1 < len(self.mean_probs) <= _MAX_VARIOGRAM_SAMPLES
        if is_small or refinements.should_apply_knn(self._full_fit.scales):
            variogram = fitter.compute_variogram(self.mean_probs)
        weights = fitter.eval_sampling.weights_or_ones
        return NuggetPosterior.fit(variogram, self.mean_probs.T, self._logit_variances, weights)

    @property
    def _n_draws(self) -> int:
        return min(_MAX_DRAWS_PER_SAMPLE, math.ceil(_TARGET_TOTAL_DRAWS / self._fitter.eval_sampling.n_samples))

    def _sample_with_nugget(self, level: float, samples: slice) -> list[Array]:
        """Return draws of C for a slice of the evaluation samples, with the nugget at its quantile `level`."""
        variances = self._logit_variances[:, samples] + F32(self._nugget.compute_quantile(level))
        return sample_probs(self.mean_probs[samples].T, variances, self._n_draws, make_rng(self.seed, "posterior"))

    @cached_property
    def _prob_draws(self) -> list[Array]:
        """Posterior draws of C, each of shape (n_eval_samples, n_classes)."""
        if (random_effect := self._random_effect) is None:
            return self._sample_with_nugget(0.5, slice(None))
        # The random effect replaces the nugget, because the duplicates measure the same error directly.
        rng = make_rng(self.seed, "posterior")
        smooth_draws = sample_probs(self._full_fit.probs, self._logit_variances, self._n_draws, rng)
        return [random_effect.sample_probs(draw, rng) for draw in smooth_draws]

    def compute_nugget_margin(self, distance: Distance, level: float) -> float:
        """Return the increase in the error if the nugget is at its quantile `level` and not at its median."""
        fitter = self._fitter
        samples = slice(None, None, math.ceil(fitter.eval_sampling.n_samples / _MAX_MARGIN_SAMPLES))
        probs, weights = fitter.eval_probs[samples], fitter.eval_sampling.weights_or_ones[samples]
        pairs = zip(self._sample_with_nugget(level, samples), self._prob_draws, strict=True)
        increases = [
            distance.value(probs, upper.astype(float)) - distance.value(probs, median[samples].astype(float))
            for upper, median in pairs
        ]
        return max(float(np.average(np.mean(increases, axis=0), weights=weights)), 0.0)

    @cached_property
    def log_likelihood_ratios(self) -> Array:
        """Each sample's weighted log likelihood ratio of its out-of-fold prediction to its original one."""
        label_probs = gather_blocks(
            lambda block: take_at_labels(self._compute_probs(block), self.labels[block]), self.oof_probs
        )
        with np.errstate(divide="ignore"):
            oof_log_probs = np.log(take_at_labels(self.oof_probs, self.labels).astype(float) + TINY)
            return self.sampling.normalized_weights * (oof_log_probs - np.log(label_probs))

    def compute_distances_to(self, targets: Array, distance: Distance) -> Array:
        """Return the distance from each evaluation sample's prediction to `targets`, (n_eval_samples, n_classes)."""
        probs = self._fitter.eval_probs
        return gather_blocks(lambda block: distance.value(probs[block], targets[block].astype(float)), probs)

    def compute_residual_term(self, distance: Distance) -> float:
        """Return V-ECE minus the mean distance to the out-of-fold fit. Its expectation is 0 if the model is correct."""

        def compute_block(block: slice) -> Array:
            return distance.value(self._compute_probs(block), self.oof_probs[block].astype(float, copy=False))

        return self.compute_vece(distance) - self.sampling.mean(gather_blocks(compute_block, self.oof_probs))

    def compute_distances(self, distance: Distance) -> PosteriorDistances:
        draws = np.stack([self.compute_distances_to(draw, distance) for draw in self._prob_draws])
        plugin, sampling = self.compute_distances_to(self.mean_probs, distance), self._fitter.eval_sampling
        return PosteriorDistances(draws, plugin, sampling.normalized_weights / sampling.effective_n)

    def to_map(self, logits: bool, keep_order: bool) -> MulticlassMap:
        # The map omits the refinements, so a saved calibrator contains no training labels.
        fit, converged = self._fitter.fit_to_convergence(self._effective_weights)
        if not converged:
            warn_unconverged()
        shrinkage = compute_shrinkage_factor(fit.log_likelihood_ratio, STRONG_LOG_BAYES_FACTOR)
        return fit.to_map(logits, keep_order, shrinkage)
