"""Reliability diagrams, before beside after, each under the histogram of its bins."""

from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure

from lm_eval_kecal.report.content import UNEDITED, Report, Row, same_result
from lm_eval_kecal.report.figures.canvas import BLUE, COLUMN, GREY, LINE, ORANGE, Canvas, wrapped
from lm_eval_kecal.report.measures import Side
from lm_eval_kecal.report.text import counted, number

LEFT, PANEL_WIDTH, PANEL_GAP = 0.42, 1.39, 0.12
PANEL_HEIGHT, ABOVE_PANEL, BELOW_PANEL = 1.3, 0.22, 0.36
TEXT_WIDTH = COLUMN - 0.15
# The histogram stands above the diagram on the same axes, between these heights.
FLOOR, TALLEST, CEILING = 1.09, 1.3, 1.43
MOST_LABELLED_BINS = 15


@dataclass(frozen=True)
class Card:
    title: str
    subtitle: str
    # (name, figures, colour)
    panels: list[tuple[str, Side, str]]
    bins: int


def cards(report: Report) -> list[Card]:
    """One for each run and task, but none for an unedited run that is another's 'before'."""
    found = []
    for entry in report.entries:
        for task in report.tasks:
            rows = task.by_model.get(entry.run.model, [])
            for row in rows:
                if row.entry is entry and (row.edited or not _is_a_before(row, rows)):
                    found.append(_card(row, task.title))
    return found


def draw(cards: list[Card]) -> Figure:
    across = min(len(cards), 2)
    headings = [
        (wrapped(card.title, TEXT_WIDTH, bold=True), wrapped(card.subtitle, TEXT_WIDTH))
        for card in cards
    ]
    heading = 0.04 + LINE * max(len(title) + len(subtitle) for title, subtitle in headings)
    height = heading + ABOVE_PANEL + PANEL_HEIGHT + BELOW_PANEL
    canvas = Canvas(across * COLUMN, -(-len(cards) // across) * height)
    for position, (card, (title, subtitle)) in enumerate(zip(cards, headings, strict=True)):
        left, top = position % across * COLUMN, position // across * height
        below = canvas.lines(left + 0.06, top + 0.04, title, weight="bold")
        canvas.lines(left + 0.06, below, subtitle, color=GREY)
        _draw_panels(canvas, card, left, top + heading + ABOVE_PANEL)
    return canvas.figure


def _is_a_before(row: Row, rows: list[Row]) -> bool:
    return any(
        same_result(row, Row("", other.entry, other.measures, before, edited=False))
        for other in rows
        if other.edited and (before := other.measures.before)
    )


def _card(row: Row, task_title: str) -> Card:
    measures, task = row.measures, row.measures.task
    panels = [("after", measures.after, ORANGE) if row.edited else (UNEDITED, row.side, BLUE)]
    if row.edited and measures.before:
        panels.insert(0, ("before", measures.before, BLUE))
    facts = counted(len(task.after), "fact")
    subtitle = f"{task.name}, {facts}, confidence={task.confidence}"
    return Card(f"{row.entry.run.model} {row.label}", subtitle, panels, task.record.bins)


def _draw_panels(canvas: Canvas, card: Card, left: float, top: float) -> None:
    most = max(bin.acc.n for _, side, _ in card.panels for bin in side.bins)
    for position, (name, side, colour) in enumerate(card.panels):
        start = left + LEFT + position * (PANEL_WIDTH + PANEL_GAP)
        axes = canvas.axes(start, top, PANEL_WIDTH, PANEL_HEIGHT)
        _diagram(axes, side, colour)
        _histogram(axes, side, colour, most, card.bins)
        axes.tick_params(labelleft=position == 0)
        ece = number(side.estimates["ece"].value)
        canvas.text(start, top - 0.1, name, color=colour, weight="bold")
        floor = number(side.ece_if_calibrated)
        canvas.text(start + PANEL_WIDTH, top - 0.1, f"ECE {ece} ({floor})", ha="right", size=6.5)
        canvas.text(start + PANEL_WIDTH / 2, top + PANEL_HEIGHT + 0.22, "confidence", ha="center")
    for name, height in (("accuracy", 0.5), ("facts", (FLOOR + CEILING) / 2)):
        middle = top + PANEL_HEIGHT * (1 - height / CEILING)
        canvas.text(left + 0.11, middle, name, rotation=90, rotation_mode="anchor", ha="center")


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
    bars = []
    for bin in side.bins:
        top = FLOOR + (TALLEST - FLOOR) * bin.acc.n / most
        low, high = bin.low + 0.06 / bins, bin.high - 0.06 / bins
        bars.append([(low, FLOOR), (low, top), (high, top), (high, FLOOR)])
        if bins <= MOST_LABELLED_BINS or bin is max(side.bins, key=lambda bin: bin.acc.n):
            count = _short(bin.acc.n)
            # Three digits fill a tenth of the panel at this size.
            size = min(6, 165 / (min(bins, MOST_LABELLED_BINS) * max(len(count), 2.5)) * 0.93)
            axes.text((low + high) / 2, top + 0.025, count, ha="center", size=size, color=GREY)
    axes.add_collection(PolyCollection(bars, facecolors=colour, alpha=0.55, linewidths=0))
    axes.plot([0, 1], [FLOOR, FLOOR], color="#999999", linewidth=0.4)


def _short(count: int) -> str:
    return str(count) if count < 10_000 else f"{count / 1000:.0f}k"
