"""Two runs side by side, paired by fact or question."""

from dataclasses import dataclass, field

import numpy as np

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report.measures import Answer, answer, differences
from lm_eval_kecal.report.text import counted
from lm_eval_kecal.results import Run, Task


@dataclass(frozen=True)
class Difference:
    first: float
    second: float
    change: Estimate


@dataclass(frozen=True)
class Flip:
    first: Answer
    second: Answer


@dataclass(frozen=True)
class TaskComparison:
    # Why figures are missing, or what to bear in mind when reading them.
    notes: list[str]
    differences: dict[str, Difference] = field(default_factory=dict)
    # Right only in the second run, and right only in the first.
    gained: list[Flip] = field(default_factory=list)
    lost: list[Flip] = field(default_factory=list)

    @property
    def n(self) -> int:
        return self.differences["acc"].change.n if self.differences else 0


def compare(first: Run, second: Run) -> dict[str, TaskComparison]:
    return {
        name: _compare(first.tasks[name], second.tasks[name])
        if name in first.tasks and name in second.tasks
        else TaskComparison(["Not compared: only one of the runs has this task."])
        for name in first.tasks | second.tasks
    }


def _compare(first: Task, second: Task) -> TaskComparison:
    if obstacle := _obstacle(first, second):
        return TaskComparison([f"Not compared: {obstacle}"])
    old, new = first.after.shared_with(second.after), second.after.shared_with(first.after)
    bins = first.bins
    changes = differences(old, new, bins)
    notes = []
    if not len(old) == len(first.after) == len(second.after):
        notes.append(
            f"The runs scored {len(first.after):,} and {len(second.after):,} {first.noun}s. "
            f"These figures cover the {counted(len(old), first.noun)} in both."
        )
    if bins != second.bins:
        notes.append(f"ECE and ACE are not compared: the runs have {bins} and {second.bins} bins.")
        del changes["ece"], changes["ace"]
    if first.prompting != second.prompting:
        notes.append("The runs differ in what goes before a prompt: examples or a chat template.")
    elif reworded := _reworded(first, second):
        notes.append(f"The runs' prompts differ on {counted(len(reworded), first.noun)}.")
    answers_change = first.has_facts and not (first.assessment or first.has_probes)
    if answers_change and first.edited != second.edited:
        notes.append("The unedited run is scored on the old answers and the other on the new ones.")
    values = [outcomes.metrics(bins) for outcomes in (old, new)]
    was, now = (value | {"abs_mcs": abs(value["mcs"])} for value in values)

    def flips(direction: int) -> list[Flip]:
        places = np.flatnonzero(new.correct - old.correct == direction).tolist()
        return [Flip(answer(first, old, place), answer(second, new, place)) for place in places]

    by_metric = {name: Difference(was[name], now[name], change) for name, change in changes.items()}
    return TaskComparison(notes, by_metric, flips(1), flips(-1))


def _obstacle(first: Task, second: Task) -> str | None:
    if (first.has_facts, bool(first.members)) != (second.has_facts, bool(second.members)):
        return "the name stands for different kinds of task in the two runs."
    if first.facts and second.facts and first.facts.sha256 != second.facts.sha256:
        files = (f"{own.name} (sha256 {own.sha256:.8})" for own in (first.facts, second.facts))
        return f"the facts differ: {' and '.join(files)}."
    if first.asks != second.asks:
        return f"one run asks the {first.asks} and the other the {second.asks}."
    if first.confidence != second.confidence:
        return (
            f"confidence is {first.confidence} in one run and {second.confidence} in the other. "
            "Choose one with --confidence."
        )
    if not first.questions.keys() & second.questions.keys():
        return f"the runs scored no {first.noun} in common."
    if first.has_facts and (changed := _reworded(first, second)):
        return f"fact {first.questions[min(changed)].number} has different prompts in the two runs."
    return None


def _reworded(first: Task, second: Task) -> list[int]:
    return [
        index
        for index, one in first.questions.items()
        if (two := second.questions.get(index))
        and (one.prompt, one.prompt_hash) != (two.prompt, two.prompt_hash)
    ]
