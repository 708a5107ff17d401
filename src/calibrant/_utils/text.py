"""Text formatting for messages and tables, and escaping of user-supplied text for terminals, SQL, Markdown, LaTeX."""

import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

_LATEX_ESCAPES = str.maketrans(
    {character: rf"\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "*": r"\textasteriskcentered{}",
        "[": "{[}",  # At the start of a row, LaTeX would parse [ as the optional argument of the preceding \\.
    }
)


def format_list(items: Sequence[object], max_items: int = 25) -> str:
    """Join the reprs of the first `max_items` items, followed by the number of omitted ones."""
    text = ", ".join(map(repr, items[:max_items]))
    return f"{text} and {len(items) - max_items:,} more" if len(items) > max_items else text


def format_count(count: int, noun: str) -> str:
    """Format a count with a regular noun, such as "1 row" or "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def join_with_and(items: Sequence[object]) -> str:
    """Join one or more items in the form "a, b and c"."""
    *leading, last = map(str, items)
    return f"{', '.join(leading)} and {last}" if leading else last


def to_printable(text: object) -> str:
    """Escape non-printable characters, so that text from a file cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in str(text))


def quote_sql(name: str, quote: str = '"') -> str:
    """Quote `name` as an SQL identifier, doubling any `quote` character in it."""
    return quote + name.replace(quote, 2 * quote) + quote


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_<>\[\]|&$~]", r"\\\g<0>", to_printable(text))


def format_markdown_table(rows: Sequence[Sequence[str]], note: str = "") -> str:
    """Format `rows`, of which the first is the header, as a Markdown table followed by `note`. All text is escaped."""
    header, *body = ([*map(_escape_markdown, row)] for row in rows)
    table = "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))
    return f"{table}\n{_escape_markdown(note)}\n" if note else table


def _escape_latex(text: str) -> str:
    return to_printable(text).translate(_LATEX_ESCAPES)


def format_latex_table(rows: Sequence[Sequence[str]], alignment: str, note: str = "") -> str:
    """Format `rows` as a LaTeX `tabular` that requires no package. All text is escaped.

    Args:
        rows: The header, followed by the body rows.
        alignment: One letter per column, such as "lrr".
        note: A footnote that spans all columns.
    """
    header, *body = (" & ".join(map(_escape_latex, row)) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline"]
    if note:
        lines.append(rf"\multicolumn{{{len(alignment)}}}{{l}}{{\footnotesize {_escape_latex(note)}}} \\")
    return "\n".join([*lines, r"\end{tabular}", ""])


def get_repr_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass instance that have `repr=True`, by name."""
    return {field.name: getattr(instance, field.name) for field in fields(instance) if field.repr}
