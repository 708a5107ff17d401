"""The format-independent building blocks of a report, and the formatting of its numbers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from calibrant._diagnostics.groups import Part
from calibrant._inference.estimate import Estimate
from calibrant._inference.result import CalibrationError, format_percentage_points, format_ratio

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class IntervalCell:
    """A table cell that the HTML page also draws as a bar. The numbers are fractions of the bar's width."""

    text: str
    low: float
    estimate: float
    high: float

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class ReportTable:
    """A table of formatted cells. If it `duplicates_figure`, the HTML page shows it collapsed."""

    header: Sequence[str]
    rows: Sequence[Sequence[str | IntervalCell]]
    duplicates_figure: bool = False


@dataclass(frozen=True)
class ReportFigure:
    """A figure, which only the HTML page draws.

    Attributes:
        draw: Draws the figure on the axes that it is called with.
        description: The alternative text, and also the caption if `has_caption`.
        size: Width and height in inches.
    """

    draw: Callable[[Axes], object]
    description: str
    size: tuple[float, float]
    has_caption: bool = False


@dataclass(frozen=True)
class ReportSection:
    """A titled section of a report.

    Attributes:
        lead: Paragraphs before the figures and tables.
        command: Code or a shell command for the reader to copy.
        help: Explanatory note after the figures and tables.
        tone: For a section that states a status, its style: "good", "fair", "bad" or "unsure".
        is_collapsed: Whether the HTML page initially shows only the title.
    """

    title: str
    lead: list[str] = field(default_factory=list)
    figures: list[ReportFigure] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    command: str = ""
    help: str = ""
    tone: str = ""
    is_collapsed: bool = False
    subsections: list[ReportSection] = field(default_factory=list)


def format_points_interval(value: CalibrationError | Estimate) -> str:
    """Format an estimate and its interval in percentage points."""
    scale = max(abs(value.low), value.high)
    estimate, low, high = (format_percentage_points(x, scale) for x in (value.estimate, value.low, value.high))
    return f"{estimate} ({low} to {high})"


def format_error_ratio(error: CalibrationError) -> str:
    """Format the relative error of a binary problem, with its interval."""
    assert error.ratio and error.ratio_low and error.ratio_high
    return f"{format_ratio(error.ratio)} ({format_ratio(error.ratio_low)} to {format_ratio(error.ratio_high)})"


def format_estimate(value: Estimate, decimals: int = 2) -> str:
    """Format an estimate and, if it has one, its interval."""
    if math.isnan(value.high) and math.isfinite(value.estimate):
        return f"{value.estimate:z.{decimals}f}"
    if not math.isfinite(value.low):
        return "not defined" if math.isnan(value.estimate) else "infinite"
    return f"{value.estimate:z.{decimals}f} ({value.low:z.{decimals}f} to {value.high:z.{decimals}f})"


def format_loss_difference(value: Estimate) -> str:
    """Format with at least 4 decimals, and at least 2 significant digits of the larger bound."""
    magnitude = max(abs(value.low), abs(value.high))
    decimals = 1 - math.floor(math.log10(magnitude)) if 1e-9 < magnitude < math.inf else 4
    return format_estimate(value, min(max(decimals, 4), 9))


def format_pvalue(pvalue: float) -> str:
    if pvalue < 0.001:
        return "< 0.001"
    return f"{pvalue:.3f}" if pvalue < 0.1 else f"{pvalue:.2f}"


def format_probability(value: float) -> str:
    """Format as a percentage, with enough decimals to distinguish `value` from 0 and from 1."""
    return f"{format_percentage_points(value, min(value, 1 - value) if 0 < value < 1 else 1)}%"


def format_score(value: float) -> str:
    return f"{value:#.4g}" if math.isfinite(value) else "infinite"


def format_score_interval(value: Estimate) -> str:
    """Format a score and its interval with 3 significant digits of the upper bound."""
    return format_estimate(value, min(2 - math.floor(math.log10(value.high)), 9) if 0 < value.high < 10 else 3)


def build_interval_cells(errors: Sequence[CalibrationError]) -> list[IntervalCell]:
    """Return one cell per error, with all bars on the same scale."""
    scale = max(error.high for error in errors) or 1
    return [
        IntervalCell(format_points_interval(error), error.low / scale, error.estimate / scale, error.high / scale)
        for error in errors
    ]


def format_subgroup_names(subgroups: Sequence[Part]) -> str:
    """Join the first few names, and count the remaining ones."""
    names = ", ".join(str(subgroup.name) for subgroup in subgroups[:_MAX_LISTED_NAMES])
    n_omitted = len(subgroups) - _MAX_LISTED_NAMES
    return f"{names} and {n_omitted} more" if n_omitted > 0 else names
