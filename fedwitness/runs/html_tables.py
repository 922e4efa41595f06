"""Builds the plain HTML with which results show themselves in a notebook. All text is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from .results import format_number

# Jupyter would otherwise read the text between two dollar signs as mathematics.
_NO_MATH = "tex2jax_ignore mathjax_ignore"
_CELL = "padding:2px 10px;text-align:"


def html_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str = "") -> str:
    """Return a table. None is an empty cell, and a column that holds a number is aligned to the right."""
    rows = list(rows)
    numeric = {n for row in rows for n, cell in enumerate(row) if isinstance(cell, int | float)}

    def line(tag: str, cells: Sequence[object]) -> str:
        sides = ("right" if n in numeric else "left" for n in range(len(cells)))
        parts = (
            f'<{tag} style="{_CELL}{side}">{escape(_text(cell))}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f"<tr>{''.join(parts)}</tr>"

    title = f'<caption style="caption-side:top;text-align:left">{escape(caption)}</caption>' if caption else ""
    head = f"<thead>{line('th', header)}</thead>" if header else ""
    body = "\n".join(line("td", row) for row in rows)
    return f'<table class="{_NO_MATH}" style="margin:0 0 1em 0">{title}{head}<tbody>\n{body}\n</tbody></table>'


def _text(cell: object) -> str:
    return "" if cell is None else format_number(cell) if isinstance(cell, float) else str(cell)
