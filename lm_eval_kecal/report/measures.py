"""The figures of one task of one run, with their intervals."""

from dataclasses import dataclass, replace

import numpy as np

from lm_eval_kecal import calibration, intervals
from lm_eval_kecal.intervals import Estimate, Resampled
from lm_eval_kecal.results import Outcomes, Task

MISTAKES_SHOWN = 5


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
    # Those that hold a fact.
    bins: list[Bin]


@dataclass(frozen=True)
class Answer:
    index: int
    prompt: str
    right_answer: str
    said: str
    conf: float


@dataclass(frozen=True)
class Measures:
    task: Task
    after: Side
    before: Side | None
    # After less before, over the facts with an old answer. Empty if nothing was edited.
    shifts: dict[str, Estimate]
    # MCS after editing, over those same facts.
    paired_mcs: Estimate | None
    mistakes: list[Answer]


def measure(task: Task) -> Measures:
    bins = task.record.bins
    after = _side(task, task.after, "")
    for name, values in task.others.items():
        estimate = (
            intervals.proportion(values)
            if name == "collapsed"
            else intervals.mean(values).estimate()
        )
        after.estimates[name] = _at(estimate, task.metrics[name])
    before = _side(task, task.before, "pre_") if task.before else None
    shifts, paired_mcs = {}, None
    if task.before and task.edited:
        paired = task.after.shared_with(task.before)
        changes = differences(task.before, paired, bins)
        shifts = {name: changes[name] for name in ("ece", "ace", "abs_mcs")}
        shifts["mcs"] = _at(changes["mcs"], task.metrics["mcs_shift"])
        paired_mcs = intervals.mcs(paired.confidence, paired.correct).estimate()
    wrong = np.flatnonzero(task.after.correct == 0)
    surest = wrong[np.argsort(-task.after.confidence[wrong], kind="stable")[:MISTAKES_SHOWN]]
    mistakes = [answer(task, task.after, place) for place in surest]
    return Measures(task, after, before, shifts, paired_mcs, mistakes)


def differences(first: Outcomes, second: Outcomes, bins: int) -> dict[str, Estimate]:
    """Second less first, paired by fact."""
    if not np.array_equal(first.index, second.index):
        raise ValueError("Only outcomes of the same facts can be paired.")
    old, new = _resampled(first, bins), _resampled(second, bins)
    return {name: (new[name] - old[name]).estimate() for name in new}


def answer(task: Task, outcomes: Outcomes, place: int) -> Answer:
    index = int(outcomes.index[place])
    doc = task.docs[index]
    said = doc.said.removeprefix(" ")
    return Answer(index, task.asked(index), doc.target, said, float(outcomes.confidence[place]))


def _resampled(outcomes: Outcomes, bins: int) -> dict[str, Resampled]:
    confidence, correct = outcomes.confidence, outcomes.correct
    return {
        "acc": intervals.mean(correct),
        "conf": intervals.mean(confidence),
        "ece": intervals.ece(confidence, correct, bins),
        "ace": intervals.ace(confidence, correct, bins),
        "mcs": intervals.mcs(confidence, correct),
        "abs_mcs": intervals.abs_mcs(confidence, correct),
    }


def _side(task: Task, outcomes: Outcomes, prefix: str) -> Side:
    bins = task.record.bins
    confidence, correct = outcomes.confidence, outcomes.correct
    estimates = {
        name: _at(
            intervals.proportion(correct) if name == "acc" else figure.estimate(),
            task.metrics[prefix + name],
        )
        for name, figure in _resampled(outcomes, bins).items()
        if name != "abs_mcs"
    }
    which = calibration.equal_width_bins(confidence, bins)
    occupied = [
        Bin(
            number / bins,
            (number + 1) / bins,
            float(confidence[which == number].mean()),
            intervals.proportion(correct[which == number]),
        )
        for number in np.unique(which).tolist()
    ]
    return Side(outcomes, estimates, calibration.ece_if_calibrated(confidence, bins), occupied)


def _at(estimate: Estimate, value: float) -> Estimate:
    """With the harness's own value, which may differ in its last digits."""
    return replace(
        estimate, value=value, low=min(estimate.low, value), high=max(estimate.high, value)
    )
