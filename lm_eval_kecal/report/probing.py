"""Lays out what the edit's own prompt does not show: free generation, and probes by kind."""

from dataclasses import replace
from functools import partial

from lm_eval_kecal.report.content import Report, Row, TaskRows
from lm_eval_kecal.report.document import Cells, Number, Section, Table
from lm_eval_kecal.report.tables import size, tables
from lm_eval_kecal.report.text import label

BY_KIND = ("acc", "gen_acc", "unchanged", "ece", "mcs")


def probing_sections(report: Report) -> list[Section]:
    return [
        Section(
            "generation",
            "Teacher forcing and free generation",
            "All three score the same prompts. Teacher forcing gives the model the right answer's "
            "earlier tokens and its length. In free generation the model ends its own sentence, "
            "all of which must be the answer or an alias, under any definition of confidence. "
            "On probes, forced tokens are averaged by kind and by fact, as EasyEdit's are.",
            tables(report, _generation_cells),
        ),
        Section(
            "locality",
            "What the edits left alone",
            "unchanged is the share of probes on which the edited model says what the base model "
            "says, right or wrong. token_unchanged is the same for single tokens under teacher "
            "forcing, which is EasyEdit's locality.",
            tables(report, _locality_cells),
        ),
        Section(
            "kinds",
            "Probes by kind",
            "acc is for a probe's first answer, and gen_acc for free generation of any of them.",
            [table for task in report.tasks for table in _kinds(report, task)],
        ),
    ]


def _cells(row: Row, columns: dict[str, str]) -> Cells:
    estimates = row.side.estimates
    figures = {title: Number.of(estimates.get(m), m == "mcs") for title, m in columns.items()}
    return {"n": size(row.side.outcomes), **figures}


def _generation_cells(row: Row) -> Cells | None:
    estimates = row.side.estimates
    if not estimates.keys() & {"forced_acc", "gen_acc"}:
        return None
    forced, free = ("acc", "gen_acc") if "gen_acc" in estimates else ("forced_acc", "acc")
    return _cells(row, {"forced tokens": "token_acc", "forced answer": forced, "free answer": free})


def _locality_cells(row: Row) -> Cells | None:
    columns = {name: name for name in ("unchanged", "token_unchanged")}
    return _cells(row, columns) if "unchanged" in row.side.estimates else None


def _kinds(report: Report, task: TaskRows) -> list[Table]:
    def of_kind(kind: str, row: Row) -> Cells | None:
        if (own := row.measures.kinds.get(kind)) is None:
            return None
        side = own.after if row.side is row.measures.after else own.before
        return _cells(replace(row, side=side), {label(m): m for m in BY_KIND}) if side else None

    return [
        replace(table, title=f"{table.title}: {kind}")
        for kind in sorted({kind for row in task.rows for kind in row.measures.kinds})
        for table in tables(report, partial(of_kind, kind), [task])
    ]
