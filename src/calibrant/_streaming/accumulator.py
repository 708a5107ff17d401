"""`Accumulator`, which measures calibration over a stream of batches in bounded memory."""

import math
import threading
from collections.abc import Sequence, Sized
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal, Self, TypeGuard, overload

import numpy as np
from array_api_compat import is_torch_array

from calibrant._data import CalibrationData, OutcomesLike, RowOptions, validate_inputs
from calibrant._data.distances import Metric, map_metrics
from calibrant._data.notions import (
    MULTI_LABEL,
    NOTION_NAMES,
    POSITIVE_CLASS,
    TOP_LABEL,
    Notion,
    NotionName,
    resolve_notion,
)
from calibrant._data.outcomes import as_class_indices
from calibrant._data.scores import check_scores
from calibrant._diagnostics.reliability import Reliabilities, Reliability, compute_smooth_curves
from calibrant._inference.adapters import map_binary_posteriors
from calibrant._inference.error import estimate_summary_errors
from calibrant._inference.result import CalibrationError
from calibrant._maps.formulas import OneVsAllMap, PerLabelMap
from calibrant._metrics.binned import Norm, check_norm, compute_binned_ece, compute_binned_mce
from calibrant._models.multiclass.design import get_max_dense_samples
from calibrant._statistics.sampling import SamplingDesign
from calibrant._storage.document import PublicPickleMixin, unwrap_content, wrap_content, write_document
from calibrant._storage.schema import Fields
from calibrant._summary.bins import DEFAULT_N_BINS
from calibrant._summary.serialization import deserialize_summary, serialize_summary
from calibrant._summary.summary import BatchSchema, DataSummary, SummaryConfig, select_grids
from calibrant._utils import limits
from calibrant._utils.arrays import Array, ArrayLike, Label, Tensor, get_precision_bits, to_host
from calibrant._utils.atomic import PathLike
from calibrant._utils.seeds import check_seed
from calibrant._utils.threads import set_thread_limit

if TYPE_CHECKING:
    from calibrant._calibration.base import Calibrator

_MAX_BUFFERED_BATCH_SIZE = 4096  # scores in one batch
_MAX_BUFFERED_BATCHES = 2048
# The largest class count for which each notion is accumulated by default.
_MAX_CLASSES_BY_NOTION: dict[NotionName, int] = {
    "top-label": limits.MAX_CLASSES,
    "full": limits.MAX_MODELED_CLASSES,
    "class-wise": 2000,
}
# The options that affect the statistics, and so must be equal for a merge.
_MERGE_OPTIONS = "notions", "bins", "logits", "classes", "ignore_label", "seed"


def _is_array(values: object) -> TypeGuard[Tensor]:
    return type(values) is np.ndarray or is_torch_array(values)


def _has_same_layout(template: CalibrationData, scores: Array, labels: Array) -> bool:
    """Return whether `scores` and `labels` can be appended to `template` without conversion."""
    return (
        template.classes is None
        and template.sampling.cluster_keys is None
        and not template.is_multi_label
        and labels.ndim == 1
        and len(labels) > 0
        and scores.shape in ((len(labels), template.n_classes), (len(labels), *template.scores.shape[1:]))
        and scores.dtype == template.scores.dtype
    )


class _BatchBuffer:
    """Collects small batches, so that they are aggregated together and incur the fixed cost only once.

    The batches are validated, have the same precision, and share no memory with the caller's arrays.
    """

    def __init__(self) -> None:
        self.batches: list[CalibrationData] = []
        # Batches from `try_add_arrays`, which skip the construction of a CalibrationData.
        self._scores: list[Array] = []
        self._labels: list[Array] = []

    @property
    def is_full(self) -> bool:
        return len(self.batches) + len(self._scores) >= _MAX_BUFFERED_BATCHES

    def can_add(self, data: CalibrationData) -> bool:
        first = self.batches[0] if self.batches else data
        has_same_dtype = data.precision_bits == first.precision_bits and data.scores.itemsize == first.scores.itemsize
        return has_same_dtype and not self.is_full

    def try_add_arrays(self, probs: ArrayLike, y: OutcomesLike) -> bool:
        """Add arrays or tensors that have the layout of the first batch, and validate only their values.

        Returns:
            False if nothing was added, in which case the input needs full validation.
        """
        if self.is_full or not (self.batches and _is_array(probs) and _is_array(y)):
            return False
        if math.prod(probs.shape) > _MAX_BUFFERED_BATCH_SIZE:
            return False
        template, scores, labels = self.batches[0], to_host(probs), to_host(y)
        has_same_precision = template.logits or get_precision_bits(probs) == template.precision_bits
        if not (has_same_precision and _has_same_layout(template, scores, labels)):
            return False
        if (class_indices := as_class_indices(labels, template.n_classes)) is None:
            return False
        self._scores.append(check_scores(scores, logits=template.logits, require_log_odds=True).copy())
        self._labels.append(class_indices.astype(np.int64))
        return True

    def concatenate_batches(self) -> CalibrationData:
        if not self._scores:
            return CalibrationData.concatenate(self.batches)
        # `concatenate` takes the other fields, such as `logits` and `precision_bits`, from the first batch.
        labels = np.concatenate(self._labels)
        array_data = CalibrationData(np.concatenate(self._scores), labels, SamplingDesign(len(labels)))
        return CalibrationData.concatenate([*self.batches, array_data])


class Accumulator(PublicPickleMixin):
    """Measure calibration over batches of predictions, in bounded memory.

    Add batches with `update`, combine the accumulators of several workers with `merge`, and compute results at any
    time. The results do not depend on the order or size of the batches. An accumulator is thread-safe, and a copy is
    independent of the original.

    Args:
        notions: The notions of calibration to accumulate; each adds time to `update`. The default is all that apply,
            with "class-wise" only up to 2,000 classes. Pass "multi-label" for independent labels.
        bins: The number of equal-width bins for `ece` and `mce`.
        logits: Whether the scores are logits.
        class_axis: The class axis of the scores, if it is not 1.
        classes: The class label of each score column.
        ignore_label: Samples with this label are skipped.
        seed: The seed for the model fits, and for the subsample on which the "full" multiclass notion is estimated.
        n_jobs: The number of threads. The default is all cores.

    Examples:
        >>> import calibrant as cb
        >>> accumulator = cb.Accumulator()
        >>> accumulator.update([0.2, 0.2], [0, 1]).update([0.9, 0.9], [1, 1])
        <Accumulator of 4 rows>
        >>> round(accumulator.ece(), 3)
        0.2
    """

    def __init__(
        self,
        *,
        notions: NotionName | Sequence[NotionName] | None = None,
        bins: int = DEFAULT_N_BINS,
        logits: bool = False,
        class_axis: int | None = None,
        classes: ArrayLike | None = None,
        ignore_label: Label | None = None,
        seed: int = 0,
        n_jobs: int | None = None,
    ) -> None:
        self.notions: list[NotionName] | None = None
        if notions is not None:
            names = [notions] if isinstance(notions, str) else notions
            self.notions = sorted({limits.check_choice(name, "notions", NOTION_NAMES) for name in names})
            if not self.notions or ("multi-label" in self.notions and len(self.notions) > 1):
                raise ValueError(
                    f'notions must be non-empty and cannot mix "multi-label" with others; got {notions!r}.'
                )
        self.bins = limits.check_integer(bins, "bins", 1, limits.MAX_STREAMED_BINS)
        self.logits, self.ignore_label, self.seed = bool(logits), ignore_label, check_seed(seed)
        self.class_axis, self.n_jobs = class_axis, n_jobs
        self.classes = None if classes is None else to_host(classes).tolist()
        # The summary excludes the buffer. It is immutable, so results are computed from it without the lock.
        self._summary: DataSummary | None = None
        self._buffer, self._lock = _BatchBuffer(), threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        attributes = {name: value for name, value in vars(self).items() if name not in ("_summary", "_buffer", "_lock")}
        return attributes | {"_document": wrap_content("accumulator", self._build_content())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _summary=None, _buffer=_BatchBuffer(), _lock=threading.Lock())
        if document := vars(self).pop("_document", None):
            self._load_content(unwrap_content(document))

    def __repr__(self) -> str:
        return f"<Accumulator of {self.n:,} rows>"

    @property
    def n(self) -> int:
        """The number of observations added so far."""
        summary = self._get_summary()
        return summary.n_observations if summary else 0

    def _get_summary(self) -> DataSummary | None:
        """Flush the buffer and return the summary of all batches, or None if there are none."""
        with self._lock:
            self._flush_buffer()
            return self._summary

    def _flush_buffer(self) -> None:
        """Move the buffered batches into the summary. The caller must hold the lock."""
        if self._summary and self._buffer.batches:
            self._summary = self._summary.add_batch(self._buffer.concatenate_batches())
            self._buffer = _BatchBuffer()

    def _add_batch(self, data: CalibrationData) -> None:
        """Add validated `data` to the buffer or the summary. The caller must hold the lock."""
        if self._summary is None:
            self._summary = DataSummary.from_batch(data, self._build_summary_config(data))
        elif data.n_samples * data.n_classes > _MAX_BUFFERED_BATCH_SIZE or data.sampling.freq_weights is not None:
            self._flush_buffer()
            self._summary = self._summary.add_batch(data)
        else:
            self._summary.schema.check_compatible(BatchSchema.from_data(data))
            if not self._buffer.can_add(data):
                self._flush_buffer()
            self._buffer.batches.append(data.copy_to_host())

    def _build_summary_config(self, data: CalibrationData) -> SummaryConfig:
        names = self.notions or [name for name, limit in _MAX_CLASSES_BY_NOTION.items() if data.n_classes <= limit]
        notions = [MULTI_LABEL] if data.is_multi_label else [resolve_notion(name, data) for name in names]
        needs_reservoir = any(notion.is_full_vector for notion in notions)
        reservoir_size = get_max_dense_samples(data.n_classes) if needs_reservoir else 0
        grids = select_grids(notions, data.n_classes)
        return SummaryConfig(self.seed, 0, grids, self.bins, reservoir_size, is_order_invariant=True)

    def reset(self) -> None:
        """Discard all batches, and keep the options."""
        with self._lock:
            self._summary, self._buffer = None, _BatchBuffer()

    def update(
        self,
        probs: ArrayLike,
        y: OutcomesLike,
        *,
        sample_weight: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
    ) -> Self:
        """Add a batch, and return the accumulator. Large tensors are reduced on their device.

        Args:
            probs: Predicted probabilities or logits, shape (n_samples,) or (n_samples, n_classes).
            y: The observed labels, shape (n_samples,), or other outcomes as in `calibrant.calibration_error`.
            sample_weight: Weights, shape (n_samples,). All batches must use the same scale.
            clusters: Cluster ids, shape (n_samples,), for every batch or for none. Samples with the same id are
                treated as dependent, also across batches.

        Raises:
            ValueError: The batch is invalid or incompatible with earlier ones. The accumulator is unchanged.
        """
        if sample_weight is None and clusters is None and self.ignore_label is None and self.class_axis is None:
            with self._lock:
                if self._buffer.try_add_arrays(probs, y):
                    return self
        if all(isinstance(values, Sized) and not len(values) for values in (probs, y)):
            return self
        options = RowOptions(logits=self.logits, classes=self.classes, ignore_label=self.ignore_label)
        options.update({"sample_weight": sample_weight, "clusters": clusters, "class_axis": self.class_axis})
        with set_thread_limit(self.n_jobs):
            data = validate_inputs(probs, y, options, self.notions[0] if self.notions else None, is_batch=True)
            if data.n_samples:
                with self._lock:
                    self._add_batch(data)
        return self

    def merge(self, other: Accumulator) -> Self:
        """Add the batches of `other`, which must have equal options and is not modified. Return this accumulator."""
        if not isinstance(other, Accumulator) or other is self:
            raise ValueError(f"other must be another Accumulator; got {'self' if other is self else type(other)}.")
        for name in _MERGE_OPTIONS:
            if (left := getattr(self, name)) != (right := getattr(other, name)):
                raise ValueError(f"Cannot merge: {name} is {left!r} in one and {right!r} in the other.")
        if other_summary := other._get_summary():
            with self._lock:
                self._summary = self._summary + other_summary if self._summary else other_summary
        return self

    def _get_summary_and_notion(
        self, name: NotionName | None, *, fits_model: bool = True
    ) -> tuple[DataSummary, Notion]:
        """Return the current summary and the notion called `name`, after checking that it was accumulated.

        Args:
            fits_model: False for losses, whose totals for the full vector are always available.
        """
        if (summary := self._get_summary()) is None:
            raise ValueError("The input is empty: the accumulator has no rows yet. Call update first.")
        notion = resolve_notion(name, summary, fits_model=fits_model)
        if not summary.has_notion(notion) and (fits_model or not notion.is_full_vector):
            raise ValueError(f"The {notion.name} notion was not accumulated. Include it in Accumulator(notions=...).")
        return summary, notion

    @overload
    def calibration_error(
        self, *, metric: Metric = ..., notion: NotionName = ..., confidence_level: float = ...
    ) -> CalibrationError: ...
    @overload
    def calibration_error[M: Metric](
        self, *, metric: list[M] | tuple[M, ...], notion: NotionName = ..., confidence_level: float = ...
    ) -> dict[M, CalibrationError]: ...
    def calibration_error[M: Metric](
        self,
        *,
        metric: Metric | list[M] | tuple[M, ...] = "l1",
        notion: NotionName = "full",
        confidence_level: float = 0.95,
    ) -> CalibrationError | dict[M, CalibrationError]:
        """Estimate the calibration error, with the options and result of `calibrant.calibration_error`.

        For three or more classes, the "full" notion is estimated on a uniform subsample of bounded size.
        """
        summary, resolved = self._get_summary_and_notion(notion)
        with set_thread_limit(self.n_jobs):
            return map_metrics(
                metric, lambda names: estimate_summary_errors(summary, names, resolved, confidence_level)
            )

    def ece(self, *, norm: Norm = "l1", debiased: bool = False, notion: NotionName | None = None) -> float:
        """Return the expected calibration error. It equals `calibrant.ece` of all samples with equal-width bins."""
        summary, resolved = self._get_summary_and_notion(notion)
        check_norm(norm, debiased, summary.schema.is_clustered)
        problems = summary.get_bin_statistics(resolved.require_binary("ece"))
        return fmean(compute_binned_ece(stats, norm, debiased) for stats in problems)

    def mce(self, *, notion: NotionName | None = None) -> float:
        """Return the maximum calibration error. It equals `calibrant.mce` of all samples with equal-width bins."""
        summary, resolved = self._get_summary_and_notion(notion)
        return fmean(map(compute_binned_mce, summary.get_bin_statistics(resolved.require_binary("mce"))))

    def brier_score(self, *, notion: NotionName = "full") -> float:
        """Return the Brier score. It equals `calibrant.brier_score` of all samples."""
        summary, resolved = self._get_summary_and_notion(notion, fits_model=False)
        return summary.compute_mean_loss("brier", resolved)

    def log_loss(self, *, notion: NotionName = "full") -> float:
        """Return the log loss. It equals `calibrant.log_loss` of all samples."""
        summary, resolved = self._get_summary_and_notion(notion, fits_model=False)
        return summary.compute_mean_loss("log_loss", resolved)

    @overload
    def reliability(self, *, notion: Literal["top-label"], confidence_level: float = ...) -> Reliability: ...
    @overload
    def reliability(
        self, *, notion: NotionName | None = ..., confidence_level: float = ...
    ) -> Reliability | Reliabilities: ...
    def reliability(
        self, *, notion: NotionName | None = None, confidence_level: float = 0.95
    ) -> Reliability | Reliabilities:
        """Estimate the smooth reliability curve, with the options and result of `calibrant.reliability`."""
        summary, resolved = self._get_summary_and_notion(notion)
        binary_notion, level = resolved.require_binary("reliability"), limits.check_confidence_level(confidence_level)
        with set_thread_limit(self.n_jobs):
            return compute_smooth_curves(summary, binary_notion, level)

    def calibrator(self, *, notion: NotionName = "full") -> "Calibrator":
        """Return a `Calibrator` that is fitted to the accumulated batches.

        Args:
            notion: What to calibrate. For "top-label", the calibrator's input is the probability of the predicted
                class, even if the accumulator takes logits.
        """
        from calibrant._calibration.base import Calibrator

        summary, resolved = self._get_summary_and_notion(notion)
        calibrator = Calibrator(logits=self.logits and resolved != TOP_LABEL, seed=self.seed, n_jobs=self.n_jobs)
        takes_logits = self.logits and resolved in (POSITIVE_CLASS, MULTI_LABEL)
        with set_thread_limit(self.n_jobs):
            if resolved.is_full_vector:
                return calibrator.fit_data(summary.sample)
            maps = map_binary_posteriors(summary, resolved, lambda fit: fit.to_map(takes_logits, keep_order=True))
        classes = [0, 1] if resolved == TOP_LABEL else summary.schema.class_names
        if summary.is_multi_label:
            return calibrator.set_params(notion="multi-label").set_map(PerLabelMap(tuple(maps)), classes)
        return calibrator.set_map(OneVsAllMap(self.logits, tuple(maps)) if resolved.is_per_class else maps[0], classes)

    def _build_content(self) -> Fields:
        options = {name: getattr(self, name) for name in (*_MERGE_OPTIONS, "class_axis", "n_jobs")}
        summary = self._get_summary()
        return {"options": options, "summary": summary and serialize_summary(summary)}

    def _load_content(self, content: Fields) -> None:
        if content["summary"]:
            self._summary = deserialize_summary(content["summary"], self.logits, self.bins, self.seed)

    def save(self, path: PathLike) -> None:
        """Write the state to `path` as versioned JSON. After `calibrant.load`, it accepts more batches."""
        write_document(path, "accumulator", self._build_content())

    @classmethod
    def restore(cls, content: Fields) -> Self:
        """Create an accumulator from the `content` field of a saved file. `calibrant.load` calls this."""
        accumulator = cls(**content["options"])
        accumulator._load_content(content)
        return accumulator
