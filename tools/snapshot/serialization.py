"""Convert results, plots and files to JSON values, using only public attributes."""

import base64
import dataclasses
import datetime
import json
import re
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import polars as pl

import calibrant as cb

NOTICE_KEY = "$notice"  # A change to the text in {NOTICE_KEY: text} is not a failure.
MAX_ARRAY_SIZE = 200
IMAGE_PATTERN = re.compile(r"data:image/[^\"')]+|<svg.*?</svg>", re.DOTALL)


def get_public_type_name(cls):
    """Return the name of the first class in the MRO of `cls` that is not internal to Calibrant."""
    return next(
        base.__name__
        for base in cls.__mro__
        if not base.__module__.startswith("calibrant") or base.__name__ in cb.__all__
    )


def serialize_array(array):
    """Serialize `array`. A large numeric array is reduced to a sample and order-dependent checksums."""
    values = array.ravel()
    result = {"shape": list(array.shape), "dtype": array.dtype.name if array.dtype.kind in "biuf" else "other"}
    if values.size <= MAX_ARRAY_SIZE or array.dtype.kind not in "biuf":
        return result | {"values": serialize_value(values.tolist())}
    finite = np.where(np.isfinite(values), values, 0).astype(float)
    weights = np.random.default_rng(0).random(values.size)
    return result | {
        "sample": values[np.linspace(0, values.size - 1, 40).astype(int)].tolist(),
        "nonfinite_count": int((~np.isfinite(values)).sum()),
        "positive_checksum": float(np.maximum(finite, 0) @ weights),
        "negative_checksum": float(np.minimum(finite, 0) @ weights),
    }


def serialize_attributes(value):
    """Serialize the public fields and properties of an instance of an exported class."""
    names = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    names += getattr(value, "_fields", ())
    names += [name for name in dir(type(value)) if isinstance(getattr(type(value), name, None), property)]
    return {name: serialize_value(getattr(value, name)) for name in names if not name.startswith("_")}


def serialize_value(value):
    """Convert `value` to a JSON value. Instances of classes that Calibrant does not export are opaque."""
    match value:
        case np.generic():
            return serialize_value(value.item())
        case str() if "\n" in value:
            return value.split("\n")
        case None | bool() | int() | float() | str():
            return value
        case datetime.date() | datetime.timedelta():
            return str(value)
        case np.ndarray():
            return serialize_array(value)
        case pl.DataFrame():
            columns = {column.name: serialize_array(column.to_numpy()) for column in value}
            return {"schema": [f"{name}: {dtype}" for name, dtype in value.schema.items()], "columns": columns}
        case Mapping():
            return {str(key): serialize_value(item) for key, item in value.items()}
        case _ if type(value).__module__.startswith("calibrant") and type(value).__name__ in cb.__all__:
            return {"$type": type(value).__name__} | serialize_attributes(value)
        case list() | tuple():
            return [serialize_value(item) for item in value]
        case set() | frozenset():
            return sorted(map(str, value))
        case _ if type(value).__module__.startswith("calibrant"):
            return "<internal>"
    raise TypeError(f"Cannot serialize a value of type {type(value).__name__}.")


def describe_result(result):
    """Return `result` with its `str`, `repr`, `to_dict()` and `to_frame()`, where it defines them."""
    if isinstance(result, float | np.ndarray | pl.DataFrame):
        return result
    if type(result) is dict:
        return {key: describe_result(item) for key, item in result.items()}
    description = {"attributes": result, "str": str(result), "repr": repr(result)}
    for key in ("str", "repr"):
        description[key] = re.sub(r"<[\w.<> ]+ at 0x[0-9a-f]+>", "<object>", description[key])
    return description | {name: getattr(result, name)() for name in ("to_dict", "to_frame") if hasattr(result, name)}


def describe_plot(axes):
    """Return the data and labels of every subplot in the figure of `axes`, and close the figure."""
    import matplotlib.pyplot as plt

    figure = np.ravel(axes)[0].figure
    subplots = [
        {
            "labels": [subplot.get_title(), subplot.get_title("left"), subplot.get_xlabel(), subplot.get_ylabel()],
            "scales": [subplot.get_xscale(), subplot.get_yscale()],
            "limits": [subplot.get_xlim(), subplot.get_ylim()],
            "ticks": [text.get_text() for text in subplot.get_xticklabels() + subplot.get_yticklabels()],
            "texts": [text.get_text() for text in subplot.texts],
            "legend": subplot.get_legend_handles_labels()[1],
            "lines": [line.get_xydata() for line in subplot.lines],
            "patches": [patch.get_patch_transform().transform(patch.get_path().vertices) for patch in subplot.patches],
            "collections": [
                [np.asarray(collection.get_offsets()), *(path.vertices for path in collection.get_paths())]
                for collection in subplot.collections
            ],
        }
        for parent in figure.axes
        for subplot in (parent, *parent.child_axes)
    ]
    plt.close(figure)
    return subplots


def remove_images(html):
    """Replace each embedded image in `html` with a placeholder."""
    return IMAGE_PATTERN.sub("<image>", html)


def normalize_saved_object(fields):
    """Normalize a JSON object of the saved file format: mask hashes that vary, and decode compressed arrays."""
    if "sha256" in fields:  # The checksum would turn a difference within tolerance into a failure.
        return fields | {"sha256": "<checksum>"}
    if isinstance(entries := fields.get("entries"), dict) and entries.get("shape", [])[1:] == [5]:
        # Column 3 of the counted files hashes the input's path and modification time.
        entries["values"][3::5] = ["<file identity>"] * entries["shape"][0]
    if "zlib" not in fields:
        return fields
    return fields | {"zlib": np.frombuffer(zlib.decompress(base64.b64decode(fields["zlib"])), fields["array"])}


def read_file(path):
    """Return the comparable content of the file at `path`; for an opaque binary format, only its signature."""
    path = Path(path)
    match path.suffix:
        case ".json":
            return json.loads(path.read_text(), object_hook=normalize_saved_object)
        case ".html":
            return remove_images(path.read_text())
        case ".parquet":
            return pl.read_parquet(path)
        case ".xlsx":
            return pl.read_excel(path)
        case ".db" | ".png" | ".pdf" | ".onnx" | ".lock":
            return path.read_bytes()[:4].hex()
    return path.read_bytes().decode()


def read_saved_content(instance):
    """Save `instance` to `saved.json` and return the file's content."""
    instance.save("saved.json")
    return read_file("saved.json")
