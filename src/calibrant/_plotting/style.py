"""Colors and axis formatting that all plots share. Matplotlib's global `rcParams` are never modified."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from calibrant._utils.text import to_printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

# The Okabe-Ito palette, which is safe for color-blind readers. Series also differ in line style and marker.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#444444")
LINE_STYLES = ("-", "--", "-.", ":")
MARKERS = ("o", "s", "^", "D", "v")
GRAY = "#6B7280"
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": GRAY, "linewidth": 1, "linestyle": (0, (4, 3))}
ANNOTATION_STYLE: dict[str, Any] = {"color": GRAY, "fontsize": "small", "fontstyle": "italic"}
MAX_LEGEND_ENTRIES = 14
_MAX_LABEL_LENGTH = 40


def escape_plot_label(text: object) -> str:
    """Truncate `text`, and escape its control characters and the dollar signs that would start mathtext."""
    label = to_printable(text)
    if len(label) > _MAX_LABEL_LENGTH:
        label = label[: _MAX_LABEL_LENGTH - 1] + "…"
    return label.replace("$", r"\$")


def format_percent_tick(value: float, position: float | None = None) -> str:
    """Format a probability as a percentage. The signature is that of a Matplotlib tick formatter."""
    return f"{100 * value:.8g}%"


def create_axes(figsize: tuple[float, float]) -> Axes:
    """Create a pyplot figure of `figsize` inches and return its axes."""
    import matplotlib.pyplot as plt

    return plt.subplots(figsize=figsize, layout="constrained")[1]


def format_axes(ax: Axes, x_label: str, y_label: str) -> None:
    """Set the axis labels, hide the top and right spines, and add a light grid."""
    ax.set(xlabel=x_label, ylabel=y_label, axisbelow=True)
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(True, color=GRAY, alpha=0.15, linewidth=0.8)


def format_date_axis(ax: Axes) -> None:
    """Use concise date labels on the x axis."""
    from matplotlib.dates import ConciseDateFormatter

    ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))


def add_legend(
    ax: Axes,
    entries: Sequence[tuple[Artist, object]],
    location: str,
    n_columns: int = 1,
    anchor: tuple[float, float] | None = None,
) -> None:
    """Add a frameless legend of (handle, label) `entries`. `anchor` is a point in axes coordinates."""
    handles = [handle for handle, _ in entries]
    labels = [escape_plot_label(label) for _, label in entries]
    ax.legend(handles, labels, frameon=False, fontsize="small", loc=location, ncols=n_columns, bbox_to_anchor=anchor)  # type: ignore[call-overload]
