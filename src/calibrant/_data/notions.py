"""Notions of calibration, and the reduction of a data set to the problems that a notion evaluates.

A problem is a `CalibrationData` whose calibration is assessed as a unit: the top-label data, the one-vs-rest data of
one class, or the full probability vectors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, Protocol, get_args

from calibrant._data.dataset import CalibrationData
from calibrant._utils import limits
from calibrant._utils.threads import map_parallel

NotionName = Literal["full", "top-label", "class-wise", "multi-label"]
NOTION_NAMES = get_args(NotionName)


@dataclass(frozen=True)
class Notion:
    """A `notion` option that has been resolved for a specific input.

    Attributes:
        name: The name in results.
        is_per_class: Whether there is one problem per class, instead of a single problem.
        is_full_vector: Whether the problem is multiclass. All other problems are binary.
    """

    name: NotionName
    is_per_class: bool = False
    is_full_vector: bool = False

    def map_problems[T](
        self, data: CalibrationData, function: Callable[[CalibrationData], T], columns: Sequence[int] | None = None
    ) -> list[T]:
        """Apply `function` to each problem. For a per-class notion, `columns` can select a subset of the classes."""
        if not self.is_per_class:
            return [function(self.reduce(data))]
        first_class, *remaining_classes = range(data.n_classes) if columns is None else columns
        # The first call is serial, so that the probabilities are cached before the threads need them.
        first_result = function(data.select_class(first_class))
        return [first_result, *map_parallel(lambda index: function(data.select_class(index)), remaining_classes)]

    def average_problems(self, data: CalibrationData, function: Callable[[CalibrationData], float]) -> float:
        """Return the unweighted mean of `function` over the problems."""
        return fmean(self.map_problems(data, function))

    def reduce(self, data: CalibrationData) -> CalibrationData:
        """Return the single problem or, for a per-class notion, all problems as multi-label data."""
        if self.is_per_class:
            return data.to_multi_label()
        return data.top_label if self == TOP_LABEL else data

    def require_binary(self, metric_name: str) -> Notion:
        """Return this notion, or raise ValueError for `metric_name` if its problems are not binary."""
        if self.is_full_vector:
            raise ValueError(f'{metric_name} is not defined for notion="full". Use notion="top-label" or "class-wise".')
        return self

    def reduce_to_single(self, data: CalibrationData, metric_name: str) -> CalibrationData:
        """Return the single binary problem, or raise ValueError for `metric_name`, which has no multiclass form."""
        if self.is_full_vector or self.is_per_class:
            raise ValueError(
                f"{metric_name} is for one binary problem. Pass one class's probabilities with y == that class, "
                'or notion="top-label". For all classes at once, use calibration_error.'
            )
        return self.reduce(data)


POSITIVE_CLASS = Notion("full")  # The full notion for binary data.
FULL_VECTOR = Notion("full", is_full_vector=True)
TOP_LABEL = Notion("top-label")
CLASS_WISE = Notion("class-wise", is_per_class=True)
MULTI_LABEL = Notion("multi-label", is_per_class=True)
_MULTICLASS_NOTIONS = {notion.name: notion for notion in (FULL_VECTOR, TOP_LABEL, CLASS_WISE, MULTI_LABEL)}


class ClassLayout(Protocol):
    """The task properties that `CalibrationData` and its summaries have in common."""

    @property
    def n_classes(self) -> int: ...
    @property
    def is_binary(self) -> bool: ...
    @property
    def is_multi_label(self) -> bool: ...


def resolve_notion(name: NotionName | None, layout: ClassLayout, *, fits_model: bool = True) -> Notion:
    """Validate the `notion` option and resolve it for an input.

    Args:
        name: The option's value. None means top-label for multiclass input, and multi-label for multi-label input.
            For binary input, every value except "top-label" gives `POSITIVE_CLASS`.
        layout: The data or its summary.
        fits_model: Whether a model will be fitted. If not, the full notion has no limit on the number of classes.
    """
    if name is not None:
        limits.check_choice(name, "notion", NOTION_NAMES)
    if layout.is_binary:
        return TOP_LABEL if name == "top-label" else POSITIVE_CLASS
    if layout.is_multi_label and name in (None, "full"):
        name = "multi-label"
    notion = _MULTICLASS_NOTIONS[name or "top-label"]
    if notion.is_per_class or (notion.is_full_vector and fits_model):
        limits.check_limit(layout.n_classes, limits.MAX_MODELED_CLASSES, "classes", 'Use notion="top-label".')
    return notion
