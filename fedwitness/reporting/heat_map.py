"""Draws a table of figures as a heat map."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from .plots import Plot, shortened, widest

_LABEL = 40  # In characters.
_VALUE_POINTS, _NOTE_POINTS = 10, 8
# In inches: a line of text, the room for the colour bar with its labels, and the narrowest figure.
_LINE, _BAR, _LEAST_WIDTH = 0.22, 1.25, 6.4
_SLANT = 35
# Beyond this ratio, as when an attack blows up an error, a linear scale would give all other figures one colour.
_WIDEST_LINEAR = 50


@dataclass(frozen=True)
class Square:
    """One square. Without a `value` it is white, or black if it `is_bad`, and its `text` says why.

    `notes` stand below the text, smaller.
    """

    value: float | None
    text: str
    notes: Sequence[str] = ()
    is_bad: bool = False


@dataclass(frozen=True)
class HeatMap(Plot):
    """Squares in rows, of which the darker is always the worse. `down` and `across` are an axis's title and labels."""

    squares: Sequence[Sequence[Square]]
    down: tuple[str, Sequence[str]] = field(kw_only=True)
    across: tuple[str, Sequence[str]] = field(kw_only=True)
    limits: tuple[float, float] = field(kw_only=True)
    higher_is_better: bool = field(kw_only=True)

    def compose(self, figure: Figure) -> None:
        rows, columns = ([shortened(label, _LABEL) for label in side[1]] for side in (self.down, self.across))
        squares = [square for row in self.squares for square in row]
        notes = [shortened(note, _LABEL) for square in squares for note in square.notes]
        left = 0.3 + _LINE + widest(rows, _VALUE_POINTS)
        needed = 0.16 + max(widest([square.text for square in squares], _VALUE_POINTS), widest(notes, _NOTE_POINTS))
        wide = max(needed, (_LEAST_WIDTH - left - _BAR) / len(columns))
        lines = 1 + max(len(square.notes) for square in squares)
        high = max(0.12 + 0.18 * lines, 1.6 / len(rows))
        label = widest(columns, _VALUE_POINTS)
        is_slanted = label > wide - 0.1
        if is_slanted:  # The first label must not run off the figure.
            left = max(left, widest(columns[:1], _VALUE_POINTS) * math.cos(math.radians(_SLANT)) - wide / 2 + 0.1)
        bottom = 0.25 + 2 * _LINE + is_slanted * label * math.sin(math.radians(_SLANT))
        width = left + wide * len(columns) + _BAR
        title = textwrap.wrap(shortened(self.title, 200), int(width * 9.5), break_on_hyphens=False)
        height = bottom + high * len(rows) + 0.2 + _LINE * len(title)
        figure.set_size_inches(width, height)
        figure.text(0.1 / width, 1 - 0.08 / height, "\n".join(title), va="top", fontsize="large")

        span = bottom / height, high * len(rows) / height
        axes = figure.add_axes((left / width, span[0], wide * len(columns) / width, span[1]))
        axes.set(xlim=(0, len(columns)), ylim=(len(rows), 0), xlabel=self.across[0], ylabel=self.down[0])
        slant: dict[str, Any] = {"rotation": _SLANT, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
        axes.set_xticks([n + 0.5 for n in range(len(columns))], columns, fontsize=_VALUE_POINTS, **slant)
        axes.set_yticks([n + 0.5 for n in range(len(rows))], rows, fontsize=_VALUE_POINTS)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        scale = self._scale()
        for y, row in enumerate(self.squares):
            for x, square in enumerate(row):
                blank = (0, 0, 0) if square.is_bad else (1, 1, 1)
                fill = blank if square.value is None else tuple(scale.to_rgba(np.array([square.value]))[0, :3])
                axes.add_patch(Rectangle((x, y), 1, 1, facecolor=fill, edgecolor="#bbb", linewidth=0.5))
                for n, text in enumerate((square.text, *square.notes)):
                    axes.text(
                        x + 0.5,
                        y + 0.5 + (n - len(square.notes) / 2) * 0.18 / high,
                        shortened(text, _LABEL),
                        color=_ink(fill),
                        fontsize=_NOTE_POINTS if n else _VALUE_POINTS,
                        fontstyle="italic" if square.value is None and not n else "normal",
                        ha="center",
                        va="center",
                    )
        bar = figure.add_axes((1 - (_BAR - 0.15) / width, span[0], 0.14 / width, span[1]))
        # A log scale would label its ticks as formulas, which these figures show as their source.
        figure.colorbar(scale, cax=bar, format="%g").set_label(shortened(self.quantity, _LABEL), fontsize=_VALUE_POINTS)
        bar.tick_params(labelsize=_VALUE_POINTS)

    def _scale(self) -> ScalarMappable:
        """Cividis grows evenly lighter, so it reads the same without colour vision and in grey."""
        low, high = self.limits
        high = high if high > low else low + max(abs(low), 1) / 100
        is_wide = low > 0 and high > max(1, _WIDEST_LINEAR * low)
        colours = matplotlib.colormaps["cividis" if self.higher_is_better else "cividis_r"]
        return ScalarMappable((LogNorm if is_wide else Normalize)(low, high), colours)


def _ink(fill: Sequence[float]) -> str:
    """Return black or white, whichever has more contrast with the fill."""
    luminance = sum(share * part**2.2 for share, part in zip((0.2126, 0.7152, 0.0722), fill, strict=True))
    return "black" if luminance > 0.18 else "white"
