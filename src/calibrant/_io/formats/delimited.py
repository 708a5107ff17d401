"""Reader for delimited text, such as CSV and TSV, with inference of the separator and the quote character.

Every value is read as a string, so no dtype depends on the first rows. Polars parses the data. The slower `csv` module
locates the header and supplies line numbers for error messages.

`csv.Sniffer` is unsuitable here: it counts characters, so it mistakes decimal commas or commas in a text column for
the separator. A table of predictions has numeric cells below its header, so candidate separators are scored on those.
"""

import csv
import io
import mmap
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import polars as pl

from calibrant._io.formats import common
from calibrant._io.formats.common import BATCH_VALUES, CHUNK_BYTES, HEADER_SEARCH_ROWS, InputFile, add_row_numbers
from calibrant._io.table import HEAD_ROWS, BatchIterator, InputTable, ReadOptions, find_empty_rows
from calibrant._io.writing import CsvDialect
from calibrant._utils import limits
from calibrant._utils.text import format_count

_SEPARATORS = "\t;|, "  # In order of preference.
# The separator is inferred from about `_SAMPLE_CHARACTERS` characters, within these bounds on the number of lines.
_SAMPLE_CHARACTERS = 20_000
_MIN_SAMPLE_LINES, _MAX_SAMPLE_LINES = 8, 200
_MIN_BATCH_ROWS = 1000
_MIN_HEAD_ROWS = 200
_TAIL_BYTES = 20_000  # Length of the file's end that is searched for a totals row.
_OVERFLOW_COLUMN = "__overflow__"  # Extra column after the last, which is non-empty in a row with too many values.
_NO_QUOTES_HINT = "If quotes in this file are ordinary characters, pass --no-quotes."

_NUMERIC_CELL_PATTERN = re.compile(rf"{common.NUMBER_PATTERN.pattern}|\[[-+\d\s.,e]+\]", re.IGNORECASE)
_QUOTED_VALUE_PATTERN = re.compile(r'(?<![^\s;|,])"(?:[^"]|"")*+"(?![^\s;|,])')
_OTHER_SEPARATOR_PATTERN = re.compile(r"[\t;|,]|^\d\.\d+ \S")

csv.field_size_limit(1 << 28)


class _SeparatorScore(NamedTuple):
    """The evidence for a separator. Scores are compared lexicographically.

    Attributes:
        is_fully_split: Most rows have no other separator in an unquoted text cell.
        has_header: A row of about the table's width precedes the first row with a numeric cell.
        is_rectangular: At least half of the rows have the table's width.
        numeric_length: Total length of the numeric cells in the rows that have the table's width.
    """

    is_fully_split: bool
    has_header: bool
    is_rectangular: bool
    numeric_length: int


def _mask_quoted_value(match: re.Match[str]) -> str:
    """Return a placeholder without separators for a quoted value, numeric if the value is."""
    return "0" * len(match[0]) if _NUMERIC_CELL_PATTERN.fullmatch(match[0][1:-1]) else "text"


def _score_separator(lines: Sequence[str], separator: str) -> _SeparatorScore | None:
    """Score `separator` on `lines`, whose quoted values are masked. Return None if it gives a single column."""
    records = [re.split(" +", line.strip(" ")) if separator == " " else line.split(separator) for line in lines]
    widths = [len(record) for record in records]
    lengths_by_width: Counter[int] = Counter()
    first_index_by_width: dict[int, int] = {}
    n_unsplit = 0
    for index, record in enumerate(records):
        numeric_cells = [cell for cell in record if _NUMERIC_CELL_PATTERN.fullmatch(cell.strip())]
        if numeric_cells:
            lengths_by_width[len(record)] += sum(map(len, numeric_cells))
            first_index_by_width.setdefault(len(record), index)
        n_unsplit += any(map(_OTHER_SEPARATOR_PATTERN.search, set(record).difference(numeric_cells)))
    width = max(set(widths), key=lambda candidate: (lengths_by_width[candidate], widths.count(candidate)), default=1)
    if width == 1:
        return None
    first_index = first_index_by_width.get(width, 0)
    is_rectangular = 2 * widths.count(width) >= len(widths)
    has_header = is_rectangular and first_index > 0 and widths[first_index - 1] >= max(2, width - 1)
    return _SeparatorScore(2 * n_unsplit < len(records), has_header, is_rectangular, lengths_by_width[width])


def _infer_quote(text: str, separator: str) -> str | None:
    boundary = rf"[\r\n{re.escape(separator)}]"
    # For each value that starts with a quote, capture its closing quote and the first character after that, if any.
    pattern = rf'(?:^|(?<={boundary})) *"(?:\\"|[^"]|"")*+("?)(?: *+(?={boundary}))?((?!{boundary}).)?'
    endings = re.findall(pattern, text)
    n_continued = sum(bool(closing and following) for closing, following in endings)
    return '"' if '"' not in text or 2 * n_continued < len(endings) else None


def infer_separator_and_quote(lines: Sequence[str]) -> tuple[str, str | None]:
    """Infer the dialect from the first lines of a file.

    Args:
        lines: Lines with their line endings. At least one is not blank.

    Returns:
        The separator, which is "," for a single column, and the quote character. That is None if quotes occur
        mostly inside values, as in `5" disk` or `"Yes" she said`.
    """
    n_lines = max(_MIN_SAMPLE_LINES, min(_SAMPLE_CHARACTERS // max(map(len, lines)), _MAX_SAMPLE_LINES))
    sample = "".join([line for line in lines if line.strip()][:n_lines])
    masked_lines = _QUOTED_VALUE_PATTERN.sub(_mask_quoted_value, sample).splitlines()
    scores = {separator: score for separator in _SEPARATORS if (score := _score_separator(masked_lines, separator))}
    separator = max(scores, key=scores.__getitem__, default=",")
    return separator, _infer_quote("".join(lines), separator)


def _read_first_lines(source: InputFile, encoding: str) -> list[str]:
    """Return up to `HEADER_SEARCH_ROWS` lines with their line endings. Raise `ValueError` if they are not text."""
    with source.path.open(encoding=encoding, newline="") as file:
        lines = io.StringIO(file.read(CHUNK_BYTES), newline="").readlines()[:HEADER_SEARCH_ROWS]
    if not any(map(str.strip, lines)):
        raise ValueError(f"{source.name} is empty.")
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise ValueError(f"{source.name} has a NUL character on line {number}. Remove it, if the file is text.")
    return lines


class DelimitedTable(InputTable):
    """A delimited text file. Row numbers count the records below the header from 0."""

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        self.name = source.name
        self._source = source
        encoding = source.detect_encoding(options)
        lines = _read_first_lines(source, encoding)
        newline = lines[0].removeprefix(lines[0].rstrip("\r\n")) or "\n"
        self._separator, quote = infer_separator_and_quote(lines)
        self._quote = quote if options.has_quoting else None
        if self._separator == " " and not any('"' in line for line in lines):  # Runs of spaces may align the columns.
            source.convert_to_utf8(encoding, lambda line: " ".join(line.split()) + "\n")
        elif encoding not in ("utf-8", "utf-8-sig") or newline == "\r":
            source.convert_to_utf8(encoding)

        self._n_skipped_lines = 0
        n_title_lines, has_header = self._read_header(options)
        preamble = "".join(lines[:n_title_lines])
        self.dialect = CsvDialect(self._separator, self._quote, newline, encoding, preamble if has_header else None)
        if preamble.strip():
            self.notes = [f"Skipped {format_count(n_title_lines, 'line')} above the table."]
        if options.has_outcomes:
            self.check_last_row()

    def _read_header(self, options: ReadOptions) -> tuple[int, bool]:
        """Set `header` and `_n_skipped_lines`. Return the number of title lines, and whether the file has a header."""
        records, line_numbers = zip(*islice(self._iter_records(strict=False), HEADER_SEARCH_ROWS), strict=True)
        index, has_header = common.find_header(records, options)
        header = records[index]
        data_records = [record for record in records[index + 1 :] if record]
        if header[:1] == ["#"] and all(len(record) < len(header) for record in data_records):
            header = header[1:]  # `np.savetxt` writes the header as a comment.
        self.header = header if has_header else [""] * len(header)
        has_extra_column = all(len(record) == len(header) + 1 and record[-1] for record in data_records)
        if self._separator in " \t" and data_records and has_extra_column:
            self.header = ["", *header]  # R omits the name of the column of row names.
        first_data_index = index + 1 if has_header else index
        self._n_skipped_lines = [*line_numbers, line_numbers[-1] + 1][first_data_index] - 1
        return line_numbers[index] - 1, has_header

    def _iter_records(self, *, strict: bool) -> Iterator[tuple[list[str], int]]:
        """Yield each record after the skipped lines, with the number of the line on which it starts."""
        with self._source.path.open(encoding="utf-8-sig", newline="") as file:
            lines = islice(file, self._n_skipped_lines, None)
            reader = csv.reader(lines, delimiter=self._separator, quotechar=self._quote, strict=strict)
            line_number = self._n_skipped_lines + 1
            try:
                for record in reader:
                    yield record, line_number
                    line_number = self._n_skipped_lines + reader.line_num + 1
            except csv.Error:
                problem = f"a stray or unclosed quote in the row that starts on line {line_number:,}"
                raise ValueError(f"{self.name} has {problem}. {_NO_QUOTES_HINT}") from None

    def _check_records(self) -> None:
        """Raise `ValueError` at the first record with too many values or with quotes that enclose complete rows."""
        width = len(self.header)
        for record, line_number in self._iter_records(strict=True):
            if any(cell.strip() for cell in record[width:]):
                raise ValueError(
                    f"{self.name} has {len(record)} values on line {line_number:,}, but {width} columns. "
                    f"A value that holds {self._separator!r}, such as a number with a decimal comma, "
                    "needs quotes with no space before them."
                )
            lines = self._separator.join(record).splitlines()
            if width > 1 and len(lines) > 1 and all(line.count(self._separator) == width - 1 for line in lines):
                problem = f"makes one value of what look like {len(lines):,} rows"
                raise ValueError(f"A quote on line {line_number:,} of {self.name} {problem}. {_NO_QUOTES_HINT}")

    def format_location(self, row_number: int) -> str:
        line_numbers = (line_number for _, line_number in self._iter_records(strict=False))
        line_number = next(islice(line_numbers, row_number, None), self._n_skipped_lines + row_number + 1)
        return f"line {line_number:,} of {self.name}"

    @cached_property
    def _n_data_lines(self) -> int:
        """The number of lines below the header, without trailing empty lines."""
        n_newlines = n_trailing_newlines = 0
        with self._source.path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                if content_end := len(chunk.rstrip(b"\r\n")):
                    n_trailing_newlines = 0
                n_trailing_newlines += chunk.count(b"\n", content_end)
                n_newlines += chunk.count(b"\n")
        # An empty line takes one byte on disk but a full row in memory. Other lines take at least two bytes, which
        # gives a lower bound on the number of empty ones.
        min_empty = 2 * n_newlines - self._source.path.stat().st_size - n_trailing_newlines
        limits.check_limit(min_empty, limits.MAX_EMPTY_LINES, f"or more empty lines amid {self.name}", "Remove them.")
        return max(n_newlines - n_trailing_newlines + 1 - self._n_skipped_lines, 0)

    def _iter_frames(self, columns: Sequence[str], max_rows: int) -> Iterator[pl.DataFrame]:
        scan = pl.scan_csv(
            self._source.path,
            glob=False,
            has_header=False,
            separator=self._separator,
            quote_char=self._quote,
            skip_lines=self._n_skipped_lines,
            schema=dict.fromkeys([*self.columns, _OVERFLOW_COLUMN], pl.String),
            missing_columns="insert",
            truncate_ragged_lines=True,
            raise_if_empty=False,
            n_rows=max_rows,
        ).select(pl.selectors.by_name(*columns, _OVERFLOW_COLUMN))
        try:
            for frame in scan.collect_batches(chunk_size=max(_MIN_BATCH_ROWS, BATCH_VALUES // 4 // len(columns))):
                if (frame[_OVERFLOW_COLUMN].drop_nulls().str.strip_chars() != "").any():
                    self._check_records()
                yield frame.drop(_OVERFLOW_COLUMN)
        except pl.exceptions.ComputeError:
            self._check_records()
            problem = "a quote inside a value that is not itself in quotes"
            raise ValueError(f"{self.name} has {problem}. {_NO_QUOTES_HINT}") from None

    @cached_property
    def head(self) -> pl.DataFrame:
        max_rows = min(HEAD_ROWS, max(_MIN_HEAD_ROWS, BATCH_VALUES // len(self.columns)), self._n_data_lines)
        empty_frame = pl.DataFrame(schema=dict.fromkeys(self.columns, pl.String))
        return add_row_numbers(pl.concat([empty_frame, *self._iter_frames(self.columns, max_rows)]), 0)

    @cached_property
    def _blank_line_mask(self) -> pl.Series:
        return pl.concat(map(find_empty_rows, self._iter_frames(self.columns, self._n_data_lines)))

    def is_blank_line(self, row_numbers: pl.Series) -> pl.Series:
        return self._blank_line_mask.gather(row_numbers)

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        n_rows = 0
        for frame in self._iter_frames(columns, self._n_data_lines):
            yield add_row_numbers(frame, n_rows), (n_rows + len(frame)) / max(self._n_data_lines, 1)
            n_rows += len(frame)
        if n_rows != self._n_data_lines:  # A value spans several lines, possibly because of a stray quote.
            self._check_records()

    def iter_lossless_batches(self) -> BatchIterator:
        # Polars drops backslash-escaped quotes from a value. The strict `csv` reader rejects them.
        with self._source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            has_escaped_quote = content.find(b'\\"') >= 0
        if self._quote and has_escaped_quote:
            self._check_records()
        return super().iter_lossless_batches()

    def check_last_row(self) -> None:
        with self._source.path.open("rb") as file:
            file.seek(max(0, self._source.path.stat().st_size - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").rstrip("\r\n").splitlines()
        for offset, line in enumerate(reversed(lines), 1):
            if line.strip(f" {self._separator}"):
                common.check_not_totals_row(self, line.split(self._separator), self._n_data_lines - offset)
                break
