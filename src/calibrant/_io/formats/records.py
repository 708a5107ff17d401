"""Readers for JSON Lines and JSON documents.

A column is a path of keys, such as `outer.inner`, and only the selected columns are extracted from the records. The
multiple-choice logs of lm-evaluation-harness and the outputs of Hugging Face pipelines are recognized and converted.
"""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

import polars as pl

from calibrant._io.formats.common import CHUNK_BYTES, InputFile, build_series
from calibrant._io.table import (
    HEAD_ROWS,
    ROW_NUMBER,
    BatchIterator,
    ColumnBuilder,
    InputTable,
    ReadOptions,
    to_column_key,
)
from calibrant._utils import limits
from calibrant._utils.text import format_list

type JsonRecord = dict[str, Any]

_LINES_SUFFIXES = ".jsonl", ".ndjson"
_MIN_NESTED_KEY_FRACTION = 0.5  # A nested key is a column if it is requested or occurs in this fraction of the head.
_HARNESS_KEYS = {"doc_id", "target", "filtered_resps"}  # Identify a sample of lm-evaluation-harness.
_HARNESS_COLUMNS = "option log-likelihoods", "right option"


class _RecordChunk(NamedTuple):
    """Consecutive records, with their row numbers, their text (JSON Lines only) and the fraction of the file read."""

    records: list[JsonRecord]
    row_numbers: list[int]
    lines: list[str]
    fraction: float


def _parse_log_likelihoods(sample: JsonRecord) -> list[float]:
    """Return the log-likelihood of each option of a harness sample.

    Each response is a pair (log-likelihood, is_greedy). Recent versions of the harness write both as strings.
    """
    responses = sample["filtered_resps"]
    if len(responses) < 2 or not all(isinstance(response, list) for response in responses):
        raise ValueError("has no log-likelihood for each of several options, so its task is not multiple choice")
    return [float(response[0]) for response in responses]


def _find_target_index(sample: JsonRecord) -> int:
    """Return the index of the correct option of a harness sample.

    `target` may be the option's index, text or letter. A match must be unique and consistent with the sample's `acc`.
    """
    scores = _parse_log_likelihoods(sample)
    target = str(sample["target"]).strip()
    requests = sample.get("arguments") or []
    if isinstance(requests, dict):
        texts = [request["arg_1"] for request in requests.values()]
    else:
        texts = [request[1] for request in requests]
    for names in (map(str, range(len(scores))), map(str.strip, texts), ascii_uppercase[: len(scores)]):
        matches = [index for index, name in enumerate(names) if name == target]
        if len(matches) == 1 and sample.get("acc") in (None, scores.index(max(scores)) == matches[0]):
            return matches[0]
    raise ValueError(f"has the target {target[:40]!r}, which does not single out an option that agrees with its 'acc'")


def _normalize_pipeline_output(value: Any) -> Any:
    """Convert the ranked scores of a Hugging Face pipeline, anywhere in `value`, to an object keyed by class.

    Text classification returns `[{"label": ..., "score": ...}, ...]`; a list of one such object is unwrapped.
    Zero-shot classification returns `{"labels": [...], "scores": [...]}`.
    """
    if isinstance(value, list):
        if not value or not all(isinstance(item, dict) and item.keys() == {"label", "score"} for item in value):
            return value
        return value[0] if len(value) == 1 else {str(item["label"]): item["score"] for item in value}
    if not isinstance(value, dict):
        return value
    labels: Any = value.get("labels")
    scores: Any = value.get("scores")
    is_zero_shot = isinstance(labels, list) and isinstance(scores, list) and len(labels) == len(scores) > 1
    if is_zero_shot and all(isinstance(label, str) for label in labels):
        other_fields = {key: item for key, item in value.items() if key != "labels"}
        return other_fields | {"scores": dict(zip(labels, scores, strict=True))}
    return {key: _normalize_pipeline_output(item) for key, item in value.items()}


def _iter_key_paths(record: JsonRecord, prefix: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the path of keys to each value that is not an object."""
    for key, value in record.items():
        yield from _iter_key_paths(value, (*prefix, key)) if isinstance(value, dict) else [(*prefix, key)]


def _get_path_values(records: list[JsonRecord], key_path: tuple[str, ...]) -> list[Any]:
    """Return the value at `key_path` in each record, or None where it is absent."""
    values = [record.get(key_path[0]) for record in records]
    for key in key_path[1:]:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values


def _parse_json(text: str, file_name: str, first_line_number: int) -> Any:
    if not text.strip():
        raise ValueError(f"{file_name} is empty.")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line_number = first_line_number + error.lineno - 1
        raise ValueError(f"{file_name} is not valid JSON on line {line_number:,}: {error.msg}.") from None
    except RecursionError:
        raise ValueError(f"{file_name} is nested too deeply to be a table.") from None


class JsonLinesTable(InputTable):
    """A file with one JSON object per line. Row numbers are line numbers."""

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        self.name = source.name
        self._source = source
        self._encoding = source.detect_encoding(options)
        self._first_chunk = next(self._iter_chunks(), _RecordChunk([], [], [], 1.0))
        records = self._first_chunk.records[:HEAD_ROWS]
        self._is_pipeline_output = bool(records) and _normalize_pipeline_output(records[0]) != records[0]

        counts = Counter(path for record in self._normalize_records(records) for path in _iter_key_paths(record))
        min_count = _MIN_NESTED_KEY_FRACTION * len(records)
        requested_keys = options.requested_keys
        self._key_paths = {
            ".".join(path): path
            for path, count in counts.items()
            if len(path) == 1 or count >= min_count or to_column_key(".".join(path)) in requested_keys
        }
        limits.check_limit(len(self._key_paths), limits.MAX_JSON_COLUMNS, f"keys in the records of {self.name}")
        self.header = list(self._key_paths)
        if records and records[0].keys() >= _HARNESS_KEYS:
            self.default_columns = _HARNESS_COLUMNS
            self.header += _HARNESS_COLUMNS

    def _normalize_records(self, records: list[JsonRecord]) -> list[JsonRecord]:
        return list(map(_normalize_pipeline_output, records)) if self._is_pipeline_output else records

    def _iter_chunks(self) -> Iterator[_RecordChunk]:
        file_size = self._source.path.stat().st_size
        first_number, n_characters = 1, 0
        with self._source.path.open(encoding=self._encoding) as file:
            while raw_lines := file.readlines(CHUNK_BYTES):
                numbers = [number for number, line in enumerate(raw_lines, first_number) if not line.isspace()]
                lines = [raw_lines[number - first_number] for number in numbers]
                first_number += len(raw_lines)
                n_characters += sum(map(len, raw_lines))
                if lines:
                    fraction = min(1.0, n_characters / file_size)
                    yield _RecordChunk(self._parse_lines(lines, numbers), numbers, lines, fraction)

    def _parse_lines(self, lines: list[str], line_numbers: list[int]) -> list[JsonRecord]:
        # Parsing all lines as one array is twice as fast. If that fails, parsing each line locates the error.
        try:
            records = json.loads(f"[{','.join(lines)}]")
        except ValueError, RecursionError:
            records = []
        if len(records) != len(lines):
            numbered_lines = zip(line_numbers, lines, strict=True)
            records = [_parse_json(line.rstrip(), self.name, number) for number, line in numbered_lines]
        self._check_records(records, line_numbers)
        return records

    def _check_records(self, records: list[Any], row_numbers: list[int]) -> None:
        if set(map(type, records)) - {dict}:
            index = [isinstance(record, dict) for record in records].index(False)
            location = self.format_location(row_numbers[index])
            raise ValueError(f"The value at {location} is not an object with a key for each column.")

    def format_location(self, row_number: int) -> str:
        return f"line {row_number:,} of {self.name}"

    def _extract_column(self, name: str, records: list[JsonRecord], row_numbers: list[int]) -> list[Any]:
        """Return the value at a key path, or of one of the derived `_HARNESS_COLUMNS`, for each record."""
        if name in self._key_paths:
            return _get_path_values(records, self._key_paths[name])
        extract_value = _parse_log_likelihoods if name == _HARNESS_COLUMNS[0] else _find_target_index
        values = []
        for record, row_number in zip(records, row_numbers, strict=True):
            try:
                values.append(extract_value(record))
            except (LookupError, TypeError, ValueError) as error:
                reason = error if isinstance(error, ValueError) else "is not laid out like the first"
                raise ValueError(f"The sample at {self.format_location(row_number)} {reason}.") from None
        return values

    def _build_frame(self, chunk: _RecordChunk, columns: Sequence[str], n_rows: int | None = None) -> pl.DataFrame:
        records = self._normalize_records(chunk.records[:n_rows])
        row_numbers = chunk.row_numbers[:n_rows]
        series = [build_series(name, self._extract_column(name, records, row_numbers)) for name in columns]
        return pl.DataFrame([*series, pl.Series(ROW_NUMBER, row_numbers, pl.Int64)])

    @cached_property
    def head(self) -> pl.DataFrame:
        return self._build_frame(self._first_chunk, self.columns, HEAD_ROWS)

    def iter_batches(self, columns: Sequence[str]) -> BatchIterator:
        return ((self._build_frame(chunk, columns), chunk.fraction) for chunk in self._iter_chunks())

    def iter_lossless_batches(self) -> BatchIterator:
        """Yield batches with all columns, after extending `columns` with the keys that first occur after the head."""
        types_by_key: dict[str, set[type]] = {}
        for chunk in self._iter_chunks():
            records = self._normalize_records(chunk.records)
            for key, cls in dict.fromkeys((key, type(value)) for record in records for key, value in record.items()):
                types_by_key.setdefault(key, set()).add(cls)
        for key, types in types_by_key.items():
            types.discard(type(None))
            if dict in types or (len(types) > 1 and types != {int, float}):
                content = "objects" if dict in types else "values of several types"
                suffix = self._source.suffix or ".jsonl"
                raise ValueError(f"{key!r} holds {content}, which only JSON can keep as they are. Write {suffix}.")
        self._key_paths = {key: (key,) for key in types_by_key}
        self.header = self.columns = list(types_by_key)
        return self.iter_batches(self.columns)

    def _build_new_columns(self, chunk: _RecordChunk, inputs: Sequence[str], build: ColumnBuilder) -> pl.DataFrame:
        """Apply `build` to the columns `inputs` of `chunk`. Raise `ValueError` if a result would replace a key."""
        new_columns = build(self._build_frame(chunk, inputs), chunk.fraction)
        for name in new_columns.columns:
            if any(name in record for record in chunk.records):
                raise ValueError(f"{self.name} already has a key {name!r}. Choose another with --name.")
        return new_columns

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        """Write a copy. JSON Lines output keeps the text of each line, and inserts the new keys at its end."""
        if path.suffix.lower() not in _LINES_SUFFIXES:
            super().write_copy(path, input_columns, build_columns)
            return
        with path.open("w", encoding="utf-8") as file:
            for chunk in self._iter_chunks():
                new_lines = self._build_new_columns(chunk, input_columns, build_columns).write_ndjson().splitlines()
                for record, line, new_line in zip(chunk.records, chunk.lines, new_lines, strict=True):
                    separator = "," if record else ""
                    file.write(f"{line.rstrip().removesuffix('}')}{separator}{new_line.removeprefix('{')}\n")


def _extract_records(document: Any, file_name: str) -> list[Any]:
    """Return the rows of a JSON document. A list of records is returned itself, not copied."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    keys = [key for key, value in document.items() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(keys) > 1:
        raise ValueError(f"{file_name} holds several lists of records: {format_list(keys)}. Keep one of them.")
    if keys:
        return document[keys[0]]
    if {"columns", "data"} <= document.keys():  # pandas, orient="split"
        return [dict(zip(map(str, document["columns"]), row, strict=True)) for row in document["data"]]
    containers: dict[str, Any] = {key: value for key, value in document.items() if isinstance(value, list | dict)}
    max_length = max(map(len, containers.values()), default=0)
    columns = {key: value for key, value in containers.items() if len(value) == max_length}
    if columns and all(isinstance(value, dict) for value in columns.values()):
        if len(document) > max_length:  # pandas, orient="index"
            return list(document.values())
        row_ids = next(iter(columns.values()))  # pandas, orient="columns"
        return [{key: values.get(row_id) for key, values in columns.items()} for row_id in row_ids]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] or [document]


class JsonDocumentTable(JsonLinesTable):
    """One JSON value: a list of records, an object that contains such a list, or an object of columns.

    The document is loaded entirely and forms one chunk. Row numbers count the records from 1.
    """

    def __init__(self, source: InputFile, options: ReadOptions) -> None:
        file_size = source.path.stat().st_size
        limits.check_limit(file_size, limits.MAX_JSON_BYTES, "bytes of JSON", "Write JSON Lines or Parquet.")
        self._document = _parse_json(source.path.read_text(source.detect_encoding(options)), source.name, 1)
        self._records = _extract_records(self._document, source.name)
        super().__init__(source, options)

    def _iter_chunks(self) -> Iterator[_RecordChunk]:
        if row_numbers := list(range(1, len(self._records) + 1)):
            self._check_records(self._records, row_numbers)
            yield _RecordChunk(self._records, row_numbers, [], 1.0)

    def format_location(self, row_number: int) -> str:
        return f"record {row_number:,} of {self.name}"

    def write_copy(self, path: Path, input_columns: Sequence[str], build_columns: ColumnBuilder) -> None:
        """Write a copy. JSON output keeps the fields of an object that encloses the records."""
        document, records, suffix = self._document, self._records, path.suffix.lower()
        # If the records are part of the document, and not derived from it, updating them also updates the document.
        is_object = isinstance(document, dict)
        is_enclosed = is_object and any(value is records or value is records[0] for value in document.values())
        problem = f"{self.name} holds more than its rows, which {path.suffix} would lose."
        if is_enclosed and suffix != ".json":
            raise ValueError(f"{problem} Write .json.")
        if not is_enclosed and suffix == ".json" and is_object and document.keys() != records[0].keys():
            raise ValueError(f"{problem} Save it as a list of records first.")
        if suffix not in (".json", *_LINES_SUFFIXES):
            InputTable.write_copy(self, path, input_columns, build_columns)
            return
        new_columns = self._build_new_columns(self._first_chunk, input_columns, build_columns)
        for record, new_fields in zip(records, new_columns.iter_rows(named=True), strict=True):
            record.update(new_fields)
        values = [document if is_enclosed else records] if suffix == ".json" else records
        path.write_text("".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values), "utf-8")


def open_json(source: InputFile, options: ReadOptions) -> InputTable:
    """Open JSON Lines or a JSON document. Whatever the suffix, two lines that start with "{" indicate JSON Lines."""
    with source.path.open(encoding=source.detect_encoding(options)) as file:
        initials = [line[0] for line in islice((line for line in file if not line.isspace()), 2)]
    if initials == ["{", "{"] or (initials == ["{"] and source.suffix in _LINES_SUFFIXES):
        return JsonLinesTable(source, options)
    return JsonDocumentTable(source, options)
