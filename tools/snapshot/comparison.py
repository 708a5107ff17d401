"""Compare serialized values with a numeric tolerance."""

import math
import re
from dataclasses import dataclass

from serialization import NOTICE_KEY

FLOAT_PATTERN = re.compile(r"(-?\d+\.\d+(?:[eE][-+]?\d+)?)")
MISSING = "<missing>"


@dataclass(frozen=True)
class Difference:
    """A mismatch at `path`. `relative` is the relative difference if both values are numbers."""

    path: str
    expected: object
    actual: object
    relative: float | None = None
    is_notice: bool = False

    def __str__(self):
        """Format both values, truncated around the first differing character."""
        texts = [repr(self.expected), repr(self.actual)]
        pairs = enumerate(zip(*texts, strict=False))
        start = max(0, next((index for index, (first, second) in pairs if first != second), min(map(len, texts))) - 30)
        expected, actual = (("..." if start else "") + text[start : start + 90] for text in texts)
        return f"{self.path.lstrip('.')}: expected {expected}, actual {actual}"


def compare_numbers(expected, actual, rtol, atol, path):
    """Yield a difference unless the numbers are within tolerance or both NaN."""
    if not (
        math.isclose(expected, actual, rel_tol=rtol, abs_tol=atol) or (math.isnan(expected) and math.isnan(actual))
    ):
        relative = abs(expected - actual) / max(abs(expected), abs(actual))
        yield Difference(path, expected, actual, math.inf if math.isnan(relative) else relative)


def compare_texts(expected, actual, rtol, atol, path):
    """Yield the differences between two strings, applying the tolerance to the floats in them."""
    expected_tokens, actual_tokens = FLOAT_PATTERN.split(expected), FLOAT_PATTERN.split(actual)
    if expected_tokens[::2] != actual_tokens[::2]:
        yield Difference(path, expected, actual)
        return
    for index, (first, second) in enumerate(zip(expected_tokens[1::2], actual_tokens[1::2], strict=True)):
        if first != second and float(first) == float(second):
            yield Difference(f"{path}<float {index}>", first, second)
        else:
            yield from compare_numbers(float(first), float(second), rtol, atol, f"{path}<float {index}>")


def find_differences(expected, actual, rtol, atol, path=""):
    """Yield every difference between two JSON values. Integers are compared exactly, and key order is ignored."""
    if type(expected) is not type(actual):
        yield Difference(path, expected, actual)
    elif isinstance(expected, dict):
        if NOTICE_KEY in expected and NOTICE_KEY in actual:
            if expected != actual:
                yield Difference(path, expected[NOTICE_KEY], actual[NOTICE_KEY], is_notice=True)
            return
        for key in expected | actual:
            yield from find_differences(
                expected.get(key, MISSING), actual.get(key, MISSING), rtol, atol, f"{path}.{key}"
            )
    elif isinstance(expected, list):
        if len(expected) != len(actual):
            yield Difference(f"{path}<length>", len(expected), len(actual))
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from find_differences(*pair, rtol, atol, f"{path}[{index}]")
    elif expected != actual:
        if isinstance(expected, float):
            yield from compare_numbers(expected, actual, rtol, atol, path)
        elif isinstance(expected, str):
            yield from compare_texts(expected, actual, rtol, atol, path)
        elif isinstance(expected, int):
            yield from compare_numbers(expected, actual, 0, 0, path)
