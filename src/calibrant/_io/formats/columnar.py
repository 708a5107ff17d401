"""Readers for the typed binary formats: Feather, Parquet, NPY and NPZ."""

import json
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from calibrant._io.formats.common import BATCH_VALUES, InputFile, add_row_numbers, check_decompressed_size
from calibrant._io.table import HEAD_ROWS, ROW_NUMBER, BatchIterator, ColumnBuilder, InputTable, ReadOptions
from calibrant._io.writing import convert_to_arrays, write_npz, write_parquet
from calibrant._utils.arrays import Array
from calibrant._utils.text import format_list

_MIN_BATCH_ROWS = 200


class FeatherTable(InputTable):
    """An Arrow IPC file or stream. Row numbers start at 1."""

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        self.name = source.name
        self._source = source  # Keeps a temporary copy alive.
        scan = self._scan_file()
        self.header = scan.collect_schema().names()
        self._n_rows = scan.select(pl.len()).collect().item()
        self._scan = scan.rename(dict(zip(self.header, self.columns, strict=True)))

    def _scan_file(self) -> pl.LazyFrame:
        if self._source.read_prefix(6) == b"ARROW1":
            return pl.scan_ipc(self._source.path, glob=False, hive_partitioning=False)
        with self._source.path.open("rb") as stream:
            return pl.read_ipc_stream(stream).lazy()

    def _read_slice(self, columns: Sequence[str], start: int, n_rows: int) -> pl.DataFrame:
        frame = self._scan.select(pl.selectors.by_name(columns)).slice(start, n_rows).collect()
        return add_row_numbers(frame, start + 1)

    def _compute_batch_size(self, columns: Sequence[str]) -> int:
        """Return the number of rows that hold about `BATCH_VALUES` values, counting the list items of the first row."""
        first_rows = self._read_slice(columns, 0, 1).drop(ROW_NUMBER).rows()
        n_values = sum(len(cell) if isinstance(cell, list) else 1 for row in first_rows for cell in row)
        return max(_MIN_BATCH_ROWS, BATCH_VALUES // max(1, n_values))

    @cached_property
    def head(self) -> pl.DataFrame:
        return self._read_slice(self.columns, 0, min(HEAD_ROWS, self._compute_batch_size(self.columns)))

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        batch_size = self._compute_batch_size(columns)
        for start in range(0, self._n_rows, batch_size):
            yield self._read_slice(columns, start, batch_size), min(1.0, (start + batch_size) / self._n_rows)


class ParquetTable(FeatherTable):
    """A Parquet file. A copy in the same format keeps its custom metadata."""

    def _scan_file(self) -> pl.LazyFrame:
        scan = pl.scan_parquet(self._source.path, glob=False, hive_partitioning=False)
        self._metadata = pl.read_parquet_metadata(self._source.path)
        self._metadata.pop("ARROW:schema", None)
        # pandas stores a RangeIndex in the metadata only. Expose it as a column, unless it is the default index.
        for index in json.loads(self._metadata.pop("pandas", "{}")).get("index_columns", []):
            if not isinstance(index, dict) or (index["name"], index["start"], index["step"]) == (None, 0, 1):
                continue
            name = str(index["name"] or "index")
            if name not in scan.collect_schema():
                index_values = pl.first().cast(pl.Int64) * index["step"] + index["start"]
                scan = scan.with_row_index(name).with_columns(index_values)
        return scan

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        if path.suffix.lower() == ".parquet":
            write_parquet(path, self.iter_extended_frames(build_columns), self._metadata)
        else:
            super().write_copy(path, input_columns, build_columns)


def _has_label_column(array: Array) -> bool:
    """Return whether `array` is a float matrix whose last column alone is integer-valued, and not all zero."""
    if array.ndim != 2 or not array.size or array.dtype.kind != "f":
        return False
    return bool(array[:, -1].any() and not (array[:, -1] % 1).any() and (array[:, :-1] % 1).any())


def _load_arrays(source: InputFile) -> dict[str, Array]:
    """Return the members of an NPZ file, or the fields or columns of a memory-mapped NPY file, by name."""
    try:
        content = np.load(source.path, mmap_mode="r", allow_pickle=False)
        if not isinstance(content, np.ndarray):
            with content:
                check_decompressed_size(sum(member.file_size for member in content.zip.infolist()), source.path)
                return {name: array for name, array in content.items() if isinstance(array, np.ndarray)}
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        reason = str(error).partition(". ")[0]
        raise ValueError(f"{source.name} cannot be read as NumPy arrays of numbers or text: {reason}.") from None
    if content.dtype.names:
        return {name: content[name] for name in content.dtype.names}
    if _has_label_column(content):
        return {"values": content[:, :-1], "label": content[:, -1]}
    return {"values": content}


class NumpyTable(InputTable):
    """An NPY or NPZ file. Each 1-D or 2-D array of maximal length is a column. Row numbers start at 0."""

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        self.name = source.name
        self._arrays = _load_arrays(source)
        n_rows = max((len(array) for array in self._arrays.values() if array.ndim), default=0)
        self.header = [name for name, array in self._arrays.items() if array.ndim in (1, 2) and len(array) == n_rows]
        self._skipped_names = [name for name in self._arrays if name not in self.header]
        if self._skipped_names:
            shapes = ", ".join(f"{name!r} {self._arrays[name].shape}" for name in self._skipped_names)
            self.notes = [f"Left out arrays that are not one or two axes of {n_rows:,} rows: {shapes}."]

    def _build_frame(self, columns: Sequence[str], n_rows: int | None = None) -> pl.DataFrame:
        series = []
        for name in columns:
            array = self._arrays[self.header[self.columns.index(name)]][:n_rows]
            array = array.astype(str if array.dtype.kind == "S" else array.dtype.newbyteorder("="), copy=False)
            series.append(pl.Series(name, np.ascontiguousarray(array[:, 0] if array.shape[1:] == (1,) else array)))
        return add_row_numbers(pl.DataFrame(series), 0)

    @cached_property
    def head(self) -> pl.DataFrame:
        return self._build_frame(self.columns, HEAD_ROWS)

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        yield self._build_frame(columns), 1.0

    def iter_lossless_batches(self) -> BatchIterator:
        if self._skipped_names:
            names = format_list(self._skipped_names)
            raise ValueError(f"{self.name} also holds {names}, which are not columns. Write .npz to keep them.")
        return super().iter_lossless_batches()

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        """Write a copy. NPZ output keeps every array unchanged, including those that are not columns."""
        if path.suffix.lower() != ".npz":
            return super().write_copy(path, input_columns, build_columns)
        new_arrays = convert_to_arrays(build_columns(self._build_frame(input_columns), 1.0))
        if conflicts := new_arrays.keys() & self._arrays.keys():
            raise ValueError(f"{self.name} already has an array {min(conflicts)!r}. Choose another with --name.")
        return write_npz(path, self._arrays | new_arrays)
