"""The search for a segment of the feature space whose residuals differ from those of the other samples.

Every rule of a `RuleFamily` gets a Bayes factor for a log-odds shift in the samples that it selects. The test statistic
is their prior-weighted mean, and its null distribution is simulated. The best rule is then refined by local search.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant._data import CalibrationData
from calibrant._inference.binary_test import compute_sequential_pvalue, convert_evalue_to_pvalue
from calibrant._inference.segment_rules import FeatureCondition, RuleFamily, SegmentRule
from calibrant._kernels.logistic import logsumexp
from calibrant._statistics.intervals import shift_odds
from calibrant._statistics.variance import estimate_max_design_effect
from calibrant._summary.trials import estimate_log_weight_ratios
from calibrant._tuning import SegmentSearch
from calibrant._utils.arrays import TINY, Array, split_by_code
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import make_blocks, map_parallel

# Maps sample indices and their values, shape (n_vectors, n_indices), to sums of shape (n_vectors, n_rules).
type RuleSummation = Callable[[Array | slice, Array], Array]
# Maps a generator and n_draws to squared z-scores under the null, shape (n_draws, n_rules).
type NullSampler = Callable[[np.random.Generator, int], Array]

_N_CLUSTER_BUCKETS = 128
# A floor on a rule's variance, absolute and relative to the total, keeps float32 rounding from counting as evidence.
_MIN_VARIANCE, _MIN_VARIANCE_FRACTION = 1e-3, 1e-6
_MAX_EXACT_SAMPLES = 5000  # up to this size, the null distribution comes from resampled labels
_N_GAUSSIAN_SAMPLES = 1500  # above it, normal residuals on a subsample of this size reproduce the rules' correlations
_RESAMPLE_BATCH_SIZE = 25
_EVALUE_ALPHA_FRACTION = 0.05  # below this fraction of `min_pvalue`, the p-value is the inverse Bayes factor
_MERGE_BAYES_FACTOR = 20  # an added level must exceed this Bayes factor times the number of candidate levels
_MAX_LEVEL_Z = 3.3  # a level is dropped if its shift is this many standard errors below that of its segment
_MAX_CONDITIONS = 3
_N_REFINEMENT_PASSES = 3


def _compute_variance_floor(total_variance: float) -> float:
    return _MIN_VARIANCE + _MIN_VARIANCE_FRACTION * total_variance


def _compute_contrast_variance(rule_variances: Array, total_variance: float) -> tuple[Array, Array]:
    """Return each rule's fraction of `total_variance` and the variance of its contrast, both of shape (n_rules,)."""
    fractions = rule_variances / (total_variance + 1e-300)
    return fractions, np.maximum(rule_variances * (1 - fractions), _compute_variance_floor(total_variance))


def _compute_bennett_statistic(contrasts: Array, variances: Array, increment_size: float) -> Array:
    """Return squared z-scores adjusted by Bennett's inequality, since the normal tail overstates a few rare events."""
    relative = np.abs(contrasts) * (increment_size / variances).astype(contrasts.dtype)
    scale = (2 * variances / increment_size**2).astype(contrasts.dtype)
    return scale * ((1 + relative) * np.log1p(relative) - relative)


def _compute_log_bayes_factors(squared_z: Array, variances: Array) -> Array:
    """Return each rule's log Bayes factor for a normally distributed shift, in the shape and dtype of `squared_z`."""
    prior_variances = SegmentSearch.SHIFT_STD**2 * variances
    prior_variances = prior_variances.clip(SegmentSearch.MIN_Z_VARIANCE, SegmentSearch.MAX_Z_VARIANCE)
    slopes, offsets = prior_variances / (1 + prior_variances) / 2, np.log1p(prior_variances) / 2
    return slopes.astype(squared_z.dtype) * squared_z - offsets.astype(squared_z.dtype)


@dataclass(frozen=True, eq=False)
class NullResiduals:
    """Residuals under the null, with weights in units of independent samples. An excluded sample has weight 0.

    Attributes:
        values: weight * (label - null probability), shape (n_samples,).
        variances: Their null variances, shape (n_samples,).
        increment_size: The typical change in a residual when its label flips.
        bucket_index: The bucket of each sample's cluster, shape (n_samples,), or None without clusters.
    """

    values: Array
    variances: Array
    increment_size: float
    bucket_index: Array | None

    @classmethod
    def from_data(cls, binary_data: CalibrationData, null_probs: Array, sample_mask: Array | bool) -> NullResiduals:
        sampling, labels = binary_data.sampling, binary_data.labels
        serial_effect = sampling.serial_design_effect
        weights = sampling.normalized_weights * sample_mask / serial_effect
        if np.any(log_ratios := estimate_log_weight_ratios(binary_data)):
            # Label-dependent weights indicate case-control sampling, so the labels are compared with the sample's odds.
            null_probs = shift_odds(null_probs, -log_ratios)
            weights = weights * np.exp(np.minimum(log_ratios, 0) - log_ratios * labels)
            weights *= weights.sum() / (sampling.scale_variance(np.square(weights)).sum() * serial_effect + 1e-300)
        variances = sampling.scale_variance(np.square(weights)) * serial_effect * null_probs * (1 - null_probs)
        weighted_increments = variances @ sampling.scale_variance(weights) * serial_effect
        increment_size = float((weighted_increments + 1e-300) / (variances.sum() + 1e-300))
        bucket_index = None if sampling.cluster_codes is None else sampling.cluster_codes % _N_CLUSTER_BUCKETS
        return cls(weights * (labels - null_probs), variances, increment_size, bucket_index)

    def score_rules(self, sum_by_rule: RuleSummation) -> tuple[Array, Array]:
        """Return each rule's log Bayes factor and the variance of its contrast, both of shape (n_rules,).

        A contrast is a rule's residual sum minus its proportional part of the total, so a common shift cancels. With
        clusters, its variance is at least the sum of the squared bucket contrasts, which keeps a rule that depends on
        a few clusters from being significant.
        """
        residual_sums, variance_sums = sum_by_rule(slice(None), np.stack([self.values, self.variances]))
        fractions, variances = _compute_contrast_variance(variance_sums, self.variances.sum())
        if self.bucket_index is not None:
            cluster_variances = np.zeros(len(fractions))
            for indices in split_by_code(self.bucket_index).values():
                values = self.values[indices]
                cluster_variances += np.square(sum_by_rule(indices, values[None])[0] - fractions * values.sum())
            variances = np.maximum(variances, cluster_variances)
        contrasts = residual_sums - fractions * self.values.sum()
        squared_z = _compute_bennett_statistic(contrasts, variances, self.increment_size)
        return _compute_log_bayes_factors(squared_z, variances), variances


@dataclass(frozen=True, eq=False)
class RuleSearch:
    """The search of a rule family on one binary problem.

    Attributes:
        null_probs: The event probabilities under the null, shape (n_samples,).
        sample_mask: The samples to include, shape (n_samples,), or True for all.
    """

    family: RuleFamily
    data: CalibrationData
    null_probs: Array
    seed: int
    sample_mask: Array | bool = True

    @cached_property
    def _residuals(self) -> NullResiduals:
        return NullResiduals.from_data(self.data, self.null_probs, self.sample_mask)

    @cached_property
    def _rule_scores(self) -> tuple[Array, Array]:
        """The log Bayes factor and the contrast variance of every rule in the family."""
        family = self.family
        return self._residuals.score_rules(lambda indices, values: family.sum_by_rule(family.codes[:, indices], values))

    @cached_property
    def log_bayes_factor(self) -> float:
        """The test statistic: the log of the rules' prior-weighted mean Bayes factor."""
        return float(logsumexp(self._rule_scores[0] + self.family.log_prior)) if len(self.family) else -np.inf

    def _compute_null_contrasts(self, codes: Array, residual_draws: Array, fractions: Array) -> Array:
        """Return contrasts of shape (n_draws, n_rules) for `residual_draws` of shape (n_draws, n_samples)."""
        totals = residual_draws.sum(axis=1)[:, None]
        return (self.family.sum_by_rule(codes, residual_draws) - fractions * totals).astype(np.float32)

    def _make_exact_sampler(self) -> NullSampler:
        """Return a sampler that draws labels from `null_probs`, which is exact for unweighted independent samples."""
        codes, probs = self.family.codes, self.null_probs * self.sample_mask
        variance_sums = self.family.sum_by_rule(codes, self._residuals.variances[None])[0]
        fractions, variances = _compute_contrast_variance(variance_sums, self._residuals.variances.sum())

        def sample_null(rng: np.random.Generator, n_draws: int) -> Array:
            residuals = (rng.random((n_draws, len(probs))) < probs) - probs
            return _compute_bennett_statistic(self._compute_null_contrasts(codes, residuals, fractions), variances, 1.0)

        return sample_null

    def _make_gaussian_sampler(self, rng: np.random.Generator) -> NullSampler:
        """Return a sampler of normal z-scores whose correlations are those of the rules on a subsample."""
        total_variance = self._residuals.variances.sum()
        indices = rng.choice(self.data.n_samples, _N_GAUSSIAN_SAMPLES, p=self._residuals.variances / total_variance)
        codes = self.family.codes[:, indices]
        rule_counts = self.family.sum_by_rule(codes, np.ones((1, len(indices))))[0]
        fractions, variances = _compute_contrast_variance(rule_counts, len(indices))
        # A rule that the subsample misses gets an independent z-score, unless it is empty in the full data too.
        is_nonempty = self._rule_scores[1] > 2 * _compute_variance_floor(total_variance)
        rare_rules = np.flatnonzero((variances < 0.5) & is_nonempty)

        def sample_null(batch_rng: np.random.Generator, n_draws: int) -> Array:
            contrasts = self._compute_null_contrasts(
                codes, batch_rng.standard_normal((n_draws, len(indices))), fractions
            )
            squared_z = np.square(contrasts) / variances.astype(np.float32)
            squared_z[:, rare_rules] = np.square(batch_rng.standard_normal((n_draws, len(rare_rules))))
            return squared_z

        return sample_null

    def compute_pvalue(self, min_pvalue: float) -> float:
        """Return the Monte Carlo p-value, resolved to `min_pvalue`, or the inverse Bayes factor if far smaller."""
        if not len(self.family) or not self._residuals.variances.any():
            return 1.0
        tail_pvalue = convert_evalue_to_pvalue(self.log_bayes_factor, np.inf)
        if tail_pvalue <= _EVALUE_ALPHA_FRACTION * min_pvalue:
            return tail_pvalue
        # Seeding by the predictions keeps the Monte Carlo errors of tests that share a seed independent.
        rng = make_rng(self.seed, "test", 1 + int(self.null_probs.sum() * 1e3) % 2**31)
        sampling, log_prior = self.data.sampling, self.family.log_prior.astype(np.float32)
        is_exact = self.data.n_samples <= _MAX_EXACT_SAMPLES and sampling.weights is None and sampling.is_independent
        sample_null = self._make_exact_sampler() if is_exact else self._make_gaussian_sampler(rng)

        def count_batch_exceedances(batch: slice, batch_rng: np.random.Generator) -> int:
            squared_z = sample_null(batch_rng, batch.stop - batch.start)
            statistics = logsumexp(_compute_log_bayes_factors(squared_z, self._rule_scores[1]) + log_prior)
            return int(np.count_nonzero(statistics >= self.log_bayes_factor - 1e-4))

        def count_exceedances(n_draws: int) -> int:
            batches = make_blocks(n_draws, _RESAMPLE_BATCH_SIZE)
            tasks = zip(batches, rng.spawn(len(batches)), strict=True)
            return sum(map_parallel(lambda task: count_batch_exceedances(*task), tasks))

        return compute_sequential_pvalue(count_exceedances, min_pvalue)

    def _compute_conjunction_mask(self, conditions: list[FeatureCondition]) -> Array:
        masks = [condition.compute_mask(self.family.codes[condition.feature_index]) for condition in conditions]
        return np.logical_and.reduce(masks)

    def _add_best_condition(self, conditions: list[FeatureCondition]) -> tuple[list[FeatureCondition], float]:
        """Return `conditions` with the best further one, and that rule's log Bayes factor plus its log prior."""
        family, candidates = self.family, self.family.single_conditions
        log_prior = family.log_prior[: len(candidates)] - logsumexp(family.log_prior[: len(candidates)])
        mask = self._compute_conjunction_mask(conditions)

        def sum_by_candidate(indices: Array | slice, values: Array) -> Array:
            selected = np.flatnonzero(mask[indices])
            codes = family.codes[:, indices].take(selected, axis=1)
            return family.sum_by_condition(codes, values.take(selected, axis=1))

        log_bayes_factors, _ = self._residuals.score_rules(sum_by_candidate) if conditions else self._rule_scores
        scores = log_bayes_factors[: len(candidates)] + log_prior
        base_log_prior = sum(log_prior[candidates.index(condition)] for condition in conditions)
        return [*conditions, candidates[int(scores.argmax())]], float(scores.max() + base_log_prior)

    def find_best_conditions(self) -> list[FeatureCondition]:
        """Return the conditions of the most probable rule.

        The search starts from the family's best rule. Each pass may replace a condition by any fine-grained one, add a
        condition, or reduce the rule to one condition.
        """
        conditions = self.family.get_conditions(int((self._rule_scores[0] + self.family.log_prior).argmax()))
        results: dict[frozenset[FeatureCondition], tuple[list[FeatureCondition], float]] = {}
        for _ in range(_N_REFINEMENT_PASSES):
            bases = [[], *([condition for condition in conditions if condition != omitted] for omitted in conditions)]
            if len(conditions) == 1 and self.family.binnings[conditions[0].feature_index].is_ordered:
                # Both sides of a threshold have the same score, but only one contains the miscalibrated range.
                bases.append([replace(conditions[0], is_negated=not conditions[0].is_negated)])
            if len(conditions) < _MAX_CONDITIONS:
                bases.append(conditions)
            for base in bases:
                if frozenset(base) not in results:
                    results[frozenset(base)] = self._add_best_condition(base)
            conditions, _ = max(results.values(), key=lambda result: result[1])
        return self._select_miscalibrated_side(conditions)

    def _select_miscalibrated_side(self, conditions: list[FeatureCondition]) -> list[FeatureCondition]:
        """Choose between a rule and its complement, which score the same, by the size of the predictions' error."""
        first = conditions[0]
        only_excludes_levels = not self.family.binnings[first.feature_index].is_ordered and all(
            condition.is_negated and condition.feature_index == first.feature_index for condition in conditions
        )
        if len(conditions) > 1 and not only_excludes_levels:
            return conditions
        mask, variances = self._compute_conjunction_mask(conditions), self._residuals.variances
        residuals = NullResiduals.from_data(self.data, self.data.probs, self.sample_mask).values
        variance_sums, counts = np.bincount(mask, variances, 2), np.bincount(mask, variances > 0, 2)
        outside_error, inside_error = np.square(np.bincount(mask, residuals, 2)) / (variance_sums * counts + 1e-300)
        # The complement of several excluded levels starts as the first of them, and `merge_levels` adds the others.
        return conditions if inside_error >= outside_error else [replace(first, is_negated=not first.is_negated)]

    def _add_best_level(self, rule: SegmentRule, feature: int) -> SegmentRule | None:
        """Return `rule` with one more level of a categorical feature, or None if no level has enough evidence."""
        codes, code_mask = self.family.codes[feature], rule.code_masks[feature]
        n_codes = len(code_mask)
        is_candidate = rule.replace_mask(feature, np.ones(n_codes, bool)).compute_mask(list(self.family.codes))

        def sum_by_union(indices: Array | slice, values: Array) -> Array:
            """Sum over the union of the rule's levels with each level in turn."""
            sums = np.stack([np.bincount(codes[indices], vector * is_candidate[indices], n_codes) for vector in values])
            return sums[:, code_mask].sum(axis=1, keepdims=True) + sums * ~code_mask

        log_bayes_factors, _ = self._residuals.score_rules(sum_by_union)
        best_code = 1 + int(log_bayes_factors[1:].argmax())
        improvement = log_bayes_factors[best_code] - log_bayes_factors[code_mask.argmax()]
        if improvement <= np.log(_MERGE_BAYES_FACTOR * n_codes):
            return None
        return rule.replace_mask(feature, code_mask | (np.arange(n_codes) == best_code))

    def _drop_weakest_level(self, rule: SegmentRule, feature: int) -> SegmentRule | None:
        """Return `rule` without the level with the smallest shift, or None unless that is significantly smaller."""
        indices = np.flatnonzero(rule.compute_mask(list(self.family.codes)) & self.sample_mask)
        segment, null_probs = replace(self.data, features=()).take(indices), self.null_probs[indices]
        sampling, codes, code_mask = segment.sampling, self.family.codes[feature][indices], rule.code_masks[feature]
        positive_terms, negative_terms = segment.labels * (1 - null_probs), (1 - segment.labels) * null_probs
        if code_mask.sum() < 2 or not (positive_terms.any() and negative_terms.any()):
            return None
        odds_ratio = sampling.mean(positive_terms) / sampling.mean(negative_terms)  # Mantel-Haenszel, over all levels
        residuals = (positive_terms - odds_ratio * negative_terms) * np.sign(odds_ratio - 1)
        weighted_residuals = sampling.weights_or_ones * residuals
        design_effect = estimate_max_design_effect(sampling, segment.labels, [residuals])
        variances = np.bincount(codes, sampling.scale_variance(np.square(weighted_residuals))) * design_effect
        contrast_variances = variances * (1 - variances / variances.sum()) + 1e-12 * variances.sum() + TINY
        z_scores = np.bincount(codes, weighted_residuals) / np.sqrt(contrast_variances)
        if z_scores.min() > -_MAX_LEVEL_Z:
            return None
        return rule.replace_mask(feature, code_mask & (np.arange(len(code_mask)) != z_scores.argmin()))

    def merge_levels(self, rule: SegmentRule) -> SegmentRule:
        """Return `rule` with each list of categorical levels changed to exactly those that have the largest shift."""
        for feature, code_mask in list(rule.code_masks.items()):
            if not (self.family.binnings[feature].is_ordered or code_mask[0]):
                while extended := self._add_best_level(rule, feature):
                    rule = extended
                while narrowed := self._drop_weakest_level(rule, feature):
                    rule = narrowed
        return rule
