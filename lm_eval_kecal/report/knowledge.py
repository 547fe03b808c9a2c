"""Lays out the figures of a knowledge assessment."""

from dataclasses import replace

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report import names
from lm_eval_kecal.report.content import Report, Row
from lm_eval_kecal.report.document import Cells, Number, Section, Table
from lm_eval_kecal.report.tables import tables
from lm_eval_kecal.report.text import magnitude
from lm_eval_kecal.results import PERPLEXITIES

# In the order of the paper's table.
LABELS = {
    "false_rate": "false rate",
    "ori_ppl": "Ori",
    "adv_ppl": "Adv",
    "lm_ppl": "LM",
    "em": "EM",
    "f1": "F1",
}
OTHER_TEXTS = "LM comes from different texts. It compares only between rows of the same text."


def knowledge_sections(report: Report) -> list[Section]:
    return [
        Section(
            "knowledge",
            "Wrong facts and their repair",
            "The false rate is the share of facts with CKA below 1: the model finds the object "
            "likelier under false relations than under the true one. Ori and Adv are the object's "
            "perplexity under true and false templates, and LM is that of ordinary text; none "
            "compares across models. EM and F1 score the generated object: T5's whole blank, or as "
            "many of a causal model's words as the right object has. Parameters are those that "
            "the editor trained.",
            [*map(_warned, tables(report, _figure_cells))],
        ),
        Section(
            "repair",
            "What the repair changed",
            "Paired by fact, and LM by passage: after less before, and for a perplexity after "
            "over before, where 1 is no change.",
            [*map(_warned, tables(report, _change_cells))],
        ),
    ]


def _warned(table: Table) -> Table:
    """The text is a column only if the rows differ in it."""
    return replace(table, notes=[*table.notes, OTHER_TEXTS]) if "text" in table.columns else table


def _figure_cells(row: Row) -> Cells | None:
    record = row.measures.task.record
    count = (record.trained or {}).get("parameters") if record and row.edited else None
    cells = _cells(row, row.side.estimates, signed=False)
    return cells and cells | {"parameters": Number(f"{count:,}" if type(count) is int else "")}


def _change_cells(row: Row) -> Cells | None:
    return _cells(row, row.measures.repair, signed=True) if row.edited else None


def _cells(row: Row, estimates: dict[str, Estimate], signed: bool) -> Cells | None:
    if (assessment := row.measures.task.assessment) is None:
        return None
    figures = {
        label: _perplexity(estimates[m]) if m in PERPLEXITIES else Number.of(estimates[m], signed)
        for m, label in LABELS.items()
    }
    return {"n": f"{len(assessment.triples):,}", "text": names.file(assessment.text), **figures}


def _perplexity(estimate: Estimate) -> Number:
    ends = f"[{magnitude(estimate.low)}, {magnitude(estimate.high)}]"
    return Number(magnitude(estimate.value), ends)
