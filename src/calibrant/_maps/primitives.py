"""The `CalibrationMap` protocol, and the tracer that exports a map's NumPy code.

Calling a map on a `TraceNode` records a graph of operations, and `translate_graph` converts that graph to an export
format. An operation is a NumPy function or a function marked `@primitive` or `@composite`. Exporters look operations
up by `__name__`, so renaming one requires the same change in the tables in `_export`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, NoReturn, Protocol, cast

import numpy as np

from calibrant._data.scores import SUM_TOLERANCE
from calibrant._kernels import logistic
from calibrant._utils.arrays import TINY, Array, Tensor, stack_blocks, sum_rows, to_host
from calibrant._utils.threads import BLOCK_SIZE, set_serial_blas

MAX_FINITE_LOGIT = 1e150  # replaces an infinite logit; its square is still finite
# Both limits keep a block of multiclass scores and its temporary arrays in the CPU cache.
_BLOCK_BYTES = 1 << 19
_BLOCK_SIZE_RANGE = 32, 4096


class CalibrationMap(Protocol):
    """Maps float64 scores, shape (n_samples,) if binary or (n_samples, n_classes), to probabilities of that shape."""

    def __call__(self, scores: Array, /) -> Array: ...


def _raise_unsupported(operation: str, target: str | None = None) -> NoReturn:
    suffix = f" to {target}" if target else ""
    raise ValueError(f"This calibrator's map uses {operation}, which cannot be exported{suffix}.")


class TraceNode(np.lib.mixins.NDArrayOperatorsMixin):
    """A symbolic array: the result of an operation that was recorded instead of executed.

    Attributes:
        operation: The name of the function.
        arguments: Its positional arguments, which are nodes, lists of nodes or constants.
        options: Its keyword arguments, which are constants.
        decomposition: The same result in simpler operations, for exporters that lack `operation`.
    """

    decomposition: Array | None = None

    def __init__(self, operation: str, *arguments: object, **options: object) -> None:
        self.operation, self.arguments, self.options = operation, arguments, options

    def __array_ufunc__(self, function: np.ufunc, method: str, /, *arguments: object, **options: object) -> TraceNode:
        if isinstance(out := options.get("out"), tuple) and out[0] is arguments[0]:  # an in-place operator, as x += 1
            del options["out"]
        if method != "__call__":
            _raise_unsupported(f"{function.__name__}.{method}")
        if options:
            _raise_unsupported(f"{function.__name__} with {min(options)}=")
        return TraceNode(function.__name__, *arguments)

    def __array_function__(
        self, function: Callable[..., Array], types: object, arguments: tuple[object, ...], options: dict[str, object]
    ) -> TraceNode:
        return TraceNode(function.__name__, *arguments, **options)

    def __bool__(self) -> NoReturn:
        _raise_unsupported("a branch on the scores")

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        _raise_unsupported("the scores as an array")

    def __getitem__(self, index: object) -> NoReturn:
        _raise_unsupported("indexing")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _raise_unsupported(f"the array attribute .{name}")


def make_trace_node(operation: str, *arguments: object, **options: object) -> Array:
    """Return a `TraceNode` that type checkers accept as an array."""
    return cast(Array, TraceNode(operation, *arguments, **options))


def primitive[**P](function: Callable[P, Array], *, is_composite: bool = False) -> Callable[P, Array]:
    """Record `function` as a single operation whenever its first argument is a `TraceNode`.

    Args:
        is_composite: Whether to trace the body too, as a fallback for exporters that lack the operation.
    """

    @wraps(function)
    def trace_or_call(*arguments: P.args, **options: P.kwargs) -> Array:
        if not isinstance(arguments[0], TraceNode):
            return function(*arguments, **options)
        node = TraceNode(function.__name__, *arguments, **options)
        if is_composite:
            node.decomposition = function(*arguments, **options)
        return cast(Array, node)

    return trace_or_call


def composite[**P](function: Callable[P, Array]) -> Callable[P, Array]:
    """Mark a primitive that consists of traceable operations, so that exporters need not implement it."""
    return primitive(function, is_composite=True)


def translate_graph(root: Array, operations: Mapping[str, Callable[..., Any]], target: str) -> Any:
    """Translate each node of a traced graph once, in post-order, and return the translation of `root`.

    Args:
        operations: For each operation name, a function of the node's translated arguments.
        target: The name of the export format, for error messages.

    Raises:
        ValueError: `operations` lacks an operation, or does not accept its arguments.
    """
    translations: dict[int, object] = {}

    def translate_node(node: TraceNode) -> object:
        if node.operation not in operations:
            if node.decomposition is None:
                _raise_unsupported(node.operation, target)
            return translate_value(node.decomposition)
        function, arguments = operations[node.operation], [translate_value(value) for value in node.arguments]
        try:
            inspect.signature(function).bind(*arguments, **node.options)
        except TypeError:
            _raise_unsupported(f"{node.operation} with these arguments", target)
        return function(*arguments, **node.options)

    def translate_value(value: object) -> object:
        if isinstance(value, list):
            return [translate_value(item) for item in value]
        if not isinstance(value, TraceNode):
            return value
        if id(value) not in translations:
            translations[id(value)] = translate_node(value)
        return translations[id(value)]

    return translate_value(root)


sigmoid = primitive(logistic.sigmoid)
softmax = primitive(logistic.softmax)


def clip_to_range(x: Array, low: float, high: float) -> Array:
    """Return `np.clip(x, low, high)` in operations that every exporter supports."""
    return np.minimum(np.maximum(x, low), high)


@composite
def clip_to_unit(probs: Array) -> Array:
    return clip_to_range(probs, 0, 1)


def clip_probabilities(probs: Array) -> Array:
    """Clip `probs` to the open interval (0, 1)."""
    return clip_to_range(probs, TINY, 1 - 2.0**-53)


@composite
def compute_log_odds(probs: Array, floor: float, complement_floor: float) -> Array:
    """Return log(p / (1 - p)), with p at least `floor` and 1 - p at least `complement_floor`."""
    return np.log(np.maximum(probs, floor)) - np.log(np.maximum(1 - probs, complement_floor))


def normalize_rows(values: Array) -> Array:
    """Divide each row of `values`, shape (n_samples, n_classes), by its sum."""
    return values / np.sum(values, axis=1, keepdims=True)


@composite
def rescale_rows(probs: Array) -> Array:
    """Normalize only those rows of `probs` whose sum differs from 1 by more than `SUM_TOLERANCE`."""
    excess = np.sum(probs, axis=1, keepdims=True) - 1
    return probs / (1 + excess * (np.abs(excess) > SUM_TOLERANCE))


@primitive
def interpolate(x: Array, knots: Array, values: Array) -> Array:
    """Interpolate linearly between the `knots`, with constant extrapolation."""
    return np.interp(x, knots, values)


@primitive
def find_bins(x: Array, edges: Array) -> Array:
    """Return the number of sorted `edges` that are at most `x`."""
    return np.searchsorted(edges, x, "right")


@primitive
def lookup(codes: Array, table: Array) -> Array:
    return table.take(codes)


@composite
def lookup_bins(x: Array, edges: Array, values: Array) -> Array:
    """Return `values[i]` where edges[i] <= x < edges[i + 1]. The first and last bins are unbounded."""
    return lookup(find_bins(x, edges[1:]), values)


@primitive
def get_column(x: Array, index: int) -> Array:
    return x[:, index]


def as_dtype_of(values: Array, number: float) -> np.floating:
    """Convert `number` to the dtype of `values`, so that multiplying it by a boolean mask gives that dtype."""
    return np.float64(number) if isinstance(values, TraceNode) else values.dtype.type(number)


def apply_map(
    calibration_map: CalibrationMap, scores: Tensor, postprocess: Callable[[Array], Array] = lambda probs: probs
) -> Array:
    """Apply a map to validated `scores` in blocks, and return the result on the host.

    Args:
        calibration_map: If its attribute `keeps_single_precision` is true, float32 scores are not converted to
            float64, and the probabilities are renormalized in float64 afterward.
        postprocess: A function to apply to the probabilities of each block.
    """
    scores = to_host(scores)
    is_float32 = scores.dtype == np.float32 and getattr(calibration_map, "keeps_single_precision", False)

    def calibrate_block(block: slice) -> Array:
        if not is_float32:
            return postprocess(calibration_map(np.ascontiguousarray(scores[block], float)))
        with np.errstate(divide="ignore", over="ignore"):  # in float32, TINY is 0 and MAX_FINITE_LOGIT is infinite
            probs = calibration_map(np.ascontiguousarray(scores[block])).astype(float)
        probs /= sum_rows(probs)[:, None]
        return postprocess(probs)

    if scores.ndim == 1:
        return stack_blocks(calibrate_block, len(scores), BLOCK_SIZE)
    row_bytes = (4 if is_float32 else 8) * scores.shape[1]
    with set_serial_blas():
        return stack_blocks(calibrate_block, len(scores), int(np.clip(_BLOCK_BYTES // row_bytes, *_BLOCK_SIZE_RANGE)))
