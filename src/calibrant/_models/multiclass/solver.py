"""The solver for the posterior mode of the multiclass model, and its result.

The solver runs a batch of fits to the same samples under different sample weights (for example, one for each fold),
so that one pass over the features serves them all. The fits are independent: no value passes between them.
"""

from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from calibrant._kernels.logistic import compute_cross_entropy, compute_host_probs, softmax
from calibrant._models.multiclass import evidence
from calibrant._models.multiclass.design import (
    CLASS_BIAS,
    CLASS_SLOPE,
    KERNEL_GROUPS,
    DesignInputs,
    MulticlassDesign,
)
from calibrant._models.multiclass.features import F32, N_SHARED_FEATURES, TOP_CLASS_MARGIN, FeatureValues, MulticlassMap
from calibrant._models.multiclass.variogram import compute_dispersions
from calibrant._tuning import MulticlassPrior
from calibrant._utils.arrays import Array, Tensor
from calibrant._utils.threads import BLOCK_SIZE, make_blocks, map_blocks


class SolverStage(IntEnum):
    """Which features are enabled. Each stage includes the earlier ones."""

    SHARED = 0
    LINEAR = 1  # all class features except the kernels
    KERNELS = 2


# The stage and the number of steps of each round. The scales and the Hessians are updated before each round.
_SOLVER_SCHEDULE = [(SolverStage.SHARED, 1)] * 3 + [(SolverStage.LINEAR, 3)] + [(SolverStage.KERNELS, 3)] * 2
_MAX_EXTRA_ROUNDS, _N_EXTRA_STEPS = 20, 6
# A fit has converged when its predicted decrease in loss, in nats, is below either tolerance.
_SOLVER_TOLERANCE, _SOLVER_TOLERANCE_PER_SAMPLE = 0.3, 1e-4
_MAX_SOLVER_BACKTRACKS, _BACKTRACK_DIVISOR = 10, 3
_GAMMA_VARIANCE_RANGE = 1e-7, 10  # variances for which the gamma draws are numerically stable


@dataclass(frozen=True, eq=False)
class MulticlassFit:
    """The posterior mode, with the Laplace covariance of each class's coefficients.

    Attributes:
        design: The features of the samples that `probs` describes.
        probs: Fitted probabilities, shape (n_alternatives, n_samples).
        shared_coef: Shape (N_SHARED_FEATURES,).
        class_coef: Shape (n_classes, n_class_features).
        covariance: Posterior covariance of `class_coef`, shape (n_classes, n_class_features, n_class_features).
        scales: Prior scale of each group of class features, shape (n_groups,).
        effective_n: Total weight of the training samples.
        log_likelihood_ratio: Training log likelihood minus that at coefficients of 0.
    """

    design: MulticlassDesign
    probs: Array
    shared_coef: Array
    class_coef: Array
    covariance: Array
    scales: Array
    effective_n: float
    log_likelihood_ratio: float

    def to_map(self, logits: bool = False, keep_predicted_class: bool = False, shrinkage: float = 1.0) -> MulticlassMap:
        """Return the calibration map whose coefficients are `shrinkage` times the fitted ones."""
        design, class_coef = self.design, shrinkage * self.class_coef
        bias, slope, *blocks = (class_coef[:, None, design.group_index == group] for group in range(len(self.scales)))
        # The map applies its kernel coefficients directly to the kernel values.
        blocks[1::2] = [coef @ basis for coef, basis in zip(blocks[1::2], design.nystrom_bases, strict=True)]
        bias, slope, *blocks = map(np.ascontiguousarray, (bias[:, 0], slope[:, 0], *blocks))
        coefficients = shrinkage * self.shared_coef, bias, slope, tuple(blocks)
        return MulticlassMap(
            logits, keep_predicted_class, design.feature_spec, *coefficients, top_class_margin=TOP_CLASS_MARGIN
        )

    def apply_to_design(self, design: MulticlassDesign) -> MulticlassFit:
        """Return the same fit with the `probs` of other samples, whose `design` must have the same features."""
        biases = self.class_coef[:, CLASS_BIAS]
        logits = design.base_logits + self.shared_coef @ design.shared_features
        logits += biases[:, None] if design.sampled_classes is None else biases[design.sampled_classes]
        active = slice(None) if design.active_indices is None else design.active_indices.ravel()
        active_terms = self.class_coef[:, None, CLASS_SLOPE:] @ design.class_features[:, CLASS_SLOPE:]
        logits.ravel()[active] += active_terms.ravel()
        return replace(self, design=design, probs=softmax(logits.T).T)

    def predict(self, scores: Tensor, logits: bool) -> Array:
        """Return float32 probabilities for `scores`, shape (n_samples, n_classes).

        This equals `to_map(logits)(scores)`, but evaluates only the class features of active entries.
        """

        def predict_block(block: slice) -> Array:
            probs = np.ascontiguousarray(compute_host_probs(scores[block], logits, "float32").T)
            inputs = DesignInputs.from_all_classes(FeatureValues(self.design.feature_spec, probs))
            return self.apply_to_design(inputs.to_design(self.design)).probs.T

        return np.concatenate(map_blocks(predict_block, len(scores), 2 * BLOCK_SIZE // scores.shape[1]))

    def compute_logit_variances(self) -> Array:
        """Return the posterior variance of the class features' part of r, shape (n_classes, n_samples)."""
        design = self.design
        active_variances = np.einsum("kpm,kpm->km", self.covariance @ design.class_features, design.class_features)
        if design.active_indices is None:
            return active_variances
        variances = np.repeat(self.covariance[:, CLASS_BIAS, CLASS_BIAS, None], self.probs.shape[1], axis=1)
        variances.put(design.active_indices, active_variances)
        return variances


def sample_probs(probs: Array, logit_variances: Array, n_draws: int, rng: np.random.Generator) -> list[Array]:
    """Return `n_draws` draws of C, each of shape (n_samples, n_classes) and independent over the samples.

    `probs` is their mean and `logit_variances` the variance of r, both of shape (n_classes, n_samples).
    """
    n_classes, n_samples = probs.shape
    draws = [np.empty((n_samples, n_classes), F32) for _ in range(n_draws)]
    for block in make_blocks(n_samples, 4 * BLOCK_SIZE // n_classes):
        means = probs[:, block].astype(float) + 1e-30
        means /= means.sum(axis=0)
        shapes = _compute_gamma_shapes(means, logit_variances[:, block])
        for draw in draws:
            unnormalized = means * (rng.standard_gamma(shapes) / shapes + 1e-30)
            draw[block] = (unnormalized / unnormalized.sum(axis=0)).T
    return draws


def _compute_gamma_shapes(probs: Array, logit_variances: Array) -> Array:
    """Return the parameters of a Dirichlet with mean `probs` and the total variance that `logit_variances` imply.

    A Dirichlet gives improbable classes a much larger relative variance than their logits have, so that is capped.
    """
    variances = np.clip(logit_variances, *_GAMMA_VARIANCE_RANGE)
    dispersions = np.clip(compute_dispersions(probs, variances), *_GAMMA_VARIANCE_RANGE)
    return np.maximum(probs / dispersions, MulticlassPrior.MIN_GAMMA_SHAPE / np.expm1(variances))


class ConjugateGradientSolver:
    """Nonlinear conjugate gradients on the log posterior, preconditioned by a block-diagonal Hessian.

    Args:
        design: The features.
        labels: Index of each label among its sample's alternatives, shape (n_samples,).
        weights: Sample weights of each fit, which sum to its effective sample size, shape (n_fits, n_samples).
        scale_estimators: Choose the prior scales.

    Attributes:
        params: The shared coefficients followed by each class's coefficients, shape (n_fits, n_params).
        prior_precision: Shape (n_fits, n_params).
        logits: At `params`, shape (n_alternatives, n_fits, n_samples).
        probs: The softmax of `logits`.
        loss: Weighted log loss at `params`, shape (n_fits,).
    """

    def __init__(
        self, design: MulticlassDesign, labels: Array, weights: Array, scale_estimators: evidence.ScaleEstimators
    ) -> None:
        self.design, self.weights, self._scale_estimators = design, weights.astype(F32), scale_estimators
        n_classes, n_class_features, _ = design.class_features.shape
        n_fits, n_samples = weights.shape
        # Flat indices into `logits` of each sample's label and of each class's active entries.
        fit_index = np.arange(n_fits)[:, None]
        self._label_indices = (labels.astype(np.intp) * n_fits + fit_index) * n_samples + np.arange(n_samples)
        self._active_indices = None
        if design.active_indices is not None:
            alternatives, samples = np.divmod(design.active_indices[:, None], n_samples)
            self._active_indices = (alternatives * n_fits + fit_index) * n_samples + samples

        self.params = np.zeros((n_fits, N_SHARED_FEATURES + n_classes * n_class_features), F32)
        self.prior_precision = np.zeros_like(self.params)  # set at the start of each round
        self.shared_scales = np.ones((n_fits, N_SHARED_FEATURES))
        self.class_scales = np.full((n_fits, design.group_index[-1] + 1), evidence.DISABLED_SCALE)
        self.shared_covariance = np.zeros((n_fits, N_SHARED_FEATURES, N_SHARED_FEATURES), F32)
        self.class_covariance = np.zeros((n_fits, n_classes, n_class_features, n_class_features), F32)
        self.logits = np.repeat(design.base_logits[:, None], n_fits, axis=1)
        self.probs, self.loss = self.evaluate_logits(self.logits)
        self._initial_loss = self.loss

    def _split_params(self, params: Array) -> tuple[Array, Array]:
        """Return the shared part of `params`, and the class part in the shape (n_fits, n_classes, n_class_features)."""
        class_params = params[:, N_SHARED_FEATURES:].reshape(len(params), self.design.n_classes, -1)
        return params[:, :N_SHARED_FEATURES], class_params

    def evaluate_logits(self, logits: Array) -> tuple[Array, Array]:
        """Return the probabilities and each fit's weighted log loss."""
        relative_logits = logits - logits.max(axis=0)
        terms = compute_cross_entropy(relative_logits, lambda x: x.take(self._label_indices), classes_first=True)
        probs = np.divide(terms.exp_logits, terms.normalizers, out=terms.exp_logits)
        return probs, (self.weights * terms.compute_losses("float32")).sum(axis=1, dtype=float)

    def _compute_objective(self, loss: Array, params: Array) -> Array:
        """Return each fit's negative log posterior."""
        return loss + (self.prior_precision * params**2).sum(axis=1) / 2

    def compute_logit_change(self, direction: Array, stage: SolverStage) -> Array:
        """Return the change in `logits` that adding `direction` to `params` would cause."""
        design = self.design
        shared_coef, class_coef = self._split_params(direction)
        change, class_coef = shared_coef @ design.shared_features, class_coef.swapaxes(0, 1)
        if stage > SolverStage.SHARED and self._active_indices is None:
            change += class_coef @ design.class_features
        elif stage > SolverStage.SHARED:
            classes, biases = design.sampled_classes, class_coef[:, :, CLASS_BIAS]
            change += biases[:, :, None] if classes is None else biases.T.take(classes, axis=1).swapaxes(0, 1)
            active_terms = class_coef[..., CLASS_SLOPE:] @ design.class_features[:, CLASS_SLOPE:]
            change.ravel()[self._active_indices] += active_terms
        return change

    def compute_gradient(self, stage: SolverStage) -> Array:
        """Return the gradient of the log likelihood in the shape of `params`. The class part is 0 at stage SHARED."""
        residuals = self.probs * -self.weights
        residuals.ravel()[self._label_indices] += self.weights
        gradient = np.zeros_like(self.params)
        gradient[:, :N_SHARED_FEATURES] = (residuals @ self.design.shared_features.mT).sum(axis=0)
        if stage > SolverStage.SHARED:
            active_residuals = residuals if self._active_indices is None else residuals.take(self._active_indices)
            class_gradient = active_residuals @ self.design.class_features.mT
            if self._active_indices is not None:
                class_gradient[:, :, CLASS_BIAS] = self.design.sum_by_class(residuals.swapaxes(0, 1)).T
            gradient[:, N_SHARED_FEATURES:] = class_gradient.swapaxes(0, 1).reshape(len(gradient), -1)
        return gradient

    def _apply_preconditioner(self, gradient: Array) -> Array:
        shared_gradient, class_gradient = self._split_params(gradient)
        steps = self.shared_covariance @ shared_gradient[..., None], self.class_covariance @ class_gradient[..., None]
        return np.concatenate([step.reshape(len(gradient), -1) for step in steps], axis=1)

    def _update_shared_block(self, gradient: Array, coef: Array) -> None:
        hessians = evidence.estimate_shared_hessians(self.design, self.probs.swapaxes(0, 1), self.weights)
        block = evidence.HessianBlocks(
            hessians[:, None], np.ones((len(coef), 1, 1)), gradient[:, None], coef[:, None], np.arange(coef.shape[1])
        )
        self.shared_scales = block.update_scales(self.shared_scales, self._scale_estimators.shared)
        self.shared_covariance[:] = block.compute_covariance(self.shared_scales)[:, 0]

    def _update_class_blocks(self, gradient: Array, coef: Array, stage: SolverStage) -> None:
        group_index, probs = self.design.group_index, self.probs.swapaxes(0, 1)
        enabled = np.flatnonzero(~np.isin(group_index, KERNEL_GROUPS) | (stage == SolverStage.KERNELS))
        hessians, fractions = evidence.estimate_class_hessians(self.design, probs, self.weights, enabled)
        blocks = evidence.HessianBlocks(
            hessians, fractions, gradient[..., enabled], coef[..., enabled], group_index[enabled]
        )
        self.class_scales = blocks.update_scales(self.class_scales, self._scale_estimators.classes)
        if stage == SolverStage.KERNELS:  # faster than the equivalent indexed assignment
            self.class_covariance[:] = blocks.compute_covariance(self.class_scales)
        else:
            self.class_covariance[:, :, enabled[:, None], enabled] = blocks.compute_covariance(self.class_scales)

    def _update_prior_and_preconditioner(self, likelihood_gradient: Array, stage: SolverStage) -> None:
        shared_gradient, class_gradient = self._split_params(likelihood_gradient)
        shared_coef, class_coef = self._split_params(self.params)
        self._update_shared_block(shared_gradient, shared_coef)
        if stage > SolverStage.SHARED:
            self._update_class_blocks(class_gradient, class_coef, stage)
        class_precision = self.class_scales[:, self.design.group_index] ** -2
        self.prior_precision[:, :N_SHARED_FEATURES] = self.shared_scales**-2
        self.prior_precision[:, N_SHARED_FEATURES:] = np.tile(class_precision, self.design.n_classes)

    def _run_line_search(self, direction: Array, gradient: Array, stage: SolverStage) -> None:
        """Take the one-dimensional Newton step along `direction`, with backtracking. If that fails, take no step."""
        change = self.compute_logit_change(direction, stage)
        change -= np.einsum("kfn,kfn->fn", self.probs, change)
        curvature = (np.einsum("kfn,kfn,kfn->fn", self.probs, change, change) * self.weights).sum(axis=1)
        curvature += (self.prior_precision * direction * direction).sum(axis=1)
        step_size = (gradient * direction).sum(axis=1) / (curvature + F32(1e-20))
        max_objective = self._compute_objective(self.loss, self.params) * (1 + 1e-6) + 1e-3  # allows for rounding
        for attempt in range(_MAX_SOLVER_BACKTRACKS + 2):
            params = self.params + step_size[:, None] * direction
            logits = change * step_size[:, None]
            logits += self.logits
            probs, loss = self.evaluate_logits(logits)
            is_accepted = self._compute_objective(loss, params) <= max_objective
            if is_accepted.all():
                break
            reduced_size = step_size / _BACKTRACK_DIVISOR if attempt < _MAX_SOLVER_BACKTRACKS else F32(0)
            step_size = np.where(is_accepted, step_size, reduced_size)
        self.params, self.logits, self.probs, self.loss = params, logits, probs, loss

    def run_round(self, stage: SolverStage, n_steps: int) -> Array:
        """Update the prior scales and the preconditioner, then take `n_steps` steps of the Polak-Ribière method.

        Returns:
            Each fit's predicted decrease in the objective before its last step, shape (n_fits,).
        """
        likelihood_gradient = self.compute_gradient(stage)
        self._update_prior_and_preconditioner(likelihood_gradient, stage)
        gradient = likelihood_gradient - self.prior_precision * self.params
        direction = step = self._apply_preconditioner(gradient)
        for _ in range(n_steps - 1):
            self._run_line_search(direction, gradient, stage)
            previous_gradient, previous_norm = gradient, (gradient * step).sum(axis=1)
            gradient = self.compute_gradient(stage) - self.prior_precision * self.params
            step = self._apply_preconditioner(gradient)
            momentum = np.maximum(((gradient - previous_gradient) * step).sum(axis=1) / (previous_norm + F32(1e-20)), 0)
            direction = step + momentum[:, None] * direction
        self._run_line_search(direction, gradient, stage)
        return (gradient * step).sum(axis=1) / 2

    def get_fit(self, index: int) -> MulticlassFit:
        """Return the current state of the fit at `index` in the batch."""
        shared_coef, class_coef = self._split_params(self.params)
        return MulticlassFit(
            self.design,
            self.probs[:, index],
            shared_coef[index],
            class_coef[index],
            self.class_covariance[index],
            self.class_scales[index],
            effective_n=float(self.weights[index].sum(dtype=float)),
            log_likelihood_ratio=float(self._initial_loss[index] - self.loss[index]),
        )


def solve_batch(design: MulticlassDesign, labels: Array, weights: Array) -> list[MulticlassFit]:
    """Return one fit for each row of `weights`, shape (n_fits, n_samples).

    The number of steps is fixed, because a stopping rule would make one fit depend on the others.
    """
    solver = ConjugateGradientSolver(design, labels, weights, evidence.ERROR_SCALE_ESTIMATORS)
    for stage, n_steps in _SOLVER_SCHEDULE:
        solver.run_round(stage, n_steps)
    return [solver.get_fit(index) for index in range(len(weights))]


def solve_to_convergence(design: MulticlassDesign, labels: Array, weights: Array) -> tuple[MulticlassFit, bool]:
    """Return one fit for a calibration map under `weights`, shape (n_samples,), and whether it converged."""
    solver = ConjugateGradientSolver(design, labels, weights[None], evidence.MAP_SCALE_ESTIMATORS)
    for stage, n_steps in [*_SOLVER_SCHEDULE, (SolverStage.KERNELS, _N_EXTRA_STEPS)]:
        solver.run_round(stage, n_steps)
    tolerance = max(_SOLVER_TOLERANCE, _SOLVER_TOLERANCE_PER_SAMPLE * len(labels))
    for _ in range(_MAX_EXTRA_ROUNDS - 1):
        if solver.run_round(SolverStage.KERNELS, _N_EXTRA_STEPS)[0] < tolerance:
            return solver.get_fit(0), True
    return solver.get_fit(0), False
