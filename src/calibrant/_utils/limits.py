"""Documented limits on input size, validation of scalar options, and the import of optional dependencies."""

from collections.abc import Collection
from importlib import import_module
from numbers import Integral
from types import ModuleType

MAX_CLASSES = 1_000_000  # For top-label calibration and proper scores.
MAX_MODELED_CLASSES = 25_000  # For the full and class-wise notions, and most calibrators.
MAX_MATRIX_CLASSES = 2_000  # For methods with n_classes x n_classes parameters.
MAX_BINS = 1_000_000
MAX_STREAMED_BINS = 1_000
MAX_CONFIDENCE_LEVEL = 0.999  # The Monte Carlo samples behind the intervals cannot resolve a smaller tail.
MAX_GROUPS = 1_000
MAX_FEATURES = 2_000
MAX_MODELS = 50
MAX_FOLDS = 1_000
MAX_TRIALS = 10**15  # float64 represents every count up to this exactly.
MAX_EXPANDED_VALUES = 200_000_000  # Probabilities after counts or soft labels are expanded to one sample per label.
MAX_KDE_SAMPLES = 500_000
MAX_JSON_BYTES = 1 << 30  # Per JSON document, which is parsed in memory.
MAX_EMPTY_LINES = 2_000_000  # Between the rows of a delimited file.
MAX_JSON_COLUMNS = 30_000
MAX_UNPACKED_BYTES, MAX_COMPRESSION_RATIO = 1 << 30, 200  # An archive is rejected only if it exceeds both.
MAX_SAVED_BYTES = 1 << 30
MAX_SAVED_ARRAY_BYTES = 5 << 28  # After decompression. Fits the class-wise statistics of MAX_MODELED_CLASSES.
MAX_EXPECTED_IF_ABSENT = 7  # Expected count of an outcome that never occurs. The Poisson probability is about 0.001.


def check_limit(count: int, limit: int, unit: str, hint: str = "") -> None:
    """Raise ValueError if `count` exceeds `limit`. `unit` is the plural noun for what is counted."""
    if count > limit:
        raise ValueError(f"{count:,} {unit} is above the limit of {limit:,}. {hint}".strip())


def check_integer(value: object, name: str, low: int, high: int) -> int:
    """Return the parameter `name` as an int, or raise ValueError if it is not an integer in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be an integer from {low} to {high:,}; got {value!r}.")
    return int(value)


def check_choice[Name: str](value: Name, name: str, choices: Collection[str]) -> Name:
    """Return the parameter `name`, or raise ValueError if it is not one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_confidence_level(level: float) -> float:
    """Return `level` as a float, or raise ValueError if it is outside [0.5, MAX_CONFIDENCE_LEVEL]."""
    if not 0.5 <= level <= MAX_CONFIDENCE_LEVEL:
        raise ValueError(f"confidence_level must be from 0.5 to {MAX_CONFIDENCE_LEVEL}, such as 0.95; got {level!r}.")
    return float(level)


class MissingExtraError(ImportError):
    """A required optional dependency is not installed."""


def import_optional(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise MissingExtraError with the command that installs `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        message = f'This needs {error.name}. In your copy of Calibrant, run: pip install ".[{extra}]"'
        raise MissingExtraError(message) from error
