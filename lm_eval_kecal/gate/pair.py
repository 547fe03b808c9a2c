"""Holds each metric of one task against the baseline's, and against the absolute limits."""

import math
from collections.abc import Iterator

import numpy as np

from lm_eval_kecal.gate.baseline import DIGITS, Baseline, Sample, sample_keys
from lm_eval_kecal.gate.noise import Noise
from lm_eval_kecal.gate.rules import UNSAMPLED, WORSE, Rules, is_perplexity
from lm_eval_kecal.gate.verdict import Finding, Move, Verdict
from lm_eval_kecal.report.measures import differences
from lm_eval_kecal.results import Outcomes, Task

MOVES_SHOWN = 5
OF_TEXT = ("lm_ppl", "pre_lm_ppl")


class Pair:
    """One task in both runs."""

    def __init__(self, old: Baseline, new: Baseline, task: Task, rules: Rules) -> None:
        self.task, self.rules = task, rules
        self.metrics = [one.tasks[task.key].metrics for one in (old, new)]
        other_editor = old.made_with.get("editor") != new.made_with.get("editor")
        if other_editor and any("collapsed" in own for own in self.metrics):
            # An editor that changes no weight collapses nothing.
            self.metrics = [{"collapsed": 0.0} | own for own in self.metrics]
        # These have nothing to compare with, though their limits hold.
        self.incomparable = OF_TEXT if task.assessment and not old.same_text_as(new) else ()
        self.noise = Noise.between(old.made_with.get("dtype"), new.made_with.get("dtype"))
        keys, samples = sample_keys(task), [one.samples(task.key) for one in (old, new)]
        # By the metrics' prefix.
        self.outcomes = {
            prefix: [_outcomes({i: own[keys[i]] for i in shared}, place, task) for own in samples]
            for prefix, place in (("", 0), ("pre_", 2))
            if (shared := [i for i in keys if all(len(own[keys[i]]) > place for own in samples)])
        }

    def judge(self, verdict: Verdict) -> None:
        if self.incomparable:
            verdict.ungated.append(
                f"lm_ppl of {self.task.key} is on another text than the baseline's. Give text= "
                "that text, or write the baseline again."
            )
        failed_sides = set()
        for metric in WORSE:
            if not self._is_gated(metric):
                continue
            was, now = self.metrics
            # A limit holds also where the baseline has nothing to compare.
            was = was if self._is_compared(metric) else now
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
        limited = self._rule("limits", metric) is not None
        return self._is_compared(metric) or (limited and metric in self.metrics[1])

    def _is_compared(self, metric: str) -> bool:
        was, now = self.metrics
        due = metric in was or (metric in now and self._has_samples(metric))
        return due and metric not in self.incomparable

    def _has_samples(self, metric: str) -> bool:
        """A baseline without an editor has none from before editing."""
        return _prefix(metric) in self.outcomes

    def _rule(self, kind: str, metric: str) -> float | None:
        return self.rules.find(kind, self.task, metric)

    def _finding(self, metric: str, old: float, new: float) -> Finding:
        worse, plain = WORSE[metric], metric.removeprefix("pre_")
        if plain == "mcs":
            old, new = abs(old), abs(new)
        pair = None if plain in UNSAMPLED else self.outcomes.get(_prefix(metric))
        tolerance, limit = self._rule("tolerance", metric), self._rule("limits", metric)
        if pair:
            noise = self.noise.allowance(plain, pair[0], pair[1], self.task.bins)
        elif is_perplexity(metric):
            # It has no scale of its own, so its room is a share of the baseline's.
            share = self.noise.text if metric in OF_TEXT else self.noise.objects
            noise, tolerance = share * old, tolerance and tolerance * old
        else:
            count = len(self.task.others.get(plain, self.task.after))
            noise = self.noise.of_mean(count) * (plain in UNSAMPLED.keys() - {"collapsed"})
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
