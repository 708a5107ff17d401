"""The learners of the feature model, against LightGBM and closed forms."""

import numpy as np
import pytest
from scipy.special import expit, logsumexp
from scipy.stats import multivariate_normal, norm

from calibrant._maps.features import FeatureBinning, sum_trees
from calibrant._models.features import additive, boosting
from calibrant._models.features.problem import CorrectionProblem
from calibrant._tuning import DEFAULT_LOG_STD, FeatureModel


def make_problem(n_samples=3000):
    """Return a problem whose outcome depends on a numeric feature and on a text feature with 69 levels."""
    rng = np.random.default_rng(0)
    codes = np.stack([rng.integers(low, high, n_samples) for low, high in [(0, 40), (0, 70), (1, 9)]]).astype(np.uint16)
    binnings = (
        FeatureBinning("a", "number", np.arange(38.0)),
        FeatureBinning("b", "text", np.empty(0), tuple(map(str, range(69)))),
        FeatureBinning("score", "number", np.arange(7.0)),
    )
    y = (rng.random(n_samples) < expit(np.sin(codes[0] / 5) + rng.normal(0, 2, 70)[codes[1]])).astype(float)
    offset, weights, folds = np.zeros(n_samples), np.ones(n_samples), np.arange(n_samples) % 5
    return CorrectionProblem(binnings, codes, 2, offset, y, weights, folds, validation_folds=[0], seed=0)


@pytest.mark.parametrize("tree_params", boosting.get_tree_params())
def test_parsed_forest_reproduces_lightgbm_predictions(tree_params):
    problem = make_problem()
    (booster,) = boosting._create_boosters(problem, boosting.build_lightgbm_dataset(problem), tree_params)
    for _ in range(40):
        booster.update()
    forest = boosting.parse_lightgbm_model(booster.model_to_string(), problem)
    assert {0, 1} <= set(forest.split_features)
    assert forest.thresholds[forest.split_features == 1].max() > 32  # beyond the first word of a bit set
    expected = booster.predict(problem.codes.T.astype(float), raw_score=True)
    assert sum_trees(problem.codes[0], list(problem.codes[1:]), forest) == pytest.approx(expected, abs=1e-12)


def test_additive_evidence_equals_ratio_of_normal_densities():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 4)), rng.normal(0, 1.5, 30)
    log_scales = additive._ADDITIVE_LOG_SCALES[:, 0]
    log_prior = norm.logpdf(log_scales, np.log(FeatureModel.ADDITIVE_MEDIAN), DEFAULT_LOG_STD)
    covariances = [np.eye(30) + variance * x @ x.T for variance in np.exp(2 * log_scales)]
    log_densities = [multivariate_normal.logpdf(y, cov=covariance) for covariance in covariances]
    expected = logsumexp(log_densities + log_prior) - logsumexp(log_prior) - norm.logpdf(y).sum()
    assert additive.compute_additive_evidence(x.T @ x, y @ x) == pytest.approx(expected)


def test_posterior_mode_shrinks_only_groups_without_signal():
    rng = np.random.default_rng(0)
    estimates = np.append(rng.normal(0, 1, 50), np.zeros(100)) + rng.normal(0, 0.2, 150)
    shrinkage = additive.find_posterior_mode(25 * np.eye(150), 25 * estimates, np.arange(3).repeat(50)) / estimates
    assert shrinkage[:50] == pytest.approx(25 / 26, abs=0.03)  # the factor under the true prior, N(0, 1)
    assert shrinkage[50:].max() < 0.45
