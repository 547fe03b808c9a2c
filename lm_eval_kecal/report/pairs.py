"""Lays out the comparison of two runs."""

from collections.abc import Iterable

from lm_eval_kecal.report import wording
from lm_eval_kecal.report.comparison import Flip
from lm_eval_kecal.report.content import Comparison, Report, conditions
from lm_eval_kecal.report.document import Cells, Number, Section, Statements, Table
from lm_eval_kecal.report.findings import DIFFERENCES
from lm_eval_kecal.report.measures import named
from lm_eval_kecal.report.tables import identified, in_common, stated
from lm_eval_kecal.report.text import counted, label, number
from lm_eval_kecal.results import Task

FLIPS_SHOWN = 20


def comparison_sections(report: Report, pair: Comparison) -> Iterable[Section]:
    runs, noun = f"A is {pair.first.name}. B is {pair.second.name}.", wording.noun(report)
    featured = [
        key for key in dict.fromkeys(t.task.key for t in report.featured) if key in pair.tasks
    ]
    blocks: list[Table | Statements] = [_differences(pair, key) for key in featured]
    if rest := [_in_brief(pair, key) for key in pair.tasks if key not in featured]:
        blocks.append(Table("The other tasks: B - A", {"": rest}))
    yield Section("comparison", f"Two runs, {noun} by {noun}", runs, blocks)
    yield Section(
        "flips",
        f"{noun.capitalize()}s that flipped",
        runs,
        [
            _flips(pair.task(key), run, flips)
            for key in featured
            for run, flips in (("A", pair.tasks[key].lost), ("B", pair.tasks[key].gained))
            if flips
        ],
        detail=True,
    )


def _in_brief(pair: Comparison, key: str) -> Cells:
    task = pair.tasks[key]
    changes = {metric: difference.change for metric, difference in task.differences.items()}
    figures = {label(m): Number.of(changes.get(m), signed=True) for m in ("acc", "ece", "mcs")}
    name = key + " (pooled)" * bool(pair.task(key).members)
    return {"task": name, "n": f"{task.n:,}", **figures, "note": " ".join(task.notes)}


def _differences(pair: Comparison, name: str) -> Table:
    task = pair.tasks[name]
    rows: list[Cells] = [
        {
            "metric": label(named(pair.task(name), metric)),
            "A": Number(number(difference.first, metric == "mcs")),
            "B": Number(number(difference.second, metric == "mcs")),
            "B - A": Number.of(difference.change, signed=True),
            "in B": DIFFERENCES[difference.change.sign],
        }
        for metric, difference in task.differences.items()
    ]
    notes = list(task.notes)
    if rows:
        both = [conditions(entry.run.tasks[name]) for entry in (pair.first, pair.second)]
        notes.insert(0, stated(in_common(both)))
        notes.append(
            f"Of {counted(task.n, pair.task(name).noun)}, right only in A: "
            f"{len(task.lost):,}; right only in B: {len(task.gained):,}."
        )
    return Table(name, {"": rows}, notes)


def _right_answer(flip: Flip) -> str:
    first, second = flip.first.right_answer, flip.second.right_answer
    return (
        f"A: {first}; B: {second}"
        if first and second and first != second
        else first or second or ""
    )


def _flips(task: Task, right_in: str, flips: list[Flip]) -> Table:
    rows: list[Cells] = [
        {
            **identified(task, flip.first),
            "right answer": _right_answer(flip),
            **(
                {"B said": flip.second.said or ""}
                if right_in == "A"
                else {"A said": flip.first.said or ""}
            ),
            "A conf": Number(number(flip.first.conf)),
            "B conf": Number(number(flip.second.conf)),
        }
        for flip in flips[:FLIPS_SHOWN]
    ]
    cut = f"The first {FLIPS_SHOWN} of {len(flips):,}; the JSON report has them all."
    title = f"{task.key}: right only in {right_in}"
    return Table(title, {"": rows}, [cut] if len(flips) > FLIPS_SHOWN else [])
