"""The figures of one task of one run, with their intervals."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from lm_eval_kecal import calibration, intervals
from lm_eval_kecal.intervals import Estimate, Resampled
from lm_eval_kecal.report import assessed, clustered
from lm_eval_kecal.report.relations import Relation, by_relation
from lm_eval_kecal.results import Outcomes, Task

MISTAKES_SHOWN = 5
COMPARED = ("acc", "conf", "ece", "ace", "mcs", "abs_mcs")


@dataclass(frozen=True)
class Bin:
    low: float
    high: float
    conf: float
    acc: Estimate


@dataclass(frozen=True)
class Side:
    """The model before or after editing."""

    outcomes: Outcomes
    estimates: dict[str, Estimate]
    ece_if_calibrated: float
    # Those that hold an answer.
    bins: list[Bin]


@dataclass(frozen=True)
class Answer:
    task: str
    index: int
    prompt: str
    right_answer: str | None
    said: str | None
    conf: float


@dataclass(frozen=True)
class Measures:
    task: Task
    after: Side
    before: Side | None
    # After less before, over the outcomes that have a before. Empty if nothing was edited.
    shifts: dict[str, Estimate]
    # MCS after editing, over those same outcomes.
    paired_mcs: Estimate | None
    mistakes: list[Answer]
    # For a task of triples. The changes in its own metrics are empty if nothing was edited.
    repair: dict[str, Estimate]
    relations: list[Relation]
    # For a task of probes.
    kinds: dict[str, "Measures"]


def measure(task: Task) -> Measures:
    bins = task.bins
    after = _side(task, task.after, "")
    for name, values in task.others.items():
        estimate = (
            intervals.proportion(values)
            if name in ("collapsed", "forced_acc")
            else intervals.mean(values).estimate()
        )
        after.estimates[name] = _at(estimate, task.metrics[name])
    for name, values in task.by_probe.items():
        after.estimates[name] = _at(clustered.share(values, task.after.facts), task.metrics[name])
    before = _side(task, task.before, "pre_") if task.before else None
    shifts, paired_mcs = {}, None
    if task.before and task.edited:
        paired = task.after.shared_with(task.before)
        shifts = differences(task.before, paired, bins, ("ece", "ace", "abs_mcs", "mcs"))
        shifts["mcs"] = _at(shifts["mcs"], task.metrics["mcs_shift"])
        paired_mcs = _estimate(_resampled(paired, "mcs", bins), paired)
    wrong = np.flatnonzero(task.after.correct == 0)
    surest = wrong[np.argsort(-task.after.confidence[wrong], kind="stable")[:MISTAKES_SHOWN]]
    mistakes = [answer(task, task.after, place) for place in surest]
    repair = assessed.changes(task.assessment) if task.assessment and task.edited else {}
    relations = by_relation(task.assessment) if task.assessment else []
    kinds = {kind: measure(own) for kind, own in task.kinds.items()}
    return Measures(task, after, before, shifts, paired_mcs, mistakes, repair, relations, kinds)


def differences(
    first: Outcomes, second: Outcomes, bins: int, metrics: tuple[str, ...] = COMPARED
) -> dict[str, Estimate]:
    """Second less first, paired by fact or question."""
    if not np.array_equal(first.index, second.index):
        raise ValueError("Only outcomes of the same questions can be paired.")
    return {
        name: _estimate(_resampled(second, name, bins) - _resampled(first, name, bins), first)
        for name in metrics
    }


def named(task: Task, metric: str) -> str:
    """A group's acc in the harness may be a mean over its tasks, so ours has another name."""
    return "pooled_acc" if task.members and metric == "acc" else metric


def answer(task: Task, outcomes: Outcomes, place: int) -> Answer:
    one, confidence = task.questions[int(outcomes.index[place])], float(outcomes.confidence[place])
    return Answer(one.task, one.number, one.prompt, one.right_answer, one.said, confidence)


# Resampling is most of a report's time, and a task's shifts reuse that of its two sides.
@lru_cache(maxsize=16)
def _resampled(outcomes: Outcomes, metric: str, bins: int) -> Resampled:
    if outcomes.of_probes:
        return clustered.resampled(outcomes, metric, bins)
    confidence, correct = outcomes.confidence, outcomes.correct
    if metric in ("acc", "conf"):
        return intervals.mean(correct if metric == "acc" else confidence)
    if metric in ("ece", "ace"):
        return (intervals.ece if metric == "ece" else intervals.ace)(confidence, correct, bins)
    return (intervals.mcs if metric == "mcs" else intervals.abs_mcs)(confidence, correct)


def _estimate(resampled: Resampled, outcomes: Outcomes) -> Estimate:
    return replace(resampled.estimate(), n=len(outcomes))


def _accuracy(outcomes: Outcomes, kept: NDArray[np.bool_] | slice = slice(None)) -> Estimate:
    if outcomes.of_probes:
        return clustered.share(outcomes.correct[kept], outcomes.facts[kept])
    return intervals.proportion(outcomes.correct[kept])


def _side(task: Task, outcomes: Outcomes, prefix: str) -> Side:
    bins = task.bins
    confidence = outcomes.confidence
    estimates = {
        name: _at(
            _accuracy(outcomes)
            if name == "acc"
            else _estimate(_resampled(outcomes, name, bins), outcomes),
            task.metrics[prefix + name],
        )
        for name in COMPARED
        if name != "abs_mcs"
    }
    if task.assessment:
        own = assessed.estimates(task.assessment, prefix)
        estimates |= {name: _at(one, task.metrics[prefix + name]) for name, one in own.items()}
    which = calibration.equal_width_bins(confidence, bins)
    occupied = [
        Bin(
            number / bins,
            (number + 1) / bins,
            float(confidence[which == number].mean()),
            _accuracy(outcomes, which == number),
        )
        for number in np.unique(which).tolist()
    ]
    return Side(outcomes, estimates, calibration.ece_if_calibrated(confidence, bins), occupied)


def _at(estimate: Estimate, value: float) -> Estimate:
    """With the harness's own value, which may differ in its last digits."""
    return replace(
        estimate, value=value, low=min(estimate.low, value), high=max(estimate.high, value)
    )
