"""Holds a run against a baseline and the absolute limits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

import numpy as np

from lm_eval_kecal.choices import NOT_FINITE
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.gate.baseline import DIGITS, Baseline, Sample, sample_keys
from lm_eval_kecal.gate.noise import FULL, Noise
from lm_eval_kecal.gate.rules import MEANS, WORSE, Rules
from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report.measures import differences
from lm_eval_kecal.results import PERPLEXITIES, SHARES, Outcomes, Run, Task
from lm_eval_kecal.results.choice_tasks import NO_SAMPLES
from lm_eval_kecal.results.runs import Question

MOVES_SHOWN = 5
# How alike two names must be for one to pass as a misspelling of the other.
SLIP = 0.87


@dataclass(frozen=True)
class Finding:
    task: str
    metric: str
    # For MCS, all three are of its absolute value.
    baseline: float
    now: float
    allowed: float
    # "failed", "improved" or "passed".
    status: str
    at_limit: bool
    # Now less baseline, paired. Only for a failure.
    change: Estimate | None = None


@dataclass(frozen=True)
class Move:
    task: str
    question: Question
    before_editing: bool
    # Each is (correct, confidence).
    was: tuple[bool, float]
    now: tuple[bool, float]


@dataclass
class Verdict:
    baseline: str
    # What was not measured.
    missing: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Why some of the run's tasks, such as those of generation, cannot be judged.
    ungated: list[str] = field(default_factory=list)
    updated: bool = False

    @property
    def passed(self) -> bool:
        return bool(self.findings) and not self.missing and not self.having("failed")

    def having(self, status: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]


def judge(old: Baseline, new: Baseline, run: Run, rules: Rules, name: str) -> Verdict:
    verdict = Verdict(name, notes=_changes(old, new))
    verdict.missing += [f"{task} was not run." for task in old.tasks if task not in new.tasks]
    for key, task in run.tasks.items():
        if key in old.tasks:
            _refuse_another_measurement(old, new, task)
            _Pair(old, new, task, rules).judge(verdict)
        else:
            verdict.missing.append(f"{key} is not in the baseline.")
    _account_for_rules(verdict, rules, run)
    _account_for_tasks(verdict, run)
    if Noise.between(old.made_with.get("dtype"), new.made_with.get("dtype")) is not FULL:
        verdict.notes.append("Not both runs are known to be in float32, so more noise is allowed.")
    return verdict


def _changes(old: Baseline, new: Baseline) -> list[str]:
    return [
        f"Changed: {key} was {old.made_with.get(key, 'unset')}, and is {now or 'unset'}."
        for key in sorted(old.made_with.keys() | new.made_with.keys())
        if (now := new.made_with.get(key)) != old.made_with.get(key)
    ]


def _refuse_another_measurement(old: Baseline, new: Baseline, task: Task) -> None:
    was, now = (one.tasks[task.key].measured_on.model_dump() for one in (old, new))
    causes = [f"{key} was {was[key]}, and is {now[key]}" for key in was if was[key] != now[key]]
    known = old.samples(task.key)
    others = [task.asked(index) for index, key in sample_keys(task).items() if key not in known]
    if others:
        files = [one.made_with.get("facts") for one in (old, new)]
        source = f"; the facts were {files[0]}, and are {files[1]}" * (len(set(files)) > 1)
        causes.append(
            f"the baseline lacks {len(others)} {task.noun}s, such as {others[0]!r}{source}"
        )
    if causes:
        raise InputError(
            f"{task.key} was not measured as in the baseline: {'; '.join(causes)}. "
            "Run it as the baseline was run, or write the baseline again."
        )


def _account_for_rules(verdict: Verdict, rules: Rules, run: Run) -> None:
    """A rule with a slip in it would otherwise guard nothing."""
    judged = {(finding.task, finding.metric) for finding in verdict.findings}
    for rule in rules.rules:
        covered = [task.name for task in run.tasks.values() if rule.covers(task)]
        if judged.isdisjoint((name, rule.metric) for name in covered):
            where = f" on {rule.task}" if rule.task else ""
            line = f"{rule.metric}{where} is in {rule.kind}, but was not measured."
            # arc_challenge is another task, where arc_eazy is a slip.
            meant = rule.task and (covered or get_close_matches(rule.task, run.tasks, cutoff=SLIP))
            (verdict.missing if meant or not rule.from_file else verdict.notes).append(line)


def _account_for_tasks(verdict: Verdict, run: Run) -> None:
    for line in run.left_out:
        broken = NOT_FINITE in line or NO_SAMPLES in line
        (verdict.missing if broken else verdict.ungated).append(line)
    own = ", ".join((*SHARES, *PERPLEXITIES))
    verdict.notes += [
        f"On {key}, accuracy and calibration are gated. These are not: {own}."
        for key, task in run.tasks.items()
        if task.assessment
    ]


class _Pair:
    """One task in both runs."""

    def __init__(self, old: Baseline, new: Baseline, task: Task, rules: Rules) -> None:
        self.task, self.rules = task, rules
        self.metrics = [one.tasks[task.key].metrics for one in (old, new)]
        other_editor = old.made_with.get("editor") != new.made_with.get("editor")
        if other_editor and any("collapsed" in own for own in self.metrics):
            # An editor that changes no weight collapses nothing.
            self.metrics = [{"collapsed": 0.0} | own for own in self.metrics]
        self.noise = Noise.between(old.made_with.get("dtype"), new.made_with.get("dtype"))
        keys, samples = sample_keys(task), [one.samples(task.key) for one in (old, new)]
        # By the metrics' prefix.
        self.outcomes = {
            prefix: [_outcomes({i: own[keys[i]] for i in shared}, place, task) for own in samples]
            for prefix, place in (("", 0), ("pre_", 2))
            if (shared := [i for i in keys if all(len(own[keys[i]]) > place for own in samples)])
        }

    def judge(self, verdict: Verdict) -> None:
        failed_sides = set()
        for metric in WORSE:
            if not self._is_gated(metric):
                continue
            was, now = self.metrics
            # A limit holds also where the baseline has nothing to compare.
            was = was if metric in was or self._has_samples(metric) else now
            old, new = (math.nan if (x := own.get(metric)) is None else x for own in (was, now))
            if not math.isfinite(old + new):
                where = "this run" if math.isfinite(old) else "the baseline"
                verdict.missing.append(f"{self.task.key} has no finite {metric} in {where}.")
                continue
            verdict.findings.append(finding := self._finding(metric, old, new))
            if finding.status == "failed":
                failed_sides.add(_prefix(metric))
        for prefix in sorted(failed_sides & self.outcomes.keys()):
            verdict.moves += self._moves(prefix)

    def _is_gated(self, metric: str) -> bool:
        was, now = self.metrics
        limited = self._rule("limits", metric) is not None
        return metric in was or (metric in now and (limited or self._has_samples(metric)))

    def _has_samples(self, metric: str) -> bool:
        """A baseline without an editor has none from before editing."""
        return _prefix(metric) in self.outcomes

    def _rule(self, kind: str, metric: str) -> float | None:
        return self.rules.find(kind, self.task, metric)

    def _finding(self, metric: str, old: float, new: float) -> Finding:
        worse, plain = WORSE[metric], metric.removeprefix("pre_")
        if plain == "mcs":
            old, new = abs(old), abs(new)
        pair = self.outcomes.get(_prefix(metric))
        if plain in MEANS or pair is None:
            count = len(self.task.others.get(plain, self.task.after))
            pair, noise = None, self.noise.of_mean(count) * (plain in MEANS.keys() - {"collapsed"})
        else:
            noise = self.noise.allowance(plain, pair[0], pair[1], self.task.bins)
        tolerance, limit = self._rule("tolerance", metric), self._rule("limits", metric)
        # The stored figures are rounded, and so is what is worked out from them.
        allowed = old + worse * (noise + 2 * 10**-DIGITS if tolerance is None else tolerance)
        at_limit = limit is not None and worse * limit < worse * allowed
        allowed = round(limit if limit is not None and at_limit else allowed, DIGITS)
        status, change = "passed", None
        if worse * (new - allowed) > 0:
            status, paired = "failed", plain.replace("mcs", "abs_mcs")
            if pair and new != old:
                change = differences(pair[0], pair[1], self.task.bins, (paired,))[paired]
        elif worse * (old - new) > noise + 2 * 10**-DIGITS:
            status = "improved"
        name = metric + self.task.suffix
        return Finding(self.task.name, name, old, new, allowed, status, at_limit, change)

    def _moves(self, prefix: str) -> Iterator[Move]:
        old, new = self.outcomes[prefix]
        # Answers that were lost come first, and those that were gained after all others.
        sizes = np.abs(new.confidence - old.confidence)
        moved = np.flatnonzero((sizes > self.noise.wobble) | (old.correct != new.correct))
        order = np.lexsort((-sizes[moved], (new.correct - old.correct)[moved]))
        for place in moved[order[:MOVES_SHOWN]]:
            was, now = ((bool(o.correct[place]), float(o.confidence[place])) for o in (old, new))
            question = self.task.questions[int(new.index[place])]
            yield Move(self.task.key, question, bool(prefix), was, now)


def _prefix(metric: str) -> str:
    return "pre_" if metric.startswith("pre_") else ""


def _outcomes(samples: dict[int, Sample], place: int, task: Task) -> Outcomes:
    rows = ((index, own[place + 1], own[place]) for index, own in samples.items())
    return Outcomes.of(rows, task.has_probes)
