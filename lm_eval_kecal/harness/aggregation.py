"""The calibration metrics of one sample, and how each is aggregated."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from lm_eval_kecal import calibration, choices
from lm_eval_kecal.bootstrap import bootstrap_stderr

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Calibration:
    metric: calibration.Metric
    bins: int = 10

    def __call__(self, pairs: Pairs) -> float:
        confidence, correct = _columns(pairs)
        return self.metric(confidence, correct, self.bins)

    def stderr(self, pairs: Pairs) -> float:
        confidence, correct = _columns(pairs)
        return bootstrap_stderr(self.metric, confidence, correct, self.bins)

    def over(self, bins: int) -> "Calibration":
        calibration.check_bins(bins)
        return replace(self, bins=bins)


def _columns(pairs: Pairs) -> calibration.Floats:
    return np.fromiter(chain.from_iterable(pairs), np.float64).reshape(len(pairs), 2).T


ece = Calibration(calibration.ece)
ace = Calibration(calibration.ace)
mcs = Calibration(calibration.mcs)
AGGREGATIONS = {"ece": ece, "ace": ace, "mcs": mcs}
ACCURACIES = {f"{when}{name}" for name in choices.CORRECTNESS.values() for when in ("", "pre_")}
# MCS is best at 0, so it has no direction.
HIGHER_IS_BETTER = {
    **dict.fromkeys(("acc", "token_acc", "forced_acc", "gen_acc", "em", "f1", "adv_ppl"), True),
    **dict.fromkeys(("unchanged", "token_unchanged"), True),
    **dict.fromkeys(("ece", "ace", "collapsed", "false_rate", "ori_ppl", "lm_ppl"), False),
}


def outcome(pair: tuple[float, float]) -> tuple[float, float]:
    """The per-sample form of all three: they are computed when aggregating."""
    return pair


def of_sample(confidence: float, correct: float, suffix: str = "") -> dict[str, Any]:
    pair = (confidence, float(correct))
    # MCS is a plain mean, so its standard error, and the paired one of its shift, are exact.
    gap = confidence - correct
    metrics = {"acc": float(correct), "conf": confidence, "ece": pair, "ace": pair, "mcs": gap}
    return {name + suffix: value for name, value in metrics.items()}


def before_and_after(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    gaps = (name for name in before if name.startswith("mcs"))
    shifts = {name.replace("mcs", "mcs_shift"): after[name] - before[name] for name in gaps}
    return after | {f"pre_{name}": value for name, value in before.items()} | shifts


def aggregations(bins: int, *suffixes: str) -> dict[str, Any]:
    """For all that `before_and_after` returns."""
    from lm_eval.api.metrics import mean

    plain = {"acc": mean, "conf": mean, "ece": ece.over(bins), "ace": ace.over(bins), "mcs": mean}
    both = plain | {f"pre_{name}": one for name, one in plain.items()} | {"mcs_shift": mean}
    return {name + suffix: one for suffix in suffixes for name, one in both.items()}


def directions(names: Iterable[str]) -> dict[str, bool]:
    plain = {name: name.removeprefix("pre_").removesuffix("_norm") for name in names}
    return {name: HIGHER_IS_BETTER[own] for name, own in plain.items() if own in HIGHER_IS_BETTER}
