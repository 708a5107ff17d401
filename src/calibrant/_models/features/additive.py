"""A Bayesian additive model of the offset to the log-odds.

    r(f, x) = sum over features i of shift_i(x_i) + slope_i(x_i) * z(f)

x_i is the code of feature i, and z(f) the centered and scaled log-odds of the prediction f. The coefficients of each
shift are a group with a Gaussian prior, and those of all slopes are one more group. The groups' scales maximize their
evidence under a hierarchical prior, which shrinks rare levels and uninformative features toward 0.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from calibrant._kernels.logistic import logsumexp, sigmoid
from calibrant._kernels.solver import minimize_newton
from calibrant._maps.features import AdditiveEffects, FeatureBinning
from calibrant._models.features.problem import CorrectionProblem, LearnerResult
from calibrant._tuning import DEFAULT_LOG_STD, FeatureModel
from calibrant._utils.arrays import Array
from calibrant._utils.seeds import make_rng

F32 = np.float32

# These bound time and memory.
_MAX_ADDITIVE_SAMPLES, _MAX_ADDITIVE_VALUES, _MAX_ADDITIVE_COEFFICIENTS = 50_000, 20_000_000, 600
_N_ADDITIVE_STEPS = 2  # Newton steps on all samples, after which each fold's fit takes one more
_N_EVIDENCE_STEPS = 3

_ADDITIVE_LOG_SCALES = np.linspace(-5, 2, 57)[:, None]  # candidates for the log of a group's scale
_MAX_ADDITIVE_STEP = 1.5  # limit on the 90th percentile of the change in log-odds in one Newton step
_MAX_FEATURE_Z = 4  # a standardized feature is clipped at this
_MAX_CENTERED_LOGIT = 4  # the centered log-odds are clipped at this
_SCALE_PRIOR_PSEUDOCOUNT = 2  # weight of the prior median in the mean log scale, in features


def _standardize_weighted(values: Array, weight_fraction: Array) -> Array:
    centered = values - values @ weight_fraction
    return centered / (np.sqrt(np.square(centered) @ weight_fraction) + 1e-12)


def _build_feature_bases(binning: FeatureBinning, code_fraction: Array, max_terms: int) -> tuple[Array, Array]:
    """Return one feature's bases for its shift and for its slope, each of shape (n_codes, n_terms).

    An unordered feature has indicators of its levels. An ordered one has cosines of its rank and a linear term for
    the shift, its rank for the slope, and in both an indicator of missing values (code 0) if there are any.

    Args:
        binning: The feature's discretization.
        code_fraction: Fraction of the sample weight at each code, shape (n_codes,).
        max_terms: Approximate limit on the number of terms in both bases together.
    """
    if not binning.is_ordered:
        indicators = np.eye(binning.n_codes)[:, np.flatnonzero(code_fraction)[: max_terms // 2 + 1]]
        return indicators, indicators
    missing_indicator = np.eye(binning.n_codes, 1 if code_fraction[0] > 0 else 0)
    observed_fraction = np.append(0, code_fraction[1:]) / max(code_fraction[1:].sum(), 1e-12)
    n_observed_codes = int(np.count_nonzero(observed_fraction))
    if n_observed_codes < 2:
        return missing_indicator, missing_indicator

    bounds = np.pad(binning.edges, (2, 1), mode="edge")  # for the missing code and the two unbounded bins
    midpoints = (bounds[:-1] / 2 + bounds[1:] / 2) / max(np.abs(bounds).max(), 1e-300)
    linear = _standardize_weighted(midpoints, observed_fraction).clip(-_MAX_FEATURE_Z, _MAX_FEATURE_Z) / np.sqrt(2)
    rank = np.cumsum(observed_fraction) - observed_fraction / 2
    frequencies = np.arange(1, min(FeatureModel.N_COSINES + 1, n_observed_codes, max_terms))
    cosines = np.sqrt(2) * np.cos(np.pi * rank[:, None] * frequencies) / frequencies
    shift, slope = np.column_stack([cosines, linear]), _standardize_weighted(rank, observed_fraction)[:, None]
    shift[0] = slope[0] = 0
    return np.hstack([shift, missing_indicator]), np.hstack([slope, missing_indicator])


@dataclass(frozen=True, eq=False)
class _AdditiveDesign:
    """The design matrix as lookup tables. Its columns are the terms of all shifts, then those of all slopes.

    Attributes:
        shift_bases: Each feature's centered basis for its shift, shape (n_codes, n_terms).
        slope_bases: Each feature's centered basis for its slope, shape (n_codes, n_terms).
        score_index: Index of the feature that is the prediction.
        score_values: z(f), in [-1, 1], at each code of that feature.
    """

    shift_bases: list[Array]
    slope_bases: list[Array]
    score_index: int
    score_values: Array

    @classmethod
    def from_problem(cls, problem: CorrectionProblem) -> _AdditiveDesign:
        weights, offset = problem.weights, problem.offset
        n_unordered = sum(not binning.is_ordered for binning in problem.binnings)
        shift_bases, slope_bases, code_fractions = [], [], []
        for codes, binning in zip(problem.codes, problem.binnings, strict=True):
            code_fraction = np.bincount(codes, weights, binning.n_codes) / weights.sum()
            max_terms = _MAX_ADDITIVE_COEFFICIENTS // (len(problem.binnings) if binning.is_ordered else n_unordered)
            shift, slope = _build_feature_bases(binning, code_fraction, max_terms)
            shift_bases.append(shift - code_fraction @ shift)
            slope_bases.append(slope - code_fraction @ slope)
            code_fractions.append(code_fraction)

        information = weights * (sigmoid(offset) * sigmoid(-offset) + 1e-9)
        centered = offset - np.average(offset, weights=information)
        code_weights = code_fractions[problem.score_index] * weights.sum() + 1e-12
        means = np.bincount(problem.codes[problem.score_index], weights * centered, len(code_weights)) / code_weights
        score_values = means.clip(-_MAX_CENTERED_LOGIT, _MAX_CENTERED_LOGIT) / _MAX_CENTERED_LOGIT
        return cls(shift_bases, slope_bases, problem.score_index, score_values)

    @property
    def group_index(self) -> Array:
        """The prior group of each coefficient: one for each feature's shift, and a last one for all slopes."""
        sizes = [*(basis.shape[1] for basis in self.shift_bases), sum(basis.shape[1] for basis in self.slope_bases)]
        return np.arange(len(sizes)).repeat(sizes)

    def build_matrix(self, codes: Array) -> Array:
        """Return the design matrix, shape (n_samples, n_coefficients), of `codes`, shape (n_features, n_samples)."""
        score = self.score_values[codes[self.score_index], None].astype(F32)
        shifts = [basis.astype(F32)[column] for basis, column in zip(self.shift_bases, codes, strict=True)]
        slopes = [basis.astype(F32)[column] * score for basis, column in zip(self.slope_bases, codes, strict=True)]
        return np.hstack(shifts + slopes)

    def build_effects(self, coefficients: Array) -> AdditiveEffects:
        """Return each feature's shift and slope at each of its codes."""
        bases, n_features = [*self.shift_bases, *self.slope_bases], len(self.shift_bases)
        blocks = np.split(coefficients, np.cumsum([basis.shape[1] for basis in bases[:-1]]))
        effects = tuple(basis @ block for basis, block in zip(bases, blocks, strict=True))
        return AdditiveEffects(effects[:n_features], effects[n_features:], self.score_index, self.score_values)


def find_posterior_mode(information: Array, score: Array, group_index: Array) -> Array:
    """Return the mode of coefficients w with the log likelihood `score @ w - w @ information @ w / 2`.

    The scale of each group's prior starts at the prior median, and is refined by MacKay's evidence updates.

    Args:
        information: Shape (n_coefficients, n_coefficients).
        score: Shape (n_coefficients,).
        group_index: Non-decreasing group of each coefficient. All groups but the last share a mean log scale.
    """
    from scipy.linalg.lapack import dtrtri

    log_median, n_groups = np.log(FeatureModel.ADDITIVE_MEDIAN), group_index[-1] + 1
    log_scales = np.full(n_groups, log_median)
    jitter = 1e-5 * information.diagonal()  # float32 rounding must not make the matrix indefinite
    for _ in range(_N_EVIDENCE_STEPS + 1):
        prior_precision = np.exp(-2 * log_scales)[group_index]
        inverse_factor, _ = dtrtri(np.linalg.cholesky(information + np.diag(prior_precision + jitter)), lower=True)
        coefficients = inverse_factor.T @ (inverse_factor @ score)
        effective_df = np.bincount(group_index, 1 - prior_precision * np.square(inverse_factor).sum(axis=0))
        squared_norms = np.bincount(group_index, np.square(coefficients))
        log_scale_sum = log_scales[:-1].sum() + _SCALE_PRIOR_PSEUDOCOUNT * log_median
        prior_means = np.full(n_groups, log_scale_sum / (n_groups - 1 + _SCALE_PRIOR_PSEUDOCOUNT))
        prior_means[-1] = log_median
        log_prior = -np.square((_ADDITIVE_LOG_SCALES - prior_means) / DEFAULT_LOG_STD) / 2
        log_likelihood = -effective_df * _ADDITIVE_LOG_SCALES - squared_norms * np.exp(-2 * _ADDITIVE_LOG_SCALES) / 2
        log_scales = _ADDITIVE_LOG_SCALES[(log_likelihood + log_prior).argmax(axis=0), 0]
    return coefficients


def compute_additive_evidence(information: Array, score: Array) -> float:
    """Return the log Bayes factor against no correction, averaged over one scale that all coefficients share.

    `information` and `score` define a quadratic log likelihood, as in `find_posterior_mode`.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    variances = np.exp(2 * _ADDITIVE_LOG_SCALES)
    inflation = 1 + variances * np.maximum(eigenvalues, 0)
    log_factors = (variances * np.square(score @ eigenvectors) / inflation - np.log(inflation)).sum(axis=1) / 2
    log_prior = -np.square((_ADDITIVE_LOG_SCALES[:, 0] - np.log(FeatureModel.ADDITIVE_MEDIAN)) / DEFAULT_LOG_STD) / 2
    return float(logsumexp(log_factors + log_prior) - logsumexp(log_prior))


def fit_additive(problem: CorrectionProblem) -> LearnerResult[AdditiveEffects]:
    """Fit the additive model.

    Each out-of-fold fit uses the quadratic expansion of the other folds' log likelihood about the fit to all samples.
    """
    design = _AdditiveDesign.from_problem(problem)
    group_index, n_samples = design.group_index, len(problem.y)
    oof_corrections = np.zeros(n_samples)
    if not len(group_index):
        return LearnerResult(design.build_effects(np.zeros(0)), oof_corrections)
    max_samples = min(_MAX_ADDITIVE_SAMPLES, _MAX_ADDITIVE_VALUES // len(group_index))
    subsample: Array | slice = slice(None)
    if n_samples > max_samples:
        subsample = np.sort(make_rng(problem.seed, "sample").choice(n_samples, max_samples, replace=False))
    x, folds = design.build_matrix(problem.codes[:, subsample]), problem.folds[subsample]
    offset, y, weights = problem.offset[subsample], problem.y[subsample], problem.weights[subsample]

    def expand_likelihood(corrections: Array, probs: Array, indices: Array | slice) -> tuple[Array, Array]:
        """Return the information and the score of the quadratic log likelihood of the samples at `indices`."""
        probs = probs[indices]
        curvature = weights[indices] * probs * (1 - probs)
        weighted_response = curvature * corrections[indices] + weights[indices] * (y[indices] - probs)
        whitened = x[indices] * np.sqrt(curvature).astype(F32)[:, None]
        return (whitened.T @ whitened).astype(float), (weighted_response.astype(F32) @ x[indices]).astype(float)

    # The Newton iterate is each sample's correction to its log-odds. The first expansion, at 0, gives the evidence.
    expansions = []

    def compute_step(corrections: Array, probs: Array) -> tuple[Array, float]:
        expansions.append(expand_likelihood(corrections, probs, slice(None)))
        step = x @ find_posterior_mode(*expansions[-1], group_index).astype(F32) - corrections
        return step * min(1, _MAX_ADDITIVE_STEP / (np.quantile(np.abs(step), 0.9) + 1e-9)), np.inf

    corrections, probs, *_ = minimize_newton(
        lambda corrections: sigmoid(offset + corrections), compute_step, np.zeros(len(y)), max_iter=_N_ADDITIVE_STEPS
    )
    fold_ids = np.unique(problem.folds).tolist()
    fold_terms = {fold: expand_likelihood(corrections, probs, np.flatnonzero(folds == fold)) for fold in fold_ids}

    def fit_effects(excluded_fold: int | None) -> AdditiveEffects:
        training_terms = [terms for fold, terms in fold_terms.items() if fold != excluded_fold]
        information, score = (reduce(np.add, terms) for terms in zip(*training_terms, strict=True))
        return design.build_effects(find_posterior_mode(information, score, group_index))

    for fold in problem.validation_folds:
        indices = np.flatnonzero(problem.folds == fold)
        oof_corrections[indices] = fit_effects(fold)(list(problem.codes[:, indices]))
    return LearnerResult(fit_effects(None), oof_corrections, compute_additive_evidence(*expansions[0]))
