"""Export of a calibrator to a PyTorch module.

The traced formula becomes a `torch.fx` graph whose inputs are all tensors, so `torch.compile` captures it without a
graph break.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import fx

from calibrant._data.features import FeaturesLike, align_features
from calibrant._export.spec import ExportSpec
from calibrant._maps.features import MAX_LEAVES, FeatureBinning, Forest, encode_feature
from calibrant._maps.primitives import make_trace_node, translate_graph

# The traced operations that have a torch function with the same name and meaning.
_TORCH_FUNCTION_NAMES = "add subtract multiply divide negative absolute log exp maximum minimum matmul sigmoid"
_FOREST_BLOCK_SIZE = 1 << 24  # samples times trees in one block of `_sum_trees_torch`


@lru_cache(maxsize=32)
def _get_graph_cache(code: str) -> dict[str, fx.GraphModule]:
    """Return the cache entry for graphs with the source `code`.

    `torch.compile` guards on the class of a graph module, so equal graphs must be one object to be compiled once.
    """
    return {}


def _sum_trees_torch(
    codes: list[torch.Tensor], tables: list[torch.Tensor], leaf_values: torch.Tensor, leaf_offsets: torch.Tensor
) -> torch.Tensor:
    """Evaluate `sum_trees` on tensors. `tables` has the `Forest.leaf_masks` for each entry of `codes`."""

    def sum_block(*block_codes: torch.Tensor) -> torch.Tensor:
        masks = torch.full((1, len(leaf_offsets)), 2**MAX_LEAVES - 1, device=leaf_offsets.device)
        for feature_codes, table in zip(block_codes, tables, strict=True):
            masks = masks & table[feature_codes]
        trailing_zeros = (masks & -masks).double().log2().round().long()
        return leaf_values[leaf_offsets + trailing_zeros].sum(1)

    if torch.compiler.is_compiling() or not codes:  # the compiler fuses the intermediate tensors
        return sum_block(*codes)
    blocks = (feature_codes.split(max(1, _FOREST_BLOCK_SIZE // len(leaf_offsets))) for feature_codes in codes)
    return torch.cat([sum_block(*block) for block in zip(*blocks, strict=True)])


class _FxGraphBuilder:
    """Records operations on `fx.Proxy` values. Constants are graph inputs, so casting a module cannot round them."""

    def __init__(self) -> None:
        self.tracer = fx.proxy.GraphAppendingTracer(fx.Graph())
        self.constants: list[torch.Tensor] = []
        self.constants_input, self.scores_input, self.features_input = (
            fx.Proxy(self.tracer.graph.placeholder(name), self.tracer) for name in ("constants", "scores", "features")
        )

    def get_operations(self) -> dict[str, Callable[..., Any]]:
        """Return the translation of each traced operation, by name."""
        return {name: partial(self.apply, getattr(torch, name)) for name in _TORCH_FUNCTION_NAMES.split()} | {
            "scores": lambda: self.scores_input,
            "feature": lambda index: self.features_input[index],
            "sqrt": lambda x: x.clamp(min=1e-300).sqrt(),  # the infinite derivative at 0 would give NaN gradients
            "greater": lambda x, y: self.apply(torch.greater, x, y).double(),
            "greater_equal": lambda x, y: self.apply(torch.greater_equal, x, y).double(),
            "max": lambda x, axis, keepdims=False: x.amax(axis, keepdims),
            "mean": lambda x, axis: x.mean(axis),
            "sum": lambda x, axis, keepdims=False: x.sum(axis, keepdims),
            "einsum": lambda equation, *operands: torch.einsum(equation, *map(self.as_tensor, operands)),
            "transpose": lambda x: x.t(),
            "expand_dims": lambda x, axis: x.unsqueeze(axis),
            "squeeze": lambda x, axis: x.squeeze(axis),
            "stack": lambda tensors, axis: torch.stack(tensors, dim=axis),
            "take": lambda x, indices, axis: x.index_select(axis, self.as_tensor(indices, torch.int64)),
            "get_column": lambda x, index: x[:, index],
            "softmax": lambda x: x.softmax(dim=1),
            "find_bins": self.find_bins,
            "lookup": lambda codes, table: self.as_tensor(table)[codes],
            "interpolate": self.interpolate,
            "encode_feature": self.encode_feature,
            "sum_trees": self.sum_trees,
        }

    def as_tensor(self, value: Any, dtype: torch.dtype = torch.float64) -> Any:
        """Return a proxy for `value`, which is added to the constants unless it already is a proxy."""
        if isinstance(value, fx.Proxy):
            return value
        self.constants.append(torch.tensor(value, dtype=dtype, device="cpu"))
        return self.constants_input[len(self.constants) - 1]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        return function(*map(self.as_tensor, operands))

    def find_bins(self, x: Any, edges: Any) -> Any:
        return torch.bucketize(x.contiguous(), self.as_tensor(edges), right=True)

    def interpolate(self, x: Any, knots: Any, values: Any) -> Any:
        slopes = np.append(np.diff(values) / np.diff(knots), 0)
        x = self.apply(torch.clamp, x, knots[0], knots[-1])
        segment = self.find_bins(x, knots[1:])
        x_start, y_start, slope = (self.as_tensor(table)[segment] for table in (knots, values, slopes))
        return y_start + (x - x_start) * slope

    def encode_feature(self, x: Any, binning: FeatureBinning) -> Any:
        if not binning.is_ordered:  # `CalibratorModule` encodes text on the host
            return x
        is_present = x.isfinite()
        for marker in binning.missing_values:
            is_present = is_present & (x != self.as_tensor(marker))
        return torch.where(is_present, self.find_bins(x, binning.edges) + 1, binning.missing_code)

    def sum_trees(self, first_codes: Any, remaining_codes: list[Any], forest: Forest) -> Any:
        if not len(forest.n_leaves):
            return self.as_tensor(0.0)
        codes = [first_codes, *remaining_codes]
        used_codes = [codes[feature] for feature in forest.leaf_masks]
        tables = [self.as_tensor(table.astype(np.int64), torch.int64) for table in forest.leaf_masks.values()]
        values, offsets = self.as_tensor(forest.leaf_values), self.as_tensor(forest.leaf_offsets, torch.int64)
        return self.tracer.create_proxy("call_function", _sum_trees_torch, (used_codes, tables, values, offsets), {})


class TensorFormula(torch.nn.Module):
    """The graph of `spec.predict_proba` for scores with `width` columns, and its constants."""

    def __init__(self, spec: ExportSpec, width: int) -> None:
        super().__init__()
        builder = _FxGraphBuilder()
        features = [make_trace_node("feature", index) for index in range(len(spec.binnings))]
        probs = spec.predict_proba(make_trace_node("scores"), width, features)
        builder.tracer.graph.output(translate_graph(probs, builder.get_operations(), "torch").node)
        graph = fx.GraphModule(torch.nn.Module(), builder.tracer.graph)
        self.graph = _get_graph_cache(graph.code).setdefault("graph", graph)
        self.constants = builder.constants

    def _apply(self, function: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> TensorFormula:
        """Move the constants with the module, but keep their dtype. `Module.to` calls this."""
        device = function(torch.empty(0, device=self.constants[0].device)).device
        if device.type not in ("mps", "meta"):  # MPS has no float64, and a meta tensor has no values
            self.constants = [constant.to(device) for constant in self.constants]
        return self

    def forward(self, scores: torch.Tensor, features: list[torch.Tensor]) -> torch.Tensor:
        """Map float64 scores, shape (n_samples, width), to probabilities, shape (n_samples, n_classes).

        Args:
            features: For each feature, float64 values or, for text, int64 codes, shape (n_samples,).
        """
        return self.graph.forward([constant.to(scores.device) for constant in self.constants], scores, features)


class CalibratorModule(torch.nn.Module):
    """A calibrator as a module without parameters. It computes in float64 even if the enclosing model is cast.

    Args:
        spec: The calibrator's formula.
        class_axis: The class axis of scores and probabilities; None for the last.
        calibrator: The object that is pickled instead of this module. Its `to_torch` rebuilds the module.
    """

    def __init__(self, spec: ExportSpec, class_axis: int | None, calibrator: object) -> None:
        super().__init__()
        self.calibrator, self.class_axis = calibrator, class_axis
        self.n_classes, self.binnings = len(spec.classes), spec.binnings
        widths = (1, 2) if spec.is_binary else (self.n_classes,)
        self.formulas = torch.nn.ModuleDict({str(width): TensorFormula(spec, width) for width in widths})

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = operator.methodcaller("to_torch", class_axis=self.class_axis)
        return rebuild, (self.calibrator,), {"training": self.training}

    def __repr__(self) -> str:
        return f"CalibratorModule({self.calibrator!r})"

    def forward(self, scores: torch.Tensor, features: FeaturesLike | Mapping[str, Any] | None = None) -> torch.Tensor:
        """Return calibrated probabilities with the dtype and device of `scores`, and the classes on `class_axis`.

        Args:
            scores: Shape (n_samples,) for binary scores, or any shape with the classes on `class_axis`.
            features: One value per sample for each feature, if the calibrator was fitted with features.
        """
        if self.class_axis is None and scores.ndim > 2 and scores.shape[1] == scores.shape[-1] > 1:
            raise ValueError(
                f"In scores of shape {tuple(scores.shape)}, the classes could be on axis 1 or on the last. "
                "Call to_torch(class_axis=1), or to_torch(class_axis=-1)."
            )
        if self.class_axis is None or scores.ndim < 2:
            return self._calibrate_last_axis(scores, features)
        return self._calibrate_last_axis(scores.movedim(self.class_axis, -1), features).movedim(-1, self.class_axis)

    def _read_features(self, features: Any, sample_shape: tuple[int, ...]) -> list[torch.Tensor]:
        """Return one flat tensor per feature. Only a dict of numeric tensors avoids a copy to the host."""
        valid_shapes, tensors = (sample_shape, (math.prod(sample_shape),)), []
        for binning in self.binnings:
            column = features.get(binning.name) if isinstance(features, dict) else None
            is_numeric = binning.kind in ("number", "flag")
            if not (is_numeric and isinstance(column, torch.Tensor) and column.shape in valid_shapes):
                return self._read_host_features(features, sample_shape)
            tensors.append(column.reshape(-1))
        return tensors

    @torch.compiler.disable(reason="Calibrant compiles features only from a dict of numeric tensors.")
    def _read_host_features(self, features: Any, sample_shape: tuple[int, ...]) -> list[torch.Tensor]:
        tensors = []
        for feature, binning in zip(align_features(features, self.binnings, sample_shape), self.binnings, strict=True):
            values = feature.values if binning.is_ordered else encode_feature(feature, binning).astype(np.int64)
            tensors.append(torch.tensor(values, device="cpu"))
        return tensors

    def _calibrate_last_axis(self, scores: torch.Tensor, features: object) -> torch.Tensor:
        width, sample_shape = (1, scores.shape) if scores.ndim < 2 else (scores.shape[-1], scores.shape[:-1])
        # Under torch.compile, `width` can be symbolic, so it is compared instead of converted to a string.
        key = "1" if width == 1 else str(self.n_classes)
        if key not in self.formulas or (width != 1 and width != self.n_classes):
            raise ValueError(f"The calibrator has {self.n_classes} classes, but the scores have {width} columns.")
        if (features is None) == bool(self.binnings):
            raise ValueError("features must be passed if and only if the calibrator was fitted with features.")
        device = torch.device("cpu") if scores.device.type == "mps" else scores.device  # MPS has no float64
        columns = [
            column.to(device).double() if binning.is_ordered else column.to(device)
            for column, binning in zip(self._read_features(features, tuple(sample_shape)), self.binnings, strict=True)
        ]
        probs = self.formulas[key](scores.to(device).double().reshape(-1, width), columns)
        dtype = scores.dtype if scores.is_floating_point() else torch.get_default_dtype()
        return probs.reshape(*sample_shape, self.n_classes).to(dtype).to(scores.device)
