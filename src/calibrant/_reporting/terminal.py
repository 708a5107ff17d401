"""Rendering of a report as terminal text."""

from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from calibrant._reporting.blocks import ReportSection, ReportTable
from calibrant._utils.text import to_printable

_TONE_STYLES = {"good": "bold green", "fair": "bold yellow", "bad": "bold red", "unsure": "bold cyan", "": "bold"}


def _to_rich_text(text: object, style: str = "") -> Text:
    return Text(to_printable(text), style)  # Rich does not parse a `Text` as markup.


def _to_rich_table(table: ReportTable) -> Table:
    """Convert `table`, without its empty columns. Only the first and the last column may wrap."""
    rich_table = Table(box=None, pad_edge=False, header_style="dim")
    columns = [index for index in range(len(table.header)) if any(row[index] for row in table.rows)]
    for index in columns:
        rich_table.add_column(_to_rich_text(table.header[index]), overflow="fold", no_wrap=0 < index < columns[-1])
    for row in table.rows:
        rich_table.add_row(*(_to_rich_text(row[index]) for index in columns))
    return rich_table


def _print_section(console: Console, section: ReportSection) -> None:
    if not (section.lead or section.tables):
        return
    if section.title:
        console.print(_to_rich_text(section.title, _TONE_STYLES[section.tone]))
    for paragraph in section.lead:
        console.print(_to_rich_text(f"  {paragraph}"), soft_wrap=True)
    for table in section.tables:
        console.print(Padding(_to_rich_table(table), (0, 0, 0, 2), expand=False))
    if section.command:
        console.print(_to_rich_text(f"  {section.command}", "cyan"), soft_wrap=True)
    if section.help and not section.figures:  # Otherwise the help refers to a figure, which is not shown.
        console.print(_to_rich_text(f"  {section.help}", "dim"), soft_wrap=True)
    console.print()


def print_sections(console: Console, sections: Sequence[ReportSection], notes: Sequence[str]) -> None:
    """Print the text and tables of `sections` and their subsections, followed by `notes`."""
    for section in sections:
        for block in (section, *section.subsections):
            _print_section(console, block)
    for note in notes:
        console.print(_to_rich_text(note, "dim"), soft_wrap=True)


def render_text(sections: Sequence[ReportSection], notes: Sequence[str]) -> str:
    """Return the output of `print_sections` without colors or trailing whitespace."""
    console = Console(width=110, color_system=None, force_jupyter=False)
    with console.capture() as capture:
        print_sections(console, sections, notes)
    return "\n".join(line.rstrip() for line in capture.get().rstrip().splitlines())
