"""Lays a report's content out as tables and statements."""

from lm_eval_kecal.report import names, wording
from lm_eval_kecal.report.content import Entry, Report, TaskRows
from lm_eval_kecal.report.document import Cells, Number, Section, Statements, Table
from lm_eval_kecal.report.findings import finding
from lm_eval_kecal.report.knowledge import knowledge_sections
from lm_eval_kecal.report.pairs import comparison_sections
from lm_eval_kecal.report.probing import probing_sections
from lm_eval_kecal.report.tables import (
    calibration_cells,
    change_cells,
    edit_cells,
    identified,
    shift_cells,
    tables,
)
from lm_eval_kecal.report.text import counted, number
from lm_eval_kecal.report.wrong_facts import wrong_facts_section
from lm_eval_kecal.results import FactsFile, Record


def sections(report: Report, brief: bool = False) -> list[Section]:
    """`brief` cuts the lists to what a terminal can take."""
    noun = wording.noun(report)
    cut_off = "the model's answer is cut off at the length of the right one."
    cut_off += " A free one is not." * any(rows.task.generates for rows in report.tasks)
    every = [
        *knowledge_sections(report),
        wrong_facts_section(report, brief),
        Section(
            "calibration",
            "Accuracy and calibration",
            wording.calibration_lead(report),
            tables(report, calibration_cells),
        ),
        Section(
            "shift",
            "Over- and underconfidence",
            "MCS is confidence less accuracy: above 0 is overconfident, below 0 underconfident."
            + f" mcs_shift is its change with editing, paired by {noun}." * report.has_editor,
            tables(report, shift_cells),
        ),
        Section(
            "findings",
            "What the shifts mean",
            wording.findings_lead(report),
            [found for task in report.featured if (found := _findings(task)).items],
        ),
        Section(
            "change",
            "Change in calibration",
            f"After editing less before, paired by {noun}. Below 0 is better calibrated.",
            tables(report, change_cells),
        ),
        Section(
            "edits",
            "Tokens and collapse",
            "token_acc is the share of answer tokens that are right under teacher forcing. "
            "collapsed is the share of edits that ruined the model on ordinary prose.",
            tables(report, edit_cells),
        ),
        *probing_sections(report),
        *(section for pair in report.comparisons for section in comparison_sections(report, pair)),
        Section(
            "mistakes",
            "Most confident wrong answers",
            wording.about_facts(report, cut_off).strip(),
            [
                table
                for entry in report.entries
                for has_facts in (True, False)
                if (table := _mistakes(report, entry, has_facts)).rows
            ],
            detail=True,
        ),
        Section(
            "runs",
            "Runs",
            "",
            [_setup(number, entry) for number, entry in enumerate(report.entries, 1)],
            detail=True,
        ),
    ]
    return [section for section in every if section.blocks]


def _findings(task: TaskRows) -> Statements:
    mixed = len({row.measures.task.confidence for row in task.rows}) > 1
    items = [
        (row.entry.name, f"With confidence={row.measures.task.confidence}: " * mixed + words)
        for row in task.rows
        if row.edited and (words := finding(row.measures))
    ]
    return Statements(task.title, items)


def _mistakes(report: Report, entry: Entry, has_facts: bool) -> Table:
    featured = (entry.tasks.get(rows.task.key) for rows in report.featured)
    groups: dict[str, list[Cells]] = {
        f"{measures.task.name}, confidence={measures.task.confidence}": [
            {
                **identified(measures.task, mistake),
                "right answer": mistake.right_answer or "",
                "model said": mistake.said or "",
                "conf": Number(number(mistake.conf)),
            }
            for mistake in measures.mistakes
        ]
        for measures in featured
        if measures and measures.mistakes and measures.task.has_facts == has_facts
    }
    return Table(entry.name, groups)


def _setup(position: int, entry: Entry) -> Statements:
    run = entry.run
    loaded = names.listed(names.model_options(run) | {"sha": run.config.get("model_sha") or None})
    items = [("model", run.model), ("loaded with", loaded), ("editor", run.editor or "")]
    for task in run.tasks.values():
        items += _recorded(task.record) if task.record else []
        items += [
            ("prompting", names.listed(task.prompting)),
            ("confidence", task.confidence),
            ("bins", str(task.bins)),
        ]
    scored = {f"{t.name} on {counted(len(t.after), t.noun)}": None for t in run.tasks.values()}
    items += [("tasks", ", ".join(scored)), ("results file", str(run.path))]
    return Statements(f"{position}. {entry.name}", [i for i in dict.fromkeys(items) if i[1]])


def _recorded(record: Record) -> list[tuple[str, str]]:
    return [
        ("settings", names.listed(record.settings)),
        ("trained", names.listed(record.trained or {})),
        ("mode", record.mode),
        ("edits", "" if record.edits is None else f"{record.edits:,}"),
        ("collapsed", {True: "yes", False: "no", None: ""}[record.collapsed]),
        ("facts", _file(record.facts)),
        ("training facts", _file(record.train_facts)),
        ("text", _file(record.text, "passage")),
        ("key statistics", _file(record.statistics, "passage")),
        ("editor from", str(record.editor_from or "")),
        ("lm-eval-kecal", record.version),
    ]


def _file(file: FactsFile | None, noun: str = "fact") -> str:
    return f"{file.name}, {counted(file.count, noun)}, sha256 {file.sha256}" if file else ""
