"""Encoding and decoding of saved files and pickles.

A saved file is a JSON document with the keys "format", "version", "kind", "sha256" and "content". The kind is
"calibrator", "accumulator" or "monitor", and the content is that object's state. An array is stored as an object with
its dtype ("array"), its "shape", and either a list of "values" or its compressed little-endian bytes ("zlib").

A pickle holds the same versioned content and refers to classes by their public names, so later releases can load it.
"""

import base64
import dataclasses
import hashlib
import json
import math
import pkgutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, SupportsIndex

import numpy as np

import calibrant
from calibrant._storage.migrations import MIGRATIONS
from calibrant._storage.schema import Fields
from calibrant._utils import limits
from calibrant._utils.arrays import Array
from calibrant._utils.atomic import PathLike, write_text

FORMAT_VERSION = 3
_MAX_UNCOMPRESSED_SIZE = 1000  # Arrays with up to this many elements stay human-readable.
_SAVED_DTYPES = ("float32", "float64", "int64", "uint64")


def _pack_array(array: Array) -> Fields:
    header: Fields = {"array": array.dtype.name, "shape": list(array.shape)}
    if array.size <= _MAX_UNCOMPRESSED_SIZE and np.isfinite(array).all():  # JSON has no NaN or infinity.
        return header | {"values": array.ravel().tolist()}
    buffer = array.astype(array.dtype.newbyteorder("<")).tobytes()
    return header | {"zlib": base64.b64encode(zlib.compress(buffer, 1)).decode()}


def _unpack_array(packed: Fields) -> Array:
    dtype = np.dtype(packed["array"])
    if "values" in packed:
        return np.array(packed["values"], dtype).reshape(packed["shape"])
    max_length = max(_count_array_bytes(packed), 1)  # zlib treats 0 as unlimited.
    buffer = zlib.decompressobj().decompress(base64.b64decode(packed["zlib"]), max_length)
    return np.frombuffer(buffer, dtype.newbyteorder("<")).astype(dtype).reshape(packed["shape"])


def _pack_value(value: object) -> Any:
    """Recursively convert arrays and NumPy scalars to JSON-serializable values."""
    if isinstance(value, dict):
        return {key: _pack_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_pack_value(item) for item in value]
    if isinstance(value, np.ndarray):
        return _pack_array(value)
    if dataclasses.is_dataclass(value):
        raise TypeError(f"{type(value).__name__} has no saved form. Declare one with saved_as.")
    return value.item() if isinstance(value, np.generic) else value


def _unpack_value(value: object) -> Any:
    """Recursively restore the arrays in a result of `_pack_value`."""
    if isinstance(value, dict):
        return _unpack_array(value) if "array" in value else {key: _unpack_value(item) for key, item in value.items()}
    return [_unpack_value(item) for item in value] if isinstance(value, list) else value


def _count_array_bytes(value: object) -> int:
    """Return the total decompressed size of the arrays in a result of `_pack_value`, and validate their dtypes."""
    if isinstance(value, dict) and "array" in value:
        dtype = np.dtype(limits.check_choice(value["array"], "The dtype of a saved array", _SAVED_DTYPES))
        return abs(math.prod(value["shape"])) * dtype.itemsize
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(_count_array_bytes, value)) if isinstance(value, list) else 0


def _check_array_bytes(content: object) -> None:
    """Limit the total size of the arrays, which can be far larger after decompression than the file."""
    limits.check_limit(_count_array_bytes(content), limits.MAX_SAVED_ARRAY_BYTES, "bytes of arrays in a saved file")


def _compute_checksum(kind: str, content: object) -> str:
    return hashlib.sha256(json.dumps([kind, content], sort_keys=True).encode()).hexdigest()


def _check_version(version: int, source: PathLike) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{source} has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade Calibrant."
        )


def _migrate_content(version: int, kind: str, content: Fields) -> tuple[str, Fields]:
    """Convert the kind and content of a document from format `version` to the current format."""
    for source_version in range(version, FORMAT_VERSION):
        kind, content = MIGRATIONS[source_version](kind, content)
    return kind, content


@contextmanager
def wrap_decode_errors(path: PathLike) -> Iterator[None]:
    """Convert the exceptions that malformed content can cause into a ValueError that names `path`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, zlib.error) as error:
        raise ValueError(f"{path} is damaged or cannot be opened: {error!r}.") from error


def encode_document(kind: str, content: Fields) -> str:
    """Serialize `content`, which may contain NumPy arrays, to the JSON text of a saved file."""
    content = _pack_value(content)
    try:
        checksum = _compute_checksum(kind, content)
    except TypeError as error:
        raise ValueError(f"Only text, numbers and booleans can be saved as class names. {error}.") from None
    _check_array_bytes(content)
    document = {"format": "calibrant", "version": FORMAT_VERSION, "kind": kind, "sha256": checksum, "content": content}
    text = json.dumps(document, allow_nan=False) + "\n"
    limits.check_limit(len(text), limits.MAX_SAVED_BYTES, "bytes in a saved file")
    return text


def decode_document(text: str | bytes, path: PathLike) -> tuple[str, Fields]:
    """Parse and verify the `text` of a saved file, and return its kind and content in the current format.

    `path` is used only in error messages.
    """
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged or was not saved by Calibrant: it is not valid JSON ({error}).") from None
    if not isinstance(document, dict) or document.get("format") != "calibrant":
        raise ValueError(f"{path} is not a file that Calibrant saved.")
    version, kind, content = (document.get(key) for key in ("version", "kind", "content"))
    if isinstance(version, int):
        _check_version(version, path)
    is_complete = isinstance(version, int) and isinstance(kind, str) and isinstance(content, dict)
    if not is_complete or document.get("sha256") != _compute_checksum(document["kind"], content):
        raise ValueError(f"{path} is damaged or has been edited: its content does not match its checksum.")
    with wrap_decode_errors(path):
        _check_array_bytes(content)
        return _migrate_content(document["version"], document["kind"], _unpack_value(content))


def write_document(path: PathLike, kind: str, content: Fields) -> None:
    """Write `content` to `path` atomically."""
    write_text(path, encode_document(kind, content))


def is_database(path: PathLike) -> bool:
    """Return whether `path` is an SQLite file, which is the format of a saved monitor with ids."""
    with Path(path).open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def read_document(path: PathLike) -> tuple[str, Fields]:
    """Read a saved file of any format version, and return its kind and content in the current format."""
    if is_database(path):
        raise ValueError(f"{path} is an SQLite database, such as a saved monitor with ids, and not a calibrator.")
    limits.check_limit(Path(path).stat().st_size, limits.MAX_SAVED_BYTES, "bytes in a saved file")
    return decode_document(Path(path).read_bytes(), path)


def wrap_content(kind: str, content: Fields) -> Fields:
    """Attach the format version to `content`, for use as pickled state. Arrays are not converted."""
    return {"version": FORMAT_VERSION, "kind": kind, "content": content}


def unwrap_content(document: Fields) -> Fields:
    """Invert `wrap_content` of this or an earlier release, and return the content in the current format."""
    _check_version(document["version"], "The pickle")
    return _migrate_content(document["version"], document["kind"], document["content"])[1]


def get_public_name(value: object) -> str | None:
    """Return the name under which `calibrant` exports a class or function, or None if it does not."""
    name = getattr(value, "__name__", "")
    return name if getattr(calibrant, name, None) is value else None


@dataclasses.dataclass(frozen=True)
class _PublicReference:
    """A placeholder that unpickles as `calibrant.<name>`. By default, pickle records the defining private module."""

    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (f"calibrant:{self.name}",)


class PublicPickleMixin:
    """Mixin that pickles a public class by its public name. User-defined subclasses are pickled by module path."""

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]:
        name = get_public_name(type(self))
        return object.__new__, (type(self) if name is None else _PublicReference(name),), self.__getstate__()

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)

    def __copy__(self) -> Self:
        # The default `copy.copy` would pass an unresolved `_PublicReference` to `object.__new__`.
        duplicate = object.__new__(type(self))
        duplicate.__setstate__(self.__getstate__())
        return duplicate
