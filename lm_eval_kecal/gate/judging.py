"""Holds a run against a baseline and the rules, and accounts for all that either names."""

from difflib import get_close_matches

from lm_eval_kecal.choices import NOT_FINITE
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.gate.baseline import Baseline, sample_keys
from lm_eval_kecal.gate.noise import FULL, Noise
from lm_eval_kecal.gate.pair import Pair
from lm_eval_kecal.gate.rules import Rules
from lm_eval_kecal.gate.verdict import Verdict
from lm_eval_kecal.results import Run, Task
from lm_eval_kecal.results.choice_tasks import NO_SAMPLES

# How alike two names must be for one to pass as a misspelling of the other.
SLIP = 0.87


def judge(old: Baseline, new: Baseline, run: Run, rules: Rules, name: str) -> Verdict:
    verdict = Verdict(name, notes=_changes(old, new))
    verdict.missing += [f"{task} was not run." for task in old.tasks if task not in new.tasks]
    for key, task in run.tasks.items():
        if key in old.tasks:
            _refuse_another_measurement(old, new, task)
            Pair(old, new, task, rules).judge(verdict)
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
