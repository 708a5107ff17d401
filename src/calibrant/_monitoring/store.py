"""The SQLite database in which a monitor with ids holds each prediction until its label is final.

A *record* is one prediction in a structured array (see `build_record_dtype`). It is *pending* until it has a mature
label, then counted, and *revisable* for as long as a later label may still replace its outcome. An *early label* is one
whose prediction has not arrived. Of a counted record's outcome, a one-byte *digest* is kept until the next restart.
"""

import json
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

import numpy as np

from calibrant._data.outcomes import LabeledSamples
from calibrant._monitoring.batch import ArrivedOutcomes, PredictionArrays, StreamSchema
from calibrant._utils.arrays import Array, split_by_code
from calibrant._utils.atomic import PathLike, replace_atomically
from calibrant._utils.threads import make_blocks

_CREATE_TABLES_SQL = """
CREATE TABLE document (text TEXT NOT NULL);
CREATE TABLE ids (key INTEGER PRIMARY KEY, location INTEGER NOT NULL);
CREATE TABLE pending (last_row INTEGER PRIMARY KEY, first_labeled_time REAL, records BLOB NOT NULL);
CREATE INDEX pending_by_time ON pending (first_labeled_time);
CREATE TABLE revisable (records BLOB NOT NULL);
CREATE TABLE digests (chunk INTEGER PRIMARY KEY, digests BLOB NOT NULL);
CREATE TABLE early_labels (key INTEGER PRIMARY KEY, outcome BLOB NOT NULL);
"""
_CHUNK_BYTES = 1 << 18  # per blob of records; a single late label rewrites the entire blob
_DIGESTS_PER_CHUNK = 1 << 14
_MAX_IDS_PER_STATEMENT = 500
_TIMEOUT_SECONDS = 60
_UNKNOWN_LABEL = -1  # in a multi-label outcome


def build_record_dtype(schema: StreamSchema) -> np.dtype:
    """Return the dtype of a record, which is part of the file format.

    It has a unique increasing "row" number, the fields of `PredictionArrays`, and an "outcome". The outcome holds the
    count or soft label of each class, or NaN until it arrives. "is_confirmed" is 1 if the outcome arrived separately
    from the prediction.
    """
    fields = [("row", "<i8", ()), ("times", "<f8", ()), ("weights", "<f8", ()), ("scores", "<f8", schema.score_shape)]
    fields += [("outcome", "<f8", (len(schema.classes),)), ("is_confirmed", "<i8", ())]
    if schema.has_clusters:
        fields.append(("clusters", "<u8", ()))
    if schema.has_groups:
        fields.append(("groups", "<i8", ()))
    if schema.has_raw_scores:
        fields.append(("raw_scores", "<f8", schema.score_shape))
    return np.dtype(fields)


def has_outcome(records: Array) -> Array:
    return ~np.isnan(records["outcome"][:, 0])


def assign_outcomes(records: Array, indices: Array, outcomes: Array, is_confirmed: bool) -> bool:
    """Set the outcomes of `records[indices]` in place, ignoring NaN, and return whether any record was written.

    A confirmed outcome is replaced only by another one, because resent predictions may still carry placeholder labels.
    """
    mask = ~np.isnan(outcomes[:, 0]) & (records["is_confirmed"][indices] <= is_confirmed)
    records["outcome"][indices[mask]] = outcomes[mask]
    records["is_confirmed"][indices[mask]] = is_confirmed
    return bool(mask.any())


def compute_digests(outcomes: Array, is_confirmed: Array | bool) -> Array:
    """Return an int8 checksum in [1, 127] of each row of `outcomes`, negated where `is_confirmed`."""
    checksums = 1 + np.rint(outcomes @ (1000 * np.sqrt(np.arange(2, outcomes.shape[1] + 2)))) % 127
    return np.where(is_confirmed, -checksums, checksums).astype(np.int8)


def build_outcome_matrix(outcomes: ArrivedOutcomes, n_classes: int) -> Array:
    """Return the "outcome" field of each prediction's record, shape (n_predictions, n_classes)."""
    observed, indices = outcomes.observed, outcomes.prediction_indices
    matrix = np.zeros((len(outcomes.has_outcome), n_classes))
    if observed.labels.ndim == 2:
        matrix[:] = _UNKNOWN_LABEL
        label_mask = True if observed.label_mask is None else observed.label_mask
        matrix[indices] = np.where(label_mask, observed.labels.astype(float), _UNKNOWN_LABEL)
    else:
        np.add.at(matrix, (indices, observed.labels), 1.0 if observed.freq_weights is None else observed.freq_weights)
    matrix[~outcomes.has_outcome] = np.nan
    return matrix


def unpack_records(records: Array, is_multi_label: bool) -> tuple[PredictionArrays, ArrivedOutcomes]:
    """Convert records that all have an outcome back to predictions and outcomes."""
    names = [name for name in records.dtype.names or () if name not in ("row", "outcome", "is_confirmed")]
    arrays = {name: records[name].copy() for name in names}
    if (arrays["weights"] == 1).all():
        del arrays["weights"]
    matrix = records["outcome"]
    if is_multi_label:
        indices = np.flatnonzero((matrix != _UNKNOWN_LABEL).any(axis=1))
        label_mask = matrix[indices] != _UNKNOWN_LABEL
        labels = (matrix[indices] == 1).astype(np.uint8)
        observed = LabeledSamples(labels, indices, label_mask=None if label_mask.all() else label_mask)
    else:
        indices, labels = np.nonzero(matrix)
        freq_weights = matrix[indices, labels]
        observed = LabeledSamples(labels, indices, None if (freq_weights == 1).all() else freq_weights)
    return PredictionArrays(**arrays), ArrivedOutcomes(observed, np.ones(len(records), bool))


def _split_into_chunks(records: Array) -> list[Array]:
    return [records[block] for block in make_blocks(len(records), max(_CHUNK_BYTES // records.itemsize, 1))]


@cache
def _build_insert_statement(n_keys: int) -> str:
    return f"INSERT OR IGNORE INTO ids VALUES {', '.join('(?, ?)' for _ in range(n_keys))}"


@cache
def _build_lookup_query(n_keys: int) -> str:
    """Return a query for the indices of the stored keys among `n_keys` and their locations, each joined by commas."""
    keys = ", ".join(f"({index}, ?)" for index in range(n_keys))
    return f"SELECT group_concat(column1), group_concat(location) FROM (VALUES {keys}) CROSS JOIN ids ON key = column2"


@contextmanager
def translate_sqlite_errors(name: object) -> Iterator[None]:
    """Raise SQLite's errors as OSError or ValueError, with the database's `name` in the message."""
    try:
        yield
    except sqlite3.OperationalError as error:
        raise OSError(f"{name} cannot be used as a monitor's database: {error}.") from error
    except sqlite3.DatabaseError as error:
        raise ValueError(f"{name} is damaged: {error}.") from error


class RecordStore:
    """The database of a monitor with ids. Pending records are stored in chunks, ordered by row number.

    Args:
        path: An existing database to modify in place. By default a temporary one is created, which SQLite keeps in
            memory until it outgrows the page cache.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = path and Path(path).resolve()
        self._db = sqlite3.connect(self.path or "", timeout=_TIMEOUT_SECONDS, autocommit=True, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.executescript("PRAGMA trusted_schema = OFF; PRAGMA cache_size = -262144;")
        if path is None:
            self._db.executescript(_CREATE_TABLES_SQL)

    @classmethod
    def copy_file(cls, path: PathLike) -> RecordStore:
        """Return a temporary copy of the database at `path`."""
        store = cls()
        with closing(sqlite3.connect(Path(path).resolve(), timeout=_TIMEOUT_SECONDS)) as source:
            source.backup(store._db)
        return store

    @classmethod
    def deserialize(cls, data: bytes) -> RecordStore:
        """Return a temporary database from the result of `serialize`."""
        store = cls()
        with closing(sqlite3.connect(":memory:")) as source:
            source.deserialize(data)
            source.backup(store._db)
        return store

    def serialize(self) -> bytes:
        return self._db.serialize()

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Roll back the block's changes if it raises. Transactions may be nested."""
        self._db.execute("SAVEPOINT batch")
        try:
            yield
        except BaseException:
            if self._db.in_transaction:  # SQLite rolls back by itself after some errors
                self._db.executescript("ROLLBACK TO batch; RELEASE batch;")
            raise
        self._db.execute("RELEASE batch")

    def read_document(self) -> str:
        return "".join(text for (text,) in self._db.execute("SELECT text FROM document"))

    def save(self, path: PathLike, document: str) -> None:
        """Store the monitor's JSON `document`, and copy the database to `path` unless it is that file."""
        with self.open_transaction():
            self._db.execute("DELETE FROM document")
            self._db.execute("INSERT INTO document VALUES (?)", [document])
        if Path(path).resolve() == self.path:
            return
        # A crashed writer's rollback journal must be consumed first, or SQLite would apply it to the new file.
        if Path(f"{Path(path).resolve()}-journal").exists():
            with closing(sqlite3.connect(path, timeout=_TIMEOUT_SECONDS)) as previous:
                previous.executescript("BEGIN EXCLUSIVE; COMMIT;")
        with replace_atomically(path) as temporary_path, closing(sqlite3.connect(temporary_path)) as target:
            target.execute("PRAGMA journal_mode = OFF")
            self._db.backup(target)

    def find_locations(self, keys: Array) -> Array:
        """Return the location of each of `keys`, or -1 if it is not stored. Sorted keys are fastest."""
        locations = np.full(len(keys), -1)
        for block in make_blocks(len(keys), _MAX_IDS_PER_STATEMENT):
            result = self._db.execute(_build_lookup_query(block.stop - block.start), keys[block].tolist()).fetchone()
            if result[0]:
                indices, values = (np.fromstring(text, np.int64, sep=",") for text in result)
                locations[block.start + indices] = values
        return locations

    def add_locations(self, keys: Array, locations: Array) -> Array:
        """Insert those of the distinct `keys` that are new, and return the stored location of every key."""
        pairs = np.column_stack([keys, locations])
        stored_locations = locations.copy()
        for block in make_blocks(len(keys), _MAX_IDS_PER_STATEMENT):
            n_keys = block.stop - block.start
            if self._db.execute(_build_insert_statement(n_keys), pairs[block].ravel().tolist()).rowcount < n_keys:
                stored_locations[block] = self.find_locations(keys[block])
        return stored_locations

    def _select_early_labels(self, columns: str, keys: Array) -> sqlite3.Cursor:
        """Select `columns` of the early labels with one of `keys`. The column `keys.key` is the index into `keys`."""
        query = f"SELECT {columns} FROM json_each(?) AS keys CROSS JOIN early_labels ON early_labels.key = keys.value"
        return self._db.execute(query, [json.dumps(keys.tolist())])

    def add_early_labels(self, keys: Array, outcomes: Array) -> int:
        """Insert or replace early labels, and return the number inserted."""
        (n_replaced,) = self._select_early_labels("count(*)", keys).fetchone()
        pairs = zip(keys.tolist(), map(np.ndarray.tobytes, outcomes.astype("<f8")), strict=True)
        self._db.executemany("INSERT OR REPLACE INTO early_labels VALUES (?, ?)", pairs)
        return len(keys) - int(n_replaced)

    def remove_early_labels(self, keys: Array, n_classes: int) -> tuple[Array, Array]:
        """Remove the early labels of `keys`. Return their indices into `keys`, and outcomes of shape (n, n_classes)."""
        matches = self._select_early_labels("keys.key, outcome", keys).fetchall()
        indices = np.array([index for index, _ in matches], np.intp)
        self._db.executemany("DELETE FROM early_labels WHERE key = ?", keys[indices, None].tolist())
        return indices, np.frombuffer(b"".join(outcome for _, outcome in matches), "<f8").reshape(-1, n_classes)

    def read_chunks(self, dtype: np.dtype, max_time: float | None = None) -> Iterator[tuple[int, Array]]:
        """Yield the key and records of each pending chunk, or only of those with a label at or before `max_time`."""
        condition, parameters = ("", []) if max_time is None else ("WHERE first_labeled_time <= ?", [max_time])
        for (last_row,) in sorted(self._db.execute(f"SELECT last_row FROM pending {condition}", parameters)):
            (blob,) = self._db.execute("SELECT records FROM pending WHERE last_row = ?", [last_row]).fetchone()
            yield last_row, np.frombuffer(blob, dtype)

    def write_chunk(self, last_row: int, records: Array) -> None:
        """Write the pending chunk with the key `last_row`, or delete it if `records` is empty."""
        if not len(records):
            self._db.execute("DELETE FROM pending WHERE last_row = ?", [last_row])
            return
        labeled_times = records["times"][has_outcome(records)]
        first_time = float(labeled_times.min()) if len(labeled_times) else None
        self._db.execute("INSERT OR REPLACE INTO pending VALUES (?, ?, ?)", [last_row, first_time, records.tobytes()])

    def add_pending(self, records: Array) -> None:
        for chunk in _split_into_chunks(records):
            self.write_chunk(int(chunk["row"][-1]), chunk)

    def set_outcomes(self, dtype: np.dtype, row_numbers: Array, outcomes: Array, is_confirmed: bool) -> int:
        """Assign outcomes to the pending records among `row_numbers`, and return how many are pending."""
        order = np.argsort(row_numbers)
        row_numbers, outcomes = row_numbers[order], outcomes[order]
        query = "SELECT last_row, records FROM pending WHERE last_row >= ? ORDER BY last_row LIMIT 1"
        start = n_pending = 0
        while start < len(order) and (chunk := self._db.execute(query, [int(row_numbers[start])]).fetchone()):
            last_row, records = chunk[0], np.frombuffer(chunk[1], dtype).copy()
            stop = int(row_numbers.searchsorted(last_row, "right"))
            indices = records["row"].searchsorted(row_numbers[start:stop]).clip(max=len(records) - 1)
            is_pending = records["row"][indices] == row_numbers[start:stop]
            if assign_outcomes(records, indices[is_pending], outcomes[start:stop][is_pending], is_confirmed):
                self.write_chunk(last_row, records)
            n_pending += int(is_pending.sum())
            start = stop
        return n_pending

    def discard_before(self, dtype: np.dtype, time: float) -> int:
        """Remove the pending records before `time`, and return their number."""
        n_discarded = 0
        for last_row, records in self.read_chunks(dtype):
            remaining = records[records["times"] >= time]
            self.write_chunk(last_row, remaining)
            n_discarded += len(records) - len(remaining)
        return n_discarded

    def _iter_digest_chunks(self, row_numbers: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yield the key and digests of each chunk that holds any of `row_numbers`, and the indices of those."""
        keys = row_numbers // _DIGESTS_PER_CHUNK
        first_key = int(keys.min()) if len(keys) else 0
        query = "SELECT max(digests) FROM digests WHERE chunk = ?"
        for offset, indices in split_by_code(keys - first_key).items():
            (blob,) = self._db.execute(query, [first_key + offset]).fetchone()
            yield first_key + offset, np.frombuffer(bytearray(blob or _DIGESTS_PER_CHUNK), np.int8), indices

    def read_digests(self, row_numbers: Array) -> Array:
        """Return the digest of each record's counted outcome, or 0 if it has not been counted since a restart."""
        digests = np.zeros(len(row_numbers), np.int8)
        for _, chunk, indices in self._iter_digest_chunks(row_numbers):
            digests[indices] = chunk[row_numbers[indices] % _DIGESTS_PER_CHUNK]
        return digests

    def write_digests(self, row_numbers: Array, digests: Array) -> None:
        for key, chunk, indices in self._iter_digest_chunks(row_numbers):
            chunk[row_numbers[indices] % _DIGESTS_PER_CHUNK] = digests[indices]
            self._db.execute("INSERT OR REPLACE INTO digests VALUES (?, ?)", [key, chunk.tobytes()])

    def clear_digests(self) -> None:
        self._db.execute("DELETE FROM digests")

    def add_revisable(self, records: Array) -> None:
        blobs = ([chunk.tobytes()] for chunk in _split_into_chunks(records))
        self._db.executemany("INSERT INTO revisable VALUES (?)", blobs)

    def read_revisable(self, dtype: np.dtype) -> Array:
        blobs = self._db.execute("SELECT records FROM revisable ORDER BY rowid")
        return np.frombuffer(bytearray().join(blob for (blob,) in blobs), dtype)

    def clear_revisable(self) -> None:
        self._db.execute("DELETE FROM revisable")
