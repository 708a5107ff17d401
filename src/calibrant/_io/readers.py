"""Opening files, directories, glob patterns and standard input as one `InputTable`, and joining a label file to it."""

import glob
import zipfile
from collections.abc import Callable, Iterator, Sequence
from compression import lzma, zlib, zstd
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from calibrant._io.ambiguity import AmbiguousInputError, Interpretation
from calibrant._io.formats.columnar import FeatherTable, NumpyTable, ParquetTable
from calibrant._io.formats.common import DECOMPRESSORS, InputFile, get_format_suffix
from calibrant._io.formats.delimited import DelimitedTable
from calibrant._io.formats.records import open_json
from calibrant._io.formats.workbook import WorkbookTable
from calibrant._io.table import (
    HEAD_ROWS,
    ROW_NUMBER,
    BatchIterator,
    InputTable,
    ReadOptions,
    find_empty_rows,
    to_column_key,
    to_column_keys,
)
from calibrant._utils.text import format_list

type _TableReader = Callable[[InputFile, ReadOptions], InputTable]
type _MatchedBatches = Iterator[tuple[pl.DataFrame, float, pl.Series]]  # Adds the label row index of each row.

# In a table of several files, a row number is `file_index * FILE_ROW_STRIDE + row_number_in_file`.
FILE_ROW_STRIDE = 1 << 40

_READERS_BY_SUFFIX: dict[str, _TableReader] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), DelimitedTable),
    **dict.fromkeys((".parquet", ".pq"), ParquetTable),
    **dict.fromkeys((".feather", ".arrow", ".arrows", ".ipc"), FeatherTable),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), open_json),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".xlsb", ".ods"), WorkbookTable),
    **dict.fromkeys((".npy", ".npz"), NumpyTable),
}
_READERS_BY_SIGNATURE: dict[tuple[bytes, ...], _TableReader] = {
    (b"PAR1",): ParquetTable,
    (b"ARROW1", b"\xff\xff\xff\xff"): FeatherTable,  # The second is the signature of an Arrow stream.
    (b"\x93NUMPY",): NumpyTable,
    (b"{", b"["): open_json,
}
_UNSUPPORTED_FORMATS = {
    **dict.fromkeys((".pt", ".pth", ".safetensors"), "PyTorch"),
    **dict.fromkeys((".pkl", ".pickle", ".joblib"), "pickle"),
    **dict.fromkeys((".rds", ".rdata", ".rda"), "R"),
    **dict.fromkeys((".h5", ".hdf5"), "HDF5"),
    **dict.fromkeys((".db", ".sqlite", ".duckdb"), "database"),
    ".dta": "Stata",
    ".sav": "SPSS",
    ".sas7bdat": "SAS",
    ".mat": "MATLAB",
    ".arff": "Weka",
    ".orc": "ORC",
    ".avro": "Avro",
    ".tar": "tar",
    ".7z": "7-Zip",
}
_IGNORED_SUFFIXES = ".md", ".html", ".pdf", ".png", ".svg", ".log", ".py", ".ipynb", ".yaml", ".yml", ".crc"
_TRANSACTION_LOG_FORMATS = {"_delta_log": "Delta", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}
_DECOMPRESSION_ERRORS = EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile


class EmptyTableError(ValueError):
    """A file has no rows."""


@contextmanager
def translate_read_errors(file_name: str) -> Iterator[None]:
    """Convert the errors of codecs, decompressors and Polars to a `ValueError` that names the file."""
    try:
        yield
    except LookupError as error:
        if type(error) is not LookupError:  # Only the base class signals an unknown encoding.
            raise
        raise ValueError(f"--encoding: {error}.") from None
    except UnicodeError as error:
        raise ValueError(f"{file_name} is not valid text ({error}). Pass --encoding, such as cp1252.") from None
    except (pl.exceptions.PolarsError, *_DECOMPRESSION_ERRORS, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # A system error, which says nothing about the content.
            raise
        reason = str(error).splitlines()[0]
        raise ValueError(f"{file_name} is damaged, or is not what its name says: {reason}") from None


def _open_file(path: str, options: ReadOptions) -> InputTable:
    """Open one file with the reader for its suffix, or else for its signature, or else as delimited text."""
    if name := _UNSUPPORTED_FORMATS.get(get_format_suffix(path)):
        raise ValueError(f"{path} is a {name} file, which Calibrant does not read. Save it as CSV, Parquet or NPZ.")
    with translate_read_errors(path):
        source = InputFile(path)
        if source.suffix in _READERS_BY_SUFFIX:
            return _READERS_BY_SUFFIX[source.suffix](source, options)
        for signatures, reader in _READERS_BY_SIGNATURE.items():
            if source.read_prefix(8).startswith(signatures):
                return reader(source, options)
        return DelimitedTable(source, options)


def _is_ignored(relative_path: Path) -> bool:
    """Return whether a file is a document, an image, a script, or metadata such as Spark's `_SUCCESS`."""
    is_metadata = any(part[0] in "._" and "=" not in part for part in relative_path.parts)
    is_document = relative_path.stem.upper() in ("README", "LICENSE")
    return is_metadata or is_document or relative_path.suffix.lower() in _IGNORED_SUFFIXES


def _list_data_files(directory: Path) -> list[str]:
    """Return the data files under `directory`. Raise `ValueError` if reading them could omit or duplicate rows."""
    files = [file for file in sorted(directory.rglob("*")) if file.is_file()]
    files = [file for file in files if not _is_ignored(file.relative_to(directory))]
    for file in files:
        if get_format_suffix(file) not in _READERS_BY_SUFFIX and file.suffix.lower() not in DECOMPRESSORS:
            hint = "Name the other files with a pattern."
            raise ValueError(f"{file} may hold rows, but is in no format that Calibrant reads. {hint}")
    files_by_stem: dict[Path, Path] = {}
    for file in files:
        stem = file.name.lower().rpartition(get_format_suffix(file) or file.suffix.lower())[0]
        first = files_by_stem.setdefault(file.with_name(stem), file)
        if first != file:
            raise ValueError(f"{first} and {file} may be the same rows twice. Name the files to read, or a pattern.")
    return list(map(str, files))


def expand_paths(paths: Sequence[str]) -> list[str]:
    """Expand files, directories, glob patterns and "-" to a list of distinct files.

    Raises:
        FileNotFoundError: A path matches no data file.
        ValueError: Reading the files could omit or duplicate rows.
    """
    files: dict[Path, str] = {}
    for path in paths:
        if Path(path).is_dir():
            matches = _list_data_files(Path(path))
        elif path == "-" or Path(path).exists():
            matches = [path]
        else:
            matches = sorted(file for file in glob.glob(path, recursive=True) if Path(file).is_file())
        if not matches:
            raise FileNotFoundError(f"{path}: no such file, or no data file in it.")
        for file in matches:
            if Path(file).resolve() in files:
                raise ValueError(f"{file} is named twice, so its rows would count twice.")
            files[Path(file).resolve()] = file
    ancestors = {parent for file in files for parent in file.parents[:4]} if len(files) > 1 else ()
    for directory in ancestors:
        for log_pattern, format_name in _TRANSACTION_LOG_FORMATS.items():
            if any(directory.glob(log_pattern)):
                problem = f"a table in the {format_name} format, whose files include removed rows"
                raise ValueError(f"{directory} is {problem}. Export it to Parquet.")
    return list(files.values())


def _parse_hive_partitions(path: str) -> dict[str, str | None]:
    """Return the column values that Hive and Spark encode in directory names, such as `country=BR`."""
    pairs = (unquote(part).split("=", 1) for part in Path(path).parts[:-1] if "=" in part)
    return {name: None if value == "__HIVE_DEFAULT_PARTITION__" else value for name, value in pairs}


class DirectoryTable(InputTable):
    """The concatenation of several files, which are opened one at a time. Columns are matched by name."""

    def __init__(self, files: list[str], name: str, options: ReadOptions) -> None:
        self.name = name
        self._files = files
        self._options = options
        _, first = next(self._iter_tables(), (0, None))
        if first is None:
            raise ValueError(f"{name} has no rows.")
        keys = to_column_keys(first.columns)
        self._partitions = [name for name in _parse_hive_partitions(first.name) if to_column_key(name) not in keys]
        self.header = [*first.header, *self._partitions]
        self.notes, self.dialect, self.default_columns = first.notes, first.dialect, first.default_columns

    def _iter_tables(self) -> Iterator[tuple[int, InputTable]]:
        """Yield the index and the table of each file that has rows."""
        for index, file in enumerate(self._files):
            if Path(file).stat().st_size and len((table := _open_file(file, self._options)).head):
                yield index, table

    def _map_columns(self, table: InputTable, columns: Sequence[str]) -> dict[str, str]:
        """Return the name in `table` of each of `columns` that is not a partition column."""
        return {name: table.find_column(name, "In every file") for name in columns if name not in self._partitions}

    def _align_batch(
        self, batch: pl.DataFrame, file_index: int, columns: Sequence[str], file_columns: dict[str, str]
    ) -> pl.DataFrame:
        """Give a batch of one file this table's `columns` and row numbers. `file_columns` is from `_map_columns`."""
        partitions = _parse_hive_partitions(self._files[file_index])
        series = {name: batch[source] for name, source in file_columns.items()}
        aligned = [series.get(name, pl.lit(partitions.get(name), pl.String)).alias(name) for name in columns]
        return batch.select(*aligned, batch[ROW_NUMBER] + file_index * FILE_ROW_STRIDE)

    @cached_property
    def head(self) -> pl.DataFrame:
        """The first rows, from as many files as needed, because one partition may hold a single class."""
        heads: list[pl.DataFrame] = []
        for index, table in self._iter_tables():
            if to_column_keys(self.columns) <= to_column_keys([*table.columns, *self._partitions]):
                heads.append(self._align_batch(table.head, index, self.columns, self._map_columns(table, self.columns)))
            if sum(map(len, heads)) >= HEAD_ROWS:
                break
        return pl.concat(heads, how="vertical_relaxed")

    def iter_batches(self, columns: Sequence[str], *, lossless: bool = False) -> BatchIterator:
        for index, table in self._iter_tables():
            with translate_read_errors(table.name):
                # `iter_lossless_batches` can extend `table.columns`, so it must precede the matching of names.
                lossless_batches = table.iter_lossless_batches() if lossless else None
                file_columns = self._map_columns(table, columns)
                if lossless and (extra := [name for name in table.columns if name not in file_columns.values()]):
                    problem = f"has columns that the first file lacks: {format_list(extra)}"
                    raise ValueError(f"{table.name} {problem}. Take one file at a time.")
                for batch, fraction in lossless_batches or table.iter_batches(list(file_columns.values())):
                    aligned = self._align_batch(table.drop_blank_lines(batch), index, columns, file_columns)
                    yield aligned, (index + fraction) / len(self._files)

    def iter_lossless_batches(self) -> BatchIterator:
        return self.iter_batches(self.columns, lossless=True)

    def format_location(self, row_number: int) -> str:
        file_index, number_in_file = divmod(row_number, FILE_ROW_STRIDE)
        return _open_file(self._files[file_index], self._options).format_location(number_in_file)


def open_table(paths: Sequence[str], options: ReadOptions) -> InputTable:
    """Open files, directories, glob patterns or "-" (standard input) as one table.

    Raises:
        EmptyTableError: The table has no rows.
    """
    files = expand_paths(paths)
    if len(files) == 1 and not Path(paths[0]).is_dir():
        table = _open_file(files[0], options)
    else:
        table = DirectoryTable(files, paths[0] if len(paths) == 1 else files[0], options)
    with translate_read_errors(table.name):
        if not find_empty_rows(table.head).all():
            return table
    if len(table.head) == HEAD_ROWS:
        raise ValueError(f"{table.name} has no rows among its first {HEAD_ROWS:,} lines.")
    raise EmptyTableError(f"{table.name} has no rows.")


def _iter_nonblank_batches(table: InputTable, columns: Sequence[str]) -> BatchIterator:
    return ((table.drop_blank_lines(batch), fraction) for batch, fraction in table.iter_batches(columns))


def _read_columns(table: InputTable, columns: Sequence[str]) -> pl.DataFrame:
    return pl.concat((batch for batch, _ in _iter_nonblank_batches(table, columns)), how="vertical_relaxed")


def _count_rows(table: InputTable) -> int:
    return sum(len(batch) for batch, _ in _iter_nonblank_batches(table, table.columns[:1]))


def _normalize_ids(column: pl.Series) -> pl.Series:
    """Convert ids to strings, such that 7, 7.0 and " 7" are equal."""
    return column.cast(pl.String).str.strip_chars().str.replace(r"^(-?\d+)\.0*$", "$1")


def _check_ids(is_invalid: pl.Series, ids: pl.Series, table: InputTable, rows: pl.DataFrame, problem: str) -> None:
    """Raise `ValueError` for the first invalid one among `ids`, which belong to `rows` of `table`."""
    if is_invalid.any():
        index = is_invalid.arg_true()[0]
        raise ValueError(f"The id {ids[index]!r} at {table.format_location(rows[ROW_NUMBER][index])} {problem}.")


def _check_row_order(predictions: InputTable, labels: InputTable) -> None:
    """Raise `ValueError` if the tables, which have no common column name, list the same ids in different orders."""

    def iter_id_columns(frame: pl.DataFrame) -> Iterator[pl.Series]:
        return (_normalize_ids(column) for column in frame.drop(ROW_NUMBER) if not column.dtype.is_nested())

    head = predictions.drop_blank_lines(predictions.head)
    id_columns = [ids for ids in iter_id_columns(head) if len(ids) > 2 and ids.is_unique().all()]
    if len(labels.columns) < 2 or not id_columns:
        return
    for label_ids in iter_id_columns(_read_columns(labels, labels.columns)):
        for ids in id_columns:
            if ids.is_in(label_ids.implode()).all() and not ids.equals(label_ids.head(len(ids))):
                raise ValueError(
                    f"Column {ids.name!r} of {predictions.name} and column {label_ids.name!r} of {labels.name} hold "
                    "the same ids in different orders. Give both one name to join on them, or remove one to match "
                    "rows by position."
                )


class JoinedTable(InputTable):
    """A one-to-one join of predictions with labels. The label columns are held in memory while reading.

    Rows are matched on the column `on`, or else on the only common column, or else by position.
    """

    def __init__(self, predictions: InputTable, labels: InputTable, on: str | None) -> None:
        self.name = predictions.name
        self._predictions = predictions
        self._labels = labels
        keys = to_column_keys(predictions.columns)
        common_columns = [name for name in labels.columns if to_column_key(name) in keys and len(labels.columns) > 1]
        if on is None and len(common_columns) > 1:
            message = f"Which column matches the rows of {labels.name} to those of {self.name}?"
            raise AmbiguousInputError(message, [Interpretation("", {"on": name}) for name in common_columns])
        on = on or next(iter(common_columns), None)
        if on is None:
            _check_row_order(predictions, labels)
        # Each is a list of one column name, or empty for a join by position.
        self._prediction_key = [predictions.find_column(on, "--on")] if on else []
        self._label_key = [labels.find_column(on, "--on")] if on else []

        names = [name for name in labels.columns if name not in self._label_key]
        self._label_columns = {f"{name} in --labels" if to_column_key(name) in keys else name: name for name in names}
        self.outcome_columns = list(self._label_columns)
        self.header = [*predictions.header, *self._label_columns]
        method = f"on {on!r}" if on else "in order"
        self.notes = [*predictions.notes, f"Matched the rows of {labels.name} {method}."]

    def _match_by_id(self, batches: BatchIterator, label_rows: pl.DataFrame) -> _MatchedBatches:
        label_ids = _normalize_ids(label_rows[self._label_key[0]])
        is_invalid = ~label_ids.is_first_distinct() | label_ids.is_null()
        _check_ids(is_invalid, label_ids, self._labels, label_rows, "is missing or repeated")
        is_matched = pl.zeros(len(label_ids), pl.Boolean, eager=True)
        for batch, fraction in batches:
            ids = _normalize_ids(batch[self._prediction_key[0]])
            indices = ids.replace_strict(label_ids, pl.int_range(len(label_ids), eager=True), default=None)
            _check_ids(indices.is_null(), ids, self, batch, f"has no row in {self._labels.name}")
            _check_ids(is_matched.gather(indices) | ~indices.is_first_distinct(), ids, self, batch, "is repeated")
            is_matched.scatter(indices, True)
            yield batch, fraction, indices
        _check_ids(~is_matched, label_ids, self._labels, label_rows, f"has no prediction in {self.name}")

    def _match_by_position(self, batches: BatchIterator, label_rows: pl.DataFrame) -> _MatchedBatches:
        n_rows = 0
        for batch, fraction in batches:
            n_rows += len(batch)
            if n_rows <= len(label_rows):  # Further rows are only counted, for the error message.
                yield batch, fraction, pl.int_range(n_rows - len(batch), n_rows, eager=True)
        if n_rows != len(label_rows):
            lengths = f"{self.name} has {n_rows:,} rows, and {self._labels.name} has {len(label_rows):,}"
            raise ValueError(f"Lengths differ: {lengths}.")

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        sources = {name: self._label_columns[name] for name in columns if name in self._label_columns}
        label_rows = _read_columns(self._labels, [*sources.values(), *self._label_key] or self._labels.columns[:1])
        prediction_columns = [name for name in dict.fromkeys([*columns, *self._prediction_key]) if name not in sources]
        batches = _iter_nonblank_batches(self._predictions, prediction_columns)
        match_rows = self._match_by_id if self._label_key else self._match_by_position
        for batch, fraction, indices in match_rows(batches, label_rows):
            label_columns = [label_rows[source].gather(indices).alias(name) for name, source in sources.items()]
            yield batch.with_columns(label_columns), fraction

    def format_location(self, row_number: int) -> str:
        return self._predictions.format_location(row_number)


def open_joined_table(predictions: InputTable, label_path: str, on: str | None, options: ReadOptions) -> JoinedTable:
    """Join a label file to `predictions`. If its first row could be a header or data, the row counts decide."""
    options = replace(options, sheet=None, has_header=None)
    try:
        labels = open_table([label_path], options)
    except AmbiguousInputError:
        labels = open_table([label_path], replace(options, has_header=False))
        if _count_rows(labels) != _count_rows(predictions):
            labels = open_table([label_path], replace(options, has_header=True))
    return JoinedTable(predictions, labels, on)
