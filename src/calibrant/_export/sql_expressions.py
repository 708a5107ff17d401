"""Translation of traced operations to SQL arithmetic that uses only CASE, LN, EXP and ABS.

A SQL expression has no variables, so a value that is used twice is written twice. To keep the text short, each
expression tracks its range by interval arithmetic, and a clipping bound outside that range is omitted. A multiclass
value is a list with one expression per class.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from calibrant._data.scores import SUM_TOLERANCE
from calibrant._kernels.logistic import sigmoid
from calibrant._utils.arrays import TINY, Array

_MAX_EXPONENT = 700  # PostgreSQL and MySQL raise an error if EXP overflows or underflows
_MAX_SOFTMAX_EXPONENT = 600  # lower, so that the sum of the exponentials cannot overflow
_INTERPOLATION_TOLERANCE = 1e-8  # the error from rounding each constant of a piecewise linear function
_MAX_LINEAR_TERM = 1e5  # above this |slope * x|, adding the intercept cancels too many digits
_MAX_CASE_BRANCHES = 100  # a longer CASE becomes a binary search


@dataclass(frozen=True)
class Expression:
    """A SQL expression of type double whose value is in [low, high].

    Attributes:
        prob_text: For log-odds, the SQL of the probability. It is shorter, so comparisons use it instead.
        column: The quoted column name, if the expression is only that column, converted and possibly clipped.
    """

    text: str
    low: float = -math.inf
    high: float = math.inf
    prob_text: str | None = None
    column: str | None = None

    def __str__(self) -> str:
        return self.text


def format_number(value: float, tolerance: float = 0.0) -> str:
    """Format `value` to within `tolerance`, with an exponent so that every database parses it as a double."""
    if abs(value) <= tolerance:
        return "0e0"
    n_digits = min(17, math.ceil(math.log10(abs(value)) - math.log10(tolerance))) if tolerance else 17
    text = np.format_float_scientific(float(value), n_digits, trim="-", exp_digits=1)
    return text.replace("e+", "e").replace(".e", "e")


def as_expression(value: float | Expression) -> Expression:
    if isinstance(value, Expression):
        return value
    return Expression(f"({format_number(value)})" if value < 0 else format_number(value), float(value), float(value))


def format_balanced_sum(terms: Sequence[str]) -> str:
    """Format the sum of `terms` as a balanced tree, because SQL parsers limit the depth of an expression."""
    if len(terms) <= 8:
        return f"({' + '.join(terms) or '0e0'})"
    middle = len(terms) // 2
    return f"({format_balanced_sum(terms[:middle])} + {format_balanced_sum(terms[middle:])})"


def clip_expression(x: Expression, low: float, high: float) -> Expression:
    """Clip `x` to [low, high], with a branch only for the bounds that it can exceed."""
    cases = ""
    if x.low < low:
        cases += f"WHEN {x} < {as_expression(low)} THEN {as_expression(low)} "
    if x.high > high:
        cases += f"WHEN {x} > {as_expression(high)} THEN {as_expression(high)} "
    if not cases:
        return x
    return Expression(f"CASE {cases}ELSE {x} END", min(max(x.low, low), high), min(max(x.high, low), high))


def _get_constant_bound(bound: Expression) -> float:
    if bound.low != bound.high:
        raise ValueError("This calibrator uses the maximum or minimum of two columns, which cannot be exported to SQL.")
    return bound.low


def _translate_subtract(x: Expression, y: Expression) -> Expression:
    return Expression(f"({x} - {y})", x.low - y.high, x.high - y.low)


def _translate_multiply(x: Expression, y: Expression) -> Expression:
    # 0 * inf is 0 for the range, not NaN.
    products = [left * right if left and right else 0.0 for left in (x.low, x.high) for right in (y.low, y.high)]
    return Expression(f"({x} * {y})", min(products), max(products))


def _translate_negative(x: Expression) -> Expression:
    return Expression(f"(- {x})", -x.high, -x.low)


def _translate_exp(x: Expression) -> Expression:
    x = clip_expression(x, -_MAX_EXPONENT, _MAX_EXPONENT)
    return Expression(f"EXP({x})", math.exp(x.low), math.exp(x.high))


def _translate_log(x: Expression) -> Expression:
    low, high = (math.log(bound) if bound > 0 else -math.inf for bound in (x.low, x.high))
    return Expression(f"LN({x})", low, high)


def _translate_softmax(logits: list[Expression]) -> list[Expression]:
    """Write probability i as 1 / sum_j exp(logits[j] - logits[i]), which needs no maximum over the classes."""

    def format_ratio(logit: Expression, reference: Expression) -> str:
        if logit is reference:
            return "1e0"
        difference = _translate_subtract(logit, reference)
        return _translate_exp(clip_expression(difference, -_MAX_SOFTMAX_EXPONENT, _MAX_SOFTMAX_EXPONENT)).text

    denominators = (format_balanced_sum([format_ratio(logit, reference) for logit in logits]) for reference in logits)
    return [Expression(f"(1e0 / {denominator})", 0, 1) for denominator in denominators]


def _translate_rescale_rows(probs: list[Expression]) -> list[Expression]:
    if len(probs) > 2:  # the only exportable maps are softmax(a log(probs) + b), in which a common factor cancels
        return probs
    total = f"({probs[0]} + {probs[1]})"
    divisor = f"CASE WHEN ABS({total} - 1e0) > {format_number(SUM_TOLERANCE)} THEN {total} ELSE 1e0 END"
    return [Expression(f"({prob} / {divisor})", 0, 1) for prob in probs]


def _translate_log_odds(probs: Expression, floor: float, complement_floor: float) -> Expression:
    if probs.column and max(floor, complement_floor) < _INTERPOLATION_TOLERANCE:
        # The floors replace the clipping to [0, 1] with negligible error, and the text gets shorter.
        probs = Expression(f"({probs.column}*1e0)", -1, 2, column=probs.column)
    numerator = clip_expression(probs, floor, math.inf)
    denominator = clip_expression(_translate_subtract(as_expression(1), probs), complement_floor, math.inf)
    log_odds = _translate_subtract(_translate_log(numerator), _translate_log(denominator))
    return replace(log_odds, prob_text=probs.column or probs.text)


def _format_case(x: str, edges: Sequence[str], results: Sequence[str]) -> str:
    """Format a step function: results[i] for the first i with x < edges[i], or else results[-1]."""
    if len(edges) > _MAX_CASE_BRANCHES:
        middle = len(edges) // 2
        below = _format_case(x, edges[:middle], results[: middle + 1])
        above = _format_case(x, edges[middle + 1 :], results[middle + 1 :])
        return f"CASE WHEN {x}<{edges[middle]} THEN {below} ELSE {above} END"
    cases = "".join(
        f"WHEN {x}<{edge} THEN {results[index]} "
        for index, edge in enumerate(edges)
        if results[index] != results[index + 1]
    )
    return f"CASE {cases}ELSE {results[-1]} END" if cases else f"({results[-1]})"


def _translate_lookup_bins(x: Expression, edges: Array, values: Array) -> Expression:
    text = _format_case(x.text, list(map(format_number, edges[1:])), list(map(format_number, values)))
    return Expression(text, values.min(), values.max())


def _translate_interpolate(x: Expression, knots: Array, values: Array) -> Expression:
    """Write a piecewise linear function as intercept(x) + slope(x) * x, so that the text of `x` occurs only once."""
    # Include the constant segments beyond the knots, and drop the segments outside the range of x.
    first, last = np.searchsorted(knots, [x.low, x.high], "right")
    slopes = np.concatenate([[0], np.diff(values) / np.diff(knots), [0]])[first : last + 1]
    x_starts, y_starts = np.append(knots[0], knots)[first : last + 1], np.append(values[0], values)[first : last + 1]
    edges = knots[first:last]
    max_abs_x = np.maximum(np.abs(x_starts), np.abs(np.append(edges, min(x.high, knots[-1])))) + TINY
    # Moving an edge changes the result in proportion to the change of slope at that edge.
    edge_tolerances = _INTERPOLATION_TOLERANCE / (np.abs(np.diff(slopes)) + _INTERPOLATION_TOLERANCE)
    if x.prob_text:
        edges, edge_tolerances = sigmoid(edges), edge_tolerances * sigmoid(edges) * sigmoid(-edges)
    key = x.prob_text or x.column or x.text
    if (np.abs(slopes) * max_abs_x).max() > _MAX_LINEAR_TERM:  # use the stable point-slope form, without rounding
        lines = [
            f"{format_number(y0)} + ({x} - {as_expression(x0)}) * {as_expression(slope)}"
            if slope
            else format_number(y0)
            for x0, y0, slope in zip(x_starts, y_starts, slopes, strict=True)
        ]
        return Expression(_format_case(key, list(map(format_number, edges)), lines), values.min(), values.max())
    edge_texts = list(map(format_number, edges, edge_tolerances, strict=True))
    intercept_texts = [format_number(intercept, _INTERPOLATION_TOLERANCE) for intercept in y_starts - slopes * x_starts]
    slope_texts = list(map(format_number, slopes, _INTERPOLATION_TOLERANCE / max_abs_x, strict=True))
    text = f"({_format_case(key, edge_texts, intercept_texts)} + {_format_case(key, edge_texts, slope_texts)} * {x})"
    return Expression(text, values.min() - 1e-6, values.max() + 1e-6)  # the margin covers the rounded constants


def _map_over_classes(function: Callable[..., Expression]) -> Callable[..., Any]:
    """Make an elementwise `function` accept numbers, and broadcast over lists with one entry per class."""

    def apply_elementwise(*operands: Any) -> Expression | list[Expression]:
        arrays = np.broadcast_arrays(*(np.array(operand, dtype=object) for operand in operands))
        results = [function(*map(as_expression, elements)) for elements in zip(*map(np.ravel, arrays), strict=True)]
        return results if arrays[0].ndim else results[0]

    return apply_elementwise


_ELEMENTWISE_OPERATIONS: dict[str, Callable[..., Expression]] = {
    "add": lambda x, y: Expression(f"({x} + {y})", x.low + y.low, x.high + y.high),
    "subtract": _translate_subtract,
    "multiply": _translate_multiply,
    "divide": lambda x, y: Expression(f"({x} / {y})"),
    "negative": _translate_negative,
    "absolute": lambda x: Expression(f"ABS({x})", 0, max(-x.low, x.high)),
    "log": _translate_log,
    "exp": _translate_exp,
    "maximum": lambda x, bound: clip_expression(x, _get_constant_bound(bound), math.inf),
    "minimum": lambda x, bound: clip_expression(x, -math.inf, _get_constant_bound(bound)),
    # The unclipped column gives the same comparison with any edge inside the unit interval.
    "clip_to_unit": lambda x: replace(clip_expression(x, 0, 1), column=x.column),
    "sigmoid": lambda x: Expression(f"(1e0 / (1e0 + {_translate_exp(_translate_negative(x))}))", 0, 1),
}

SQL_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: _map_over_classes(function) for name, function in _ELEMENTWISE_OPERATIONS.items()},
    "input": lambda value: value,
    "get_column": lambda columns, index: columns[index],
    "stack": lambda columns, axis: columns,  # maps stack only along the class axis
    "softmax": _translate_softmax,
    "rescale_rows": _translate_rescale_rows,
    "compute_log_odds": _translate_log_odds,
    "lookup_bins": _translate_lookup_bins,
    "interpolate": _translate_interpolate,
}
