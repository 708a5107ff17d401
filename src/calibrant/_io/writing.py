"""Writers for the output formats. A value that a format cannot store raises `ValueError` instead of being altered."""

import csv
import datetime
import math
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from calibrant._utils import limits
from calibrant._utils.arrays import Array

MAX_SHEET_COLUMNS = 16_384
_MAX_SHEET_ROWS = 1_048_576
_MAX_SHEET_DIGITS = 15
_OUTPUT_SUFFIXES = ".csv", ".tsv", ".txt", ".parquet", ".feather", ".jsonl", ".xlsx", ".npz"
_CELL_FORMATS = {
    datetime.date: "yyyy-mm-dd",
    datetime.datetime: "yyyy-mm-dd hh:mm:ss",
    datetime.time: "hh:mm:ss",
    datetime.timedelta: "[h]:mm:ss",
}


@dataclass(frozen=True)
class CsvDialect:
    """The formatting of a delimited file, which a copy of the file reuses.

    Attributes:
        quote: Quote character, or None if values are never quoted.
        preamble: The text above the header, or None if the file has no header.
    """

    separator: str = ","
    quote: str | None = '"'
    newline: str = "\n"
    encoding: str = "utf-8"
    preamble: str | None = ""


def _check_dtypes(frame: pl.DataFrame, *unsupported: type[pl.DataType]) -> None:
    """Raise `ValueError` if a column is nested or binary, or has one of the `unsupported` dtypes."""
    for name, dtype in frame.schema.items():
        if dtype.is_nested() or isinstance(dtype, (pl.Binary, *unsupported)):
            content = "durations" if dtype == pl.Duration else "lists, objects or bytes"
            raise ValueError(f"{name!r} holds {content}, which this format cannot store. Write Parquet.")


def _write_delimited(path: Path, frames: Iterable[pl.DataFrame], header: Sequence[str], dialect: CsvDialect) -> None:
    """Write text in `dialect`, except that .tsv always uses tabs and .csv never uses tabs or spaces."""
    separator = dialect.separator
    if path.suffix.lower() == ".tsv":
        separator = "\t"
    elif path.suffix.lower() == ".csv" and separator in "\t ":
        separator = ","
    is_unquoted = dialect.quote is None and separator == dialect.separator
    style: pl._typing.CsvQuoteStyle = "never" if is_unquoted else "necessary"
    eol = dialect.newline
    with path.open("w", encoding=dialect.encoding, newline="") as file:
        for index, frame in enumerate(frames):
            _check_dtypes(frame, pl.Duration)
            if index == 0 and dialect.preamble is not None:
                file.write(dialect.preamble)
                names = [*header, *frame.columns[len(header) :]]
                csv.writer(file, delimiter=separator, lineterminator=eol).writerow(names)
            rows = frame.write_csv(include_header=False, separator=separator, line_terminator=eol, quote_style=style)
            file.write(rows)


def write_parquet(path: Path, frames: Iterable[pl.DataFrame], metadata: dict[str, str] | None = None) -> None:
    """Write one Parquet file. The frames are staged on disk, so that their dtypes are unified in bounded memory."""
    with TemporaryDirectory(dir=path.parent, prefix=".") as temp_directory:
        scans = []
        for index, frame in enumerate(frames):
            temp_path = Path(temp_directory, f"{index}.parquet")
            frame.write_parquet(temp_path, compression="lz4")
            scans.append(pl.scan_parquet(temp_path, glob=False))
        pl.concat(scans, how="vertical_relaxed").sink_parquet(path, metadata=metadata)


def _is_json_serializable(column: pl.Series) -> bool:
    if column.dtype == pl.Struct:
        return all(map(_is_json_serializable, column.struct.unnest()))
    if column.dtype.is_nested():
        return _is_json_serializable(column.explode())
    return column.dtype != pl.Binary and not (column.dtype.is_float() and column.is_infinite().any())


def _write_json_lines(path: Path, frames: Iterable[pl.DataFrame]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for frame in frames:
            if invalid := [column.name for column in frame if not _is_json_serializable(column)]:
                raise ValueError(f"{invalid[0]!r} holds bytes or infinities, which JSON cannot store. Write Parquet.")
            file.write(frame.write_ndjson())


def _convert_for_sheet(cell: object) -> object:
    """Convert to text what a worksheet would alter: long numbers, dates up to 1900, zoned times, NaN and infinities."""
    if isinstance(cell, int | Decimal) and len(Decimal(cell).as_tuple().digits) > _MAX_SHEET_DIGITS:
        return str(cell)
    if isinstance(cell, datetime.date) and (cell.year <= 1900 or getattr(cell, "tzinfo", None)):
        return cell.isoformat()
    return str(cell) if isinstance(cell, float) and not math.isfinite(cell) else cell


def _write_workbook(path: Path, frame: pl.DataFrame, header: Sequence[str]) -> None:
    """Write a new workbook with one sheet. Strings are never converted to formulas or numbers."""
    import xlsxwriter

    _check_dtypes(frame)
    limits.check_limit(len(frame) + 1, _MAX_SHEET_ROWS, "rows in a worksheet", "Write CSV or Parquet.")
    names = [*header, *frame.columns[len(header) :]]
    with xlsxwriter.Workbook(path) as workbook:
        formats = {cls: workbook.add_format({"num_format": code}) for cls, code in _CELL_FORMATS.items()}
        sheet = workbook.add_worksheet()
        for row_index, row in enumerate([names, *frame.rows()]):
            for column_index, cell in enumerate(map(_convert_for_sheet, row)):
                write_cell = sheet.write_string if isinstance(cell, str) else sheet.write
                # XlsxWriter reports a truncated string or an out-of-range cell with a nonzero status.
                if cell not in (None, "") and write_cell(row_index, column_index, cell, formats.get(type(cell))):
                    raise ValueError(f"Row {row_index + 1:,} is too long for a worksheet. Write CSV or Parquet.")


def convert_to_arrays(frame: pl.DataFrame) -> dict[str, Array]:
    """Convert each column to an array that can be saved without pickling."""
    arrays = {}
    for column in frame:
        is_ragged = column.dtype == pl.List and column.list.len().n_unique() != 1
        if is_ragged or column.dtype in (pl.Struct, pl.Binary) or (column.has_nulls() and not column.dtype.is_float()):
            content = "empty cells, objects or uneven lists"
            raise ValueError(f"{column.name!r} holds {content}, which NumPy cannot store. Write Parquet.")
        array = np.array(column.to_list()) if column.dtype == pl.List else column.to_numpy()
        arrays[column.name] = array.astype(str) if array.dtype == object else array
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write an NPZ archive. Unlike `np.savez`, this accepts an array named "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_frames(path: Path, frames: Iterable[pl.DataFrame], header: Sequence[str], dialect: CsvDialect) -> None:
    """Write consecutive batches of a table in the format that the suffix of `path` selects.

    Args:
        header: Original names of the leading columns, for the formats that allow empty or duplicate names.
        dialect: Formatting of delimited text.
    """
    match limits.check_choice(path.suffix.lower(), "The output's extension", _OUTPUT_SUFFIXES):
        case ".parquet":
            write_parquet(path, frames)
        case ".jsonl":
            _write_json_lines(path, frames)
        case ".feather":
            pl.concat(frames, how="vertical_relaxed").write_ipc(path)
        case ".npz":
            write_npz(path, convert_to_arrays(pl.concat(frames, how="vertical_relaxed")))
        case ".xlsx":
            _write_workbook(path, pl.concat(frames, how="vertical_relaxed"), header)
        case _:
            _write_delimited(path, frames, header, dialect)
