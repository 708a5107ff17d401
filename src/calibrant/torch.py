"""`CalibrationMetric`, a torchmetrics metric for Calibrant's measures. It requires the `torch` extra."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np

import calibrant
from calibrant._data import CalibrationData, RowOptions, validate_inputs
from calibrant._data.notions import NOTION_NAMES, NotionName
from calibrant._utils import limits
from calibrant._utils.arrays import Array, to_host
from calibrant._utils.limits import import_optional

if TYPE_CHECKING:
    import torch
    from torchmetrics import Metric

    from calibrant._inference.result import CalibrationError
else:
    torch, Metric = import_optional("torch", "torch"), import_optional("torchmetrics", "torch").Metric

__all__ = ["CalibrationMetric"]

Measure = Literal["calibration_error", "ece", "mce", "smooth_ece", "brier_score", "log_loss"]

_DTYPES_BY_PRECISION_BITS = {8: torch.bfloat16, 11: torch.float16, 24: torch.float32}


def _decode_state(state: torch.Tensor | list[torch.Tensor], dtype: type[np.generic]) -> Array:
    """Reinterpret the bytes of `state` as a flat host array. After synchronization, a list state is one tensor."""
    batches = state if isinstance(state, list) else [state]
    return np.concatenate([np.empty(0, np.int32), *map(to_host, batches)]).view(dtype)


def _decode_scores(score_bytes: Array, layouts: Array) -> torch.Tensor:
    """Return all scores as a flat tensor, in the input's dtype if that is lossless, since bin edges depend on it.

    Args:
        layouts: The score count, item size and precision bits of each batch, shape (n_batches, 3).
    """
    score_counts, item_sizes, precision_bits = layouts.T
    batches = np.split(score_bytes, np.cumsum(score_counts * item_sizes)[:-1])
    arrays = [batch.view(f"f{item_size}") for batch, item_size in zip(batches, item_sizes, strict=True)]
    scores = torch.from_numpy(np.concatenate(arrays))
    narrowed = scores.to(_DTYPES_BY_PRECISION_BITS.get(int(precision_bits.max()), scores.dtype))
    return narrowed if torch.equal(narrowed.to(scores.dtype), scores) else scores


class CalibrationMetric(Metric):
    """A calibration measure of all samples since `reset`, over all ranks, as a scalar tensor.

    For the "top-label" notion, the state has three numbers per sample. Other notions store every score.

    Args:
        measure: The name of the Calibrant function to compute. For "calibration_error", the value is the `estimate`.
        bins: The number of bins, only for "ece" and "mce".
        notion: The notion of calibration. The default is "top-label" for "ece", "mce" and "smooth_ece" with three or
            more classes, and otherwise "full".
        logits: Whether the scores are logits.
        class_axis: The class axis of the scores, if it is not 1.
        ignore_label: Samples with this label are skipped.
        kwargs: Options of `torchmetrics.Metric`.
    """

    stored_logits: torch.Tensor
    is_differentiable = higher_is_better = full_state_update = False
    plot_lower_bound = 0.0

    def __init__(
        self,
        measure: Measure = "calibration_error",
        *,
        bins: int | None = None,
        notion: NotionName | None = None,
        logits: bool = False,
        class_axis: int | None = None,
        ignore_label: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.measure = limits.check_choice(measure, "measure", get_args(Measure))
        if bins is not None and measure not in ("ece", "mce"):
            raise ValueError(f'bins requires measure "ece" or "mce"; got bins={bins!r} and measure={measure!r}.')
        self.bins = bins
        self.notion = notion and limits.check_choice(notion, "notion", NOTION_NAMES)
        self.options = RowOptions(logits=logits, class_axis=class_axis, ignore_label=ignore_label)
        # These states store raw bytes as flat int32 tensors, which a cast of the enclosing module leaves unchanged.
        for name in ("scores", "labels", "weights", "layouts"):
            self.add_state(name, [], dist_reduce_fx="cat")
        # This can differ from `logits`, because top-label confidences are stored as probabilities.
        self.add_state("stored_logits", torch.tensor(0), dist_reduce_fx="max")
        # A MetricCollection shares the states of metrics whose states are equal after one batch. Storing the options
        # as a state prevents that for metrics that would process a later batch differently.
        notion_code = NOTION_NAMES.index(notion) + 1 if notion else 0
        settings = [notion_code, ignore_label is not None, ignore_label or 0, self._is_top_label(n_classes=3)]
        self.add_state("settings", torch.tensor(settings, dtype=torch.int64), dist_reduce_fx="max")

    def _is_top_label(self, n_classes: int) -> bool:
        if self.notion:
            return self.notion == "top-label"
        return n_classes > 2 and self.measure in ("ece", "mce", "smooth_ece")

    def _validate_batch(
        self, preds: torch.Tensor, target: torch.Tensor, sample_weight: torch.Tensor | None
    ) -> CalibrationData | None:
        if not len(preds):
            return None
        options = self.options | {"sample_weight": sample_weight}
        return validate_inputs(preds, target, options, self.notion, is_batch=True, purpose="fit")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the state. A rank without samples sends an empty tensor of this dtype."""
        return torch.int32

    def set_dtype(self, dst_type: str | torch.dtype) -> Self:
        """Do nothing: the state keeps the precision of the input."""
        return self

    @torch.compiler.disable
    def forward(self, preds: torch.Tensor, target: torch.Tensor, sample_weight: torch.Tensor | None = None) -> Any:
        """Add a batch as `update` does, and return the measure of that batch alone."""
        # torchmetrics resets the state before it calls `update`, so an exception there would lose earlier batches.
        self._validate_batch(preds, target, sample_weight)
        return super().forward(preds, target, sample_weight)

    @torch.compiler.disable
    def update(self, preds: torch.Tensor, target: torch.Tensor, sample_weight: torch.Tensor | None = None) -> None:
        """Add a batch.

        Args:
            preds: Probabilities or logits, shape (n_samples,) or (n_samples, n_classes, ...).
            target: Labels, in the shape of `preds` without the class axis, or in its full shape for "multi-label".
            sample_weight: A weight for each sample.
        """
        if (data := self._validate_batch(preds, target, sample_weight)) is None or not data.n_samples:
            return
        if self._is_top_label(data.n_classes):
            data = data.top_label
        labels = data.labels if data.label_mask is None else np.where(data.label_mask, data.labels, np.int32(-1))
        scores = torch.as_tensor(data.scores)
        layout = np.array([scores.numel(), scores.itemsize, data.precision_bits], np.int64)
        self.scores.append(self._encode_state(scores))
        self.labels.append(self._encode_state(labels.astype(np.int32)))
        self.weights.append(self._encode_state(data.sampling.weights_or_ones.astype(np.float64)))
        self.layouts.append(self._encode_state(layout))
        self.stored_logits = torch.maximum(self.stored_logits, torch.tensor(int(data.logits), device=self.device))

    def _encode_state(self, values: Any) -> torch.Tensor:
        """Copy the bytes of `values` to a flat int32 tensor on the metric's device."""
        flat = torch.as_tensor(values).detach().clone(memory_format=torch.contiguous_format).reshape(-1)
        return flat.view(torch.int32).to(self.device)

    def _compute_measure(self, measure: str) -> Any:
        """Call the function named `measure` on the stored samples, or return None if there are none."""
        weights, labels = _decode_state(self.weights, np.float64), _decode_state(self.labels, np.int32)
        n_samples = len(weights)
        if not n_samples:
            return None
        layouts = _decode_state(self.layouts, np.int64).reshape(-1, 3)
        scores = _decode_scores(_decode_state(self.scores, np.uint8), layouts).reshape(n_samples, -1)
        if labels.size > n_samples:  # multi-label
            labels = labels.reshape(n_samples, -1)
        options: dict[str, Any] = {"logits": bool(self.stored_logits), "ignore_label": -1}
        options["sample_weight"] = None if (weights == 1).all() else weights
        if self.notion not in (None, "top-label"):
            options["notion"] = self.notion
        if self.bins is not None and measure == self.measure:
            options["bins"] = self.bins
        return getattr(calibrant, measure)(scores, labels, **options)

    @torch.compiler.disable
    def compute(self) -> torch.Tensor:
        """Return the measure in float32, or in float64 if that is torch's default dtype; NaN without samples."""
        result = self._compute_measure(self.measure)
        value = float("nan") if result is None else getattr(result, "estimate", result)
        dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
        return torch.tensor(value, dtype=dtype, device=self.device)

    def result(self) -> "CalibrationError":
        """Return the full result of `calibration_error`, with its interval and test. Call this on every rank."""
        with self.sync_context(should_sync=self.sync_on_compute):
            result = self._compute_measure("calibration_error")
        if result is None:
            raise ValueError("The input is empty: the metric has no rows yet.")
        return result

    def plot(self, val: torch.Tensor | Sequence[torch.Tensor] | None = None, ax: Any = None) -> Any:
        """Plot one or several results of `compute`, and return the figure and the axes.

        Args:
            val: The results to plot. The default is the current value.
            ax: The Matplotlib axes to draw on. The default is a new figure.
        """
        return self._plot(val, ax)
