"""The tables of figures: one for each fact task, and one for all multiple-choice tasks."""

from collections.abc import Callable, Sequence

from lm_eval_kecal.report.content import Report, Row, TaskRows, conditions
from lm_eval_kecal.report.document import Cells, Number, Table
from lm_eval_kecal.report.measures import Answer
from lm_eval_kecal.report.text import counted, label, number
from lm_eval_kecal.results import Outcomes, Task

# Cells that say what a row was measured on.
CONDITIONS = ("n", "text")


def tables(
    report: Report, cells: Callable[[Row], Cells | None], only: Sequence[TaskRows] = ()
) -> list[Table]:
    by_title: dict[str, list[TaskRows]] = {}
    for task in only or report.tasks:
        by_title.setdefault(task.title if task.task.has_facts else task.prompts, []).append(task)
    column = "editor" if report.has_editor else "run"
    made = (_table(title, tasks, cells, column) for title, tasks in by_title.items())
    return [table for table in made if table.rows]


def _table(
    title: str, tasks: list[TaskRows], cells: Callable[[Row], Cells | None], column: str
) -> Table:
    """A condition stands under the table if all rows share it, and is a column if not."""
    kept = [(row, own) for task in tasks for row in task.rows if (own := cells(row))]
    each = [
        conditions(row.measures.task) | {key: str(own[key]) for key in CONDITIONS if key in own}
        for row, own in kept
    ]
    shared = in_common(each)
    groups: dict[str, list[Cells]] = {}
    for (row, own), held in zip(kept, each, strict=True):
        task = row.measures.task
        name = "" if task.has_facts else task.name
        name += f" ({counted(len(task.members), 'task')})" if task.members else ""
        apart = {key: value for key, value in held.items() if key not in shared}
        figures = {key: cell for key, cell in own.items() if key not in CONDITIONS}
        line: Cells = {"task": name, column: row.label, **apart, **figures}
        groups.setdefault(row.entry.run.model, []).append(line)
    return Table(title, groups, [note] if (note := stated(shared)) else [])


def in_common(each: list[dict[str, str]]) -> dict[str, str]:
    first = each[0] if each else {}
    return {key: value for key, value in first.items() if all(o.get(key) == value for o in each)}


def stated(shared: dict[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in shared.items() if value)


def identified(task: Task, answer: Answer) -> Cells:
    return {
        "task": answer.task if task.members else "",
        "fact" if task.has_facts else "doc_id": Number(str(answer.index)),
        "prompt": answer.prompt,
    }


def size(outcomes: Outcomes) -> str:
    if outcomes.of_probes:
        return f"{counted(len(outcomes), 'probe')} of {counted(outcomes.fact_count, 'fact')}"
    return f"{len(outcomes):,}"


def calibration_cells(row: Row) -> Cells:
    estimates, task = row.side.estimates, row.measures.task
    acc, pooled = Number.of(estimates["acc"]), Number("")
    if task.members:
        own = task.harness_accuracy.get("acc" if row.side is row.measures.after else "pre_acc")
        acc, pooled = Number("" if own is None else number(own)), acc
    return {
        "n": size(row.side.outcomes),
        f"acc{task.suffix}": acc,
        label("pooled_acc"): pooled,
        "ECE": Number.of(estimates["ece"]),
        "if calibrated": Number(number(row.side.ece_if_calibrated)),
        "ACE": Number.of(estimates["ace"]),
    }


def shift_cells(row: Row) -> Cells:
    shift = row.measures.shifts.get("mcs") if row.edited else None
    n = len(row.side.outcomes)
    return {
        "n": size(row.side.outcomes) + (f" (shift: {shift.n:,})" if shift and shift.n != n else ""),
        "conf": Number.of(row.side.estimates["conf"]),
        "MCS": Number.of(row.side.estimates["mcs"], signed=True),
        "mcs_shift": Number.of(shift, signed=True),
    }


def change_cells(row: Row) -> Cells | None:
    if not (row.edited and (shifts := row.measures.shifts)):
        return None
    changes = {label(m): Number.of(shifts[m], signed=True) for m in ("ece", "ace", "abs_mcs")}
    # The paired outcomes are those that have a before.
    return {"n": size((row.measures.before or row.side).outcomes), **changes}


def edit_cells(row: Row) -> Cells | None:
    estimates = {name: row.side.estimates.get(name) for name in ("token_acc", "collapsed")}
    if not any(estimates.values()):
        return None
    figures = {name: Number.of(estimate) for name, estimate in estimates.items()}
    return {"n": size(row.side.outcomes), **figures}
