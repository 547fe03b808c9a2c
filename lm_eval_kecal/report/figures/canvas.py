"""What the figures share. Parts are placed in inches: a layout engine would take seconds."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from lm_eval_kecal.report.text import visible

# One column of a two-column paper, in inches.
COLUMN = 3.4
LINE = 0.135
# From Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE = "#0072B2", "#D55E00"
GREY = "#555555"
STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.size": 2,
    "xtick.major.pad": 2,
    "xtick.major.width": 0.6,
    "ytick.major.size": 2,
    "ytick.major.pad": 2,
    "ytick.major.width": 0.6,
    # A dollar sign in a name is a dollar sign.
    "text.parse_math": False,
    # TrueType: publishers refuse the default, Type 3.
    "pdf.fonttype": 42,
    "svg.hashsalt": "kecal",
}


class Canvas:
    """A figure measured in inches from its top left corner."""

    def __init__(self, width: float, height: float) -> None:
        self.figure = Figure(figsize=(width, height))
        self._width, self._height = width, height

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        x, y = self._fraction(left, top + height)
        axes = self.figure.add_axes((x, y, width / self._width, height / self._height))
        # Fixed places spare matplotlib from measuring every tick label to find them.
        axes.set_title("", y=1)
        axes.xaxis.set_label_coords(0.5, 0)
        axes.yaxis.set_label_coords(0, 0.5)
        return axes

    def text(self, left: float, middle: float, words: str, **style: Any) -> None:
        self.figure.text(*self._fraction(left, middle), words, va="center_baseline", **style)

    def lines(self, left: float, top: float, lines: list[str], **style: Any) -> float:
        """Returns where the next line would start."""
        for number, line in enumerate(lines):
            self.text(left, top + (number + 0.5) * LINE, line, **style)
        return top + len(lines) * LINE

    def key(self, left: float, middle: float, width: float, **style: Any) -> None:
        """A legend's sample of a line."""
        xs, ys = zip(*(self._fraction(left + width * i / 2, middle) for i in range(3)), strict=True)
        self.figure.add_artist(Line2D(xs, ys, markevery=[1], **style))

    def _fraction(self, left: float, top: float) -> tuple[float, float]:
        return left / self._width, 1 - top / self._height


def wrapped(words: str, inches: float, bold: bool = False) -> list[str]:
    font = FontProperties(weight="bold" if bold else "normal")

    def width(line: str) -> float:
        return text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] / 72

    words = visible(words)
    characters = min(len(words), round(inches * 30))
    while True:
        lines = textwrap.wrap(words, max(characters, 1))
        widest = max(map(width, lines), default=0)
        if widest <= inches or characters <= 1:
            return lines
        characters = min(characters - 1, int(max(map(len, lines)) * inches / widest))
