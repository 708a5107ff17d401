"""The fit function of vector and matrix scaling and their structured variants."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from calibrant._calibration.fit_scaling import (
    MIN_FLOAT32_VALUES,
    N_PILOT_VALUES,
    RIDGE_PENALTY,
    fit_score_scale,
    fit_temperature,
)
from calibrant._data import CalibrationData
from calibrant._kernels.logistic import compute_cross_entropy, softmax
from calibrant._kernels.regression import warn_unconverged
from calibrant._maps.formulas import LogLinearMap, ScoreScale
from calibrant._utils.arrays import Array, compute_row_max, get_block_size, to_host
from calibrant._utils.limits import MAX_MATRIX_CLASSES, check_limit
from calibrant._utils.threads import BLOCK_SIZE, map_blocks, set_serial_blas, sum_blocks

_MAX_WHITENING_BLOCKS = 32  # With more classes, all rows of a full matrix share one whitening matrix.
_PILOT_SAMPLES_PER_CLASS = 20
_MAX_INITIAL_WEIGHT = 1e3
_LBFGS_ABS_TOLERANCE, _LBFGS_REL_TOLERANCE = 0.05, 1e-4  # On the predicted remaining loss reduction; either suffices.


def _apply_matrices(vectors: Array, matrices: Array) -> Array:
    """Multiply each row of `vectors`, shape (k, d), by its matrix. `matrices` has shape (k, d, d) or (1, d, d)."""
    return vectors @ matrices[0] if len(matrices) == 1 else (vectors[:, None] @ matrices)[:, 0]


@dataclass(frozen=True, eq=False)
class SoftmaxRegression:
    """Multinomial regression softmax(W x + b), with a ridge penalty toward W = initial_weight * I and b = 0.

    The optimizer works on whitened offsets from that point, in which the Hessian is close to the identity.

    Attributes:
        inputs: The features x, shape (n_samples, n_classes).
        data: Supplies the labels and the sample weights.
        penalty: The prior precision of each class's weights, followed by that of its bias. The shape is (n_classes, 2)
            for a diagonal W, and (n_classes, n_classes + 1) for a full one.
    """

    inputs: Array
    data: CalibrationData
    initial_weight: float
    penalty: Array

    @property
    def is_diagonal(self) -> bool:
        return self.penalty.shape[1] == 2

    @cached_property
    def _whitening(self) -> Array:
        """The inverse Cholesky factor of each class's block of the initial Hessian, estimated on a subsample."""
        n_samples, n_classes = self.inputs.shape
        stride = max(1, min(self.inputs.size // N_PILOT_VALUES, n_samples // (_PILOT_SAMPLES_PER_CLASS * n_classes)))
        x, penalty = self.inputs[::stride].astype(float), self.penalty
        probs = softmax(x * self.initial_weight)
        sample_weight = self.data.sampling.normalized_weights[::stride, None] * stride
        curvature = (probs * (1 - probs) + 1e-3 / n_classes) * sample_weight
        if self.is_diagonal:
            sum_x, sum_xx = np.einsum("nk,nk->k", curvature, x), np.einsum("nk,nk,nk->k", curvature, x, x)
            hessians = np.array([[sum_xx, sum_x], [sum_x, curvature.sum(axis=0)]]).transpose(2, 0, 1)
        else:
            design = np.column_stack([x, np.ones(len(x))])
            if n_classes > _MAX_WHITENING_BLOCKS:
                curvature, penalty = curvature.mean(axis=1, keepdims=True), penalty.mean(axis=0, keepdims=True)
            hessians = np.stack([(design.T * weights) @ design for weights in curvature.T])
        diagonal = np.einsum("kii->ki", hessians)  # A writable view.
        diagonal += penalty + 1e-10 * diagonal
        return np.linalg.inv(np.linalg.cholesky(hessians))

    def _unpack_params(self, whitened: Array) -> tuple[Array, Array, Array]:
        """Return the offsets from the initial point, in the shape of `penalty`, and the resulting W and b."""
        offsets = _apply_matrices(whitened.reshape(self.penalty.shape), self._whitening)
        if self.is_diagonal:
            return offsets, offsets[:, 0] + self.initial_weight, offsets[:, -1]
        return offsets, offsets[:, :-1] + self.initial_weight * np.eye(len(offsets)), offsets[:, -1]

    def compute_objective(self, whitened: Array) -> tuple[float, Array]:
        """Return the penalized log loss and its gradient at the flat parameter vector `whitened`."""
        offsets, weights, bias = self._unpack_params(whitened)
        weights, bias = weights.astype(self.inputs.dtype), bias.astype(self.inputs.dtype)

        def sum_block(block: slice) -> Array:
            """Return the flat gradient followed by the loss."""
            x, sample_weight = self.inputs[block], self.data.sampling.normalized_weights[block]
            logits = x * weights if self.is_diagonal else x @ weights.T
            logits += bias
            logits -= compute_row_max(logits)[:, None]
            entropy = compute_cross_entropy(logits, lambda values: self.data.gather_at_labels(values, block))
            # The residuals are (p - y) * normalizers. Dividing the sample weights instead saves a pass over them.
            residuals, scales = entropy.exp_logits, sample_weight.astype(x.dtype) / entropy.normalizers
            residuals[np.arange(len(x)), self.data.labels[block]] -= entropy.normalizers
            weight_gradient = scales @ (residuals * x) if self.is_diagonal else residuals.T @ (x * scales[:, None])
            gradient = np.column_stack([weight_gradient, scales @ residuals])
            return np.append(gradient, sample_weight @ entropy.compute_losses())

        block_size = get_block_size(self.inputs, max(2 * BLOCK_SIZE, 4 * self.penalty.size))
        sums = sum_blocks(sum_block, len(self.inputs), block_size)
        gradient = sums[:-1].reshape(offsets.shape) + self.penalty * offsets
        loss = sums[-1] + (self.penalty * offsets**2).sum() / 2
        return loss, _apply_matrices(gradient, self._whitening.swapaxes(1, 2)).ravel()

    def solve(self) -> tuple[Array, Array]:
        """Minimize the objective by L-BFGS, and return W (or its diagonal) and b."""
        from scipy.optimize import minimize

        n_params = self.penalty.size
        rounding_error = 1e-11 if self.inputs.dtype == float else 5e-6
        options = {"maxiter": 2000, "ftol": rounding_error, "gtol": 1e-3, "maxcor": 20 if n_params < 100_000 else 5}
        result = minimize(self.compute_objective, np.zeros(n_params), jac=True, method="L-BFGS-B", options=options)
        if not result.jac @ result.jac / 2 < max(_LBFGS_ABS_TOLERANCE, _LBFGS_REL_TOLERANCE * result.fun):
            warn_unconverged()
        return self._unpack_params(result.x)[1:]


def _compute_inputs(linear_map: LogLinearMap, scores: Array) -> Array:
    """Return the log-probabilities to which `linear_map` applies its weights, shape (n_samples, n_classes)."""
    inputs = np.empty((len(scores), len(linear_map.bias)), np.float32 if scores.size >= MIN_FLOAT32_VALUES else float)

    def fill_block(block: slice) -> None:
        log_probs = linear_map.compute_log_probs(scores[block].astype(float))
        inputs[block] = log_probs[0] if len(log_probs) == 1 else np.column_stack(log_probs)

    map_blocks(fill_block, len(scores), get_block_size(scores, 2 * BLOCK_SIZE))
    return inputs


def fit_log_linear(data: CalibrationData, is_matrix: bool, is_structured: bool) -> LogLinearMap:
    """Fit softmax(W ln p + b), starting from temperature scaling.

    Args:
        is_matrix: Whether W is a full matrix rather than a diagonal one.
        is_structured: Whether to use the preprocessing and the penalties of SVS and SMS.
    """
    k = data.n_classes
    if is_matrix:
        check_limit(k, MAX_MATRIX_CLASSES, "classes for a matrix method", "Use a vector method or Calibrator.")
    temperature_map = fit_temperature(data)
    penalty = np.full((k, k + 1 if is_matrix else 2), 2.0 * k if is_structured else 10 * RIDGE_PENALTY)
    if is_structured:
        smoothing = 1 / (data.sampling.effective_n + 1)
        initial_map = LogLinearMap(ScoreScale(data.logits), np.ones(k), np.zeros(k), temperature_map, smoothing)
        initial_weight = 1.0
        if is_matrix:
            penalty[:, :k] *= np.where(np.eye(k), 1, k - 1)
    else:
        initial_map = LogLinearMap(fit_score_scale(data), np.ones(k), np.zeros(k))
        initial_weight = min(temperature_map.inverse_temperature, _MAX_INITIAL_WEIGHT)
    with set_serial_blas():
        inputs = _compute_inputs(initial_map, to_host(data.scores))
        weights, bias = SoftmaxRegression(inputs, data, initial_weight, penalty).solve()
    return replace(initial_map, weights=np.ascontiguousarray(weights), bias=np.ascontiguousarray(bias))
