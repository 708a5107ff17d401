"""Corrections to a fitted multiclass model, for three kinds of structure that its features cannot express.

- Nearest neighbors. A weak classifier's probability vector can identify the input, and so the label, at a much finer
  resolution than a few dozen kernel centers. Each sample is corrected by the residuals of its nearest neighbors. A
  sample is never its own neighbor, and a held-out sample is never used as a neighbor.
- Confused classes. No feature links an improbable class to the predicted one, so with many classes the fit spreads
  such labels evenly. Each pair of a predicted class and a different label gets a Poisson count. Most pairs have the
  rate that the fit expects, and a few have a higher one.
- Duplicate predictions. Each leaf of a decision tree has an independent error, which no smooth feature can fit. The
  true probabilities of each distinct prediction get a Dirichlet prior centered on the smooth fit, with a concentration
  that is estimated from the duplicates, and are updated by that prediction's labels.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from calibrant._kernels.logistic import normalize_log_weights, sigmoid
from calibrant._kernels.solver import minimize_newton
from calibrant._models.multiclass.design import KERNEL_GROUPS, MulticlassDesign, compute_principal_axes
from calibrant._models.multiclass.features import F32, FeatureValues
from calibrant._tuning import STRONG_LOG_BAYES_FACTOR, MulticlassFeatures, MulticlassPrior
from calibrant._utils.arrays import TINY, Array, take_at_labels
from calibrant._utils.threads import get_thread_count

# These bound the run time.
_N_KNN_COMPONENTS = 16
_KNN_SEARCH_EPS = 1.5  # an approximate neighbor may be 1 + this times as distant as the exact one
_N_KNN_NEWTON_STEPS = 4

_CONFUSED_CLASS_COUNTS = 3.0 ** np.arange(-3, 3)  # candidates for the mean number of classes confused with one class
_CONFUSION_RATES = 2.0 ** np.arange(-7, -1)  # candidates for the mean fraction of its samples that each of them takes
_MIN_RETAINED_FRACTION = 0.1  # of each probability, when the evenly spread mass is removed

_CONCENTRATION_GRID = 2.0 ** np.arange(-1, 13)  # in pseudo-observations; the largest means no random effect
_MIN_DUPLICATE_FRACTION = 0.25  # with fewer duplicates, the nearest neighbors are more informative


def should_apply_knn(scales: Array) -> bool:
    """Return whether the groups' `scales` show clear kernel structure. Otherwise finer structure is unlikely."""
    return any(scale > MulticlassFeatures.MIN_KNN_KERNEL_SCALE for scale in scales[KERNEL_GROUPS[0] :: 2])


def find_nearest_neighbors(design: MulticlassDesign) -> tuple[Array, Array]:
    """Return the distances and indices of each sample's approximate nearest neighbors, (n_samples, n_neighbors).

    The distance is Euclidean in partly whitened principal components of the centered log probabilities.
    """
    from scipy.spatial import KDTree

    centered = FeatureValues(design.feature_spec, design.probs).neg_log_prob
    centered -= centered.mean(axis=0)
    variances, axes = compute_principal_axes(np.cov(centered), _N_KNN_COMPONENTS)
    points = centered.T @ axes.T * (variances + 1e-3 * variances[0] + 1e-12) ** -MulticlassFeatures.WHITENING_POWER
    # Without jitter, tied samples would all have the same neighbors, and the search would take quadratic time.
    points += np.random.default_rng(0).normal(0, 1e-4 * points.std() + 1e-12, points.shape)
    ranks = range(2, min(MulticlassFeatures.N_NEIGHBORS + 1, len(points)) + 1)  # rank 1 is the sample itself
    return KDTree(points).query(points, ranks, eps=_KNN_SEARCH_EPS, workers=get_thread_count())


def _compute_knn_features(
    probs: Array, labels: Array, clusters: Array | None, weights: Array, neighbors: Array
) -> Array:
    """Return two features of the neighbors' labels, shape (2, n_classes, n_samples).

    They are the log ratio of the observed to the expected count of each class, and the observed count. A neighbor's
    vote is inversely proportional to its rank.
    """
    from scipy.sparse import csr_array

    n_samples, n_neighbors = neighbors.shape
    is_usable = (weights > 0)[neighbors]
    if clusters is not None:
        is_usable &= clusters[neighbors] != clusters[:, None]
    rank = np.maximum(is_usable.cumsum(axis=1), 1)
    votes = (is_usable * np.minimum(weights[neighbors], 1) / rank).astype(F32).ravel()
    flat_indices = labels.astype(np.intp)[neighbors] * n_samples + np.arange(n_samples)[:, None]
    observed = np.bincount(flat_indices.ravel(), votes, probs.size).reshape(probs.shape).astype(F32)
    vote_matrix = csr_array((votes, neighbors.ravel(), np.arange(n_samples + 1) * n_neighbors), (n_samples, n_samples))
    expected, pseudocount = (vote_matrix @ probs.T).T, F32(0.5)  # Jeffreys' prior
    log_ratios = np.log((observed + pseudocount) / (expected + pseudocount))
    return np.stack([log_ratios, observed])


def apply_knn_correction(
    probs: Array, labels: Array, clusters: Array | None, weights: Array, neighbors: Array
) -> Array:
    """Correct `probs` by a softmax regression on the neighbors' labels, with a standard normal prior.

    Args:
        probs: Fitted probabilities, shape (n_classes, n_samples).
        labels: Class indices, shape (n_samples,).
        clusters: Cluster key of each sample, or None. Neighbors in the same cluster are ignored.
        weights: Sample weights, shape (n_samples,). Held-out samples have weight 0.
        neighbors: From `find_nearest_neighbors`.

    Returns:
        The corrected probabilities, or `probs` if the correction does not clearly increase the likelihood.
    """
    features = _compute_knn_features(probs, labels, clusters, weights, neighbors)
    observed = np.array([take_at_labels(feature.T, labels) @ weights for feature in features])
    weights = weights.astype(F32)

    def predict(coefficients: Array) -> Array:
        if not coefficients.any():
            return probs
        corrected = probs * np.exp(np.tensordot(coefficients, features, 1))
        corrected /= corrected.sum(axis=0)
        return corrected

    def compute_step(coefficients: Array, corrected: Array) -> tuple[Array, float]:
        weighted = features * corrected
        means = weighted.sum(axis=1)
        hessian = (weighted * weights).reshape(2, -1) @ features.reshape(2, -1).T - (means * weights) @ means.T
        step = np.linalg.solve(hessian + np.eye(2), observed - means @ weights - coefficients)
        return (step / max(1, np.abs(step).max())).astype(F32), np.inf

    coefficients, corrected, *_ = minimize_newton(predict, compute_step, np.zeros(2, F32), max_iter=_N_KNN_NEWTON_STEPS)
    # This is about twice the increase in log likelihood. A negative first coefficient is spurious: it arises because
    # `probs` have already been fitted to the noise in these labels.
    score_statistic = coefficients @ (observed - (features * probs).sum(axis=1) @ weights)
    return corrected if score_statistic > STRONG_LOG_BAYES_FACTOR and coefficients[0] > 0 else probs


def estimate_excess_confusion(predicted: Array, labels: Array, weights: Array, oof_probs: Array) -> Array | None:
    """Estimate how much more often each pair of classes is confused than `oof_probs` imply.

    Args:
        predicted: Predicted class of each sample, shape (n_samples,).
        labels: Class indices, shape (n_samples,).
        weights: Sample weights, shape (n_samples,).
        oof_probs: Out-of-fold probabilities, shape (n_samples, n_classes).

    Returns:
        Shape (n_classes, n_classes). Entry (i, j) is the posterior mean excess fraction of label j among the samples
        predicted as class i. None if no excess confusion is the most probable hypothesis.
    """
    from scipy.sparse import csr_array
    from scipy.special import gammaln

    n_samples, n_classes = oof_probs.shape
    is_error = predicted != labels
    pair_codes = predicted[is_error].astype(np.int64) * n_classes + labels[is_error]
    pairs, pair_index = np.unique(pair_codes, return_inverse=True)
    source, target = np.divmod(pairs, n_classes)
    observed, class_totals = np.bincount(pair_index, weights[is_error]), np.bincount(predicted, weights, n_classes)
    membership = csr_array((weights.astype(oof_probs.dtype), (predicted, np.arange(n_samples))), (n_classes, n_samples))
    expected = (membership @ oof_probs)[source, target].astype(float) + TINY
    poisson_log_pmf = observed * np.log(expected) - expected - gammaln(observed + 1)
    n_unobserved = n_classes - 1 - np.bincount(source, minlength=n_classes)

    def compute_log_odds(n_confused: float, rate: float) -> Array:
        """Return the log odds that each observed pair is confused: has an exponential rate, so a geometric count."""
        mean = expected + class_totals[source] * rate
        geometric_log_pmf = observed * np.log(mean) - (observed + 1) * np.log1p(mean)
        return np.log(n_confused / (n_classes - n_confused)) + geometric_log_pmf - poisson_log_pmf

    def compute_log_bayes_factor(n_confused: float, rate: float) -> float:
        prior_prob = n_confused / n_classes
        observed_terms = np.logaddexp(0, compute_log_odds(n_confused, rate)) + np.log1p(-prior_prob)
        unobserved_terms = np.log1p(-prior_prob * class_totals * rate / (1 + class_totals * rate))
        return observed_terms.sum() + n_unobserved @ unobserved_terms

    candidates = list(product(_CONFUSED_CLASS_COUNTS, _CONFUSION_RATES))
    n_confused, rate = max(candidates, key=lambda candidate: compute_log_bayes_factor(*candidate))
    if compute_log_bayes_factor(n_confused, rate) < np.log(len(candidates)):  # no confusion has prior probability 1/2
        return None
    mean_if_confused = (observed + 1) / (1 + 1 / (expected + class_totals[source] * rate))
    excess_counts = sigmoid(compute_log_odds(n_confused, rate)) * np.maximum(mean_if_confused - expected, 0)
    excess = np.zeros((n_classes, n_classes), oof_probs.dtype)
    excess[source, target] = excess_counts / class_totals[source]
    return excess


def apply_confusion_correction(probs: Array, excess: Array) -> Array:
    """Add `excess` to `probs`, and remove the same mass evenly from all classes. Both are (n_samples, n_classes)."""
    corrected = np.maximum(probs - excess.mean(axis=1, keepdims=True), _MIN_RETAINED_FRACTION * probs) + excess
    return (corrected / corrected.sum(axis=1, keepdims=True)).astype(F32)


def find_unique_inverse(probs: Array, n_observations: int, clusters: Array | None = None) -> Array | None:
    """Return each sample's index among the distinct predictions, or None if there are few duplicates.

    Args:
        probs: Predictions, shape (n_classes, n_samples).
        n_observations: Number of observations that the samples represent.
        clusters: Integer cluster codes from 0, shape (n_samples,). Duplicates within one cluster are not independent,
            so they are not counted.
    """
    hashes = np.einsum("k,kn->n", np.random.default_rng(0).random(len(probs)), probs)
    distinct, inverse = np.unique(hashes, return_inverse=True)
    n_independent = n_observations if clusters is None else len(np.unique(clusters * len(distinct) + inverse))
    return inverse if len(distinct) <= (1 - _MIN_DUPLICATE_FRACTION) * n_independent else None


def _compute_dirichlet_evidence(probs: Array, counts: Array) -> Array:
    """Return the Dirichlet-multinomial log likelihood, up to a constant, at each of `_CONCENTRATION_GRID`.

    `probs` are the Dirichlet means and `counts` the label counts, both of shape (n_classes, n_distinct).
    """
    from scipy.special import gammaln

    concentration, is_observed = _CONCENTRATION_GRID[:, None], counts > 0
    alpha = concentration * probs[is_observed]
    class_terms = gammaln(alpha + counts[is_observed]) - gammaln(alpha)
    return class_terms.sum(axis=1) - (gammaln(concentration + counts.sum(axis=0)) - gammaln(concentration)).sum(axis=1)


@dataclass(frozen=True, eq=False)
class DirichletRandomEffect:
    """The posterior of an independent error for each distinct prediction.

    Attributes:
        unique_inverse: Each sample's index among the distinct predictions, shape (n_samples,).
        label_counts: Total weight of each label at each distinct prediction, shape (n_classes, n_distinct).
        concentration_posterior: Posterior probability of each of `_CONCENTRATION_GRID`.
    """

    unique_inverse: Array
    label_counts: Array
    concentration_posterior: Array

    @classmethod
    def fit(cls, probs: Array, unique_inverse: Array, labels: Array, weights: Array) -> DirichletRandomEffect:
        """Fit the effect around the smooth fit `probs`, shape (n_classes, n_samples). Weights of 0 exclude samples."""
        n_classes, n_distinct = len(probs), int(unique_inverse.max()) + 1
        representatives = np.empty(n_distinct, np.intp)
        representatives[unique_inverse] = np.arange(len(unique_inverse))
        flat_indices = labels.astype(np.intp) * n_distinct + unique_inverse
        counts = np.bincount(flat_indices, weights, n_classes * n_distinct).reshape(n_classes, n_distinct)
        log_evidence = _compute_dirichlet_evidence(probs[:, representatives].astype(float) + 1e-30, counts)
        log_ratios = np.log(_CONCENTRATION_GRID / MulticlassPrior.CONCENTRATION_MEDIAN)
        log_prior = -np.square(log_ratios / MulticlassPrior.CONCENTRATION_LOG_STD) / 2
        return cls(unique_inverse, counts, normalize_log_weights(log_prior + log_evidence))

    def compute_posterior_mean(self, probs: Array) -> Array:
        """Return the posterior mean of C given the smooth fit `probs`, shape (n_classes, n_samples)."""
        concentration = _CONCENTRATION_GRID[:, None]
        totals = concentration + self.label_counts.sum(axis=0)
        prior_weight = self.concentration_posterior @ (concentration / totals)
        label_terms = self.label_counts * (self.concentration_posterior @ (1 / totals))
        return (probs * prior_weight[self.unique_inverse] + label_terms[:, self.unique_inverse]).astype(F32)

    def sample_probs(self, smooth_draw: Array, rng: np.random.Generator) -> Array:
        """Return a draw of C given a draw of its smooth part, shape (n_samples, n_classes)."""
        concentration = rng.choice(_CONCENTRATION_GRID, (len(smooth_draw), 1), p=self.concentration_posterior)
        alpha = concentration * smooth_draw + self.label_counts.T[self.unique_inverse]
        gammas = rng.standard_gamma(alpha) + 1e-30 * smooth_draw
        return (gammas / gammas.sum(axis=1, keepdims=True)).astype(F32)
