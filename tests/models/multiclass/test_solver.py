"""The multiclass solver and its evidence, against finite differences, SciPy and known generating parameters."""

import numpy as np
import pytest
from samples import draw_labels, make_multiclass
from scipy.optimize import approx_fprime, minimize
from scipy.special import log_softmax, softmax
from scipy.stats import multivariate_normal, norm

from calibrant._models.multiclass import evidence
from calibrant._models.multiclass.design import CLASS_BIAS, CLASS_SLOPE, KERNEL_GROUPS, build_design
from calibrant._models.multiclass.features import N_SHARED_FEATURES
from calibrant._models.multiclass.solver import (
    ConjugateGradientSolver,
    SolverStage,
    sample_probs,
    solve_batch,
    solve_to_convergence,
)
from calibrant._tuning import MulticlassPrior

# With 3 classes every class is active in every sample, and with 11 only in a subset.
parametrize_classes = pytest.mark.parametrize("n_classes", [3, 11])


def make_problem(n_classes, n_samples=90):
    """Return a design, labels and sample weights."""
    probs, y, _ = make_multiclass(n_samples, n_classes, bias=1)
    rng = np.random.default_rng(0)
    return build_design(probs, n_samples, rng), y, rng.uniform(0.5, 1.5, n_samples)


def expand_class_features(design):
    """Return the class features of all samples, active or not, shape (n_classes, n_class_features, n_samples)."""
    n_samples = design.probs.shape[1]
    features = np.zeros((*design.class_features.shape[:2], n_samples))
    for label in range(design.n_classes):
        active = slice(None) if design.active_indices is None else design.active_indices[label] % n_samples
        features[label][:, active] = design.class_features[label]
    features[:, CLASS_BIAS] = 1
    return features


def make_reference_loss(design, y, weights):
    """Return the weighted log loss as a float64 function of the solver's parameter vector."""
    shared_features, class_features = design.shared_features.astype(float), expand_class_features(design)

    def compute_loss(params):
        logits = design.base_logits + np.einsum("j,kjn->kn", params[:N_SHARED_FEATURES], shared_features)
        logits += np.einsum("kp,kpn->kn", params[N_SHARED_FEATURES:].reshape(design.n_classes, -1), class_features)
        return -weights @ log_softmax(logits, axis=0)[y, np.arange(len(y))]

    return compute_loss


def fit_scales(probs, true_probs, rng):
    """Return the estimated scale of each group of class features, for labels drawn from `true_probs`."""
    y = draw_labels(true_probs, rng)
    (fit,) = solve_batch(build_design(probs, len(y), rng), y, np.ones((1, len(y))))
    return fit.scales


@parametrize_classes
def test_solver_loss_and_gradient_match_reference(n_classes):
    design, y, weights = make_problem(n_classes)
    compute_loss = make_reference_loss(design, y, weights)
    solver = ConjugateGradientSolver(design, y, weights[None], evidence.ERROR_SCALE_ESTIMATORS)
    params = np.random.default_rng(1).normal(0, 0.2, solver.params.shape).astype(np.float32)
    logits = solver.logits + solver.compute_logit_change(params, SolverStage.KERNELS)
    solver.probs, loss = solver.evaluate_logits(logits)
    assert loss[0] == pytest.approx(compute_loss(params[0]), rel=1e-5)
    expected_gradient = approx_fprime(params[0].astype(float), compute_loss)
    assert -solver.compute_gradient(SolverStage.KERNELS)[0] == pytest.approx(expected_gradient, abs=2e-3)


@parametrize_classes
def test_solver_reaches_same_optimum_as_lbfgs(n_classes):
    design, y, weights = make_problem(n_classes, 200)
    compute_loss = make_reference_loss(design, y, weights)
    solver = ConjugateGradientSolver(design, y, weights[None], evidence.ERROR_SCALE_ESTIMATORS)
    for stage in [SolverStage.SHARED] * 3 + [SolverStage.LINEAR] + [SolverStage.KERNELS] * 4:
        solver.run_round(stage, 8)
    prior_stds = solver.prior_precision[0].astype(float) ** -0.5

    def compute_objective(whitened):
        return compute_loss(whitened * prior_stds) + whitened @ whitened / 2

    options = {"maxfun": 10**6, "ftol": 1e-7}
    expected = minimize(compute_objective, np.zeros(len(prior_stds)), method="L-BFGS-B", options=options)
    assert expected.success
    assert compute_objective(solver.params[0] / prior_stds) == pytest.approx(expected.fun, abs=0.05)


def test_shared_hessian_with_large_subsample_matches_finite_differences(monkeypatch):
    monkeypatch.setattr(evidence, "_N_SHARED_HESSIAN_SAMPLES", 50_000)
    design, y, weights = make_problem(3)
    loss = make_reference_loss(design, y, weights)
    steps = 1e-3 * np.eye(N_SHARED_FEATURES, N_SHARED_FEATURES + design.class_features[..., 0].size)
    expected = [[(loss(a + b) - loss(a - b) - loss(b - a) + loss(-a - b)) / 4e-6 for a in steps] for b in steps]
    (actual,) = evidence.estimate_shared_hessians(design, softmax(design.base_logits, axis=0)[None], weights[None])
    assert actual == pytest.approx(np.array(expected), rel=0.01, abs=0.02)


@parametrize_classes
def test_class_hessians_times_curvature_fraction_equal_diagonal_curvature(n_classes):
    design, _, weights = make_problem(n_classes)
    (hessians,), (fractions,) = evidence.estimate_class_hessians(
        design, design.probs[None], weights[None], np.arange(4)
    )
    expected = (design.probs * (1 - design.probs)) @ weights
    assert hessians[:, CLASS_BIAS, CLASS_BIAS] * fractions[:, 0] == pytest.approx(expected, rel=1e-3)
    assert np.linalg.eigvalsh(hessians).min() > -1e-6


def test_scale_evidence_equals_ratio_of_normal_densities():
    precision, score = np.array([0.5, 30.0]), np.array([1.0, -20.0])
    estimates, noise_std, scales = score / precision, precision**-0.5, np.exp(evidence._LOG_SCALE_GRID)[:, None]
    expected = norm.logpdf(estimates, 0, np.hypot(noise_std, scales)) - norm.logpdf(estimates, 0, noise_std)
    assert evidence.compute_scale_evidence(precision, score) == pytest.approx(expected)


def test_group_evidence_with_correlated_features_equals_ratio_of_normal_densities():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(30, 2)) @ [[1, 0.8], [0, 1]], rng.normal(size=30)
    blocks = evidence.HessianBlocks((x.T @ x)[None], np.ones((1, 1)), (y @ x)[None], np.zeros((1, 2)), np.arange(2))

    def compute_log_density(first_scale):
        return multivariate_normal.logpdf(y, cov=np.eye(30) + x * np.square([first_scale, 0.6]) @ x.T)

    expected = [compute_log_density(scale) - compute_log_density(0) for scale in np.exp(evidence._LOG_SCALE_GRID)]
    assert blocks.compute_group_evidence(np.array([0.3, 0.6]))[0] == pytest.approx(expected, abs=1e-4)


def test_hierarchical_scale_of_group_without_evidence_follows_other_groups():
    def estimate_last_scale(other_scale):
        log_factors = np.zeros((6, len(evidence._LOG_SCALE_GRID)))
        log_factors[:5] = -20 * np.square(evidence._LOG_SCALE_GRID - np.log(other_scale))
        return evidence.estimate_hierarchical_scales(log_factors - log_factors[:, :1])[5]  # against a scale near 0

    assert estimate_last_scale(1) > MulticlassPrior.KERNEL_MEDIAN > 5 * estimate_last_scale(0.02)


def test_scales_with_class_slopes_only_are_small_for_kernels():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (12_000, 40)) + rng.normal(6, 2, (12_000, 1)) * np.eye(40)[rng.integers(40, size=12_000)]
    scales = fit_scales(softmax(logits, axis=1), softmax(logits * rng.lognormal(0, 0.12, 40), axis=1), rng)
    assert scales[CLASS_SLOPE] > 0.3
    assert scales.take(KERNEL_GROUPS).max() < 0.2


def test_scales_with_class_biases_only_are_small_for_slopes():
    probs, rng = make_multiclass(20_000, 40, slope=1)[0], np.random.default_rng(0)
    scales = fit_scales(probs, softmax(np.log(probs) + rng.normal(0, 0.5, 40), axis=1), rng)
    assert scales[CLASS_BIAS] > 0.3
    assert scales[CLASS_SLOPE] < scales[CLASS_BIAS] / 3


@pytest.mark.parametrize("bias_std", [0, 0.3, 1.0])
def test_bias_scale_matches_generating_std(bias_std):
    probs, rng = make_multiclass(20_000, 40, slope=1)[0], np.random.default_rng(0)
    scales = fit_scales(probs, softmax(np.log(probs) + rng.normal(0, bias_std, 40), axis=1), rng)
    assert scales[CLASS_BIAS] == pytest.approx(bias_std, rel=0.3, abs=0.05)


@parametrize_classes
def test_solve_batch_equals_separate_fits(n_classes):
    design, y, weights = make_problem(n_classes, 300)
    batch_weights = np.stack([weights, weights * (np.arange(300) % 2)])
    (expected,) = solve_batch(design, y, batch_weights[1:])
    assert solve_batch(design, y, batch_weights)[1].probs == pytest.approx(expected.probs, abs=1e-4)


@pytest.mark.parametrize("n_classes", [3, 7, 40])
def test_map_and_predict_reproduce_fitted_probs(n_classes):
    probs, _, true_probs = make_multiclass(1500, n_classes)
    rng = np.random.default_rng(0)
    y = draw_labels(softmax(np.log(true_probs) + np.sin(2 * np.roll(np.log(probs), 1, axis=1)), axis=1), rng)
    fit, converged = solve_to_convergence(build_design(probs, 1500, rng), y, np.ones(1500))
    assert converged
    assert fit.to_map()(probs) == pytest.approx(fit.probs.T, abs=1e-4)
    assert fit.apply_to_design(fit.design).probs == pytest.approx(fit.probs, abs=1e-4)
    new_probs = make_multiclass(300, n_classes, seed=1)[0]
    assert fit.predict(new_probs, logits=False) == pytest.approx(fit.to_map()(new_probs), abs=1e-4)


@parametrize_classes
def test_sample_probs_match_moments_of_logistic_normal(n_classes):
    design, y, weights = make_problem(n_classes, 300)
    (fit,) = solve_batch(design, y, weights[None])
    features = expand_class_features(design)
    variances = np.einsum("kpn,kpq,kqn->kn", features, fit.covariance, features)
    assert fit.compute_logit_variances() == pytest.approx(variances, rel=1e-3, abs=1e-6)

    rng = np.random.default_rng(0)
    draws = np.array(sample_probs(fit.probs, fit.compute_logit_variances() + 0.05, 200, rng))
    expected = softmax(np.log(fit.probs) + np.sqrt(variances + 0.05) * rng.normal(size=(200, n_classes, 300)), axis=1)
    assert np.abs(draws.mean(axis=0) - fit.probs.T).mean() < 0.01
    assert draws.var(axis=0).sum() == pytest.approx(expected.var(axis=0).sum(), rel=0.25)
