"""Array type aliases, conversion to NumPy, and operations that work on NumPy arrays and torch tensors alike.

"Host" means NumPy's memory and "device" means an accelerator. Large inputs are processed in blocks, which are slices
along the first axis.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, Protocol

import numpy as np
from array_api_compat import array_namespace, is_torch_array

from calibrant._utils.threads import BLOCK_SIZE, map_blocks

TINY = 1e-300  # Guards against division by zero and log(0).

_DEVICE_BLOCK_SIZE = 1 << 25  # Values per block on a device, where launch overhead matters more than cache size.
_PRECISION_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}
_MAX_TRANSPOSED_COLUMNS = 32


class SupportsArray(Protocol):
    """An object that NumPy can convert, such as a pandas or Polars series or frame, or a torch tensor."""

    def __array__(self) -> object: ...


type ArrayLike = Sequence[object] | SupportsArray
type Label = Hashable  # The caller's name for a class, a group or a model.
type Array = np.ndarray[Any, np.dtype[Any]]
type Tensor = Array  # May also be a torch tensor on a device, so use `get_namespace` instead of `np`.
type Index = Array | slice


def get_namespace(values: Tensor) -> ModuleType:
    """Return the array API namespace of `values`."""
    return np if isinstance(values, np.ndarray | np.generic) else array_namespace(values)


def is_on_device(values: Tensor) -> bool:
    """Return whether `values` is on an accelerator with float64 support, which excludes Apple's MPS."""
    return getattr(values.device, "type", values.device) not in ("cpu", "mps")


def to_device_of(values: Array, reference: Tensor) -> Tensor:
    """Return `values` on the same device as `reference`."""
    xp = get_namespace(reference)
    return values if xp is np else xp.asarray(values.copy(), device=reference.device)


def as_dtype(values: Tensor, dtype: str) -> Tensor:
    """Cast `values` to `dtype` on its device, copying only if necessary."""
    if isinstance(values, np.ndarray):
        return values.astype(dtype, copy=False)
    xp = get_namespace(values)
    return xp.astype(values, getattr(xp, dtype), copy=False)


@cache
def _get_dtype_bits(dtype: Hashable) -> int:
    return _PRECISION_BITS.get(str(dtype).removeprefix("torch."), 53)


def get_precision_bits(values: Tensor) -> int:
    """Return the number of significand bits of the dtype of `values`; 53 for float64 and non-float dtypes."""
    return _get_dtype_bits(values.dtype)


def round_to_bits(values: Array, bits: int) -> Array:
    """Round `values` to a significand of `bits` bits."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(np.ldexp(mantissa, bits)), exponent - bits)


def to_host(values: object, name: str = "input") -> Array:
    """Convert a list, array, series, frame or tensor to a NumPy array, which may share memory with `values`.

    A column of equal-length lists becomes a 2-D array. `name` is the parameter name for error messages.
    """
    if type(values) is np.ndarray and values.dtype != object:
        return values
    if is_torch_array(values):
        is_bfloat16 = get_precision_bits(values) == 8  # NumPy has no such dtype.
        return (values.float() if is_bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(f"{name} has masked values. Drop those rows first.")
    if isinstance(values, list | tuple) and values and is_torch_array(values[0]):
        values = [to_host(item) for item in values]
    try:
        array = np.asarray(values)
        if array.dtype == object and array.ndim == 1 and len(array) and np.ndim(array[0]) == 1:
            return np.stack(list(array))
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Give every row the same classes.") from error
    return array


def count_columns(values: Tensor) -> int:
    """Return the size of axis 1, or 1 for a 1-D array."""
    return values.shape[1] if values.ndim > 1 else 1


def bincount(indices: Tensor, weights: Tensor | None, n_bins: int) -> Array:
    """Sum `weights` (1 if None) by index on their device, and return a float64 host array of shape (n_bins,)."""
    indices = indices.reshape(-1)
    if weights is None:
        return to_host(get_namespace(indices).bincount(indices, minlength=n_bins)).astype(float)
    weights = as_dtype(weights, "float64").reshape(-1)
    if is_torch_array(weights):  # A weighted torch.bincount raises on CUDA in deterministic mode.
        return to_host(weights.new_zeros(n_bins).index_add_(0, indices, weights))
    return np.bincount(indices, weights, n_bins)


def get_block_size(scores: Tensor, n_host_values: int = BLOCK_SIZE) -> int:
    """Return the number of samples per block of `scores`, so that a host block has about `n_host_values` values."""
    n_values = n_host_values if isinstance(scores, np.ndarray) else _DEVICE_BLOCK_SIZE
    return max(1, n_values // count_columns(scores))


def stack_blocks(function: Callable[[slice], Array], n_samples: int, block_size: int) -> Array:
    """Call `function` on each block in parallel, and write the results into one array of length `n_samples`."""
    first_result = function(slice(0, min(n_samples, block_size)))
    if n_samples <= block_size:
        return first_result
    output = np.empty((n_samples, *first_result.shape[1:]), first_result.dtype)

    def fill_block(block: slice) -> None:
        output[block] = function(block) if block.start else first_result

    map_blocks(fill_block, n_samples, block_size)
    return output


def gather_blocks(function: Callable[[slice], Tensor], scores: Tensor) -> Array:
    """Call `function` on each block of `scores`, and concatenate the results on the host."""
    return stack_blocks(lambda block: to_host(function(block)), len(scores), get_block_size(scores, 4 * BLOCK_SIZE))


def sum_rows(values: Tensor) -> Tensor:
    """Return `values.sum(axis=1)`. For few columns, `einsum` is several times faster than NumPy's `sum`."""
    return np.einsum("ij->i", values) if isinstance(values, np.ndarray) else values.sum(1)


def compute_row_max(values: Tensor) -> Tensor:
    """Return `values.max(axis=1)`. For few columns, NumPy is several times faster on the transpose."""
    if isinstance(values, np.ndarray) and values.shape[1] <= _MAX_TRANSPOSED_COLUMNS:
        return np.ascontiguousarray(values.T).max(axis=0)
    return get_namespace(values).max(values, axis=1)


def to_two_columns(probs: Array) -> Array:
    """Expand positive-class probabilities of shape (n_samples,) to (n_samples, 2). 2-D input is returned as is."""
    return np.stack([1 - probs, probs], axis=1) if probs.ndim == 1 else probs


def encode_one_hot(labels: Array, n_classes: int) -> Array:
    """Return uint8 indicators of `labels`, shape (n_samples, n_classes)."""
    return (labels[:, None] == np.arange(n_classes)).view(np.uint8)


def take_at_labels(values: Tensor, labels: Array) -> Tensor:
    """Return `values[i, labels[i]]` for each sample i, on the device of `values`."""
    sample_indices = to_device_of(np.arange(len(labels)), values)
    return values[sample_indices, to_device_of(labels.astype(np.int64, copy=False), values)]


def concatenate_optional(
    arrays: Sequence[Array | None], get_default: Callable[[int], Array] | None = None
) -> Array | None:
    """Concatenate `arrays`, or return None if all are None. A None becomes `get_default(index)`, or is skipped."""
    present = [array for array in arrays if array is not None]
    if present and get_default:
        present = [get_default(index) if array is None else array for index, array in enumerate(arrays)]
    return np.concatenate(present) if present else None


def split_by_code(codes: Array) -> dict[int, Array]:
    """Map each non-negative integer in `codes`, in increasing order, to the sorted indices at which it occurs."""
    counts = np.bincount(codes)
    # A stable sort of a narrow integer dtype is a radix sort.
    order = np.argsort(codes.astype(np.min_scalar_type(len(counts))), kind="stable")
    return {code: indices for code, indices in enumerate(np.split(order, np.cumsum(counts)[:-1])) if len(indices)}
