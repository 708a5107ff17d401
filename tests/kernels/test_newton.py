"""The batched Newton solver, on a loss whose minimum has a closed form."""

import numpy as np
from scipy.special import expit, logit

from calibrant._kernels.solver import minimize_newton


def fit_logits(rates, start, **options):
    """Minimize the Bernoulli log loss of each of `rates`, whose minimum is at its logit."""

    def evaluate(x):
        return (np.logaddexp(0, x) - rates * x).sum(axis=-1), expit(x)

    def compute_step(x, state):
        probs = state[1]
        step = (rates - probs) / np.maximum(probs * (1 - probs), 1e-3)  # the curvature is 0 where probs saturate
        return step, np.abs(step).max(axis=-1)

    return minimize_newton(evaluate, compute_step, start, get_loss=lambda state: state[0], **options)


def test_backtracking_converges_from_a_start_where_full_steps_diverge():
    result = fit_logits(np.array([0.3]), np.array([8.0]), max_iter=50, tolerance=1e-6)
    assert result.converged
    np.testing.assert_allclose(result.x + result.step, logit(0.3), atol=1e-10)


def test_batch_equals_separate_problems():
    rng = np.random.default_rng(0)
    rates, starts = rng.uniform(0.01, 0.99, (20, 3)), rng.normal(0, 3, (20, 3))
    batch = fit_logits(rates, starts, max_iter=50, tolerance=1e-2)
    expected = [fit_logits(*problem, max_iter=50, tolerance=1e-2).x for problem in zip(rates, starts, strict=True)]
    assert batch.converged.all()
    np.testing.assert_allclose(batch.x, expected, rtol=1e-12)


def test_converged_is_false_for_problems_that_reach_max_iter():
    result = fit_logits(np.array([[0.5], [1e-9]]), np.zeros((2, 1)), max_iter=3, tolerance=1e-6)
    assert result.converged.tolist() == [True, False]
