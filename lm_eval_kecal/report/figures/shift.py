"""mcs_shift by editor, with its interval."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lm_eval_kecal.report.content import Row, TaskRows, conditions
from lm_eval_kecal.report.figures.canvas import BLUE, COLUMN, GREY, LINE, Canvas, wrapped
from lm_eval_kecal.report.text import number

MARGIN, NARROW_LABEL, WIDE_LABEL, VALUE_WIDTH = 0.06, 0.65, 1.35, 0.45
ROW_GAP, BELOW_AXES = 0.05, 0.52
TEXT_WIDTH = COLUMN - 0.2

# A model's name has no row.
Line = tuple[list[str], Row | None]


def shifted(task: TaskRows) -> list[Row]:
    return [row for row in task.rows if row.edited and row.measures.shifts]


def draw(tasks: list[TaskRows], scale: list[TaskRows] | None = None) -> Figure:
    """The axis spans the shifts of `scale`, so that figures set side by side agree."""
    tasks = [task for task in tasks if shifted(task)]
    if not tasks:
        canvas = Canvas(COLUMN, 0.4)
        canvas.text(MARGIN, 0.2, "No shift: no run has figures both before and after edits.")
        return canvas.figure
    panels = [(*_heading(task), _lines(task)) for task in tasks]
    heading = 0.1 + LINE * max(len(title) + len(subtitle) for title, subtitle, _ in panels)
    height = heading + max(sum(map(_height, lines)) for *_, lines in panels) + BELOW_AXES
    across = min(len(tasks), 2)
    canvas = Canvas(across * COLUMN, -(-len(tasks) // across) * height)
    for position, (title, subtitle, lines) in enumerate(panels):
        left, top = position % across * COLUMN, position // across * height
        below = canvas.lines(left + MARGIN, top + 0.04, title, weight="bold")
        canvas.lines(left + MARGIN, below, subtitle, color=GREY)
        _draw_panel(
            canvas, lines, left + MARGIN, top + heading, _reach(tasks[position], scale or tasks)
        )
    return canvas.figure


def _reach(task: TaskRows, scale: list[TaskRows]) -> float:
    """Facts and benchmarks get an axis each: a few facts' intervals would dwarf a benchmark's."""
    has_facts = shifted(task)[0].measures.task.has_facts
    rows = (row for other in scale for row in shifted(other))
    shifts = [r.measures.shifts["mcs"] for r in rows if r.measures.task.has_facts == has_facts]
    return 1.08 * max(max(-shift.low, shift.high) for shift in shifts)


def _varying(task: TaskRows) -> list[str]:
    each = [conditions(row.measures.task) for row in shifted(task)]
    return [key for key in ("confidence", "facts") if len({own[key] for own in each}) > 1]


def _heading(task: TaskRows) -> tuple[list[str], list[str]]:
    subtitle = task.task.name
    if "confidence" not in _varying(task):
        subtitle += f", confidence={shifted(task)[0].measures.task.confidence}"
    return wrapped(task.prompts, TEXT_WIDTH, bold=True), wrapped(subtitle, TEXT_WIDTH)


def _lines(task: TaskRows) -> list[Line]:
    lines: list[Line] = []
    model, varying = None, _varying(task)
    for row in shifted(task):
        if row.entry.run.model != model:
            model = row.entry.run.model
            lines.append((wrapped(model, TEXT_WIDTH), None))
        own = conditions(row.measures.task)
        unsaid = [f"{key}={own[key]}" for key in varying if f"{key}=" not in row.label]
        lines.append((wrapped(", ".join([row.label, *unsaid]), WIDE_LABEL - 0.15), row))
    return lines


def _height(line: Line) -> float:
    return len(line[0]) * LINE + ROW_GAP


def _draw_panel(canvas: Canvas, lines: list[Line], left: float, top: float, reach: float) -> None:
    long_labels = any(row and len(" ".join(words)) > 8 for words, row in lines)
    start = left + (WIDE_LABEL if long_labels else NARROW_LABEL)
    width, height = left + TEXT_WIDTH - VALUE_WIDTH - start, sum(map(_height, lines))
    axes = canvas.axes(start, top, width, height)
    axes.set(xlim=(-reach, reach), ylim=(height, 0), yticks=[])
    axes.xaxis.set_major_locator(
        MaxNLocator(3 if long_labels else 5, symmetric=True, steps=[1, 2, 5, 10])
    )
    axes.spines["left"].set_visible(False)
    axes.patch.set_visible(False)
    y = 0.0
    for line in lines:
        words, row = line
        end = y + _height(line)
        canvas.lines(left + (0.08 if row else 0), top + y + ROW_GAP / 2, words)
        if row:
            shift, middle = row.measures.shifts["mcs"], (y + end) / 2
            axes.plot([-reach, reach], [middle, middle], color="#e6e6e6", linewidth=0.5)
            axes.plot([0, 0], [y, end], color=GREY, linewidth=0.6)
            axes.plot([shift.low, shift.high], [middle, middle], "-|", color=BLUE, lw=1, ms=4)
            fill = BLUE if shift.sign else "white"
            axes.plot(shift.value, middle, "o", color=BLUE, markerfacecolor=fill, markersize=3.2)
            value = number(shift.value, signed=True).replace("-", "\N{MINUS SIGN}")
            canvas.text(left + TEXT_WIDTH, top + middle, value, ha="right")
        y = end
    zero, bottom = start + width / 2, top + height
    canvas.text(zero, bottom + 0.23, "mcs_shift, with 95% interval", ha="center")
    canvas.text(zero - 0.05, bottom + 0.37, "← underconfidence", ha="right", color=GREY, size=6.5)
    canvas.text(zero + 0.05, bottom + 0.37, "overconfidence →", color=GREY, size=6.5)
