"""Reliability diagrams, before beside after, each under the histogram of its bins."""

from dataclasses import dataclass
from itertools import accumulate, zip_longest

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from lm_eval_kecal.report.content import Report, Row
from lm_eval_kecal.report.figures.canvas import BLUE, COLUMN, GREY, LINE, ORANGE, Canvas, wrapped
from lm_eval_kecal.report.measures import Side
from lm_eval_kecal.report.text import number

MARGIN, LEFT, PANEL_WIDTH, PANEL_GAP = 0.06, 0.42, 1.39, 0.12
PANEL_HEIGHT, BELOW_PANEL = 1.35, 0.34
# With the unedited model's panel, these fill a page's width.
EDITORS_ACROSS = 3
# The histogram stands above the diagram on the same axes, between these heights.
FLOOR, TALLEST, CEILING = 1.08, 1.28, 1.5
MOST_LABELLED_BINS = 15


@dataclass(frozen=True)
class Card:
    """One model on one task: unedited, then under some editors."""

    rows: list[Row]

    @property
    def title(self) -> str:
        return self.rows[0].entry.run.model

    @property
    def subtitle(self) -> str:
        task = self.rows[0].measures.task
        counts = " or ".join(dict.fromkeys(f"{len(row.side.outcomes):,}" for row in self.rows))
        return f"{task.name}, n={counts}, confidence={task.confidence}"

    @property
    def names(self) -> list[str]:
        before = "before" if len(self.rows) > 1 else self.rows[0].label
        return [f"after {row.label}" if row.edited else before for row in self.rows]


@dataclass(frozen=True)
class _Heading:
    """A card's words, cut into lines."""

    title: list[str]
    subtitle: list[str]
    names: list[list[str]]

    @classmethod
    def of(cls, card: Card, width: float) -> "_Heading":
        names = [wrapped(name, PANEL_WIDTH, bold=True) for name in card.names]
        return cls(wrapped(card.title, width, bold=True), wrapped(card.subtitle, width), names)

    @property
    def height(self) -> float:
        """With a line for each panel's ECE."""
        return 0.08 + LINE * (len(self.title) + len(self.subtitle) + max(map(len, self.names)) + 1)


def cards(report: Report, editors_across: int = EDITORS_ACROSS) -> list[Card]:
    found = []
    for model in dict.fromkeys(entry.run.model for entry in report.entries):
        by_task = [_cards(task.by_model.get(model, []), editors_across) for task in report.featured]
        # In turns, so that an editor's tasks stand together.
        found += [card for turn in zip_longest(*by_task) for card in turn if card]
    return found


def draw(cards: list[Card]) -> Figure:
    panels = max(len(card.rows) for card in cards)
    width = max(COLUMN, LEFT + panels * (PANEL_WIDTH + PANEL_GAP) - 0.04)
    across = min(len(cards), 2) if panels <= 2 else 1
    headings = [_Heading.of(card, width - 2 * MARGIN) for card in cards]
    tallest = [
        max(heading.height for heading in headings[first : first + across])
        for first in range(0, len(cards), across)
    ]
    tops = [0, *accumulate(height + PANEL_HEIGHT + BELOW_PANEL for height in tallest)]
    canvas = Canvas(across * width, tops[-1])
    for place, (card, heading) in enumerate(zip(cards, headings, strict=True)):
        row, column = divmod(place, across)
        left, top = column * width, tops[row]
        below = canvas.lines(left + MARGIN, top + 0.04, heading.title, weight="bold")
        canvas.lines(left + MARGIN, below, heading.subtitle, color=GREY)
        _draw_panels(canvas, card, heading.names, left, top + tallest[row])
    return canvas.figure


def _cards(rows: list[Row], across: int) -> list[Card]:
    found = []
    for position, row in enumerate(rows):
        if not row.edited:
            after = [other for other in rows if other.before == position]
            found += [
                Card([row, *after[i : i + across]]) for i in range(0, len(after) or 1, across)
            ]
        elif row.before is None:
            found.append(Card([row]))
    return found


def _draw_panels(
    canvas: Canvas, card: Card, names: list[list[str]], left: float, top: float
) -> None:
    most = max(bin.acc.n for row in card.rows for bin in row.side.bins)
    for place, (row, name) in enumerate(zip(card.rows, names, strict=True)):
        side, colour = row.side, ORANGE if row.edited else BLUE
        start = left + LEFT + place * (PANEL_WIDTH + PANEL_GAP)
        axes = canvas.axes(start, top, PANEL_WIDTH, PANEL_HEIGHT)
        _diagram(axes, side, colour)
        _histogram(axes, side, colour, most, row.measures.task.bins)
        axes.tick_params(labelleft=place == 0)
        below = canvas.lines(start, top - LINE * (len(name) + 1), name, color=colour, weight="bold")
        ece, floor = number(side.estimates["ece"].value), number(side.ece_if_calibrated)
        canvas.lines(start, below, [f"ECE {ece}, if calibrated {floor}"], size=6)
        canvas.text(start + PANEL_WIDTH / 2, top + PANEL_HEIGHT + 0.21, "confidence", ha="center")
    counted = "facts" if card.rows[0].measures.task.has_facts else "count"
    for words, height in (("accuracy", 0.5), (counted, (FLOOR + CEILING) / 2)):
        middle = top + PANEL_HEIGHT * (1 - height / CEILING)
        canvas.text(left + 0.11, middle, words, rotation=90, rotation_mode="anchor", ha="center")


def _diagram(axes: Axes, side: Side, colour: str) -> None:
    ticks, labels = [0, 0.5, 1], ["0", "0.5", "1"]
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.04, CEILING))
    axes.set_xticks(ticks, labels)
    axes.set_yticks(ticks, labels)
    axes.spines["left"].set_bounds(0, 1)
    axes.spines["bottom"].set_bounds(0, 1)
    axes.plot([0, 1], [0, 1], color="#999999", linewidth=0.6, linestyle=(0, (3, 2)))
    confidence = [bin.conf for bin in side.bins]
    low, high = [bin.acc.low for bin in side.bins], [bin.acc.high for bin in side.bins]
    axes.vlines(confidence, low, high, color=colour, linewidth=0.8, alpha=0.6)
    axes.plot(confidence, [bin.acc.value for bin in side.bins], "o", color=colour, markersize=2.8)


def _histogram(axes: Axes, side: Side, colour: str, most: int, bins: int) -> None:
    # Side by side, longer counts would run into each other.
    rotation = 0 if most < 100 and bins <= 10 else 90
    fullest = max(side.bins, key=lambda bin: bin.acc.n)
    # Four upright digits need part of the bars' room.
    tallest = (TALLEST - FLOOR) * (1 if most < 1000 else 0.6)
    bars = []
    for bin in side.bins:
        top = FLOOR + tallest * bin.acc.n / most
        low, high = bin.low + 0.06 / bins, bin.high - 0.06 / bins
        bars.append([(low, FLOOR), (low, top), (high, top), (high, FLOOR)])
        if bins <= MOST_LABELLED_BINS or bin is fullest:
            place, count = ((low + high) / 2, top + 0.02), _short(bin.acc.n)
            axes.text(
                *place, count, ha="center", va="bottom", rotation=rotation, size=6, color=GREY
            )
    axes.add_collection(PolyCollection(bars, facecolors=colour, alpha=0.55, linewidths=0))
    axes.plot([0, 1], [FLOOR, FLOOR], color="#999999", linewidth=0.4)


def _short(count: int) -> str:
    return str(count) if count < 10_000 else f"{count / 1000:.0f}k"
