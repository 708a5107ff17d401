"""The format-independent interface of an input table: named columns that are read in batches."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from unicodedata import normalize

import polars as pl

from calibrant._io.values import convert_to_lists, is_list_column
from calibrant._io.writing import CsvDialect, write_frames
from calibrant._utils.text import format_list

ROW_NUMBER = "__row__"  # Extra column of every batch. `InputTable.format_location` converts its values to text.
HEAD_ROWS = 10_000

type BatchIterator = Iterator[tuple[pl.DataFrame, float]]  # Each batch, with the fraction of the input read so far.
type ColumnBuilder = Callable[[pl.DataFrame, float], pl.DataFrame]  # Computes new columns from such a pair.


def to_column_key(name: str) -> str:
    """Normalize a column name for comparison: ignore case, Unicode form, word separators and a leading "#"."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "_", normalize("NFC", name).casefold()).strip('_"').removeprefix("#_")


def to_column_keys(names: Iterable[str]) -> set[str]:
    return set(map(to_column_key, names))


def find_empty_rows(batch: pl.DataFrame) -> pl.Series:
    """Return a mask of the rows in which every column except `ROW_NUMBER` is null or whitespace."""
    is_empty = pl.ones(len(batch), pl.Boolean, eager=True)
    for column in batch.drop(ROW_NUMBER, strict=False):
        if not is_empty.any():
            break
        is_empty &= (column.str.strip_chars() == "").fill_null(True) if column.dtype == pl.String else column.is_null()
    return is_empty


@dataclass(frozen=True)
class ReadOptions:
    """Options that determine how a file is split into rows and columns.

    Attributes:
        requested_columns: Column names from the user's flags, which help to locate the header and the sheet.
        encoding: Text encoding; None to detect it.
        fallback_encoding: Encoding that detection tries if the text is not Unicode.
        has_header: Whether the first row of the table holds column names; None to infer it.
        sheet: Name of the worksheet; None to infer it.
        has_quoting: Whether `"` may delimit a value in delimited text.
        has_outcomes: Whether outcomes are read. A totals row would then count as a sample, so it is rejected.
    """

    requested_columns: Sequence[str] = ()
    encoding: str | None = None
    fallback_encoding: str = "cp1252"
    has_header: bool | None = None
    sheet: str | None = None
    has_quoting: bool = True
    has_outcomes: bool = True

    @property
    def requested_keys(self) -> set[str]:
        """The keys of `requested_columns`, each taken both as one name and as a comma-separated list."""
        return to_column_keys(name for value in self.requested_columns for name in (value, *value.split(",")))


class InputTable(ABC):
    """A table in one or more files, which can be read any number of times.

    Attributes:
        name: Name of the input in messages.
        header: Column names as written, which may be empty or duplicated.
        notes: Messages for the user about how the input was read.
        outcome_columns: The columns that come from a separate label file.
        dialect: Formatting to use for a copy in delimited text.
        default_columns: The logit column and the label column, if the file format defines them.
    """

    name: str
    header: list[str]
    notes: Sequence[str] = ()
    outcome_columns: Sequence[str] = ()
    dialect = CsvDialect()
    default_columns: tuple[str, str] | None = None

    @abstractmethod
    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        """Yield `columns` and `ROW_NUMBER` for all rows. Other columns are not parsed if the format allows it."""

    @cached_property
    def columns(self) -> list[str]:
        """The names in `header`, made non-empty and unique."""
        names: dict[str, None] = {}
        for number, header_name in enumerate(self.header, 1):
            name = header_name if header_name.strip() else f"column_{number}"
            while name in names or name == ROW_NUMBER:
                name = f"{name}_{number}"
            names[name] = None
        return list(names)

    @cached_property
    def head(self) -> pl.DataFrame:
        """Up to about `HEAD_ROWS` first rows, with all columns."""
        for batch, _ in self.iter_batches(self.columns):
            return batch.head(HEAD_ROWS)
        return pl.DataFrame(schema=[*self.columns, ROW_NUMBER])

    def format_location(self, row_number: int) -> str:
        """Describe a value of `ROW_NUMBER` for an error message."""
        return f"row {row_number:,} of {self.name}"

    def find_column(self, name: str, flag: str) -> str:
        """Return the column that `name` denotes, preferring an exact match. `flag` prefixes the error message."""
        header_names = dict(zip(self.columns, self.header, strict=True))
        matches = [column for column, text in header_names.items() if text == name]
        if not matches:
            key = to_column_key(name)
            matches = [column for column, text in header_names.items() if column == name or to_column_key(text) == key]
        if len(matches) > 1:
            raise ValueError(f"{self.name} has {len(matches)} columns named {name!r}. Rename all but one.")
        if not matches:
            available = format_list(self.columns)
            raise ValueError(f"{flag}: {self.name} has no column {name!r}. Its columns are {available}.")
        return matches[0]

    def find_columns(self, values: Sequence[str], flag: str) -> list[str]:
        """Return the columns that the `values` of `flag` denote: names, comma-separated lists or `*` patterns."""
        keys = to_column_keys(self.columns)
        selected: list[str] = []
        for value in values:
            for name in [value] if to_column_key(value) in keys else value.split(","):
                key = to_column_key(name)
                matches = []
                if "*" in name and key not in keys:
                    matches = [column for column in self.columns if fnmatchcase(to_column_key(column), key)]
                selected += matches or [self.find_column(name, flag)]
        if len(set(selected)) < len(selected):
            raise ValueError(f"{flag} names the same column twice.")
        return selected

    def compute_max_list_length(self, name: str) -> int:
        """Return the length of the longest list in a column, or 1 for a scalar column.

        The entire column is scanned only if the lists in `head` differ in length.
        """
        if not is_list_column(self.head[name]):
            return 1
        lengths = convert_to_lists(self.head[name]).list.len().drop_nulls()
        if lengths.n_unique() > 1:
            batch_lengths = (convert_to_lists(batch[name]).list.len() for batch, _ in self.iter_batches([name]))
            lengths = pl.Series([values.max() for values in batch_lengths]).drop_nulls()
        return max(lengths.to_list(), default=1)

    def is_blank_line(self, row_numbers: pl.Series) -> pl.Series:
        """Return a mask of the rows that are empty in all columns. Only hand-edited formats have blank lines."""
        return pl.zeros(len(row_numbers), pl.Boolean, eager=True)

    def find_blank_lines(self, batch: pl.DataFrame) -> pl.Series:
        """Return a mask of the blank lines in `batch`. The other columns are read only if it has an empty row."""
        is_empty = find_empty_rows(batch)
        return is_empty & self.is_blank_line(batch[ROW_NUMBER]) if is_empty.any() else is_empty

    def drop_blank_lines(self, batch: pl.DataFrame) -> pl.DataFrame:
        is_blank = self.find_blank_lines(batch)
        return batch.filter(~is_blank) if is_blank.any() else batch

    def check_last_row(self) -> None:
        """Raise `ValueError` if the last row holds totals. Only hand-edited formats are checked."""
        return

    def iter_lossless_batches(self) -> BatchIterator:
        """Yield batches with all columns. Raise `ValueError` if they cannot represent the file's entire content."""
        return self.iter_batches(self.columns)

    def iter_extended_frames(self, build_columns: ColumnBuilder) -> Iterator[pl.DataFrame]:
        """Yield the lossless batches with new columns appended, and without `ROW_NUMBER`."""
        batches = self.iter_lossless_batches()
        return (batch.drop(ROW_NUMBER).hstack(build_columns(batch, fraction)) for batch, fraction in batches)

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        """Write the table with new columns appended.

        Args:
            path: Output file, whose suffix selects the format.
            input_columns: The columns that `build_columns` needs.
            build_columns: Computes the new columns of each batch.
        """
        write_frames(path, self.iter_extended_frames(build_columns), self.header, self.dialect)
