"""All that a report says, before it takes any form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from lm_eval_kecal.report import names
from lm_eval_kecal.report.comparison import TaskComparison, compare
from lm_eval_kecal.report.measures import Measures, Side, measure
from lm_eval_kecal.results import Run, Task, read_results

UNEDITED = "unedited"
QUERY_TITLES = {"prompt": "Original prompts", "paraphrase": "Paraphrases"}
# Half of a table's last digit. Batches of other sizes round the unedited scores differently.
SAME_FIGURE = 5e-4


@dataclass(frozen=True)
class Entry:
    run: Run
    # What sets it apart from other runs of its model and editor.
    variant: str
    tasks: dict[str, Measures]

    @property
    def label(self) -> str:
        return self.qualified(self.run.editor)

    @property
    def name(self) -> str:
        return f"{self.run.model} {self.label}"

    def qualified(self, word: str) -> str:
        return f"{word} ({self.variant})" if self.variant else word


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
    name: str
    prompts: str
    by_model: dict[str, list[Row]]

    @property
    def title(self) -> str:
        return f"{self.prompts} ({self.name})"

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.by_model.values() for row in rows]


@dataclass(frozen=True)
class Comparison:
    first: Entry
    second: Entry
    tasks: dict[str, TaskComparison]


@dataclass(frozen=True)
class Report:
    entries: list[Entry]
    comparisons: list[Comparison]
    problems: list[str]

    @cached_property
    def tasks(self) -> list[TaskRows]:
        """Original prompts first, as in the paper."""
        found: dict[tuple[str, str], dict[str, list[Entry]]] = {}
        for entry in self.entries:
            for name, task in entry.run.tasks.items():
                by_model = found.setdefault((task.query, name), {})
                by_model.setdefault(entry.run.model, []).append(entry)
        return [
            TaskRows(
                name,
                QUERY_TITLES.get(query, query),
                {model: _rows(entries, name) for model, entries in found[query, name].items()},
            )
            for query, name in sorted(found, key=lambda key: (key[0] != "prompt", key))
        ]


def build_report(
    results: Sequence[Path],
    confidence: str | None = None,
    pair: tuple[str, str] | None = None,
    problems: Sequence[str] = (),
) -> Report:
    """`pair` names two runs to compare; of exactly two runs, it need not."""
    read = read_results(results, confidence)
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
        "facts": f"{task.record.facts.name} ({task.record.facts.sha256:.{names.HASH_DIGITS}})",
        "confidence": task.confidence,
        "bins": str(task.record.bins),
        "prompting": names.listed(task.prompting),
    }


def _rows(entries: list[Entry], task: str) -> list[Row]:
    """One model's rows: each distinct unedited result, then the edited ones."""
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
            place(Row(entry.qualified(UNEDITED), entry, measures, measures.after, edited=False))
            continue
        before = None
        if measures.before:
            label = f"{UNEDITED}, before {entry.label}"
            before = place(Row(label, entry, measures, measures.before, edited=False))
        edited.append(Row(entry.label, entry, measures, measures.after, True, before))
    if len(unedited) == 1:
        unedited = [replace(unedited[0], label=UNEDITED)]
    return unedited + edited


def _same_result(row: Row, other: Row) -> bool:
    one, two = row.measures.task, other.measures.task
    return (
        (one.record.facts.sha256, one.record.bins, one.confidence, one.prompting)
        == (two.record.facts.sha256, two.record.bins, two.confidence, two.prompting)
        and names.loaded_as(row.entry.run) == names.loaded_as(other.entry.run)
        and np.array_equal(row.side.outcomes.index, other.side.outcomes.index)
        and all(
            abs(row.side.estimates[name].value - other.side.estimates[name].value) < SAME_FIGURE
            for name in ("acc", "conf", "ece", "ace", "mcs")
        )
    )
