"""The posterior of the binary calibration function C, where logit C(f) = logit f + r(f) for a prediction f."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from calibrant._data.distances import Distance
from calibrant._kernels.logistic import logit, normalize_log_weights, sigmoid
from calibrant._maps.formulas import PiecewiseLogitMap
from calibrant._models.binary import laplace, prior
from calibrant._models.binary.bins import CoarseBins, FineBins, Knots
from calibrant._models.posterior import Posterior, PosteriorDistances, compute_shrinkage_factor
from calibrant._statistics.intervals import shift_odds
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import GridStatistics
from calibrant._summary.sampling import is_mostly_positive
from calibrant._summary.trials import BinomialCounts, convert_to_trials, pool_trials
from calibrant._tuning import BinaryCalibrator, BinaryInterval, BinaryPrior
from calibrant._utils.arrays import TINY, Array, to_two_columns
from calibrant._utils.seeds import make_rng

# These trade run time against Monte Carlo and approximation error.
_N_SAMPLED_NODES = 16  # hyperparameter nodes from which the posterior is sampled
_N_ANTITHETIC_PAIRS = 12  # pairs of draws for each of those nodes
_N_HYPERPARAMETER_NODES, _N_FOLD_NODES = 48, 16
_N_LAPLACE_STEPS, _N_FOLD_LAPLACE_STEPS = 3, 2

_ROBUST_PRIOR_STD = 0.5  # the largest scale that the robust prior adds to the shift, slope and long-scale groups
_MAX_STEP_TO_BOUND = 0.999  # the fraction of its distance to 0 or 1 by which an out-of-fold prediction may move


class _LaplaceFit(NamedTuple):
    """The fit to all samples, before averaging over the hyperparameters.

    Attributes:
        likelihood: The exact likelihood.
        approximation: Its Laplace approximation.
        features: The bases of all groups, shape (n_bins, n_features).
        group_index: The group of each feature, shape (n_features,).
        kernels: Each group's covariance at unit scale, shape (n_groups, n_bins, n_bins).
        log_weights: Unnormalized log posterior probability of each hyperparameter node, shape (n_nodes,).
    """

    likelihood: laplace.BinomialLikelihood
    approximation: laplace.GaussianLikelihood
    features: Array
    group_index: Array
    kernels: Array
    log_weights: Array


class BinaryPosterior(Posterior):
    """The binary model, fitted lazily to a histogram of predictions and outcomes.

    Args:
        grid_stats: The histogram. Out-of-fold queries treat its strata as the folds.
        seed: Seed of the posterior draws.

    Attributes:
        n_observations: Number of observations in the histogram.
        design_effect: Variance inflation from clusters or serial correlation, by which the counts are divided.
        fine_bins: The histogram's non-empty bins.
        bins: The coarse bins, at which r is fitted.
    """

    def __init__(self, grid_stats: GridStatistics, seed: int) -> None:
        self.seed, self.n_observations = seed, grid_stats.n_observations
        self.design_effect, self.df = grid_stats.design_effect, grid_stats.df
        self.fine_bins = FineBins.from_grid(grid_stats)
        self.bins = CoarseBins.from_fine_bins(self.fine_bins)
        self._hyperparameters = prior.build_hyperparameter_grid(_N_HYPERPARAMETER_NODES)
        self._base_logits = prior.compute_base_logits(self.bins.probs, self.fine_bins.effective_n)

    @property
    def effective_n(self) -> float:
        return self.fine_bins.effective_n / self.design_effect

    @property
    def information_loss(self) -> float:
        """The fraction of the sample size that is lost to weights and clusters.

        The loss is not uniform over the scores, so the default prior could mask a large error in a range of scores
        that has little information left.
        """
        return max(1 - self.effective_n / self.n_observations, 0.0)

    def drop_certain_predictions(self) -> BinaryPosterior | None:
        """Return the posterior without the predictions of exactly 0 and 1, or None if there are no others."""
        fine_bins = self.fine_bins
        indices = np.flatnonzero((fine_bins.probs > 0) & (fine_bins.probs < 1))
        if not len(indices):
            return None
        return self._build_posterior(fine_bins.grid_indices[indices], fine_bins.fold_stats.take(indices))

    def _build_posterior(self, grid_indices: Array, fold_stats: BinStatistics) -> BinaryPosterior:
        """Return the posterior of `fold_stats` placed at `grid_indices`, with the same seed and design effect."""
        grid = self.fine_bins.grid
        sums = np.zeros((*fold_stats.stacked.shape[:-1], grid.n_bins))
        np.add.at(sums, (..., grid_indices), fold_stats.stacked)
        stats = GridStatistics(grid, self.n_observations, BinStatistics(sums), serial_design_effect=self.design_effect)
        return BinaryPosterior(stats, self.seed)

    @cached_property
    def _feature_groups(self) -> list[Array]:
        return prior.build_feature_groups(self.bins, self._base_logits)

    @cached_property
    def _kernels(self) -> Array:
        """The covariance at unit scale of each group except the local one, shape (n_groups - 1, n_bins, n_bins)."""
        return np.stack([basis @ basis.T for basis in self._feature_groups])

    @cached_property
    def _pilot_kernel(self) -> Array:
        return prior.build_pilot_kernel(self.bins, self._base_logits, self._kernels)

    def _build_likelihood(self, counts: BinomialCounts, design_effect: float = 1.0) -> laplace.BinomialLikelihood:
        """Return the likelihood of `counts`. Weights that depend on the label add a case-control offset."""
        base_logits, probs = self._base_logits, self.bins.probs
        if np.any(counts.log_ratio):
            is_interior = (counts.probs > 0) & (counts.probs < 1) & (probs > 0) & (probs < 1)
            offset = logit(np.where(is_interior, counts.probs, 0.5)) - logit(np.where(is_interior, probs, 0.5))
            base_logits = base_logits + np.where(is_interior, offset, -counts.log_ratio)
        return laplace.BinomialLikelihood(base_logits, counts.n_trials / design_effect, counts.event_rate)

    @cached_property
    def _fit(self) -> _LaplaceFit:
        likelihood = self._build_likelihood(self.bins.binomial_counts, self.design_effect)
        approximation = likelihood.fit_laplace(self._pilot_kernel, _N_LAPLACE_STEPS)

        linear_kernel = prior.build_pilot_kernel(self.bins, self._base_logits, self._kernels[: prior.TAIL_GROUP])
        sqrt_precision, target = approximation.sqrt_precision, approximation.whitened_target
        linear_residuals = target - sqrt_precision * approximation.compute_posterior_mean(linear_kernel)
        local_basis = prior.build_local_basis(sqrt_precision, target, linear_residuals)

        bases = [*self._feature_groups, local_basis]
        group_index = np.arange(len(bases)).repeat([basis.shape[1] for basis in bases])
        kernels = np.concatenate([self._kernels, [local_basis @ local_basis.T]])
        log_evidence = approximation.compute_log_evidence(self._hyperparameters.variances, kernels)
        log_weights = log_evidence + self._hyperparameters.log_weights
        return _LaplaceFit(likelihood, approximation, np.hstack(bases), group_index, kernels, log_weights)

    @property
    def log_bayes_factor(self) -> float:
        """The log Bayes factor for miscalibration against r = 0, which is hyperparameter node 0."""
        log_prior, log_posterior = self._hyperparameters.log_weights, self._fit.log_weights
        posterior_log_odds = np.logaddexp.reduce(log_posterior[1:] - log_posterior[0])
        return float(posterior_log_odds - np.logaddexp.reduce(log_prior[1:] - log_prior[0]))

    @cached_property
    def _normal_draws(self) -> Array:
        """Standard normal draws that both priors share. The last axis is n_bins noise terms, then the coefficients."""
        shape = _N_SAMPLED_NODES, _N_ANTITHETIC_PAIRS, sum(self._fit.features.shape)
        return make_rng(self.seed, "posterior").standard_normal(shape, np.float32)

    def _sample_offsets(self, n_nodes: int, log_tilt: Array | float = 0.0, extra_std: float = 0.0) -> Array:
        """Return posterior draws of r, shape (n_nodes * 2 * _N_ANTITHETIC_PAIRS, n_bins).

        Args:
            n_nodes: Number of hyperparameter nodes to sample.
            log_tilt: Added to the log prior weight of each hyperparameter node.
            extra_std: Added in quadrature to the scales of the groups that span many bins.
        """
        fit = self._fit
        n_bins, n_features = fit.features.shape
        nodes = laplace.resample_systematic(normalize_log_weights(fit.log_weights + log_tilt), n_nodes)
        variances = self._hyperparameters.variances[nodes]
        variances[:, [prior.SHIFT_GROUP, prior.SLOPE_GROUP, prior.LONG_SCALE_GROUP]] += extra_std**2
        noise, unit_coefficients = np.split(self._normal_draws[:n_nodes], [n_bins], axis=-1)
        coefficients = unit_coefficients * np.sqrt(variances)[:, None, fit.group_index]
        prior_draws = (coefficients.reshape(-1, n_features) @ fit.features.T).reshape(noise.shape)
        draws = fit.approximation.sample_posterior(laplace.combine_kernels(variances, fit.kernels), prior_draws, noise)
        return laplace.resample_truncated_importance(draws, fit.likelihood, fit.approximation)

    @cached_property
    def offset_draws(self) -> Array:
        """Posterior draws of r, shape (n_draws, n_bins)."""
        return self._sample_offsets(_N_SAMPLED_NODES)

    @cached_property
    def robust_offset_draws(self) -> Array:
        """Draws of r under the robust prior, which favors short-scale errors and widens with `information_loss`."""
        is_short_scale = self._hyperparameters.variances[:, prior.SHORT_SCALE_GROUP] > BinaryPrior.MEDIAN**2
        log_tilt = np.where(is_short_scale, BinaryInterval.ROBUST_LOG_ODDS, 0.0)
        return self._sample_offsets(_N_SAMPLED_NODES // 2, log_tilt, self.information_loss * _ROBUST_PRIOR_STD)

    def predict_at_bins(self, offsets: Array) -> Array:
        """Return C at the coarse bins for each draw of r in `offsets`, shape (n_draws, n_bins)."""
        return sigmoid(self._base_logits + offsets)

    def predict_at(self, probs: Array, position: Array, offsets: Array) -> Array:
        """Return C at arbitrary predictions. r is interpolated linearly between the bins, and is constant outside.

        Args:
            probs: The predictions, shape (n_points,).
            position: Their log-odds after the grid's softsign transform, shape (n_points,).
            offsets: Draws of r, shape (n_draws, n_bins).

        Returns:
            Shape (n_draws, n_points).
        """
        fractional_index = np.interp(position, self.bins.position, np.arange(offsets.shape[1]))
        left = fractional_index.astype(int)
        increments = np.diff(offsets, axis=1, append=offsets[:, -1:])
        interpolated = offsets.take(left, axis=1) + increments.take(left, axis=1) * (fractional_index - left)
        return sigmoid(prior.compute_base_logits(probs, self.fine_bins.effective_n) + interpolated)

    @cached_property
    def prob_draws(self) -> Array:
        """Posterior draws of C, shape (n_draws, n_bins)."""
        return self.predict_at_bins(self.offset_draws)

    @cached_property
    def robust_prob_draws(self) -> Array:
        """Draws of C under the robust prior, shape (n_draws / 2, n_bins)."""
        return self.predict_at_bins(self.robust_offset_draws)

    @cached_property
    def mean_probs(self) -> Array:
        """The posterior mean of C, shape (n_bins,)."""
        return self.prob_draws.mean(axis=0)

    def compute_distances(self, distance: Distance, is_robust: bool = False) -> PosteriorDistances:
        """Return the posterior of `distance`, under the robust prior if `is_robust`.

        A distance that depends only on C - f is evaluated at the coarse bins, and any other at the fine bins.
        """
        if distance.linear_gap:
            probs, weight_fraction = self.bins.probs, self.bins.weight_fraction
            draws = self.robust_prob_draws if is_robust else self.prob_draws
        else:
            probs, weight_fraction = self.fine_bins.probs, self.fine_bins.stats.weight_fraction
            offsets = self.robust_offset_draws if is_robust else self.offset_draws
            draws = self.predict_at(probs, self.fine_bins.position, offsets)
        distances = distance.value(np.tile(probs, len(draws)), draws.ravel()).reshape(draws.shape)
        return PosteriorDistances(distances, distance.value(probs, draws.mean(axis=0)), weight_fraction)

    def _fit_fold_offsets(self) -> Array:
        """Return r fitted without each fold, shape (n_folds, n_bins). The scales are refitted too."""
        is_weighted = not self.bins.stats.is_unweighted
        fold_stats = self.fine_bins.fold_stats if is_weighted else self.bins.fold_stats
        # Sum the other folds: subtracting a fold from the total would leak its labels through rounding.
        training_stats = BinStatistics((1 - np.eye(fold_stats.shape[0])) @ fold_stats.stacked)
        counts = pool_trials(training_stats, self.bins.starts) if is_weighted else convert_to_trials(training_stats)
        approximation = self._build_likelihood(counts).fit_laplace(self._pilot_kernel, _N_FOLD_LAPLACE_STEPS)
        nodes = prior.build_hyperparameter_grid(_N_FOLD_NODES).drop_local_group()
        log_evidence = approximation.compute_log_evidence(nodes.variances, self._kernels)
        mean_variances = normalize_log_weights(log_evidence + nodes.log_weights) @ nodes.variances
        return approximation.compute_posterior_mean(laplace.combine_kernels(mean_variances, self._kernels))

    @cached_property
    def _fold_corrections(self) -> Array:
        """The out-of-fold prediction minus the original one, shape (n_folds, n_fine_bins)."""
        fine_bins = self.fine_bins
        lower, upper = fine_bins.grid.compute_bounds(fine_bins.grid_indices)
        corrections = self.predict_at(fine_bins.probs, fine_bins.position, self._fit_fold_offsets()) - fine_bins.probs
        return np.clip(corrections, -_MAX_STEP_TO_BOUND * lower, _MAX_STEP_TO_BOUND * (1 - upper))

    def compute_grid_gaps(self) -> Array:
        """Return the out-of-fold prediction minus the original one on the full grid, shape (n_folds, grid.n_bins)."""
        gaps = np.zeros((len(self._fold_corrections), self.fine_bins.grid.n_bins))
        gaps[:, self.fine_bins.grid_indices] = self._fold_corrections
        return gaps

    def compute_vece(self, distance: Distance) -> float:
        # The terms are linear in the outcome and the prediction, so the means of each fine bin and fold suffice.
        stats = self.fine_bins.fold_stats.drop_empty_bins()
        probs = stats.mean_prediction
        oof_probs = probs + self._fold_corrections[self.fine_bins.fold_stats.weight > 0]
        return float(distance.compute_terms(probs, oof_probs, stats.event_rate) @ stats.weight_fraction)

    def _compute_log_likelihood_ratio(self) -> float:
        """Return the log likelihood of the posterior mean minus that of the predictions."""
        likelihood = self._fit.likelihood
        case_control_offset = likelihood.base_logits - self._base_logits
        fitted = to_two_columns(shift_odds(self.mean_probs, case_control_offset))
        predicted = to_two_columns(shift_odds(self.bins.probs, case_control_offset))
        label_counts = to_two_columns(likelihood.event_rate) * likelihood.n_trials[:, None]
        return float((label_counts * np.log((fitted + TINY) / (predicted + TINY))).sum())

    def to_map(self, logits: bool, keep_order: bool) -> PiecewiseLogitMap:
        fine_bins = self.fine_bins
        total = fine_bins.stats.sum(axis=0)
        if not is_mostly_positive(float(total.event_rate), float(total.mean_prediction)):
            return self._fit_map(logits, keep_order)
        # Always fit the rarer outcome, so that the random draws do not depend on which class is called positive.
        grid_size = fine_bins.grid.n_bins
        mirrored_indices = np.where(fine_bins.probs == 0.5, grid_size // 2, grid_size - 1 - fine_bins.grid_indices)
        complement = self._build_posterior(mirrored_indices, fine_bins.fold_stats.swap_labels())
        mirrored_map = complement._fit_map(logits, keep_order)
        return PiecewiseLogitMap(logits, -mirrored_map.knots[::-1], -mirrored_map.values[::-1])

    def _fit_map(self, logits: bool, keep_order: bool) -> PiecewiseLogitMap:
        knots = Knots.from_bins(self.bins, logits)
        probs = sigmoid(knots.logits)
        mean_probs = self.predict_at(probs, knots.position, self.offset_draws).mean(axis=0).clip(1e-15, 1 - 1e-13)
        shrinkage = compute_shrinkage_factor(self._compute_log_likelihood_ratio(), BinaryCalibrator.HALF_SHRINKAGE_GAIN)
        shrinkage = max(shrinkage, BinaryCalibrator.MIN_SHRINKAGE_FACTOR)
        return knots.build_map(shrinkage * mean_probs + (1 - shrinkage) * probs, logits, keep_order)
