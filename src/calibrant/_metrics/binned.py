"""Plug-in calibration errors: binned ECE and MCE, and kernel-smoothed ECE."""

from typing import Literal, Unpack, get_args

import numpy as np

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, add_row_options, validate_inputs
from calibrant._data.notions import NotionName, resolve_notion
from calibrant._summary.bins import (
    DEFAULT_N_BINS,
    BinStatistics,
    BinStrategy,
    compute_bin_edges,
    compute_bin_statistics,
    make_bin_indexer,
    sum_residuals_by_bin,
)
from calibrant._utils import limits
from calibrant._utils.arrays import ArrayLike, Tensor, as_dtype

Norm = Literal["l1", "rms"]

_MIN_GRID_SIZE, _MAX_GRID_SIZE = 1024, 8192  # of the grid on [0, 1] on which smooth ECE is integrated
_POINTS_PER_BANDWIDTH = 16
_BANDWIDTH_RTOL, _BANDWIDTH_ATOL = 1e-8, 1e-15


def check_norm(norm: Norm, debiased: bool, is_clustered: bool) -> None:
    """Raise ValueError if `norm` is unknown, or if `debiased` does not apply to that norm or to the sampling design."""
    limits.check_choice(norm, "norm", get_args(Norm))
    if debiased and norm != "rms":
        raise ValueError(f'debiased=True requires norm="rms"; got norm={norm!r}.')
    if debiased and is_clustered:
        raise ValueError('Debiasing requires independent samples. For clusters, use calibration_error(metric="brier").')


def compute_debiased_squared_error(bins: BinStatistics) -> float:
    """Return the binned squared error minus the sampling variance of the event rates. It can be negative."""
    bins = bins.drop_empty_bins()
    has_variance = bins.effective_n > 1 + 1e-9  # a bin with one sample has no variance estimate, and contributes 0
    variances = bins.event_rate * (1 - bins.event_rate) / np.where(has_variance, bins.effective_n - 1, 1)
    squared_errors = np.square(bins.event_rate - bins.mean_prediction) - variances
    return float(bins.weight_fraction @ (squared_errors * has_variance))


def compute_binned_ece(bins: BinStatistics, norm: Norm = "l1", debiased: bool = False) -> float:
    """Return the ECE of one binary problem from its bin statistics."""
    if debiased:
        return max(compute_debiased_squared_error(bins), 0) ** 0.5
    errors = np.abs(bins.event_rate - bins.mean_prediction)
    return float(bins.weight_fraction @ errors if norm == "l1" else np.sqrt(bins.weight_fraction @ errors**2))


def compute_binned_mce(bins: BinStatistics) -> float:
    """Return the MCE of one binary problem from its bin statistics."""
    return float(np.abs(bins.event_rate - bins.mean_prediction).max())


def compute_smooth_ece(binary_data: CalibrationData) -> float:
    """Return the smooth ECE of one binary problem: the bandwidth that equals the smoothed error at that bandwidth."""
    from scipy.optimize import brentq

    def assign_bins(block: slice) -> tuple[Tensor, Tensor]:
        probs = as_dtype(binary_data.get_probs(block), "float64")
        return probs, as_dtype(probs * (_MAX_GRID_SIZE - 1e-6), "int64")

    residuals = sum_residuals_by_bin(binary_data, assign_bins, _MAX_GRID_SIZE)
    spectrum = np.fft.rfft(np.append(residuals, residuals[::-1]))  # the even extension reflects the kernel at 0 and 1
    frequencies = np.pi * np.arange(len(spectrum))
    # The error decreases from `max_error` to `min_error` as the bandwidth grows, so these bracket the fixed point.
    min_error, max_error = np.sort([abs(residuals.sum()), np.abs(residuals).sum()])

    def compute_excess_error(bandwidth: float) -> float:
        # A wide kernel removes the high frequencies, so a coarser grid suffices for the inverse transform.
        grid_size = np.clip(_POINTS_PER_BANDWIDTH / max(bandwidth, _BANDWIDTH_ATOL), _MIN_GRID_SIZE, _MAX_GRID_SIZE)
        n_frequencies = 2 ** int(np.ceil(np.log2(grid_size))) + 1
        transfer = np.exp(-0.5 * np.minimum(frequencies[:n_frequencies] * bandwidth, 20) ** 2)
        error = np.abs(np.fft.irfft(spectrum[:n_frequencies] * transfer)).sum() / 2
        return np.clip(error, min_error, max_error) - bandwidth  # clipped, so that rounding cannot break the bracket

    return float(brentq(compute_excess_error, min_error, max_error, xtol=_BANDWIDTH_ATOL, rtol=_BANDWIDTH_RTOL))


@add_row_options
def ece(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    bins: int = DEFAULT_N_BINS,
    strategy: BinStrategy = "uniform",
    norm: Norm = "l1",
    debiased: bool = False,
    notion: NotionName | None = None,
    **options: Unpack[RowOptions],
) -> float:
    """Compute the expected calibration error: the weighted mean over bins of |event rate - mean prediction|.

    Args:
        probs: Predictions, shape (n_samples,) for the positive class or (n_samples, n_classes).
        y: Labels, shape (n_samples,).
        bins: The number of bins.
        strategy: "uniform" for bins of equal width, or "quantile" for bins of equal weight.
        norm: "l1", or "rms" for the root mean square.
        debiased: Whether to subtract q (1 - q) / (m - 1) from the squared error of each bin, where q is its event
            rate and m its size (Kumar, Liang and Ma, 2019). It requires norm="rms" and no clusters.
        notion: "top-label", "class-wise" or "multi-label". The default is the positive class for binary input, and
            "top-label" for more classes.

    Returns:
        The error in [0, 1], averaged over classes for a per-class notion.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.ece([0.2, 0.2, 0.9, 0.9], [0, 1, 1, 1]), 3)
        0.2
    """
    check_norm(norm, debiased, options.get("clusters") is not None)
    data = validate_inputs(probs, y, options, notion, purpose="inference" if debiased else "average")

    def compute_error(binary_data: CalibrationData) -> float:
        if norm != "l1":
            return compute_binned_ece(compute_bin_statistics(binary_data, bins, strategy), norm, debiased)
        # The L1 norm needs only each bin's residual sum, which is faster than the full statistics.
        edges = compute_bin_edges(binary_data, bins, strategy)
        return float(np.abs(sum_residuals_by_bin(binary_data, make_bin_indexer(binary_data, edges), len(edges))).sum())

    return resolve_notion(notion, data).require_binary("ece").average_problems(data, compute_error)


@add_row_options
def mce(
    probs: ArrayLike,
    y: OutcomesLike,
    *,
    bins: int = DEFAULT_N_BINS,
    strategy: BinStrategy = "uniform",
    notion: NotionName | None = None,
    **options: Unpack[RowOptions],
) -> float:
    """Compute the maximum calibration error: the largest |event rate - mean prediction| of any bin.

    The arguments are those of `ece`. For a per-class notion, the result is the mean of the classes' maxima.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.mce([0.2, 0.2, 0.9, 0.9], [0, 1, 1, 1]), 3)
        0.3
    """
    data = validate_inputs(probs, y, options, notion, purpose="average")
    reduction = resolve_notion(notion, data).require_binary("mce")
    return reduction.average_problems(
        data, lambda problem: compute_binned_mce(compute_bin_statistics(problem, bins, strategy))
    )


@add_row_options
def smooth_ece(
    probs: ArrayLike, y: OutcomesLike, *, notion: NotionName | None = None, **options: Unpack[RowOptions]
) -> float:
    """Compute smooth ECE (Błasiok and Nakkiran, 2024): the integral of the absolute kernel-smoothed residual.

    The kernel is Gaussian, with the bandwidth that equals the result. It is reflected at 0 and 1, so predictions of
    exactly 0 or 1 keep their full weight. The arguments are those of `ece`.

    Examples:
        >>> import calibrant as cb
        >>> round(cb.smooth_ece([1.0, 1.0, 1.0, 1.0], [1, 1, 1, 0]), 3)
        0.25
    """
    data = validate_inputs(probs, y, options, notion, purpose="average")
    return resolve_notion(notion, data).require_binary("smooth_ece").average_problems(data, compute_smooth_ece)
