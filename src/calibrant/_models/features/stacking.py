"""Fitting the learners, and combining them by their out-of-fold predictions."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import call
from typing import Any

import numpy as np

from calibrant._kernels.regression import fit_logistic
from calibrant._maps.features import Forest, LogitCorrection
from calibrant._models.features import boosting
from calibrant._models.features.additive import fit_additive
from calibrant._models.features.problem import CorrectionProblem, LearnerResult
from calibrant._tuning import STRONG_LOG_BAYES_FACTOR, FeatureModel
from calibrant._utils.arrays import Array
from calibrant._utils.threads import map_parallel


def fit_stacking_weights(problem: CorrectionProblem, results: Sequence[LearnerResult[Any]]) -> Array:
    """Return a non-negative weight for each learner, shape (n_learners,).

    The weights are those of a logistic regression on the out-of-fold corrections, with a prior centered on equal
    weights. They are all 0 unless one of two conditions holds:

    - The validation loss falls by more than early stopping and stacking would achieve on pure noise.
    - The posterior odds that the features matter exceed 1. In a small sample, the noise in the validation loss can
      mask a real effect.
    """
    indices = np.flatnonzero(np.isin(problem.folds, problem.validation_folds))
    offset, y, sample_weight = problem.offset[indices], problem.y[indices], problem.weights[indices]
    corrections = np.stack([result.oof_corrections[indices] for result in results])
    prior_mean = np.full(len(results), 1 / len(results))
    prior_logits = offset + prior_mean @ corrections
    fit = fit_logistic(corrections, y, sample_weight, FeatureModel.STACKING_STD**-2, prior_logits, scaled_ridge=False)
    weights = np.maximum(prior_mean + fit.coefficients, 0)

    def compute_loss(logits: Array) -> float:
        return sample_weight @ (np.logaddexp(0, logits) - y * logits)

    loss_reduction = compute_loss(offset) - compute_loss(offset + weights @ corrections)
    log_odds = max(result.log_bayes_factor for result in results) + np.log(FeatureModel.PRIOR_ODDS)
    return weights if loss_reduction > STRONG_LOG_BAYES_FACTOR or log_odds > 0 else np.zeros_like(weights)


def fit_correction(problem: CorrectionProblem) -> LogitCorrection | None:
    """Return the stacked correction to the log-odds, or None if the features do not improve the predictions."""
    if problem.y.min() == problem.y.max():
        return None
    dataset = boosting.build_lightgbm_dataset(problem)
    learners: list[Callable[[], LearnerResult[Any]]] = [
        *(partial(boosting.fit_trees, problem, dataset, params) for params in boosting.get_tree_params()),
        partial(fit_additive, problem),
    ]
    # On large inputs LightGBM uses all threads itself.
    is_threaded = len(problem.y) >= boosting.MIN_THREADED_SAMPLES
    results = [learner() for learner in learners] if is_threaded else map_parallel(call, learners)
    weights = fit_stacking_weights(problem, results)
    if not weights.any():
        return None
    *forests, additive = (result.model.scale(weight) for result, weight in zip(results, weights, strict=True))
    return LogitCorrection(additive, Forest.concatenate(forests))
