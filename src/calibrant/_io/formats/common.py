"""Building blocks of the format readers: file access, construction of batches, and header and totals detection."""

import datetime
import json
import re
import shutil
import sys
import tempfile
import weakref
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from compression import bz2, gzip, lzma, zstd
from itertools import takewhile
from pathlib import Path
from typing import Any

import charset_normalizer
import polars as pl

from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.table import ROW_NUMBER, InputTable, ReadOptions, to_column_key, to_column_keys
from calibrant._utils import limits
from calibrant._utils.text import format_list

BATCH_VALUES = 1 << 22  # Target number of values in a batch.
CHUNK_BYTES = 1 << 22  # Size of each read, and of the prefix from which the encoding and the dialect are inferred.
HEADER_SEARCH_ROWS = 200
NUMBER_PATTERN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s*%?", re.IGNORECASE)
_TOTALS_PATTERN = re.compile(r"(grand_|sub_?)?totals?:?|sum|average|mean")


def _open_zip_member(path: Path) -> Any:
    """Open the only file in a ZIP archive as a binary stream."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(names) != 1:
            raise ValueError(f"{path} holds {len(names)} files. Unpack it, and name the directory or one of them.")
        return archive.open(names[0])


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
    ".zip": _open_zip_member,
}


def get_format_suffix(path: str | Path) -> str:
    """Return the lowercase suffix that precedes any compression suffix, such as ".csv" for "a.CSV.gz"."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in DECOMPRESSORS else name.suffix


def check_decompressed_size(n_bytes: int, archive_path: Path) -> None:
    """Raise `ValueError` if an archive that expands to `n_bytes` may be a decompression bomb."""
    max_bytes = max(limits.MAX_UNPACKED_BYTES, limits.MAX_COMPRESSION_RATIO * archive_path.stat().st_size)
    hint = "If that is as it should be, unpack it first."
    limits.check_limit(n_bytes, max_bytes, f"bytes unpacked from {archive_path.name}", hint)


class InputFile:
    """A file, a pipe, standard input ("-") or an archive, available as an uncompressed regular file.

    Attributes:
        name: Name of the input in messages.
        path: A file that can be read repeatedly. If it is a temporary copy, it is deleted with this object.
        suffix: Suffix of the format; may be empty.
    """

    def __init__(self, path: str) -> None:
        self.name = "standard input" if path == "-" else path
        self.path = Path(path)
        self.suffix = get_format_suffix(path)
        if path == "-" or not self.path.is_file():  # A pipe can be read only once.
            pipe = sys.stdin.buffer if path == "-" else self.path.open("rb")
            with pipe, self._create_temp_path().open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        elif open_archive := DECOMPRESSORS.get(self.path.suffix.lower()):
            with open_archive(self.path) as stream, self._create_temp_path().open("wb") as copy:
                self.suffix = self.suffix or get_format_suffix(str(getattr(stream, "name", "")))
                while copy.write(stream.read(CHUNK_BYTES)):
                    check_decompressed_size(copy.tell(), Path(path))

    def _create_temp_path(self) -> Path:
        """Set `self.path` to a new temporary path, and return it."""
        temp_directory = tempfile.mkdtemp(prefix="calibrant-")
        weakref.finalize(self, shutil.rmtree, temp_directory, ignore_errors=True)
        self.path = Path(temp_directory, "data")
        return self.path

    def read_prefix(self, n_bytes: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(n_bytes)

    def detect_encoding(self, options: ReadOptions) -> str:
        """Return `options.encoding` if it is set, or else the encoding that fits the start of the file."""
        if options.encoding:
            return options.encoding
        prefix = self.read_prefix(CHUNK_BYTES)
        if len(prefix) == CHUNK_BYTES:  # The prefix may end inside a multibyte character.
            prefix = prefix.rstrip(bytes(range(128, 256)))
        candidates = ["utf_8", "utf_16", options.fallback_encoding]
        match = charset_normalizer.from_bytes(prefix, cp_isolation=candidates, threshold=1).best()
        if match is None:
            hint = "If it is text, pass --encoding."
            raise ValueError(f"{self.name} is not text in UTF-8, UTF-16 or Windows-1252. {hint}")
        return {"ascii": "utf-8", "utf_8": "utf-8-sig" if match.bom else "utf-8"}.get(match.encoding, match.encoding)

    def convert_to_utf8(self, encoding: str, transform_line: Callable[[str], str] = str) -> None:
        """Point `self.path` to a UTF-8 copy with LF line endings, in which `transform_line` is applied to each line."""
        original = self.path.open(encoding=encoding)
        with original, self._create_temp_path().open("w", encoding="utf-8", newline="") as copy:
            copy.writelines(map(transform_line, original))


def add_row_numbers(frame: pl.DataFrame, start: int) -> pl.DataFrame:
    return frame.with_columns(pl.int_range(start, start + len(frame), dtype=pl.Int64).alias(ROW_NUMBER))


def build_series(name: str, values: list[Any]) -> pl.Series:
    """Build a column from Python objects. Values of incompatible types are converted to strings without rounding."""
    types = set(map(type, values)) - {type(None)}
    if types == {int, float}:
        return pl.Series(name, values, pl.Float64)
    if types == {datetime.date, datetime.datetime}:  # The workbook reader returns a midnight as a date.
        return pl.Series(name, values, pl.Datetime("us"), strict=False)
    if len(types) <= 1 and not types & {list, dict}:
        return pl.Series(name, values, strict=False)
    if types == {list} and all(type(item) in (int, float) for value in values for item in value or ()):
        return pl.Series(name, values, pl.List(pl.Float64))
    scalars = [json.dumps(value, default=str) if isinstance(value, list | dict | bool) else value for value in values]
    return pl.Series(name, [None if value is None else str(value) for value in scalars])


def _has_number(cells: Iterable[str]) -> bool:
    return any(map(NUMBER_PATTERN.fullmatch, cells))


def _is_header(row: Sequence[str], rows_below: Sequence[Sequence[str]]) -> bool:
    """Infer whether `row` holds column names, by comparing each of its cells with the values below it."""
    columns = [
        (cell.strip(), {other[index].strip() for other in rows_below if index < len(other)} - {""})
        for index, cell in enumerate(row)
        if cell.strip()
    ]
    # Numeric names must be integers. If all names are numeric, they must be 0, 1, 2, ..., as pandas writes them.
    numbers = [cell for cell, _ in columns if NUMBER_PATTERN.fullmatch(cell)]
    if not all(map(str.isdigit, numbers)):
        return False
    if len(numbers) == len(columns) and numbers != list(map(str, range(len(columns)))):
        return False
    has_text_above_numbers = any(cell not in numbers and _has_number(values) for cell, values in columns)
    recurring = {cell for cell, values in columns if cell in values}
    if has_text_above_numbers or not recurring:
        return True
    if recurring - set(numbers):
        return False
    choices = [Interpretation("it holds names", {"header": True}), Interpretation("it is data", {"header": False})]
    raise AmbiguousInputError(f"Does the first row, {format_list(row, 8)}, hold the names of the columns?", choices)


def find_header(rows: Sequence[Sequence[str]], options: ReadOptions) -> tuple[int, bool]:
    """Locate the start of the table among the first `rows` of a file, below any title lines.

    Returns:
        The index of the table's first row, and whether that row holds column names instead of data.
    """
    nonempty_cells = [[cell.strip() for cell in row if cell.strip()] for row in rows]
    width_counts = Counter(len(cells) for cells in nonempty_cells if cells)
    modal_width = max(width_counts, key=lambda width: (width_counts[width], width), default=0)
    min_width = min(2, modal_width)

    keys = options.requested_keys
    match_counts = [len(keys & to_column_keys(cells)) if len(cells) >= min_width else 0 for cells in nonempty_cells]
    if options.has_header is not False and any(match_counts):
        return match_counts.index(max(match_counts)), True

    # Otherwise, take the first row of nearly full width, unless a wider row of text follows it before any number.
    for index, cells in enumerate(nonempty_cells):
        text_rows = takewhile(lambda row: not _has_number(row), nonempty_cells[index + 1 :])
        if len(cells) >= max(modal_width - 1, min_width, 1) and all(len(row) <= len(cells) for row in text_rows):
            if options.has_header is not None:
                return index, options.has_header
            return index, _is_header(rows[index], rows[index + 1 :])
    return 0, True


def check_not_totals_row(table: InputTable, cells: Sequence[object], row_number: int) -> None:
    """Raise `ValueError` if `cells`, the last row of `table`, starts with a caption such as "Total"."""
    caption = next((cell for cell in cells if cell not in (None, "")), None)
    if not (isinstance(caption, str) and _TOTALS_PATTERN.fullmatch(to_column_key(caption))):
        return
    n_occurrences = sum(column.eq(caption).sum() for column in table.head.select(pl.col(pl.String)))
    if n_occurrences <= 1:  # A caption that recurs is the name of a group.
        location = table.format_location(row_number)
        raise ValueError(f"The last row, at {location}, is one of totals ({caption!r}). Delete it.")
