"""Conversion of Spark ML vectors, which Parquet and Arrow store as structs."""

from typing import Any

import polars as pl

_SPARK_VECTOR_FIELDS = ["type", "size", "indices", "values"]
_SPARK_DENSE_TYPE = 1


def is_spark_vector(column: pl.Series) -> bool:
    """Return whether `column` has the struct layout of Spark's `VectorUDT`."""
    return column.dtype == pl.Struct and column.struct.fields == _SPARK_VECTOR_FIELDS


def _to_dense_list(vector: dict[str, Any] | None) -> list[float] | None:
    if vector is None:
        return None
    if vector["type"] in (_SPARK_DENSE_TYPE, None):
        return vector["values"]
    nonzero_values = dict(zip(vector["indices"], vector["values"], strict=True))
    return [nonzero_values.get(index, 0.0) for index in range(vector["size"])]


def convert_spark_vectors(column: pl.Series) -> pl.Series:
    """Convert a column of dense or sparse Spark vectors to a column of lists. Nulls are preserved."""
    values = column.struct["values"].alias(column.name)
    if (column.struct["type"] != _SPARK_DENSE_TYPE).any():
        return pl.Series(column.name, [_to_dense_list(vector) for vector in column], values.dtype)
    return values
