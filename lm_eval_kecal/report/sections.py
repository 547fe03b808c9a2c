"""Lays a report's content out as tables and statements."""

from collections.abc import Callable, Iterable

from lm_eval_kecal.report import names
from lm_eval_kecal.report.comparison import Flip
from lm_eval_kecal.report.content import Comparison, Entry, Report, Row, TaskRows, conditions
from lm_eval_kecal.report.document import Cell, Number, Section, Statements, Table
from lm_eval_kecal.report.findings import DIFFERENCES, finding
from lm_eval_kecal.report.text import counted, label, number
from lm_eval_kecal.results import FactsFile

TITLE = "Calibration before and after editing"
FLIPS_SHOWN = 20
DEFINITIONS = {
    "answer": "the probability of the model's whole greedy answer",
    "token_mean": "the geometric mean of the token probabilities of the model's greedy answer",
    "first_token": "the probability of the model's first token, which alone is judged",
}

Cells = dict[str, Cell]


def summary(report: Report) -> str:
    used = dict.fromkeys(t.confidence for e in report.entries for t in e.run.tasks.values())
    meanings = [
        f"Confidence '{name}' is {DEFINITIONS[name]}." for name in DEFINITIONS if name in used
    ]
    runs = counted(len(report.entries), "run")
    return " ".join([f"{runs}. Brackets hold 95% intervals over facts.", *meanings])


def sections(report: Report) -> list[Section]:
    every = [
        Section(
            "calibration",
            "Accuracy and calibration",
            "Edited models are scored on the new answers, unedited ones on the old. Chance alone "
            "raises ECE: 'if calibrated' is what a perfectly calibrated model would get on average "
            "with the same confidences.",
            _tables(report, _calibration_cells),
        ),
        Section(
            "shift",
            "Over- and underconfidence",
            "MCS is confidence less accuracy: above 0 is overconfident, below 0 underconfident. "
            "mcs_shift is its change with editing, paired by fact.",
            _tables(report, _shift_cells),
        ),
        Section(
            "findings",
            "What the shifts mean",
            "A claim is made only where its interval leaves out 0.",
            [found for task in report.tasks if (found := _findings(task)).items],
        ),
        Section(
            "change",
            "Change in calibration",
            "After editing less before, paired by fact. Below 0 is better calibrated.",
            _tables(report, _change_cells),
        ),
        Section(
            "edits",
            "Tokens and collapse",
            "token_acc is the share of answer tokens that are right under teacher forcing. "
            "collapsed is the share of edits that ruined the model on ordinary prose.",
            _tables(report, _edit_cells),
        ),
        *(section for pair in report.comparisons for section in _comparison(pair)),
        Section(
            "mistakes",
            "Most confident wrong answers",
            "The model's answer is cut off at the length of the right one.",
            [table for entry in report.entries if (table := _mistakes(entry)).rows],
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


def _tables(report: Report, cells: Callable[[Row], Cells | None]) -> list[Table | Statements]:
    return [table for task in report.tasks if (table := _table(task, cells)).rows]


def _table(task: TaskRows, cells: Callable[[Row], Cells | None]) -> Table:
    """A condition stands under the table if all rows share it, and is a column if not."""
    kept = [(row, own) for row in task.rows if (own := cells(row))]
    each = [conditions(row.measures.task) | {"n": str(own["n"])} for row, own in kept]
    shared = _shared(each)
    groups: dict[str, list[Cells]] = {}
    for (row, own), held in zip(kept, each, strict=True):
        apart = {key: value for key, value in held.items() if key not in shared}
        figures = {column: cell for column, cell in own.items() if column != "n"}
        groups.setdefault(row.entry.run.model, []).append({"editor": row.label, **apart, **figures})
    return Table(task.title, groups, [note] if (note := _stated(shared)) else [])


def _shared(each: list[dict[str, str]]) -> dict[str, str]:
    first = each[0] if each else {}
    return {key: value for key, value in first.items() if all(o[key] == value for o in each)}


def _stated(shared: dict[str, str]) -> str:
    return "; ".join(f"{key}: {value}" for key, value in shared.items() if value)


def _calibration_cells(row: Row) -> Cells:
    estimates = row.side.estimates
    return {
        "n": f"{len(row.side.outcomes):,}",
        "acc": Number.of(estimates["acc"]),
        "ECE": Number.of(estimates["ece"]),
        "if calibrated": Number(number(row.side.ece_if_calibrated)),
        "ACE": Number.of(estimates["ace"]),
    }


def _shift_cells(row: Row) -> Cells:
    shift = row.measures.shifts.get("mcs") if row.edited else None
    n = len(row.side.outcomes)
    return {
        "n": f"{n:,}" + (f" (shift: {shift.n:,})" if shift and shift.n != n else ""),
        "conf": Number.of(row.side.estimates["conf"]),
        "MCS": Number.of(row.side.estimates["mcs"], signed=True),
        "mcs_shift": Number.of(shift, signed=True),
    }


def _change_cells(row: Row) -> Cells | None:
    if not (row.edited and (shifts := row.measures.shifts)):
        return None
    changes = {label(m): Number.of(shifts[m], signed=True) for m in ("ece", "ace", "abs_mcs")}
    return {"n": f"{shifts['mcs'].n:,}", **changes}


def _edit_cells(row: Row) -> Cells | None:
    estimates = {name: row.side.estimates.get(name) for name in ("token_acc", "collapsed")}
    if not any(estimates.values()):
        return None
    figures = {name: Number.of(estimate) for name, estimate in estimates.items()}
    return {"n": f"{len(row.side.outcomes):,}", **figures}


def _findings(task: TaskRows) -> Statements:
    mixed = len({row.measures.task.confidence for row in task.rows}) > 1
    items = [
        (row.entry.name, f"With confidence={row.measures.task.confidence}: " * mixed + words)
        for row in task.rows
        if row.edited and (words := finding(row.measures))
    ]
    return Statements(task.title, items)


def _comparison(pair: Comparison) -> Iterable[Section]:
    runs = f"A is {pair.first.name}. B is {pair.second.name}."
    yield Section(
        "comparison",
        "Two runs, fact by fact",
        runs,
        [_differences(pair, name) for name in pair.tasks],
    )
    yield Section(
        "flips",
        "Facts that flipped",
        runs,
        [
            _flips(name, run, flips)
            for name, task in pair.tasks.items()
            for run, flips in (("A", task.lost), ("B", task.gained))
            if flips
        ],
        detail=True,
    )


def _differences(pair: Comparison, name: str) -> Table:
    task = pair.tasks[name]
    rows: list[Cells] = [
        {
            "metric": label(metric),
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
        notes.insert(0, _stated(_shared(both)))
        notes.append(
            f"Of {counted(task.differences['acc'].change.n, 'fact')}, right only in A: "
            f"{len(task.lost):,}; right only in B: {len(task.gained):,}."
        )
    return Table(name, {"": rows}, notes)


def _flips(task: str, right_in: str, flips: list[Flip]) -> Table:
    rows: list[Cells] = [
        {
            "fact": Number(str(flip.first.index)),
            "prompt": flip.first.prompt,
            "right answer": flip.first.right_answer
            if flip.first.right_answer == flip.second.right_answer
            else f"A: {flip.first.right_answer}; B: {flip.second.right_answer}",
            **({"B said": flip.second.said} if right_in == "A" else {"A said": flip.first.said}),
            "A conf": Number(number(flip.first.conf)),
            "B conf": Number(number(flip.second.conf)),
        }
        for flip in flips[:FLIPS_SHOWN]
    ]
    cut = f"The first {FLIPS_SHOWN} of {len(flips):,}; the JSON report has them all."
    title = f"{task}: right only in {right_in}"
    return Table(title, {"": rows}, [cut] if len(flips) > FLIPS_SHOWN else [])


def _mistakes(entry: Entry) -> Table:
    groups: dict[str, list[Cells]] = {
        f"{name}, confidence={measures.task.confidence}": [
            {
                "fact": Number(str(mistake.index)),
                "prompt": mistake.prompt,
                "right answer": mistake.right_answer,
                "model said": mistake.said,
                "conf": Number(number(mistake.conf)),
            }
            for mistake in measures.mistakes
        ]
        for name, measures in entry.tasks.items()
        if measures.mistakes
    }
    return Table(entry.name, groups)


def _setup(position: int, entry: Entry) -> Statements:
    run = entry.run
    loaded = names.listed(names.model_options(run) | {"sha": run.config.get("model_sha") or None})
    items = [("model", run.model), ("loaded with", loaded), ("editor", run.editor)]
    for task in run.tasks.values():
        record = task.record
        items += [
            ("settings", names.listed(record.settings)),
            ("trained", names.listed(record.trained or {})),
            ("mode", record.mode),
            ("facts", _file(record.facts)),
            ("training facts", _file(record.train_facts)),
            ("prompting", names.listed(task.prompting)),
            ("confidence", task.confidence),
            ("bins", str(record.bins)),
            ("lm-eval-kecal", record.version),
        ]
    scored = (f"{name} on {counted(len(task.after), 'fact')}" for name, task in run.tasks.items())
    items += [("tasks", ", ".join(scored)), ("results file", str(run.path))]
    return Statements(f"{position}. {entry.name}", [i for i in dict.fromkeys(items) if i[1]])


def _file(file: FactsFile | None) -> str:
    return f"{file.name}, {counted(file.count, 'fact')}, sha256 {file.sha256}" if file else ""
