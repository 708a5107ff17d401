"""Newton's method for a batch of independent problems."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from calibrant._utils.arrays import Array

_MAX_BACKTRACKS, _BACKTRACK_FACTOR = 60, 0.25


class NewtonResult[State](NamedTuple):
    """The result of `minimize_newton`.

    Attributes:
        x: The last iterate, shape (..., n_params).
        state: `evaluate(x)`.
        converged: Whether each problem met the tolerance, shape (...).
        step: The last step that was computed, shape (..., n_params). Where `converged`, it has not been added to `x`.
    """

    x: Array
    state: State
    converged: Array
    step: Array


def minimize_newton[State](
    evaluate: Callable[[Array], State],
    compute_step: Callable[[Array, State], tuple[Array, Array | float]],
    start: Array,
    *,
    max_iter: int,
    tolerance: float = 0.0,
    get_loss: Callable[[State], Array | float] | None = None,
) -> NewtonResult[State]:
    """Minimize a batch of convex functions by damped Newton steps.

    The leading axes of `start` index the problems; a single problem has none. A problem stops moving once it has
    converged, so its result does not depend on the rest of the batch. The caller solves for the step, because each
    model's Hessian has its own structure.

    Args:
        evaluate: Maps parameters of shape (..., n_params) to whatever `compute_step` and `get_loss` need, such as the
            loss, the gradient and the Hessian.
        compute_step: Maps the parameters and their state to the step to add, shape (..., n_params), and a non-negative
            convergence measure such as the Newton decrement, shape (...). It applies any limit on the step size.
        start: Initial parameters, shape (..., n_params).
        max_iter: Maximum number of steps; at least 1.
        tolerance: A problem has converged when its measure is below this. With 0, exactly `max_iter` steps are taken.
        get_loss: Maps a state to the loss of each problem. If given, a step that increases the loss is shortened.
    """
    x, state = start, evaluate(start)
    for _ in range(max_iter):
        full_step, measure = compute_step(x, state)
        converged = np.asarray(measure < tolerance)
        if converged.all():
            break
        step = np.where(converged[..., None], 0, full_step) if converged.ndim else full_step
        trial = evaluate(x + step)
        for _ in range(_MAX_BACKTRACKS):
            if get_loss is None or (is_accepted := np.asarray(get_loss(trial) <= get_loss(state))).all():
                break
            step = np.where(is_accepted[..., None], step, step * _BACKTRACK_FACTOR)
            trial = evaluate(x + step)
        x, state = x + step, trial
    return NewtonResult(x, state, converged, full_step)
