"""Conversion of `CalibrationData` and summaries to the arrays and binned statistics that the models take."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from calibrant._data import CalibrationData
from calibrant._data.features import Feature
from calibrant._data.notions import TOP_LABEL, Notion
from calibrant._kernels.logistic import sigmoid
from calibrant._maps.features import (
    FeatureCorrectionMap,
    LogitCorrection,
    compute_argmax_weights,
    compute_logit_offset,
    encode_feature,
    get_score_columns,
)
from calibrant._models.binary.posterior import BinaryPosterior
from calibrant._models.features.problem import CorrectionProblem, fit_binning
from calibrant._models.features.stacking import fit_correction
from calibrant._models.multiclass.design import get_max_fit_samples
from calibrant._models.multiclass.posterior import MulticlassPosterior, subsample_indices
from calibrant._models.state_space.likelihoods import STEP_GRID, MulticlassStepLikelihood
from calibrant._models.state_space.tracker import OnlineModel
from calibrant._statistics.sampling import N_FOLDS
from calibrant._summary.bins import BinStatistics
from calibrant._summary.grid import GridStatistics, LogitGrid, estimate_cluster_design_effect
from calibrant._summary.sampling import find_class_order
from calibrant._summary.summary import DataSummary, aggregate_by_fold
from calibrant._utils.arrays import Array, gather_blocks, sum_rows, to_host
from calibrant._utils.threads import map_parallel, set_serial_blas

# A feature map fits one correction per class. With more classes, it corrects only the top-label confidence.
_MAX_CORRECTED_CLASSES = 32
_MIN_CORRECTION_SAMPLES = 30
# From these sizes, one validation fold evaluates a correction precisely enough.
_MIN_SINGLE_FOLD_SAMPLES = 50_000
_MIN_SINGLE_FOLD_CLUSTERS = 1000


def map_binary_posteriors[T](
    summary: DataSummary, notion: Notion, function: Callable[[BinaryPosterior], T], columns: Sequence[int] | None = None
) -> list[T]:
    """Apply `function` to the posterior of each binary problem of `notion`, or only to the classes in `columns`."""
    with set_serial_blas():
        seed = summary.seed
        return summary.map_grid_statistics(notion, lambda stats: function(BinaryPosterior(stats, seed)), columns)


def fit_posterior(
    binary_data: CalibrationData, seed: int, n_folds: int | None = None, grid: LogitGrid | None = None
) -> BinaryPosterior:
    """Fit the binary model. V-ECE requires `n_folds`; a calibration map does not."""
    grid = grid or LogitGrid()
    if n_folds is None:
        return BinaryPosterior(GridStatistics.from_data(binary_data, grid), seed)
    return BinaryPosterior(aggregate_by_fold(binary_data, grid, seed, n_folds), seed)


class SubsampledPosterior(MulticlassPosterior):
    """The multiclass posterior of a bounded subsample, with the queries that need the full data.

    Args:
        summary: Sufficient statistics of all samples, in case `data` is already a subsample of a stream.

    Attributes:
        full_data: The `data` argument.
        data: The subsample of `full_data` that the model is fitted to.
        eval_data: The subsample of `data` that distances are averaged over.
    """

    def __init__(
        self, data: CalibrationData, seed: int, n_folds: int = N_FOLDS, summary: DataSummary | None = None
    ) -> None:
        self.full_data, self._data_summary = data, summary
        self._full_folds = data.sampling.assign_folds(n_folds, seed)
        self._fit_indices = subsample_indices(data.n_samples, get_max_fit_samples(data.n_classes), seed)
        self.data = data.take_subsample(self._fit_indices)
        folds = self._full_folds if self._fit_indices is None else self._full_folds[self._fit_indices]
        super().__init__(self.data.scores, data.logits, self.data.labels, self.data.sampling, folds, n_folds, seed)
        fitter = self._fitter
        self.eval_data = CalibrationData(fitter.eval_probs, fitter.eval_labels, fitter.eval_sampling)

    def predict_out_of_fold(self) -> Array:
        """Return out-of-fold probabilities for `full_data`, shape (n_samples, n_classes)."""
        probs = self.oof_probs
        if self._fit_indices is not None:
            probs = self._extend_oof_probs(probs, self._fit_indices, self.full_data.scores, self._full_folds)
        elif self._fitter.eval_indices is None:
            return probs
        # Probabilities that were extended beyond a subsample are float32, and may have underflowed.
        probs = np.maximum(probs, np.finfo(np.float32).tiny, dtype=float)
        return probs / sum_rows(probs)[:, None]

    @cached_property
    def prob_miscalibrated(self) -> float:
        """The posterior probability that the predictions are not calibrated.

        The Bayes factor is the mean over two alternatives: this model, through its out-of-fold likelihood ratio, and
        the binary model of the top-label confidence. That log ratio is halved, because in cross-validation each pair of
        samples contributes twice, once with each held out, and in a marginal likelihood only once.
        """
        log_likelihood_ratio = self.log_likelihood_ratios.sum() / self.design_effect / 2
        log_bayes_factor = np.logaddexp(log_likelihood_ratio, self.top_label_posterior.log_bayes_factor) - np.log(2)
        return float(sigmoid(log_bayes_factor))

    @cached_property
    def top_label_posterior(self) -> BinaryPosterior:
        """The binary posterior of the top-label confidence, fitted to all samples."""
        summary = self._data_summary
        if summary is not None and summary.has_notion(TOP_LABEL):
            return summary.map_grid_statistics(TOP_LABEL, lambda stats: BinaryPosterior(stats, self.seed))[0]
        return fit_posterior(self.full_data.top_label, self.seed, N_FOLDS)

    @property
    def has_impossible_outcome(self) -> bool:
        """Whether any label, inside or outside the subsample, has predicted probability 0."""
        if self._data_summary is not None and self._data_summary.stream_stats is not None:
            return bool(self._data_summary.stream_stats.losses["log_loss"] == np.inf)
        data = self.full_data
        return bool((data.gather_at_labels(data.scores) == (-np.inf if data.logits else 0)).any())


def predict_out_of_fold(data: CalibrationData, seed: int, n_folds: int, grid: LogitGrid) -> Array:
    """Return each sample's probabilities from the fit that excludes its fold, in the shape of `data.scores`."""
    if not data.is_binary:
        return SubsampledPosterior(data, seed, n_folds).predict_out_of_fold()
    folds = data.sampling.assign_folds(n_folds, seed)
    corrections = BinaryPosterior(GridStatistics.from_data(data, grid, folds, n_folds), seed).compute_grid_gaps()

    def predict_block(block: slice) -> Array:
        probs, bin_indices = map(to_host, grid.assign_bins(data, block))
        return probs + corrections[folds[block], bin_indices]

    return gather_blocks(predict_block, data.scores)


def _split_binary_problems(data: CalibrationData, base_probs: Array) -> list[CalibrationData]:
    """Return the binary problems that each get a feature correction, with `base_probs` as their predictions."""
    if data.n_classes > _MAX_CORRECTED_CLASSES:
        confidence = (base_probs * compute_argmax_weights(to_host(data.scores))).sum(axis=1)
        return [data.top_label.replace_probs(confidence)]
    calibrated = data.replace_probs(base_probs)
    return [calibrated] if data.is_binary else [calibrated.select_class(index) for index in range(data.n_classes)]


@set_serial_blas()
def fit_feature_map(data: CalibrationData, base_probs: Array, seed: int) -> FeatureCorrectionMap:
    """Fit feature-dependent log-odds corrections to a base calibrator.

    Args:
        base_probs: The output of the calibrator without features, in the shape of `data.scores`.

    Returns:
        The map. It has no corrections if the samples or folds are too few, or every feature is constant.
    """
    sampling, n_features = data.sampling, len(data.features)
    is_top_label = data.n_classes > _MAX_CORRECTED_CLASSES
    problems = _split_binary_problems(data, base_probs)

    # The scores are further features. Their canonical order makes the fit invariant to the order of the classes.
    scores = get_score_columns(to_host(data.scores).astype(float), data.logits, data.n_classes, is_top_label)
    score_order = tuple(find_class_order(data).tolist()) if len(scores) > 1 else (0,)
    columns = [*data.features, *(Feature("score", "number", scores[index]) for index in score_order)]
    binnings = tuple(map_parallel(lambda column: fit_binning(column, sampling.freq_weights), columns))
    codes = np.stack(map_parallel(lambda pair: encode_feature(*pair), zip(columns, binnings, strict=True)))

    folds = sampling.assign_folds(N_FOLDS, seed)
    eval_folds = np.flatnonzero(np.bincount(folds)).tolist()
    has_enough_data = sampling.n_observations >= _MIN_CORRECTION_SAMPLES and len(eval_folds) > 1
    has_many_clusters = sampling.cluster_codes is None or sampling.cluster_codes.max() >= _MIN_SINGLE_FOLD_CLUSTERS
    if data.n_samples >= _MIN_SINGLE_FOLD_SAMPLES and has_many_clusters:
        eval_folds = eval_folds[:1]

    def fit_problem(index: int) -> LogitCorrection | None:
        binary_data, score_column = problems[index], n_features + score_order.index(index)
        offset, labels = compute_logit_offset(binary_data.probs), binary_data.labels.astype(float)
        weights = binary_data.sampling.normalized_weights / estimate_cluster_design_effect(binary_data)
        problem = CorrectionProblem(binnings, codes, score_column, offset, labels, weights, folds, eval_folds, seed)
        return fit_correction(problem)

    feature_bins, score_bins = binnings[:n_features], binnings[n_features:]
    can_fit = has_enough_data and np.ptp(codes[:n_features], axis=1).any()
    corrections = tuple(map_parallel(fit_problem, range(len(problems)))) if can_fit else (None,) * len(problems)
    return FeatureCorrectionMap(
        data.logits, data.n_classes, is_top_label, feature_bins, score_bins, corrections, score_order
    )


def _aggregate_step(binary_data: CalibrationData) -> BinStatistics:
    """Return the statistics of one time step on the online model's log-odds grid."""
    if not binary_data.n_samples:
        return BinStatistics(np.zeros((5, 1)))
    return STEP_GRID.aggregate(binary_data)


def update_online_model(model: OnlineModel | None, data: CalibrationData, time: float) -> OnlineModel:
    """Return `model`, or the prior if it is None, updated with one step of `data` that was predicted at `time`."""
    if model is None and data.is_multi_label:
        model = OnlineModel("per-label", (None,) * data.n_classes)
    model = model or OnlineModel("binary" if data.is_binary else "softmax", (None,))
    if model.layout == "softmax":
        design_effect = 1.0 if data.sampling.cluster_keys is None else estimate_cluster_design_effect(data.top_label)
        likelihood = MulticlassStepLikelihood(data.probs, data.labels, data.sampling)
        return model.add_multiclass_step(likelihood, time, design_effect)
    problems = [data] if data.is_binary else [data.select_class(index) for index in range(data.n_classes)]
    design_effects = [estimate_cluster_design_effect(problem) if problem.n_samples else 1.0 for problem in problems]
    return model.add_statistics([_aggregate_step(problem) for problem in problems], time, design_effects)
