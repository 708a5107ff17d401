"""V-ECE, the variational estimator of calibration error (Berta, Braun, Bach, Jordan and Holzmüller, 2026).

With a recalibration g of the predictions f, and a subgradient u of d(f, .) at g, V-ECE is the mean of
d(f, g) + <u, y - g>. If no sample's g depends on its own label, that is a lower bound on the error in expectation.

The public functions also accept the calling conventions of `vece.py`, the paper's reference script.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from importlib.util import find_spec
from numbers import Integral
from typing import Any, Literal, Unpack, cast, overload

import numpy as np

from calibrant._calibration.crossfit import Learner, Recalibrator, cross_predict, make_learner
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.distances import Metric, compute_vece_terms, map_metrics, resolve_distance
from calibrant._data.notions import TOP_LABEL, NotionName, resolve_notion
from calibrant._data.scores import check_scores, convert_scores, count_classes, flatten_scores
from calibrant._inference.adapters import predict_out_of_fold
from calibrant._metrics.ws_catboost import WSCatBoostConfig, cross_predict_catboost, smooth_toward_uniform
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.grid import LogitGrid
from calibrant._summary.summary import select_grid
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, to_host, to_two_columns
from calibrant._utils.threads import set_serial_blas

type RecalibratorChoice = Recalibrator | Literal["ws-catboost"] | None

_VECE_POSITIONAL_ARGS = "n_outer", "n_inner", "seed", "n_jobs"  # after the labels, in the script's recalibrate_oof


def _find_catboost_keywords(names: set[str]) -> set[str]:
    """Return the `names` that are CatBoost parameters. Any other name is rejected later, as an unknown keyword."""
    if not names or find_spec("catboost") is None:
        return set()
    from catboost import CatBoostClassifier

    return names & inspect.signature(CatBoostClassifier).parameters.keys()


def add_vece_compatibility[F: Callable[..., Any]](function: F) -> F:
    """Make `function` accept the arguments of its counterpart in `vece.py`.

    - `proper_loss` accepts `f` for `probs`.
    - `recalibrate_oof` accepts `_VECE_POSITIONAL_ARGS` by position.
    - `n_inner` or a CatBoost parameter selects WS-CatBoost, the only recalibrator that has them.
    """
    parameters = list(inspect.signature(function).parameters)

    @wraps(function)
    def translate_arguments(*args: Any, **kwargs: Any) -> Any:
        if "recalibrator" not in parameters:
            if "f" in kwargs:
                kwargs["probs"] = kwargs.pop("f")
            return function(*args, **kwargs)
        index = parameters.index("recalibrator")
        if index == 2 and len(args) > 2 and isinstance(args[2], Integral):
            kwargs = dict(**dict(zip(_VECE_POSITIONAL_ARGS[: len(args) - 2], args[2:], strict=True)), **kwargs)
            args = args[:2]
        overrides = {
            name: kwargs.pop(name) for name in _find_catboost_keywords(kwargs.keys() - {*parameters, "n_inner"})
        }
        if overrides or "n_inner" in kwargs:
            recalibrator = args[index] if len(args) > index else kwargs.get("recalibrator")
            if recalibrator not in (None, "ws-catboost"):
                raise ValueError(f'n_inner and CatBoost parameters require "ws-catboost"; got {recalibrator=}.')
            kwargs["recalibrator"] = WSCatBoostConfig(kwargs.pop("n_inner", WSCatBoostConfig.n_inner), overrides)
            args = args[:index]
        return function(*args, **kwargs)

    return cast(F, translate_arguments)


def add_smoothing(learner: Learner) -> Learner:
    """Return a learner that first smooths the training and test predictions, as the paper's recalibrators do."""

    def fit_predict(train: CalibrationData, test: CalibrationData) -> Array:
        n_train = train.sampling.n_observations
        return learner(smooth_toward_uniform(train, n_train), smooth_toward_uniform(test, n_train))

    return fit_predict


def compute_oof_probs(
    problem: CalibrationData, recalibrator: RecalibratorChoice, n_folds: int, seed: int, grid: LogitGrid
) -> Array:
    """Return out-of-fold recalibrated probabilities, in the shape of `problem.scores`."""
    if recalibrator is None:
        with set_serial_blas():
            return predict_out_of_fold(problem, seed, n_folds, grid)
    if isinstance(recalibrator, WSCatBoostConfig):
        return cross_predict_catboost(problem, n_folds, seed, recalibrator)
    if isinstance(recalibrator, str):
        limits.check_choice(recalibrator, "A named recalibrator", ("ws-catboost",))
        return cross_predict_catboost(problem, n_folds, seed, WSCatBoostConfig())
    return cross_predict(problem, add_smoothing(make_learner(recalibrator, seed)), n_folds, seed)


@add_vece_compatibility
@add_row_options
def recalibrate_oof(
    probs: ArrayLike,
    y: OutcomesLike,
    recalibrator: RecalibratorChoice = None,
    *,
    n_outer: int = N_FOLDS,
    notion: NotionName = "full",
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> Array:
    """Recalibrate each prediction with a model that is fitted without its fold.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        recalibrator: None for the Calibrant model, "ws-catboost" for the V-ECE paper's, or any unfitted calibrator
            or scikit-learn classifier.
        n_outer: The number of folds.
        notion: "full", "top-label", "class-wise" or "multi-label".
        seed: The random seed of the folds and the recalibrator.

    Returns:
        Probabilities, shape (n_samples, n_classes). For "top-label" the shape is (n_samples, 2), and the columns are
        for an incorrect and a correct prediction. For "class-wise", each column is recalibrated separately. Samples
        with `ignore_label` or weight 0 are NaN.

    Examples:
        >>> import calibrant as cb
        >>> cb.recalibrate_oof([0.9] * 5000, [0, 1] * 2500)[0].round(1)
        array([0.5, 0.5])
    """
    data = validate_inputs(probs, y, options, notion)
    reduction, input_indices = resolve_notion(notion, data), data.provenance.input_indices
    if data.sampling.cluster_keys is None and input_indices is not None and not np.diff(input_indices).all():
        # Counts and soft labels expand one prediction to several samples, which must be in the same fold.
        data = replace(data, sampling=replace(data.sampling, fold_keys=input_indices))
    grid = select_grid(reduction, data.n_classes)
    predict = partial(compute_oof_probs, recalibrator=recalibrator, n_folds=n_outer, seed=seed, grid=grid)
    oof_probs = reduction.map_problems(data, predict)
    if not reduction.is_per_class:
        return data.expand_to_input(to_two_columns(oof_probs[0]))
    columns = [data.expand_masked(index, column) for index, column in enumerate(oof_probs)]
    return data.expand_to_input(np.column_stack(columns))


@add_vece_compatibility
@add_row_options
def proper_loss(
    g: ArrayLike,
    y: OutcomesLike,
    probs: ArrayLike,
    metric: Metric = "l1",
    *,
    notion: NotionName = "full",
    **options: Unpack[RowOptions],
) -> Array:
    """Compute the proper loss of `g` that `probs` and `metric` define: -(d(f, g) + <u, y - g>).

    Here f is `probs`, and u is a subgradient of d(f, .) at g. The loss of `probs` itself is 0, so the negated mean
    loss is the excess risk of `probs` over `g`.

    Args:
        g: Recalibrated probabilities, as `recalibrate_oof` returns them for the same `notion`.
        y: Labels, shape (n_samples,).
        probs: The original predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        metric: The distance d, as in `calibration_error`.
        notion: "full", "top-label", "class-wise" or "multi-label".

    Returns:
        Unweighted losses, shape (n_samples,). Samples with `ignore_label` or weight 0 are NaN.

    Examples:
        >>> import calibrant as cb
        >>> cb.proper_loss([0.6, 0.6], [1, 0], [0.8, 0.8], "l1").round(2)
        array([ 0.2, -0.8])
    """
    data, recalibrated = validate_inputs(probs, y, options, notion), to_host(flatten_scores(convert_scores(g)[0]))
    reduction = resolve_notion(notion, data)
    n_samples = data.provenance.n_input_samples or data.n_samples
    n_classes = 2 if reduction == TOP_LABEL else data.n_classes
    if (len(recalibrated), count_classes(recalibrated)) != (n_samples, n_classes):
        raise ValueError(f"g must have shape {n_samples, n_classes} for notion={notion!r}; got {recalibrated.shape}.")
    if data.label_mask is not None:
        raise ValueError("proper_loss does not support multi-label y with ignored entries. Call it for each label.")
    if data.provenance.input_indices is not None:
        recalibrated = recalibrated[data.provenance.input_indices]
    recalibrated = check_scores(recalibrated, logits=False, exclusive=not reduction.is_per_class).astype(float)
    problems, distance = reduction.map_problems(data, lambda problem: problem), resolve_distance(metric, reduction)
    pairs = zip(problems, recalibrated.T if reduction.is_per_class else [recalibrated], strict=True)
    terms = [compute_vece_terms(problem, problem_probs, distance) for problem, problem_probs in pairs]
    return data.expand_to_input(-np.mean(terms, axis=0))


class _VeceOptions(RowOptions, total=False):
    n_outer: int
    notion: NotionName
    seed: int


@overload
def estimate_ce(
    probs: ArrayLike,
    y: OutcomesLike,
    metric: Metric = ...,
    recalibrator: RecalibratorChoice = ...,
    **options: Unpack[_VeceOptions],
) -> float: ...
@overload
def estimate_ce[M: Metric](
    probs: ArrayLike,
    y: OutcomesLike,
    metric: list[M] | tuple[M, ...],
    recalibrator: RecalibratorChoice = ...,
    **options: Unpack[_VeceOptions],
) -> dict[M, float]: ...
@add_vece_compatibility
@add_row_options
def estimate_ce[M: Metric](
    probs: ArrayLike,
    y: OutcomesLike,
    metric: Metric | list[M] | tuple[M, ...] = "l1",
    recalibrator: RecalibratorChoice = None,
    *,
    n_outer: int = N_FOLDS,
    notion: NotionName = "full",
    seed: int = 0,
    **options: Unpack[RowOptions],
) -> float | dict[M, float]:
    """Estimate the calibration error by V-ECE, which is a lower bound in expectation before it is clipped at 0.

    V-ECE is the negated mean `proper_loss` of the output of `recalibrate_oof`.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        metric: A distance as in `calibration_error`, or a list of them.
        recalibrator: The recalibration method, as in `recalibrate_oof`.
        n_outer: The number of folds.
        notion: "full", "top-label", "class-wise" or "multi-label".
        seed: The random seed of the folds and the recalibrator.

    Returns:
        The estimate. A list of metrics gives a dict from each metric to its estimate, computed from one fit.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.estimate_ce([0.9] * 5000, [0, 1] * 2500), 2)
        0.4
    """
    data = validate_inputs(probs, y, options, notion)
    reduction = resolve_notion(notion, data)

    def estimate_errors(metrics: Sequence[Metric]) -> list[float]:
        distances = [resolve_distance(name, reduction) for name in metrics]

        def estimate_problem(problem: CalibrationData) -> list[float]:
            oof_probs = compute_oof_probs(problem, recalibrator, n_outer, seed, select_grid(reduction, data.n_classes))
            return [problem.sampling.mean(compute_vece_terms(problem, oof_probs, distance)) for distance in distances]

        return np.maximum(np.mean(reduction.map_problems(data, estimate_problem), axis=0), 0).tolist()

    return map_metrics(metric, estimate_errors)
