"""Finds the assessed runs that differ in one number and in nothing else."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from lm_eval_kecal.report import names
from lm_eval_kecal.report.content import Report, Row
from lm_eval_kecal.report.tables import in_common
from lm_eval_kecal.results import Record

# The number of facts that are edited together. The other quantities are editor.SETTING.
EDITS = "edits"
SETTING = "editor."
SCORED = "scored"
# Also false for NaN. An axis cannot hold every integer that JSON can.
LARGEST = 1e30

# By rising value of the quantity. A run that was repeated has a point each time.
Points = list[tuple[float, Row]]


@dataclass(frozen=True)
class Sweep:
    task: str
    quantity: str
    # By what sets each apart: its model, its editor, and whatever else differs.
    lines: dict[str, Points]


def sweeps(report: Report) -> list[Sweep]:
    found = []
    for task in report.tasks:
        rows = [row for row in task.rows if row.edited and row.measures.task.assessment]
        runs = [(row, _numbers(row), _setup(row)) for row in rows]
        for quantity in sorted({name for _, numbers, _ in runs for name in numbers}, key=_order):
            # The facts that are scored follow those that are edited.
            free = (quantity, SCORED) if quantity == EDITS else (quantity,)
            alike: dict[frozenset[tuple[str, str]], Points] = defaultdict(list)
            for row, numbers, setup in runs:
                if quantity in numbers:
                    rest = frozenset(item for item in setup.items() if item[0] not in free)
                    alike[rest].append((numbers[quantity], row))
            lines = [
                (dict(sorted(rest)), sorted(points, key=lambda point: point[0]))
                for rest, points in alike.items()
                if len({x for x, _ in points}) > 1
            ]
            if lines:
                found.append(Sweep(task.task.name, quantity, _labelled(lines)))
    return found


def _order(quantity: str) -> tuple[bool, str]:
    return quantity != EDITS, quantity


def _record(row: Row) -> Record:
    assert row.measures.task.record is not None
    return row.measures.task.record


def _numbers(row: Row) -> dict[str, float]:
    record = _record(row)
    # Only in one batch is the training's count of slots that of a single adapter.
    chosen = (record.trained or {}) if record.mode == "batch" else {}
    values: dict[str, Any] = {EDITS: record.edits} | {
        SETTING + name: chosen.get(name) if value == "auto" else value
        for name, value in record.settings.items()
    }
    return {k: x for k, x in values.items() if type(x) in (int, float) and abs(x) < LARGEST}


def _setup(row: Row) -> names.Options:
    """All that EM can depend on. A setting stays as it was given, so "auto" equals "auto"."""
    task, record, run = row.measures.task, _record(row), row.entry.run
    files = {"facts": record.facts, "train_facts": record.train_facts, "text": record.text}
    index = task.after.index
    scored = f"{len(index):,}"
    if index[-1] >= len(index):
        # They are not the file's first, so the count alone does not say which.
        scored += f" #{names.digest(str(index.tolist()))}"
    return (
        names.loaded_as(run)
        | names.spelled(record.settings, SETTING)
        | names.spelled({key: file and names.file(file) for key, file in files.items()})
        | names.spelled({"mode": record.mode, EDITS: record.edits, SCORED: scored})
        | {"model": run.model, "editor": record.editor}
    )


def _labelled(lines: list[tuple[names.Options, Points]]) -> dict[str, Points]:
    def name(setup: names.Options) -> str:
        return f"{setup['model']} {setup['editor']}"

    labelled = {}
    for setup, points in lines:
        shared = in_common([other for other, _ in lines if name(other) == name(setup)])
        # Lines of other models or editors, too, must say if they are of other facts.
        apart = {"facts", "mode", EDITS, SCORED} - in_common([other for other, _ in lines]).keys()
        own = {
            key.removeprefix(SETTING): value
            for key, value in setup.items()
            if key in apart or key not in shared
        }
        labelled[name(setup) + f" ({names.listed(own)})" * bool(own)] = points
    return labelled
