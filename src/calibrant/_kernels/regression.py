"""Logistic regression on a few features, and isotonic regression."""

import warnings
from dataclasses import dataclass

import numpy as np

from calibrant._kernels.solver import minimize_newton
from calibrant._utils.arrays import Array
from calibrant._utils.threads import BLOCK_SIZE, set_serial_blas, sum_blocks

_N_PILOT_SAMPLES = 20_000
_MAX_NEWTON_STEPS = 100
_NEWTON_TOLERANCE = 1e-5  # on the squared Newton decrement: twice the expected decrease in loss, in nats

type _LossDerivatives = tuple[float, Array, Array]  # the loss, its gradient and its Hessian


@dataclass(frozen=True, eq=False)
class LogisticFit:
    """The result of `fit_logistic`.

    Attributes:
        coefficients: Shape (n_features,).
        hessian: Hessian of `loss`, shape (n_features, n_features).
        loss: Weighted sum of the log losses, plus the ridge penalty.
        has_converged: Whether the solver met its tolerance.
    """

    coefficients: Array
    hessian: Array
    loss: float
    has_converged: bool


@set_serial_blas()
def fit_logistic(
    features: Array,
    y: Array,
    sample_weight: Array | None,
    ridge: float = 0.0,
    offset: Array | None = None,
    scaled_ridge: bool = True,
) -> LogisticFit:
    """Fit P(y = 1) = sigmoid(offset + coefficients @ features) by Newton's method.

    Args:
        features: Shape (n_features, n_samples). No intercept is added.
        y: Binary outcomes, shape (n_samples,).
        sample_weight: Shape (n_samples,), or None for weights of 1.
        ridge: Precision of a zero-mean Gaussian prior on each coefficient.
        offset: Fixed term of the log-odds, shape (n_samples,).
        scaled_ridge: Whether the prior applies to each coefficient times the root mean square of its feature.
    """
    n_features, n_samples = features.shape
    pilot = slice(None, None, max(1, n_samples // _N_PILOT_SAMPLES))
    scales = np.sqrt(np.square(features[:, pilot]).mean(axis=1))
    scales[scales == 0] = 1
    penalty = ridge * scales**2 if scaled_ridge else np.full(n_features, ridge)

    def sum_block(coefficients: Array, block: slice) -> Array:
        """Return the unpenalized loss, gradient and Hessian of one block of samples, as one flat array."""
        x, target = features[:, block], y[block].astype(float)
        logits = coefficients @ x if offset is None else coefficients @ x + offset[block]
        # One exponential that cannot overflow gives the loss and both derivatives.
        min_odds = np.exp(-np.minimum(np.abs(logits), 300))
        max_probs = 1 / (1 + min_odds)
        losses = np.maximum(logits, 0) - logits * target - np.log(max_probs)
        residuals = 0.5 + np.copysign(max_probs - 0.5, logits) - target
        variances = min_odds * max_probs * max_probs
        if sample_weight is not None:
            for terms in (losses, residuals, variances):
                terms *= sample_weight[block]
        return np.concatenate([[losses.sum()], x @ residuals, ((x * variances) @ x.T).ravel()])

    def evaluate(coefficients: Array) -> _LossDerivatives:
        sums = sum_blocks(lambda block: sum_block(coefficients, block), n_samples, BLOCK_SIZE // 2)
        gradient = sums[1 : n_features + 1] + penalty * coefficients
        hessian = sums[n_features + 1 :].reshape(n_features, n_features) + np.diag(penalty)
        return sums[0] + penalty @ coefficients**2 / 2, gradient, hessian

    def compute_step(_: Array, derivatives: _LossDerivatives) -> tuple[Array, Array]:
        # Least squares tolerates collinear features, and scaling makes `rcond` independent of their units.
        gradient, hessian = derivatives[1:]
        step = -np.linalg.lstsq(hessian / np.outer(scales, scales), gradient / scales, rcond=1e-13)[0] / scales
        return step, -gradient @ step

    def get_loss(derivatives: _LossDerivatives) -> float:
        return derivatives[0]

    start = np.zeros(n_features)
    if n_samples >= 4 * _N_PILOT_SAMPLES:  # after a warm start, two or three passes over all samples suffice
        pilot_weight, pilot_offset = (None if values is None else values[pilot] for values in (sample_weight, offset))
        start = fit_logistic(features[:, pilot].copy(), y[pilot], pilot_weight, 1.0, pilot_offset).coefficients
    coefficients, (loss, _, hessian), converged, last_step = minimize_newton(
        evaluate, compute_step, start, max_iter=_MAX_NEWTON_STEPS, tolerance=_NEWTON_TOLERANCE, get_loss=get_loss
    )
    return LogisticFit(coefficients + last_step if converged else coefficients, hessian, loss, bool(converged))


def fit_isotonic_blocks(totals: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Fit a non-decreasing step function to `totals / weights` by weighted least squares.

    Args:
        totals: Weighted sum of the outcomes at each point, in increasing order of the predictor, shape (n_points,).
        weights: Positive weight of each point, shape (n_points,).

    Returns:
        The first index, the fitted value and the total weight of each constant block, each of shape (n_blocks,).
    """
    from scipy.optimize import isotonic_regression  # slow to import

    starts = isotonic_regression(totals / weights, weights=weights).blocks[:-1]
    # Rounding in SciPy's running means can split a block in two. Means of sums expose such ties exactly.
    totals, weights = np.add.reduceat(totals, starts), np.add.reduceat(weights, starts)
    increases = np.flatnonzero(np.diff(totals / weights, prepend=-np.inf) > 0)
    totals, weights = np.add.reduceat(totals, increases), np.add.reduceat(weights, increases)
    return starts[increases], totals / weights, weights


def warn_unconverged() -> None:
    """Emit scikit-learn's `ConvergenceWarning` for a calibrator's fit."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import, and a report does not otherwise need it

    warnings.warn("The calibrator's fit did not converge, and may be poor.", ConvergenceWarning, stacklevel=4)
