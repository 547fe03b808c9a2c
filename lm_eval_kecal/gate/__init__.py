"""The regression gate behind `kecal check` and pytest's `kecal.check`."""

from pathlib import Path

from lm_eval_kecal.gate.baseline import Baseline, read_baseline, write_baseline
from lm_eval_kecal.gate.judging import judge
from lm_eval_kecal.gate.rules import Rules
from lm_eval_kecal.gate.verdict import Verdict
from lm_eval_kecal.results import Run

__all__ = ["Rules", "Verdict", "check"]


def check(run: Run, path: Path, rules: Rules, update: bool, how_to_update: str) -> Verdict:
    """Holds `run` to the baseline at `path`, or with `update` makes it that baseline."""
    now = Baseline.of(run)
    if update:
        # Against itself, only the absolute limits can fail.
        verdict = judge(now, now, run, rules, str(path))
        if verdict.passed:
            write_baseline(path, now)
            verdict.updated = True
        return verdict
    if not path.exists():
        return Verdict(str(path), [f"There is no baseline. To write it, {how_to_update}."])
    verdict = judge(read_baseline(path), now, run, rules, str(path))
    if not verdict.passed:
        verdict.notes.append(f"If the change is intended, {how_to_update}.")
    return verdict
