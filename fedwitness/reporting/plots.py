"""Draws the plots. A page embeds the same ones that are exported."""

import io
import math
import textwrap
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path
from matplotlib.ticker import FuncFormatter, MaxNLocator

# Okabe and Ito's colours, which stay apart under colour blindness.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", ":")
MAX_CURVES = 14
_STYLE: Any = {
    "text.parse_math": False,  # A name with two dollar signs is still a name.
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedwitness",
    "pdf.fonttype": 42,  # Many publishers refuse the default, Type 3.
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 11,  # Still legible at half the width: on a phone, or in one column of a paper.
    "axes.titlesize": 12,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_ONE_AT_A_TIME = threading.Lock()  # The style is global, and runs may end side by side.
# With no date in it, a file is the same each time.
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "png": None, "pdf": {"CreationDate": None}}
# In characters.
_LABEL, _TITLE_LINE, _AXIS_LABEL = 56, 58, 32
_PIXELS = 1000
# In inches: the figure, the axes' height, a line of text, and a legend entry's sample with the gaps beside it.
_WIDTH, _AXES_HEIGHT, _LINE, _LEGEND_KEY = 6.4, 2.6, 0.24, 0.75


@dataclass(frozen=True)
class Curve:
    """Values by round. `spread` is drawn on either side, and `tails` as thin lines. `note` follows the label.

    `style` numbers its colour and dashes, by default by its place in the plot. With `is_context` it is grey instead.
    """

    label: str
    values: Mapping[int, float]
    spread: Mapping[int, float] = field(default_factory=dict)
    tails: Sequence[Mapping[int, float]] = ()
    note: str = ""
    style: int | None = None
    is_context: bool = False


@dataclass(frozen=True)
class Span:
    """The rounds in which an attack acted."""

    label: str
    rounds: Sequence[int]


@dataclass(frozen=True)
class Plot:
    """Base of the plots. `name` is that of its file, and `quantity` labels its vertical axis."""

    name: str
    title: str
    quantity: str = field(default="", kw_only=True)

    def render(self, kind: str) -> bytes:
        """Return the plot as a file of the kind `svg`, `png` or `pdf`."""
        with _ONE_AT_A_TIME, matplotlib.rc_context(_STYLE):
            figure, file = Figure(), io.BytesIO()
            FigureCanvasSVG(figure)
            self.compose(figure)
            figure.savefig(file, format=kind, dpi=300, metadata=_UNDATED[kind])
        return file.getvalue()

    def compose(self, figure: Figure) -> None:
        """Fill the figure: by default with what `draw` gives over the rounds, and its legend."""
        handles = self.draw(axes := figure.add_subplot())
        labels = [shortened(handle.get_label(), _LABEL) + self.note(n) for n, handle in enumerate(handles)]
        columns = max(1, min(4, int(_WIDTH // (widest(labels, "legend.fontsize") + _LEGEND_KEY))))
        figure.legend(handles, labels, loc="lower center", ncols=columns, frameon=False)
        axes.set_xlabel("round")
        axes.set_ylabel(shortened(self.quantity, _AXIS_LABEL))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _arrange(figure, axes, self.title, math.ceil(len(labels) / columns))

    def note(self, entry: int) -> str:
        """Return what follows that entry's label in the legend, and is never cut."""
        return ""

    def draw(self, axes: Any) -> list[Any]:
        """Draw on the axes, and return what the legend lists."""
        raise NotImplementedError


@dataclass(frozen=True)
class Curves(Plot):
    """Metrics by round, with the attacks and the repaired rounds marked."""

    curves: Sequence[Curve]
    spans: Sequence[Span] = ()
    repaired: Sequence[int] = ()

    def note(self, entry: int) -> str:
        return self.curves[entry].note if entry < len(self.curves) else ""

    def draw(self, axes: Any) -> list[Any]:
        handles = []
        for n, curve in enumerate(self.curves):
            rounds, values = list(curve.values), np.array(list(curve.values.values()), float)
            colour, dashes = ("#777777", "--") if curve.is_context else _look(n if curve.style is None else curve.style)
            marker = "." if len(rounds) <= 40 else None
            handles += axes.plot(rounds, values, color=colour, linestyle=dashes, marker=marker, label=curve.label)
            if curve.spread:
                spread = np.array([curve.spread[number] for number in rounds])
                axes.fill_between(rounds, values - spread, values + spread, color=colour, alpha=0.18, linewidth=0)
            for tail in curve.tails:
                axes.plot(list(tail), list(tail.values()), color=colour, linewidth=0.7, marker="x", markevery=[-1])
        for n, span in enumerate(self.spans):
            # A lane for each above the curves, so that attacks which overlap stay apart.
            colour, bars = _COLOURS[-2 - n % (len(_COLOURS) - 2)], [(number - 0.5, 1) for number in span.rounds]
            style = {"transform": axes.get_xaxis_transform(), "facecolor": colour, "linewidth": 0, "antialiased": False}
            lane = min(0.025, 0.15 / len(self.spans))
            axes.broken_barh(bars, (0, 1), alpha=0.25 / (1 + len(self.spans)), **style)
            axes.broken_barh(bars, (1 - lane * (n + 1), lane * 0.8), **style)
            handles.append(Patch(color=colour, label=f"attack: {span.label}"))
        for number in self.repaired:
            handles.append(axes.axvline(number - 0.5, color="#444", linestyle=":", label=f"repair of round {number}"))
        axes.margins(y=0.2 if self.spans else 0.05)
        axes.grid(axis="y", alpha=0.25)
        return handles


@dataclass(frozen=True)
class Grid(Plot):
    """The state of each client in each round.

    `cells` are (round, client's row, state), and `states` (label, colour). In a shared pixel, the later state wins.
    """

    clients: Sequence[str]
    cells: Sequence[tuple[int, int, int]]
    states: Sequence[tuple[str, str]]
    marked: Sequence[tuple[int, int]]
    quantity: str = field(default="client", kw_only=True)

    def draw(self, axes: Any) -> list[Any]:
        rounds, rows, states = np.array(self.cells).T
        height, width = min(len(self.clients), _PIXELS // 2), min(rounds.max(), _PIXELS)
        image = np.zeros((height, width), int)
        np.maximum.at(image, (rows * height // len(self.clients), (rounds - 1) * width // rounds.max()), states + 1)
        palette = np.array([(1, 1, 1), *(to_rgb(colour) for _, colour in self.states)])
        extent = 0.5, rounds.max() + 0.5, len(self.clients) - 0.5, -0.5
        axes.imshow(palette[image], aspect="auto", interpolation="none", extent=extent)
        handles = [Patch(color=self.states[n][1], label=self.states[n][0]) for n in np.unique(states)]
        if self.marked:
            size = 5 if len(self.clients) <= 50 else 1.5
            handles += axes.plot(*np.array(self.marked).T, "x", color="#c00000", markersize=size, label="suspected")
        axes.yaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
        names = {row: shortened(client, 20) for row, client in enumerate(self.clients)}
        axes.yaxis.set_major_formatter(FuncFormatter(lambda row, _: names.get(round(row), "")))
        return handles


def export_plots(plots: Sequence[Plot], folder: Path) -> None:
    """Write each plot into the folder as SVG, PNG and PDF."""
    folder.mkdir(parents=True, exist_ok=True)
    for plot in plots:
        for kind in _UNDATED:
            (folder / f"{plot.name}.{kind}").write_bytes(plot.render(kind))


def _look(style: int) -> tuple[str, str]:
    return _COLOURS[style % len(_COLOURS)], _DASHES[style // len(_COLOURS) % len(_DASHES)]


def _arrange(figure: Figure, axes: Any, title: str, legend_rows: int) -> None:
    """Set the margins, in inches. Matplotlib's layout engines would take longer than all the drawing."""
    lines = textwrap.wrap(shortened(title, 3 * _TITLE_LINE), _TITLE_LINE, break_on_hyphens=False)
    top, bottom = 0.12 + _LINE * len(lines), 0.65 + _LINE * legend_rows
    figure.set_size_inches(_WIDTH, height := top + _AXES_HEIGHT + bottom)
    figure.subplots_adjust(bottom=bottom / height, top=1 - top / height, right=1 - 0.25 / _WIDTH)
    ticks = axes.yaxis.get_major_formatter()
    left = 0.2 + _LINE + widest(ticks.format_ticks(axes.get_yticks()), "ytick.labelsize")
    figure.subplots_adjust(left=left / _WIDTH)
    # A scale such as 1e6 stands above the ticks, where the title would start.
    start = left + 0.12 * len(ticks.get_offset())
    start = max(0.1, min(start, _WIDTH - 0.1 - widest(lines, "axes.titlesize")))
    axes.set_title("\n".join(lines), loc="left", y=1, x=(start - left) / (_WIDTH - 0.25 - left))
    axes.xaxis.set_label_coords(0.5, -0.32 / _AXES_HEIGHT)
    axes.yaxis.set_label_coords(
        (0.05 + _LINE) / _WIDTH - 0.005, (bottom + _AXES_HEIGHT / 2) / height, figure.transFigure
    )


def widest(labels: Sequence[str], size: Any) -> float:
    """Return the width of the widest label, in inches. `size` is in points, or names Matplotlib's setting for it."""
    font = FontProperties(size=matplotlib.rcParams.get(size, size))
    points = (text_to_path.get_text_width_height_descent(label, font, ismath=False)[0] for label in set(labels))
    return max(points, default=0) / 72


def shortened(text: str, length: int) -> str:
    """Shorten a label, and blank the characters that XML cannot hold."""
    text = "".join(character if character.isprintable() else " " for character in text)
    return text if len(text) <= length else f"{text[: length - 1]}…"
