"""Export of a calibrator to SQL: dialects, features and the validation of scores.

The arithmetic, in `sql_expressions`, is the same in every database. Dialects differ only in how they quote names and
compare text and dates. Feature codes are never computed in SQL: each lookup table and tree split becomes a condition
on the feature's column.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, get_args

import numpy as np

from calibrant._data.scores import MAX_SUM_ERROR
from calibrant._export.spec import ExportSpec
from calibrant._export.sql_expressions import (
    SQL_OPERATIONS,
    Expression,
    clip_expression,
    format_balanced_sum,
    format_number,
)
from calibrant._maps.features import FeatureBinning, Forest, format_date_edge
from calibrant._maps.formulas import PerLabelMap, TemperatureMap
from calibrant._maps.input_spec import UNIT_RANGES
from calibrant._maps.primitives import make_trace_node, translate_graph
from calibrant._utils import limits
from calibrant._utils.arrays import TINY, Array
from calibrant._utils.text import quote_sql

DialectName = Literal["standard", "sqlite", "duckdb", "postgresql", "mysql", "spark"]
Quote = Literal['"', "`"]

_MAX_SQL_CLASSES = 200
_MAX_SQL_SCORE = 1e100  # scores are clipped to this magnitude, because some databases raise an error on overflow
_MAX_DOUBLE_LITERAL = "1e308"  # infinity and NaN both compare above it, and both are missing feature values
_EFFECT_TOLERANCE = 1e-9  # the rounding error of each additive effect and leaf value


def _has_control_character(text: str) -> bool:
    return any(unicodedata.category(character) == "Cc" for character in text)


@dataclass(frozen=True)
class SqlDialect:
    """The syntax that differs between databases. In each template, {} is a column unless stated otherwise.

    Attributes:
        quote: The character that quotes identifiers.
        text_template: Casts to text with case-sensitive comparison; None if text features are unsupported.
        time_literal_template: A timestamp literal from ISO text in UTC; None if date features are unsupported.
        time_column_template: Makes a column comparable with that literal.
        hex_template: A string literal from hexadecimal UTF-8, for databases in which a backslash may be an escape.
        guard_template: A condition that is a syntax error in the databases that would misread the SQL.
    """

    quote: str
    text_template: str | None = "CAST({} AS VARCHAR)"
    time_literal_template: str | None = "TIMESTAMP '{}'"
    time_column_template: str = "{}"
    hex_template: str | None = None
    guard_template: str | None = None
    can_export_trees: bool = True

    def quote_identifier(self, name: str) -> str:
        if not name or "${" in name or _has_control_character(name):  # Spark substitutes ${...} anywhere in a query
            raise ValueError(
                f"The column name {name!r} is empty or contains a control character or ${{, which SQL cannot escape."
            )
        return quote_sql(name, self.quote)

    def quote_literal(self, text: str) -> str:
        if self.hex_template and re.search(r"[^\w .,:/+-]", text, re.ASCII):
            return self.hex_template.format(text.encode().hex())
        if _has_control_character(text):
            raise ValueError(f"The level {text!r} contains a control character, which SQL cannot escape.")
        return quote_sql(text, "'")

    def cast_to_text(self, column: str) -> str:
        """Return the SQL for `column` as text, with the empty string for NULL."""
        if self.text_template is None:
            raise ValueError("Databases that quote names with ` differ in how they compare text. Pass a dialect.")
        return f"COALESCE({self.text_template.format(column)}, '')"

    def format_timestamp(self, iso_text: str) -> str:
        if self.time_literal_template is None:
            raise ValueError("Databases differ in how they compare dates. Pass a dialect.")
        return self.time_literal_template.format(iso_text if " " in iso_text else f"{iso_text} 00:00:00")


_DIALECTS: dict[DialectName, SqlDialect] = {
    "standard": SqlDialect('"'),
    # SQLite would read an unknown name in double quotes as a string literal.
    "sqlite": SqlDialect("`", time_literal_template="julianday('{}')", time_column_template="julianday({})"),
    "duckdb": SqlDialect('"', time_literal_template="'{}+00'"),
    "postgresql": SqlDialect('"', time_literal_template="'{}+00'"),
    # MySQL compares text case-insensitively unless it is binary.
    "mysql": SqlDialect("`", text_template="CAST(CONVERT({} USING utf8mb4) AS BINARY)", hex_template="X'{}'"),
    "spark": SqlDialect("`", text_template=None, time_literal_template=None, can_export_trees=False),
}
_BACKTICK_DIALECT = SqlDialect("`", text_template=None, time_literal_template=None)
# MySQL and Spark would read a name in double quotes as a string literal, and return a wrong number without an error.
# Neither can parse NOTNULL.
_DEFAULT_DIALECT = SqlDialect(
    '"',
    time_literal_template=None,
    guard_template="{} NOTNULL /* for MySQL, Spark and others, export with a dialect */",
)


def resolve_sql_dialect(name: DialectName | None, quote: Quote | None) -> SqlDialect:
    """Return the dialect for the public options `dialect` and `quote`."""
    if name is not None and quote is not None:
        raise ValueError(f"dialect and quote are mutually exclusive; got dialect={name!r} and quote={quote!r}.")
    if name is not None:
        return _DIALECTS[limits.check_choice(name, "dialect", get_args(DialectName))]
    if quote is None:
        return _DEFAULT_DIALECT
    return _DIALECTS["standard"] if limits.check_choice(quote, "quote", get_args(Quote)) == '"' else _BACKTICK_DIALECT


@dataclass(frozen=True)
class _SqlFeature:
    """The translation of `encode_feature`. It formats conditions on the code as conditions on `column`."""

    dialect: SqlDialect
    column: Expression
    binning: FeatureBinning

    def _format_lower_edge(self, code: int) -> str:
        edge = self.binning.edges[code - 2]
        if self.binning.kind == "number":
            return format_number(edge)
        return "TRUE" if self.binning.kind == "flag" else self.dialect.format_timestamp(format_date_edge(edge))

    def format_min_code_condition(self, code: int) -> str:
        """Return a condition that is true if an ordered feature's code is at least `code`. It can be NULL if not."""
        is_number, is_date = self.binning.kind == "number", self.binning.kind == "date"
        column = self.dialect.time_column_template.format(self.column) if is_date else self.column.text
        for marker in self.binning.missing_values:
            column = f"NULLIF({column}, {format_number(marker)})"
        edge = self._format_lower_edge(code) if code > 1 else None
        if code <= self.binning.missing_code:  # missing values must satisfy the condition
            and_is_finite = f" AND {column} >= -{_MAX_DOUBLE_LITERAL}" if is_number else ""
            return f"({column} < {edge}{and_is_finite}) IS NOT TRUE" if edge else "1 = 1"
        if is_number:
            return f"{column} BETWEEN {edge or '-' + _MAX_DOUBLE_LITERAL} AND {_MAX_DOUBLE_LITERAL}"
        return f"{column} >= {edge}" if edge else f"{column} IS NOT NULL"

    def format_split_condition(self, threshold: int) -> str:
        """Return a condition that is true if a sample goes right at a split with this `threshold`."""
        if self.binning.is_ordered:
            return self.format_min_code_condition(threshold + 1)
        # Code 0 is any text that is not among the levels.
        levels = [level for level, code in self.binning.level_codes.items() if threshold in (code, 0)]
        column = self.dialect.cast_to_text(self.column.text)
        return f"{column} {'IN' if threshold else 'NOT IN'} ({', '.join(map(self.dialect.quote_literal, levels))})"


def _translate_lookup(feature: _SqlFeature, table: Array) -> Expression:
    values = [format_number(value, _EFFECT_TOLERANCE) for value in table]
    if feature.binning.is_ordered:
        codes = [code for code in range(len(table) - 1, 0, -1) if values[code] != values[code - 1]]
        operand, branches = "", [(feature.format_min_code_condition(code), code) for code in codes]
    else:
        operand = feature.dialect.cast_to_text(feature.column.text) + " "
        branches = [(feature.dialect.quote_literal(level), code) for level, code in feature.binning.level_codes.items()]
    cases = "".join(f"WHEN {condition} THEN {values[code]} " for condition, code in branches)
    text = f"CASE {operand}{cases}ELSE {values[0]} END" if cases else f"({values[0]})"
    return Expression(text, table.min(), table.max())


class _SqlTree(NamedTuple):
    """A subtree as a CASE expression, to which more WHEN clauses can be prepended."""

    cases: str
    else_value: str
    n_leaves: int

    def __str__(self) -> str:
        return f"CASE {self.cases}ELSE {self.else_value} END" if self.cases else self.else_value


def _translate_forest(first_feature: _SqlFeature, remaining_features: list[_SqlFeature], forest: Forest) -> Expression:
    features = [first_feature, *remaining_features]

    def join_subtrees(feature: int, threshold: int, left: _SqlTree, right: _SqlTree) -> _SqlTree:
        # Nest only the smaller subtree, because parsers limit the depth of CASE expressions.
        condition, nested, flat = features[feature].format_split_condition(threshold), right, left
        if left.n_leaves < right.n_leaves:
            condition, nested, flat = f"({condition}) IS NOT TRUE", left, right
        return _SqlTree(f"WHEN {condition} THEN {nested} {flat.cases}", flat.else_value, left.n_leaves + right.n_leaves)

    trees = forest.reduce_trees(lambda value: _SqlTree("", format_number(value, _EFFECT_TOLERANCE), 1), join_subtrees)
    bound = sum(np.abs(leaves).max(initial=0) for leaves in np.split(forest.leaf_values, forest.leaf_offsets))
    return Expression(format_balanced_sum(list(map(str, trees))), -bound, bound)


def _check_sql_support(spec: ExportSpec, n_columns: int, dialect: SqlDialect) -> None:
    if spec.feature_map and not dialect.can_export_trees:
        raise ValueError("Spark runs out of memory on the SQL of a calibrator with features. Use apply_calibrator.")
    n_classes = len(spec.classes)
    if n_columns != n_classes and not (spec.is_binary and n_columns == 1):
        raise ValueError(f"The calibrator has {n_classes} classes, so it needs as many column names; got {n_columns}.")
    if n_classes > 2 and (spec.feature_map or not isinstance(spec.base_map, TemperatureMap | PerLabelMap)):
        raise ValueError(
            "With three or more classes, only temperature scaling and prior shift, without features, export to SQL. "
            "Use ONNX."
        )
    limits.check_limit(n_classes, _MAX_SQL_CLASSES, "classes in SQL", "Use ONNX.")


def _get_score_range(spec: ExportSpec) -> tuple[float, float]:
    """Return the lowest and the highest valid score."""
    is_multiclass = not (spec.is_binary or spec.is_multi_label)
    low, high = (-np.inf, np.inf) if spec.logits else (-1e-4, 1.0001)
    if spec.input_spec.unit:
        low, high = UNIT_RANGES[spec.input_spec.unit]
    return low, _MAX_SQL_SCORE if spec.logits and is_multiclass else high


def _build_validity_conditions(spec: ExportSpec, names: list[str], dialect: SqlDialect) -> list[str]:
    """Return the conditions that the scores in the quoted columns `names` must satisfy."""
    low, high = _get_score_range(spec)
    conditions = [dialect.guard_template.format(names[0])] if dialect.guard_template else []
    for name in names:
        # Databases order NaN above every number. The second form rejects it too, since its negative is also NaN.
        conditions.append(f"{name} <= {format_number(high)}" if high < np.inf else f"({name} <= 0 OR - {name} <= 0)")
        if low > -np.inf:
            conditions.append(f"{name} >= {format_number(low)}")
        conditions += [f"{name} <> {format_number(marker)}" for marker in spec.input_spec.missing_numbers]
    if len(names) == 1 or spec.is_multi_label:
        return conditions
    if spec.logits or spec.input_spec.unit in ("odds", "log-probs"):  # some class must have a nonzero probability
        has_finite_score = " OR ".join(f"ABS({name}) < {format_number(_MAX_SQL_SCORE)}" for name in names)
        return [*conditions, f"({has_finite_score})"]
    total = 100 if spec.input_spec.unit == "percent" else 1
    min_sum, max_sum = format_number(total * (1 - MAX_SUM_ERROR)), format_number(total * (1 + MAX_SUM_ERROR))
    return [*conditions, f"{format_balanced_sum(names)} BETWEEN {min_sum} AND {max_sum}"]


def to_sql(spec: ExportSpec, column_names: list[str], dialect: SqlDialect) -> list[str]:
    """Return a SQL expression for the calibrated probability of each score column. Invalid scores give NULL.

    Args:
        column_names: The unquoted score columns: one per class or, if binary, possibly only the positive class's.
    """
    _check_sql_support(spec, len(column_names), dialect)
    names = list(map(dialect.quote_identifier, column_names))
    columns = []
    for name in names:
        as_double = Expression(f"({name}*1e0)", *_get_score_range(spec))
        columns.append(replace(clip_expression(as_double, -_MAX_SQL_SCORE, _MAX_SQL_SCORE), column=name))
    scores = spec.prepare_scores(make_trace_node("input", columns), len(names))
    features = [make_trace_node("input", Expression(dialect.quote_identifier(item.name))) for item in spec.binnings]
    operations, encode_feature = SQL_OPERATIONS.copy(), partial(_SqlFeature, dialect)
    operations.update(encode_feature=encode_feature, lookup=_translate_lookup, sum_trees=_translate_forest)
    probs = translate_graph(spec.calibrate(scores, features), operations, "SQL")
    if spec.is_binary:
        probs = [probs] if len(names) == 1 else [f"(1e0 - {probs})", probs]
    is_valid = " AND ".join(_build_validity_conditions(spec, names, dialect))
    # This affine map excludes 0 and 1. Unlike clipping, it does not repeat the expression.
    factor, offset = format_number(1 - 2.0**-52), format_number(TINY)
    return [f"CASE WHEN {is_valid} THEN {prob} * {factor} + {offset} END" for prob in probs]
