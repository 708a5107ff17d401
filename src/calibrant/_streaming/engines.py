"""Operations on the partitions of a Polars, pandas, Arrow, DuckDB, Dask or Spark table.

Callbacks receive each partition as a Polars frame, so they are written once for all engines.
"""

import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from compression import zstd
from itertools import batched
from typing import TYPE_CHECKING, Any

import polars as pl

from calibrant._data.columns import get_column_names
from calibrant._utils.arrays import Label
from calibrant._utils.limits import import_optional
from calibrant._utils.text import quote_sql

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

type EngineFrame = Any  # the engines are optional dependencies, so their types cannot be named
type _Transform = Callable[[pl.DataFrame], pl.DataFrame]
# Spark and Dask evaluate the annotations of a callback. An alias stays lazy, so it needs no import at run time.
type ArrowBatches = Iterator[pa.RecordBatch]
type PandasFrame = pd.DataFrame

_ROWS_PER_BATCH = 1 << 19
_MERGE_FAN_IN = 8
# Replacements for the DuckDB types that do not convert to Polars through pandas.
_DUCKDB_CAST_TYPES = {"decimal": "DOUBLE", "enum": "VARCHAR", "uuid": "VARCHAR", "array": "DOUBLE[]"}


def get_engine_name(frame: EngineFrame) -> str:
    """Return the name of the package that defines the type of `frame`."""
    package = type(frame).__module__.partition(".")[0].lstrip("_")
    if package not in ("polars", "pandas", "duckdb", "dask", "pyspark", "pyarrow"):
        raise ValueError(
            "frame must be a Polars, pandas, Dask or Spark frame, an Arrow table or a DuckDB relation; "
            f"got {type(frame).__name__}."
        )
    return package


def check_frame_columns(frame: EngineFrame, required: Iterable[Label]) -> list[Any]:
    """Return the column names of `frame`, after checking that they include `required`."""
    columns = frame.collect_schema().names() if get_engine_name(frame) == "polars" else get_column_names(frame) or []
    for name in required:
        if name not in columns:
            raise ValueError(f"There is no column {name!r}. The columns are {columns}.")
    return columns


def _from_pandas(partition: PandasFrame, columns: Sequence[Label]) -> pl.DataFrame:
    """Convert `columns` of `partition` to Polars, which requires string column names."""
    return pl.from_pandas(partition[list(columns)].set_axis(list(map(str, columns)), axis=1))


def _rename_spark_columns(frame: EngineFrame) -> EngineFrame:
    """Rename the columns to c0, c1, ..., because `mapInArrow` fails on names with a dot or a backtick."""
    return frame.toDF(*(f"c{index}" for index in range(len(frame.columns))))


def reduce_partitions[T](
    frame: EngineFrame,
    columns: list[Any],
    reduce: Callable[[Iterable[pl.DataFrame]], T],
    merge: Callable[[Iterable[T]], T],
) -> T:
    """Reduce `columns` of `frame` to one value.

    Args:
        reduce: Reduces some batches of rows. Dask and Spark call it on their workers.
        merge: Combines results of `reduce` or of earlier calls to `merge`.
    """
    engine = get_engine_name(frame)
    if engine == "polars":
        return reduce(frame.lazy().select(pl.selectors.by_name(columns)).collect_batches(chunk_size=_ROWS_PER_BATCH))
    if engine == "pandas":
        return reduce([_from_pandas(frame, columns)])
    if engine == "pyarrow":
        return reduce(pl.DataFrame(frame.select(columns)).iter_slices(_ROWS_PER_BATCH))
    if engine == "duckdb":
        selected = frame.project(", ".join(map(quote_sql, columns)))
        return reduce(map(pl.DataFrame, import_optional("pyarrow", "duckdb").RecordBatchReader.from_stream(selected)))
    if engine == "dask":
        delayed = import_optional("dask", "dask").delayed
        reduce_later = delayed(lambda partition: reduce([_from_pandas(partition, columns)] if len(partition) else []))
        tasks = [reduce_later(partition) for partition in frame[columns].to_delayed()]
        while len(tasks) > 1:
            tasks = [delayed(merge)(list(group)) for group in batched(tasks, _MERGE_FAN_IN, strict=False)]
        return tasks[0].compute()

    def reduce_on_executor(batches: ArrowBatches) -> ArrowBatches:
        result = reduce(pl.DataFrame(batch.rename_columns(columns)) for batch in batches)
        yield import_optional("pyarrow", "spark").record_batch({"state": [zstd.compress(pickle.dumps(result))]})

    selected = _rename_spark_columns(frame).select([f"c{frame.columns.index(name)}" for name in columns])
    rows = selected.mapInArrow(reduce_on_executor, "state binary").collect()
    return merge(pickle.loads(zstd.decompress(row.state)) for row in rows)


def _append_arrow_columns(table: EngineFrame, inputs: list[str], compute: _Transform) -> EngineFrame:
    for column in compute(pl.DataFrame(table.select(inputs))):
        table = table.append_column(column.name, column.to_arrow())
    return table


def _append_duckdb_columns(
    relation: EngineFrame, inputs: list[str], outputs: list[str], compute: _Transform
) -> EngineFrame:
    """Implement `append_columns` with `relation.map`, which is lazy and stays on the relation's connection.

    `map` converts to pandas, which cannot represent every DuckDB type. So each existing column passes through as
    text: "." and its value, or "" for NULL. In pandas, columns have positional aliases.
    """
    import_optional("pandas", "duckdb")
    types = dict(zip(relation.columns, relation.types, strict=True))
    text_columns, restored_columns = {}, []
    for index, (name, dtype) in enumerate(zip(relation.columns, relation.types, strict=True)):
        text_columns[f"c{index}"] = f"COALESCE('.' || CAST({quote_sql(name)} AS VARCHAR), '')"
        restored_columns.append(f"CAST(SUBSTR(NULLIF(c{index}, ''), 2) AS {dtype}) AS {quote_sql(name)}")
    input_columns = {
        f"s{index}": f"CAST({quote_sql(name)} AS {_DUCKDB_CAST_TYPES.get(types[name].id, types[name])})"
        for index, name in enumerate(inputs)
    }
    output_names = {f"n{index}": name for index, name in enumerate(outputs)}
    # DuckDB reads a returned frame's memory after it releases its reference, so keep each thread's last frame alive.
    last_results: dict[int, PandasFrame] = {}

    def transform_chunk(chunk: PandasFrame) -> PandasFrame:
        computed = compute(_from_pandas(chunk[list(input_columns)].set_axis(inputs, axis=1), inputs))
        arrays = {alias: computed[name].to_numpy() for alias, name in output_names.items()}
        last_results[threading.get_ident()] = result = chunk[list(text_columns)].astype(object).assign(**arrays)
        return result

    encoded = relation.project(", ".join(f"{sql} AS {alias}" for alias, sql in (text_columns | input_columns).items()))
    mapped = encoded.map(transform_chunk, schema=dict.fromkeys(text_columns, str) | dict.fromkeys(output_names, float))
    new_columns = [f"{alias} AS {quote_sql(name)}" for alias, name in output_names.items()]
    return mapped.project(", ".join(restored_columns + new_columns))


def append_columns(frame: EngineFrame, inputs: list[Any], outputs: list[str], compute: _Transform) -> EngineFrame:
    """Return `frame` with new float64 columns. The result is lazy if `frame` is.

    Args:
        inputs: The columns that `compute` reads.
        outputs: The names of the new columns.
        compute: Maps a partition to a frame with the columns `outputs`.
    """
    engine = get_engine_name(frame)

    def append_to_pandas(partition: PandasFrame) -> PandasFrame:
        computed = compute(_from_pandas(partition, inputs))
        return partition.assign(**{column.name: column.to_numpy() for column in computed})

    if isinstance(frame, pl.DataFrame):
        return frame.hstack(compute(frame))
    if engine == "polars":
        return frame.map_batches(
            lambda batch: batch.hstack(compute(batch)),
            schema={**frame.collect_schema(), **dict.fromkeys(outputs, pl.Float64)},
            streamable=True,
            predicate_pushdown=False,
            projection_pushdown=False,
        )
    if engine == "pandas":
        return append_to_pandas(frame)
    if engine == "pyarrow":
        return _append_arrow_columns(frame, inputs, compute)
    if engine == "dask":
        return frame.map_partitions(append_to_pandas, meta=frame._meta.assign(**dict.fromkeys(outputs, 0.0)))
    if engine == "duckdb":
        return _append_duckdb_columns(frame, inputs, outputs, compute)

    columns, types = frame.columns, import_optional("pyspark.sql.types", "spark")

    def append_on_executor(batches: ArrowBatches) -> ArrowBatches:
        return (_append_arrow_columns(batch.rename_columns(columns), inputs, compute) for batch in batches)

    new_fields = [types.StructField(name, types.DoubleType()) for name in outputs]
    schema = types.StructType([*frame.schema.fields, *new_fields])
    return _rename_spark_columns(frame).mapInArrow(append_on_executor, schema)
