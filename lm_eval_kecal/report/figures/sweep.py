"""EM and the false rate against a swept quantity, with their intervals."""

import math
from dataclasses import dataclass
from itertools import accumulate, cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lm_eval_kecal.report.content import SAME_FIGURE, UNEDITED
from lm_eval_kecal.report.figures.canvas import BLUE, COLUMN, GREY, LINE, ORANGE, Canvas, wrapped
from lm_eval_kecal.report.sweeps import EDITS, SETTING, Points, Sweep

MARGIN, LEFT, KEY_WIDTH = 0.06, 0.42, 0.3
TEXT_WIDTH, AXES_WIDTH = COLUMN - 0.2, COLUMN - LEFT - 0.2
GAP, BELOW_AXES = 0.12, 0.36
# Each metric's label, and its height.
AXES = {"em": ("EM", 1.2), "false_rate": ("false rate", 0.75)}
AXIS_NAMES = {EDITS: "facts edited"}
# Okabe and Ito's again; blue is for the unedited model. Six colours and five markers make 30 lines.
COLOURS, MARKERS = (ORANGE, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"), "osD^v"
DASHED: dict[str, Any] = {"linestyle": (0, (3, 2)), "linewidth": 0.8}
# Values that span this factor get a log axis, unless they only number things.
LOG_SPAN, ORDINALS = 10, ("layer", "seed")
DIGIT_WIDTH = 0.062


@dataclass(frozen=True)
class _Panel:
    """A sweep's words, cut into lines."""

    sweep: Sweep
    title: list[str]
    subtitle: list[str]
    # One for each line, and last the unedited model's.
    keys: list[list[str]]

    @classmethod
    def of(cls, sweep: Sweep) -> "_Panel":
        subtitle = f"{sweep.task}, with 95% intervals"
        counts = {len(row.side.outcomes) for own in sweep.lines.values() for _, row in own}
        subtitle += f", n={min(counts):,}" + f" to {max(counts):,}" * (len(counts) > 1)
        return cls(
            sweep,
            wrapped(title(sweep), TEXT_WIDTH, bold=True),
            wrapped(subtitle, TEXT_WIDTH),
            [wrapped(label, TEXT_WIDTH - KEY_WIDTH) for label in (*sweep.lines, UNEDITED)],
        )

    @property
    def height(self) -> float:
        lines = len(self.title) + len(self.subtitle) + sum(map(len, self.keys))
        return 0.12 + LINE * lines + sum(GAP + height for _, height in AXES.values()) + BELOW_AXES


def title(sweep: Sweep) -> str:
    return f"EM and false rate by {_axis_name(sweep)}"


def draw(sweeps: list[Sweep]) -> Figure:
    if not sweeps:
        canvas = Canvas(COLUMN, 0.4)
        canvas.text(MARGIN, 0.2, "No sweep: no two trex_cka runs differ in just one number.")
        return canvas.figure
    panels, across = [*map(_Panel.of, sweeps)], min(len(sweeps), 2)
    rows = (panels[first : first + across] for first in range(0, len(panels), across))
    tops = [0, *accumulate(max(panel.height for panel in row) for row in rows)]
    canvas = Canvas(across * COLUMN, tops[-1])
    for place, panel in enumerate(panels):
        _draw_panel(canvas, panel, place % across * COLUMN, tops[place // across])
    return canvas.figure


def _axis_name(sweep: Sweep) -> str:
    return AXIS_NAMES.get(sweep.quantity, sweep.quantity.removeprefix(SETTING))


def _draw_panel(canvas: Canvas, panel: _Panel, left: float, top: float) -> None:
    sweep = panel.sweep
    top = canvas.lines(left + MARGIN, top + 0.04, panel.title, weight="bold")
    top = canvas.lines(left + MARGIN, top, panel.subtitle, color=GREY)
    lines = list(zip(sweep.lines.values(), cycle(COLOURS), cycle(MARKERS)))
    shared = _share_a_reference(sweep)
    for metric, (label, height) in AXES.items():
        axes = canvas.axes(left + LEFT, top + GAP, AXES_WIDTH, height)
        _scale(axes, sweep)
        for points, colour, marker in lines:
            xs, own = [x for x, _ in points], [row.side.estimates[metric] for _, row in points]
            before = [value for _, value in _unedited(points, metric)]
            axes.plot(xs, before, color=BLUE if shared else colour, **DASHED)
            ends = [one.low for one in own], [one.high for one in own]
            axes.vlines(xs, *ends, color=colour, linewidth=0.8, alpha=0.6)
            axes.plot(xs, [one.value for one in own], color=colour, marker=marker, lw=1, ms=2.8)
        axes.tick_params(labelbottom=metric == [*AXES][-1])
        top += GAP + height
        upright = {"rotation": 90, "rotation_mode": "anchor", "ha": "center"}
        canvas.text(left + 0.11, top - height / 2, label, **upright)
    name = wrapped(_axis_name(sweep), AXES_WIDTH)[0]
    canvas.text(left + LEFT + AXES_WIDTH / 2, top + 0.23, name, ha="center")
    top += BELOW_AXES
    styles = [
        {"color": colour, "marker": marker, "lw": 1, "ms": 2.8} for _, colour, marker in lines
    ]
    styles.append({"color": BLUE if shared else GREY, **DASHED})
    for words, style in zip(panel.keys, styles, strict=True):
        canvas.key(left + MARGIN, top + LINE / 2, KEY_WIDTH - 0.08, **style)
        top = canvas.lines(left + MARGIN + KEY_WIDTH, top, words)


def _unedited(points: Points, metric: str) -> list[tuple[float, float]]:
    return [(x, row.measures.task.metrics[f"pre_{metric}"]) for x, row in points]


def _share_a_reference(sweep: Sweep) -> bool:
    """If not, each line's unedited figures take its colour."""
    seen: dict[tuple[str, float], float] = {}
    return len({own[0][1].entry.run.model for own in sweep.lines.values()}) == 1 and all(
        abs(seen.setdefault((metric, x), value) - value) < SAME_FIGURE
        for points in sweep.lines.values()
        for metric in AXES
        for x, value in _unedited(points, metric)
    )


def _scale(axes: Axes, sweep: Sweep) -> None:
    values = sorted({x for points in sweep.lines.values() for x, _ in points})
    wide = values[-1] >= LOG_SPAN * values[0] and _axis_name(sweep) not in ORDINALS
    log = values[0] > 0 and (sweep.quantity == EDITS or wide)
    axes.set(xscale="log" if log else "linear", ylim=(-0.04, 1.04))
    axes.minorticks_off()
    axes.set_yticks([0, 0.5, 1], ["0", "0.5", "1"])
    axes.spines["left"].set_bounds(0, 1)
    axes.grid(axis="y", color="#e6e6e6", linewidth=0.5)
    axes.set_axisbelow(True)
    # Every value that was run has a tick, and a label if there is room.
    places = [math.log(x) for x in values] if log else values
    inches = 0.9 * AXES_WIDTH / ((places[-1] - places[0]) or 1)
    labels, taken = [], -math.inf
    for value, place in zip(values, places, strict=True):
        label, middle = f"{value:,g}", (place - places[0]) * inches
        half = (len(label) + 0.5) * DIGIT_WIDTH / 2
        labels.append(label if middle - half >= taken else "")
        taken = middle + half if labels[-1] else taken
    axes.set_xticks(values, labels)
