"""`accumulate` and `apply_calibrator`, which process a table inside its engine without collecting it."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, TypedDict, Unpack, cast, overload

import polars as pl

from calibrant._data.aggregated import Counts, SoftLabels
from calibrant._data.censored import check_uncensored
from calibrant._data.columns import RowError
from calibrant._data.notions import NotionName
from calibrant._data.scores import PaddedArray, pad_values
from calibrant._export.sql import resolve_sql_dialect
from calibrant._streaming.accumulator import Accumulator
from calibrant._streaming.engines import append_columns, check_frame_columns, get_engine_name, reduce_partitions
from calibrant._summary.bins import DEFAULT_N_BINS
from calibrant._utils import limits
from calibrant._utils.arrays import ArrayLike, Label, to_host
from calibrant._utils.spark_vectors import convert_spark_vectors, is_spark_vector
from calibrant._utils.text import quote_sql
from calibrant._utils.threads import set_thread_limit

if TYPE_CHECKING:
    from calibrant._calibration.base import BaseCalibrator
    from calibrant._calibration.fitted import FittedCalibrator

type ColumnName = str | int  # pandas allows integer column names
type ColumnNames = ColumnName | Sequence[ColumnName]
# A validation error is returned instead of raised, because Dask and Spark wrap the exceptions of their tasks.
type _PartitionResult = dict[Label, Accumulator] | ValueError


def _to_column_list(columns: ColumnNames) -> list[ColumnName]:
    return [columns] if isinstance(columns, str | int) else list(columns)


def _select_columns(batch: pl.DataFrame, columns: list[ColumnName]) -> pl.Series | pl.DataFrame:
    """Return one column as a series, or several as a frame whose column names identify the classes."""
    names = list(map(str, columns))
    return batch[names[0]] if len(names) == 1 else batch.select(pl.selectors.by_name(names))


def _extract_scores(batch: pl.DataFrame, columns: list[ColumnName], logits: bool) -> ArrayLike:
    """Return the scores from one numeric column, one column per class, or one column of lists or Spark vectors."""
    scores = _select_columns(batch, columns)
    if isinstance(scores, pl.DataFrame) or not scores.dtype.is_nested():
        return scores
    if is_spark_vector(scores):
        scores = convert_spark_vectors(scores)
    lengths = (scores.list if scores.dtype == pl.List else scores.arr).len()
    if lengths.null_count() or not lengths.min():
        raise ValueError(f"Some lists in {columns[0]!r} are missing or empty.")
    return PaddedArray(pad_values(scores.explode().to_numpy(), lengths.to_numpy(), logits), lengths.to_numpy())


def _strip_row_number(error: ValueError) -> ValueError:
    """Remove the row number from `error`, since it is relative to a partition and so meaningless to the caller."""
    return ValueError(error.format_message("some row") if isinstance(error, RowError) else str(error))


@dataclass(frozen=True)
class _PartitionReducer:
    """Reduces the partitions of a table to one accumulator per group. Without `group_column`, the key is None.

    Attributes:
        empty_accumulator: Has the caller's options, and is copied for each group.
        label_columns: The columns for each constructor argument of `outcome_type`, or one list of label columns.
        outcome_type: None for hard labels.
    """

    empty_accumulator: Accumulator
    prob_columns: list[ColumnName]
    label_columns: list[list[ColumnName]]
    outcome_type: type[Counts | SoftLabels] | None
    group_column: ColumnName | None
    weight_column: ColumnName | None
    cluster_column: ColumnName | None

    @property
    def columns(self) -> list[ColumnName]:
        """The distinct columns to read."""
        optional = [name for name in (self.group_column, self.weight_column, self.cluster_column) if name is not None]
        return list(dict.fromkeys([*self.prob_columns, *chain(*self.label_columns), *optional]))

    def _split_by_group(self, batch: pl.DataFrame, known_keys: Iterable[Label]) -> dict[Label, pl.DataFrame]:
        if self.group_column is None:
            return {None: batch}
        keys = batch[str(self.group_column)]
        if keys.null_count() or (keys.dtype.is_float() and keys.is_nan().any()):
            raise ValueError(f"The group column {self.group_column!r} has missing values. Drop or fill those rows.")
        limits.check_limit(len({*known_keys, *keys.unique()}), limits.MAX_GROUPS, "groups")
        return {key: rows for (key,), rows in batch.partition_by(keys.name, as_dict=True).items()}

    def _update_accumulator(self, accumulator: Accumulator, rows: pl.DataFrame) -> None:
        scores = _extract_scores(rows, self.prob_columns, accumulator.logits)
        arguments = [_select_columns(rows, columns) for columns in self.label_columns]
        y = arguments[0] if self.outcome_type is None else self.outcome_type(*arguments)
        weights = None if self.weight_column is None else rows[str(self.weight_column)]
        clusters = None if self.cluster_column is None else rows[str(self.cluster_column)]
        accumulator.update(scores, y, sample_weight=weights, clusters=clusters)

    def reduce(self, batches: Iterable[pl.DataFrame]) -> _PartitionResult:
        groups: dict[Label, Accumulator] = {}
        try:
            for batch in batches:
                for key, rows in self._split_by_group(batch, groups).items():
                    self._update_accumulator(groups.setdefault(key, copy.copy(self.empty_accumulator)), rows)
        except ValueError as error:
            return _strip_row_number(error)
        return groups

    def merge(self, results: Iterable[_PartitionResult]) -> _PartitionResult:
        """Merge `results` without modifying them, since an engine may retry the task with the same inputs."""
        groups: dict[Label, Accumulator] = {}
        for result in results:
            if isinstance(result, ValueError):
                return result
            for key, accumulator in result.items():
                groups.setdefault(key, copy.copy(self.empty_accumulator)).merge(accumulator)
        return groups


class _AccumulateOptions(TypedDict, total=False):
    sample_weight: ColumnName | None
    clusters: ColumnName | None
    notions: NotionName | Sequence[NotionName] | None
    bins: int
    logits: bool
    classes: ArrayLike | None
    ignore_label: Label | None
    seed: int
    n_jobs: int | None


@overload
def accumulate(
    frame: object,
    prob: ColumnNames,
    label: ColumnNames | Counts | SoftLabels,
    *,
    by: None = ...,
    **options: Unpack[_AccumulateOptions],
) -> Accumulator: ...
@overload
def accumulate(
    frame: object,
    prob: ColumnNames,
    label: ColumnNames | Counts | SoftLabels,
    *,
    by: ColumnName,
    **options: Unpack[_AccumulateOptions],
) -> dict[Label, Accumulator]: ...
def accumulate(
    frame: object,
    prob: ColumnNames,
    label: ColumnNames | Counts | SoftLabels,
    *,
    by: ColumnName | None = None,
    sample_weight: ColumnName | None = None,
    clusters: ColumnName | None = None,
    notions: NotionName | Sequence[NotionName] | None = None,
    bins: int = DEFAULT_N_BINS,
    logits: bool = False,
    classes: ArrayLike | None = None,
    ignore_label: Label | None = None,
    seed: int = 0,
    n_jobs: int | None = None,
) -> Accumulator | dict[Label, Accumulator]:
    """Reduce a table to an `Accumulator` inside its engine. Only the summaries are sent to the caller.

    Args:
        frame: A Polars DataFrame or LazyFrame, an Arrow table, a DuckDB relation, or a pandas, Dask or Spark DataFrame.
        prob: The name of the prediction column, or one name per class.
        label: The name of the label column, or of one 0/1 column per class. `Counts` and `SoftLabels` take column
            names here, as in `Counts("clicks", "views")`.
        by: The name of a column to group by.
        sample_weight: The name of a column of weights.
        clusters: The name of a column of cluster ids. Rows with the same id are treated as dependent.
        notions: As in `Accumulator`, and likewise `bins`, `logits`, `classes`, `ignore_label` and `seed`.
        n_jobs: The number of threads for each accumulator. It does not limit the threads of the engine.

    Returns:
        An `Accumulator` or, with `by`, a dict from each group's value to its `Accumulator`, sorted by value.

    Examples:
        >>> import calibrant as cb, polars as pl
        >>> table = pl.DataFrame({"score": [0.2, 0.2, 0.9, 0.9], "clicked": [0, 1, 1, 1]})
        >>> round(cb.accumulate(table, "score", "clicked").ece(), 3)
        0.2
    """
    empty = Accumulator(
        notions=notions, bins=bins, logits=logits, classes=classes, ignore_label=ignore_label, seed=seed, n_jobs=n_jobs
    )
    for parameter, value in {"by": by, "sample_weight": sample_weight, "clusters": clusters}.items():
        if not isinstance(value, str | int | None):
            raise ValueError(f"{parameter} must be the name of a column of the table; got {type(value).__name__}.")
    check_uncensored(label, "accumulate", "Pass the whole columns to calibration_error or report.")
    outcome_type, arguments = (
        (type(label), label.columns) if isinstance(label, Counts | SoftLabels) else (None, [label])
    )
    label_columns = [_to_column_list(cast(ColumnNames, names)) for names in arguments if names is not None]
    reducer = _PartitionReducer(empty, _to_column_list(prob), label_columns, outcome_type, by, sample_weight, clusters)
    check_frame_columns(frame, reducer.columns)
    result = reduce_partitions(frame, reducer.columns, reducer.reduce, reducer.merge)
    if isinstance(result, ValueError):
        raise result
    groups = {key: accumulator for key, accumulator in result.items() if accumulator.n}
    if not groups:
        raise ValueError("The input is empty: the table has no rows.")
    limits.check_limit(len(groups), limits.MAX_GROUPS, "groups")
    return groups[None] if by is None else dict(sorted(groups.items()))


def get_output_columns(calibrator: FittedCalibrator, prefix: str = "calibrated") -> list[str]:
    """Return the names of the output columns: `prefix` for a binary calibrator, or else one per class or label."""
    classes = calibrator.score_classes_
    return [prefix] if len(classes) == 2 and not calibrator.multi_label_ else [f"{prefix}_{name}" for name in classes]


def apply_calibrator[F](
    calibrator: "BaseCalibrator", frame: F, prob: ColumnNames, *, name: str = "calibrated", n_jobs: int | None = None
) -> F:
    """Add columns of calibrated probabilities to a table.

    Args:
        calibrator: A fitted calibrator. If it uses features, they are read from the columns with the same names.
        frame: A table of any type that `accumulate` accepts.
        prob: The name of the score column, or one name per class. Columns are matched to classes by name if possible,
            and otherwise by position.
        name: The name of the new column. With three or more classes, the columns are named "{name}_{class}".
        n_jobs: The number of threads per partition, unless the calibrator has an `n_jobs` of its own.

    Returns:
        A table of the same type with the new columns appended. It is lazy if `frame` is.

    Examples:
        >>> import calibrant as cb, polars as pl
        >>> calibrator = cb.PriorShift(old_prior=0.5, new_prior=0.1).fit([0.5])
        >>> round(cb.apply_calibrator(calibrator, pl.DataFrame({"score": [0.9]}), "score")["calibrated"][0], 3)
        0.5
    """
    score_columns, outputs = _to_column_list(prob), get_output_columns(calibrator, name)
    score_columns = [score_columns[index] for index in calibrator.resolve_columns(score_columns)]
    columns_by_name = {str(column): column for column in check_frame_columns(frame, score_columns)}
    feature_columns = [columns_by_name.get(feature, feature) for feature in calibrator.features_]
    if conflicts := set(outputs) & set(check_frame_columns(frame, feature_columns)):
        raise ValueError(f"The table already has a column {min(conflicts)!r}. Pass another name.")
    if get_engine_name(frame) == "duckdb" and len(outputs) == 1 and not calibrator.unit_ and not feature_columns:
        # DuckDB can evaluate this case in SQL, without converting the table to pandas.
        dialect = resolve_sql_dialect("duckdb", None)
        expression = calibrator.build_sql_expressions(list(map(str, score_columns)), dialect)[-1]
        on_null = "error('A score is missing, NaN or outside [0, 1] at some row. Drop or fill those rows.')"
        return frame.project(f"*, COALESCE({expression}, {on_null}) AS {quote_sql(name)}")  # type: ignore[attr-defined]

    def calibrate_batch(batch: pl.DataFrame) -> pl.DataFrame:
        if batch.is_empty():
            return pl.DataFrame(schema=dict.fromkeys(outputs, pl.Float64))
        try:
            with set_thread_limit(n_jobs):
                scores = to_host(_extract_scores(batch, score_columns, calibrator.logits))
                probs = calibrator.calibrate_scores(scores, features=batch if feature_columns else None)
        except ValueError as error:
            raise _strip_row_number(error) from None
        return pl.DataFrame(probs[:, -len(outputs) :], schema=outputs, orient="row")

    return append_columns(frame, list(dict.fromkeys([*score_columns, *feature_columns])), outputs, calibrate_batch)
