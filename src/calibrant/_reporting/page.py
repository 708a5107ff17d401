"""Rendering of a report as a self-contained HTML page."""

import io
import threading
import warnings
from collections.abc import Sequence

import jinja2
import matplotlib as mpl
from markupsafe import Markup, escape
from matplotlib.figure import Figure

from calibrant import __version__
from calibrant._reporting.blocks import ReportFigure, ReportSection

_MATPLOTLIB_LOCK = threading.Lock()  # `rc_context` changes global state, so it is not thread-safe.
_TEXT_COLOR = "#374151"
_MATPLOTLIB_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "calibrant",
    "font.size": 11,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
    "axes.edgecolor": "#9CA3AF",
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _TEXT_COLOR),
}


def _render_svg(figure: ReportFigure) -> Markup:
    """Draw `figure` as an inline SVG element. The result does not depend on the user's `rcParams`."""
    defaults = {name: value for name, value in mpl.rcParamsDefault.items() if not name.startswith("backend")}
    with _MATPLOTLIB_LOCK, mpl.rc_context(defaults | _MATPLOTLIB_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text with its own fonts.
        canvas = Figure(figure.size, layout="constrained")
        figure.draw(canvas.subplots())
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        canvas.savefig(buffer := io.StringIO(), format="svg", transparent=True, metadata=empty_metadata)
    document = buffer.getvalue()
    return Markup(document[document.index("<svg") :])


def render_html(title: str, sections: Sequence[ReportSection], notes: Sequence[str]) -> str:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True)
    template = environment.get_template("page.html")
    return template.render(title=title, sections=sections, notes=notes, render_svg=_render_svg, version=__version__)


def wrap_in_iframe(page: str) -> str:
    """Wrap `page` in a sandboxed iframe, which isolates its CSS from a notebook's."""
    style = "width:100%;height:900px;border:0"
    return f'<iframe sandbox title="Calibration report" style="{style}" srcdoc="{escape(page)}"></iframe>'
