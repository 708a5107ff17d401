"""The estimators that the V-ECE paper compares, under their names in the paper, and Calibrant's two.

Most combine a predictor, which returns recalibrated probabilities g, with one of two formulas: the plug-in estimate
is the mean of d(f, g), and the variational estimate is the mean of d(f, g) + <u, y - g>.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Unpack, overload

import numpy as np

from calibrant._calibration.crossfit import cross_predict, make_map_learner
from calibrant._calibration.fit_linear import fit_log_linear
from calibrant._calibration.fit_scaling import fit_temperature
from calibrant._calibration.methods import fit_beta, fit_histogram, fit_isotonic, fit_quadratic
from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.distances import Distance, Metric, compute_vece_terms, map_metrics, resolve_distance
from calibrant._data.notions import NotionName, resolve_notion
from calibrant._inference.error import estimate_summary_errors
from calibrant._maps.primitives import CalibrationMap
from calibrant._metrics.binned import check_norm, compute_debiased_squared_error, compute_smooth_ece
from calibrant._metrics.variational import RecalibratorChoice, add_smoothing, compute_oof_probs
from calibrant._metrics.ws_catboost import smooth_toward_uniform
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.bins import DEFAULT_N_BINS, BinStrategy, compute_bin_statistics
from calibrant._summary.grid import LogitGrid
from calibrant._summary.summary import DataSummary
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, to_two_columns
from calibrant._utils.seeds import make_rng
from calibrant._utils.threads import BLOCK_SIZE, map_blocks, set_serial_blas

type FitFunction = Callable[[CalibrationData], CalibrationMap]
type PredictFunction = Callable[[CalibrationData, int], Array]  # (problem, seed) -> recalibrated probabilities
type EstimateFunction = Callable[[CalibrationData, Sequence[Distance], int], list[float]]  # (problem, distances, seed)

ESTIMATOR_FAMILIES = ("plug-in", "variational, in sample", "variational, out of fold", "Bayesian")
PLUG_IN, IN_SAMPLE, OUT_OF_FOLD, BAYESIAN = ESTIMATOR_FAMILIES

_BANDWIDTH_GRID = np.append(np.logspace(-5, -1, 15), [0.2, 0.4, 0.6, 0.8, 1.0])
_N_BANDWIDTH_SAMPLES = 2000


class _EstimatorOptions(RowOptions, total=False):
    notion: NotionName
    seed: int


@dataclass(frozen=True)
class Estimator:
    """An estimator in `calibrant.estimators`. Call it with predictions, labels and a metric.

    Attributes:
        name: Its key in `calibrant.estimators`.
        family: "plug-in", "variational, in sample", "variational, out of fold" or "Bayesian".
        binary: Whether it supports binary problems, which include the top-label and class-wise notions.
        multiclass: Whether it supports the full notion with three or more classes.
        metrics: The names of the metrics that it supports, or None for all.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.estimators["Uniform-ECE"]([0.2, 0.2, 0.9, 0.9], [0, 1, 1, 1]), 3)
        0.2
    """

    name: str
    family: str
    compute: EstimateFunction
    binary: bool = True
    multiclass: bool = False
    metrics: tuple[str, ...] | None = None

    def __repr__(self) -> str:
        return f"<{self.name} estimator ({self.family})>"

    def defines(self, metric: str) -> bool:
        """Return whether the estimator supports the metric with this name."""
        return self.metrics is None or metric in self.metrics

    def estimate_unclipped(
        self, data: CalibrationData, metrics: Sequence[Metric], notion: NotionName, seed: int
    ) -> list[float]:
        """Return the estimate of each of `metrics` for validated `data`. An estimate can be negative."""
        reduction = resolve_notion(notion, data)
        if not self.multiclass:
            reduction.require_binary(self.name)
        distances = [resolve_distance(metric, reduction) for metric in metrics]
        for name in (distance.name for distance in distances):
            if self.metrics is not None and name not in self.metrics:
                raise ValueError(f"{self.name} does not define the metric {name!r}, only {', '.join(self.metrics)}.")
        estimates = reduction.map_problems(data, lambda problem: self.compute(problem, distances, seed))
        return np.mean(estimates, axis=0).tolist()

    @overload
    def __call__(
        self, probs: ArrayLike, y: OutcomesLike, metric: Metric = ..., **options: Unpack[_EstimatorOptions]
    ) -> float: ...
    @overload
    def __call__[M: Metric](
        self, probs: ArrayLike, y: OutcomesLike, metric: list[M] | tuple[M, ...], **options: Unpack[_EstimatorOptions]
    ) -> dict[M, float]: ...
    @add_row_options
    def __call__[M: Metric](
        self,
        probs: ArrayLike,
        y: OutcomesLike,
        metric: Metric | list[M] | tuple[M, ...] = "l1",
        *,
        notion: NotionName = "full",
        seed: int = 0,
        **options: Unpack[RowOptions],
    ) -> float | dict[M, float]:
        """Estimate the calibration error. The arguments are those of `calibration_error`.

        Returns:
            The estimate, clipped at 0. A list of metrics gives a dict from each metric to its estimate.
        """
        data = validate_inputs(probs, y, options, notion)
        return map_metrics(
            metric, lambda metrics: np.maximum(self.estimate_unclipped(data, metrics, notion, seed), 0).tolist()
        )


# Predictors


def _compute_kernel_sums(
    probs: Array, bandwidth: float, values: Array, clusters: Array | None = None
) -> tuple[Array, Array]:
    """Sum `values` with Dirichlet kernel weights around each sample, excluding the sample and its cluster.

    Args:
        probs: Positive probabilities, shape (n_samples, n_classes).
        values: Shape (n_samples, n_values).

    Returns:
        Sums of shape (n_samples, n_values), and the log of the factor by which each sample's sums were divided to
        prevent overflow, shape (n_samples,).
    """
    from scipy.special import gammaln

    n_samples, n_classes = probs.shape
    log_normalizers = gammaln(n_classes + 1 / bandwidth) - gammaln(probs / bandwidth + 1).sum(axis=1)
    # The log kernel matrix is the product of these two factors.
    left = np.column_stack([np.log(probs), np.ones(n_samples)])
    right = np.vstack([probs.T / bandwidth, log_normalizers])

    def sum_block(block: slice) -> Array:
        kernel = left[block] @ right
        diagonal = np.arange(len(kernel)), np.arange(block.start, block.stop)
        excluded = diagonal if clusters is None else clusters[block, None] == clusters
        kernel[excluded] = -np.inf
        log_scales = kernel.max(axis=1, keepdims=True)
        kernel -= log_scales
        np.exp(np.maximum(kernel, -200, out=kernel), out=kernel)
        kernel[excluded] = 0
        return np.hstack([kernel @ values, log_scales])

    sums = np.concatenate(map_blocks(sum_block, n_samples, max(8, 2 * BLOCK_SIZE // n_samples)))
    return sums[:, :-1], sums[:, -1]


def _predict_kde(data: CalibrationData, seed: int) -> Array:
    """Return the leave-one-out Dirichlet kernel regression of the labels (Popordanoska, Sayer and Blaschko, 2022).

    The bandwidth maximizes the leave-one-out likelihood of a subsample of the predictions.
    """
    hint = "Its time is quadratic in n_samples; pass a subsample."
    limits.check_limit(data.n_samples, limits.MAX_KDE_SAMPLES, "rows for a kernel estimator", hint)
    if data.n_samples < 2:
        raise ValueError(f"A kernel estimator requires at least 2 samples; got {data.n_samples}.")
    probs = to_two_columns(smooth_toward_uniform(data, data.n_samples).probs)
    # Sorting first makes the subsample independent of the order of the input.
    subsample = probs[np.lexsort(probs.T)][make_rng(seed, "sample").permutation(data.n_samples)[:_N_BANDWIDTH_SAMPLES]]

    def compute_log_likelihood(bandwidth: float) -> float:
        sums, log_scales = _compute_kernel_sums(subsample, bandwidth, np.ones((len(subsample), 1)))
        return float((np.log(sums[:, 0]) + log_scales).sum())

    weighted_indicators = to_two_columns(data.get_indicators()) * data.sampling.normalized_weights[:, None]
    with set_serial_blas():
        bandwidth = max(_BANDWIDTH_GRID, key=compute_log_likelihood)
        sums, _ = _compute_kernel_sums(probs, bandwidth, weighted_indicators, data.sampling.cluster_keys)
    fitted_probs = sums / sums.sum(axis=1, keepdims=True)
    return fitted_probs[:, 1] if data.is_binary else fitted_probs


def _make_in_sample_predictor(fit: FitFunction) -> PredictFunction:
    return lambda data, seed: add_smoothing(make_map_learner(fit))(data, data)


def _make_oof_predictor(recalibrator: RecalibratorChoice) -> PredictFunction:
    return lambda data, seed: compute_oof_probs(data, recalibrator, N_FOLDS, seed, LogitGrid())


def make_histogram_fit(n_bins: int, strategy: BinStrategy) -> FitFunction:
    return partial(fit_histogram, n_bins=n_bins, strategy=strategy, min_prob=0)


# Estimate functions


def _estimate_plugin(
    predict: PredictFunction, data: CalibrationData, distances: Sequence[Distance], seed: int
) -> list[float]:
    fitted_probs = predict(data, seed)
    return [data.sampling.mean(distance.value(data.probs, fitted_probs)) for distance in distances]


def _estimate_vece(
    predict: PredictFunction, data: CalibrationData, distances: Sequence[Distance], seed: int
) -> list[float]:
    fitted_probs = predict(data, seed)
    return [data.sampling.mean(compute_vece_terms(data, fitted_probs, distance)) for distance in distances]


def _estimate_binned(
    strategy: BinStrategy, data: CalibrationData, distances: Sequence[Distance], seed: int
) -> list[float]:
    bins = compute_bin_statistics(data, DEFAULT_N_BINS, strategy).drop_empty_bins()
    predicted, observed = bins.mean_prediction, bins.event_rate
    return [float(bins.weight_fraction @ distance.value(predicted, observed)) for distance in distances]


def _estimate_debiased(data: CalibrationData, distances: Sequence[Distance], seed: int) -> list[float]:
    check_norm("rms", debiased=True, is_clustered=data.sampling.cluster_keys is not None)
    return [compute_debiased_squared_error(compute_bin_statistics(data, DEFAULT_N_BINS))] * len(distances)


def _estimate_smooth(data: CalibrationData, distances: Sequence[Distance], seed: int) -> list[float]:
    return [compute_smooth_ece(data)] * len(distances)


def _estimate_bayesian(data: CalibrationData, distances: Sequence[Distance], seed: int) -> list[float]:
    errors = estimate_summary_errors(DataSummary.from_data(data, seed), distances, resolve_notion("full", data), 0.95)
    return [error.estimate for error in errors]


def make_cv_estimator(name: str, fit: FitFunction, *, binary: bool = True, multiclass: bool = False) -> Estimator:
    """Return the cross-validated variational estimator whose recalibrator is `fit`."""

    def predict(data: CalibrationData, seed: int) -> Array:
        return cross_predict(data, add_smoothing(make_map_learner(fit)), N_FOLDS, seed)

    return Estimator(name, OUT_OF_FOLD, partial(_estimate_vece, predict), binary, multiclass)


_fit_isotonic = partial(fit_isotonic, min_prob=0)
_fit_structured_matrix = partial(fit_log_linear, is_matrix=True, is_structured=True)
_NONPARAMETRIC_FITS: dict[str, FitFunction] = {
    "Uniform": make_histogram_fit(DEFAULT_N_BINS, "uniform"),
    "Quantile": make_histogram_fit(DEFAULT_N_BINS, "quantile"),
    "Isotonic": _fit_isotonic,
}
_ALL_ESTIMATORS = [
    Estimator("Uniform-ECE", PLUG_IN, partial(_estimate_binned, "uniform")),
    Estimator("Quantile-ECE", PLUG_IN, partial(_estimate_binned, "quantile")),
    Estimator("Isotonic-ECE", PLUG_IN, partial(_estimate_plugin, _make_in_sample_predictor(_fit_isotonic))),
    Estimator("Debiased-ECE", PLUG_IN, _estimate_debiased, metrics=("brier",)),
    Estimator("Smooth-ECE", PLUG_IN, _estimate_smooth, metrics=("l1", "l2")),
    Estimator("KDE-ECE", PLUG_IN, partial(_estimate_plugin, _predict_kde), multiclass=True),
    *(
        Estimator(f"{name}-IS", IN_SAMPLE, partial(_estimate_vece, _make_in_sample_predictor(fit)))
        for name, fit in _NONPARAMETRIC_FITS.items()
    ),
    *(make_cv_estimator(f"{name}-CV", fit) for name, fit in _NONPARAMETRIC_FITS.items()),
    make_cv_estimator("TS-CV", fit_temperature, multiclass=True),
    make_cv_estimator("Quadratic-CV", fit_quadratic),
    make_cv_estimator("Beta-CV", fit_beta),
    make_cv_estimator("SMS-CV", _fit_structured_matrix, binary=False, multiclass=True),
    Estimator("KDE-CV", OUT_OF_FOLD, partial(_estimate_vece, _predict_kde), multiclass=True),
    Estimator("WS-CatBoost", OUT_OF_FOLD, partial(_estimate_vece, _make_oof_predictor("ws-catboost")), multiclass=True),
    Estimator("Calibrant-CV", OUT_OF_FOLD, partial(_estimate_vece, _make_oof_predictor(None)), multiclass=True),
    Estimator("Calibrant", BAYESIAN, _estimate_bayesian, multiclass=True),
]

estimators: Mapping[str, Estimator] = MappingProxyType({estimator.name: estimator for estimator in _ALL_ESTIMATORS})
