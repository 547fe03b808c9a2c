"""All that a report says, before it takes any form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lm_eval_kecal.report import names
from lm_eval_kecal.report.comparison import TaskComparison, compare
from lm_eval_kecal.report.measures import Measures, Side, measure
from lm_eval_kecal.results import PERPLEXITIES, SHARES, Run, Task, read_results

UNEDITED = "unedited"
QUERY_TITLES = {
    "prompt": "Original prompts",
    "paraphrase": "Paraphrases",
    "portability": "Portability",
    "locality": "Locality",
}
# Half of a table's last digit. Batches of other sizes round the unedited scores differently.
SAME_FIGURE = 5e-4
# Of multiple-choice tasks and groups. More figures than this are slow, and go unread.
MOST_FEATURED = 12


@dataclass(frozen=True)
class Entry:
    run: Run
    # What sets it apart from other runs of its model and editor.
    variant: str
    tasks: dict[str, Measures]

    @property
    def label(self) -> str:
        return self.qualified(self.run.editor or "")

    @property
    def name(self) -> str:
        return f"{self.run.model} {self.label}".rstrip()

    def qualified(self, word: str) -> str:
        return f"{word} ({self.variant})".lstrip() if self.variant else word


@dataclass(frozen=True)
class Row:
    """An edited or an unedited model on one task."""

    label: str
    entry: Entry
    measures: Measures
    side: Side
    edited: bool
    # For an edited row, the position among its model's rows of the one that shows it before.
    before: int | None = None


@dataclass(frozen=True)
class TaskRows:
    # As one of the runs has it.
    task: Task
    by_model: dict[str, list[Row]]

    @property
    def prompts(self) -> str:
        if self.task.query is None:
            return "Multiple choice" + ", length-normalised" * bool(self.task.suffix)
        if self.task.assessment:
            return "Triples"
        title = QUERY_TITLES.get(self.task.query, self.task.query)
        return title + ", free generation" * self.task.generates

    @property
    def title(self) -> str:
        return f"{self.prompts} ({self.task.name})"

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.by_model.values() for row in rows]


@dataclass(frozen=True)
class Comparison:
    first: Entry
    second: Entry
    tasks: dict[str, TaskComparison]

    def task(self, key: str) -> Task:
        return self.first.run.tasks.get(key) or self.second.run.tasks[key]


@dataclass(frozen=True)
class Report:
    entries: list[Entry]
    comparisons: list[Comparison]
    problems: list[str]

    @property
    def has_editor(self) -> bool:
        return any(entry.run.editor for entry in self.entries)

    @cached_property
    def tasks(self) -> list[TaskRows]:
        """Original prompts first, as in the paper; groups before their tasks."""
        found: dict[tuple[str, str], dict[str, list[Entry]]] = {}
        for entry in self.entries:
            for key, task in entry.run.tasks.items():
                by_model = found.setdefault((task.asks, key), {})
                by_model.setdefault(entry.run.model, []).append(entry)
        word = UNEDITED if self.has_editor else ""
        tasks = [
            TaskRows(
                next(iter(by_model.values()))[0].run.tasks[key],
                {model: _rows(entries, key, word) for model, entries in by_model.items()},
            )
            for (_, key), by_model in found.items()
        ]
        return sorted(tasks, key=lambda rows: _order(rows.task))

    @cached_property
    def featured(self) -> list[TaskRows]:
        """Those that get figures, findings and lists: a group stands for its tasks."""
        every = [task for entry in self.entries for task in entry.run.tasks.values()]
        pooled = {(name, task.suffix) for task in every for name in task.members}
        facts = [rows for rows in self.tasks if rows.task.has_facts]
        others = [r for r in self.tasks[len(facts) :] if (r.task.name, r.task.suffix) not in pooled]
        # If there are too many, subgroups give way to what stands alone.
        others.sort(key=lambda rows: any(_within(rows.task, other.task) for other in self.tasks))
        return facts + others[:MOST_FEATURED]


def _within(group: Task, other: Task) -> bool:
    return bool(group.members) and set(group.members) < set(other.members)


def _order(task: Task) -> tuple[bool, bool, bool, str, int, str]:
    return (
        not task.has_facts,
        task.has_probes,
        task.query != "prompt",
        task.asks,
        -len(task.members),
        task.key,
    )


def build_report(
    results: Sequence[Path],
    confidence: str | None = None,
    pair: tuple[str, str] | None = None,
    problems: Sequence[str] = (),
    bins: int | None = None,
) -> Report:
    """`pair` names two runs to compare; of exactly two runs, it need not."""
    read = read_results(results, confidence, bins)
    entries = [
        Entry(run, variant, {name: measure(task) for name, task in run.tasks.items()})
        for run, variant in zip(read.runs, names.variants(read.runs), strict=True)
    ]
    comparisons = []
    if pair := pair or (("1", "2") if len(entries) == 2 else None):
        first, second = (entries[names.choose([e.name for e in entries], n)] for n in pair)
        comparisons.append(Comparison(first, second, compare(first.run, second.run)))
    return Report(entries, comparisons, [*problems, *read.left_out])


def conditions(task: Task) -> dict[str, str]:
    """What must be equal for two rows' figures to measure the same thing."""
    return {
        "facts": names.file(task.facts) if task.facts else "",
        "confidence": task.confidence,
        "bins": str(task.bins),
        "prompting": names.listed(task.prompting),
    }


def _rows(entries: list[Entry], task: str, word: str) -> list[Row]:
    """One model's rows: each distinct unedited result, then the edited ones.

    `word` is what to call an unedited model.
    """
    unedited: list[Row] = []
    edited = []

    def place(row: Row) -> int:
        for position, other in enumerate(unedited):
            if _same_result(row, other):
                return position
        unedited.append(row)
        return len(unedited) - 1

    # A run of editor=none goes first, since it also has token_acc.
    for entry in sorted(entries, key=lambda entry: entry.tasks[task].task.edited):
        measures = entry.tasks[task]
        if not measures.task.edited:
            place(Row(entry.qualified(word), entry, measures, measures.after, edited=False))
            continue
        before = None
        if measures.before:
            label = f"{UNEDITED}, before {entry.label}"
            before = place(Row(label, entry, measures, measures.before, edited=False))
        edited.append(Row(entry.label, entry, measures, measures.after, True, before))
    if len(unedited) == 1:
        unedited = [replace(unedited[0], label=word)]
    return unedited + edited


def _same_result(row: Row, other: Row) -> bool:
    one, two = row.measures.task, other.measures.task
    return (
        (one.facts and one.facts.sha256, one.bins, one.confidence, one.prompting)
        == (two.facts and two.facts.sha256, two.bins, two.confidence, two.prompting)
        and names.loaded_as(row.entry.run) == names.loaded_as(other.entry.run)
        and np.array_equal(row.side.outcomes.index, other.side.outcomes.index)
        and all(
            abs(row.side.estimates[name].value - other.side.estimates[name].value) < SAME_FIGURE
            for name in ("acc", "conf", "ece", "ace", "mcs")
        )
        and _same_assessment(row, other)
    )


def _same_assessment(row: Row, other: Row) -> bool:
    one, two = row.measures.task.assessment, other.measures.task.assessment
    if one is None or two is None:
        return one is two
    values = (
        (row.side.estimates[name].value, other.side.estimates[name].value)
        for name in (*SHARES, *PERPLEXITIES)
    )
    return one.text.sha256 == two.text.sha256 and all(
        math.isclose(*pair, rel_tol=SAME_FIGURE, abs_tol=SAME_FIGURE) for pair in values
    )
