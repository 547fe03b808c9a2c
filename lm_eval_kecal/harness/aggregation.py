"""ECE, ACE and MCS as aggregations of per-sample (confidence, correct) pairs."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_kecal import calibration

Pairs = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Calibration:
    metric: calibration.Metric
    bins: int = 10

    def __call__(self, pairs: Pairs) -> float:
        confidence, correct = zip(*pairs, strict=True)
        return self.metric(confidence, correct, self.bins)

    def stderr(self, pairs: Pairs) -> float:
        confidence, correct = zip(*pairs, strict=True)
        return calibration.bootstrap_stderr(self.metric, confidence, correct, self.bins)


ece = Calibration(calibration.ece)
ace = Calibration(calibration.ace)
mcs = Calibration(calibration.mcs)
AGGREGATIONS = {"ece": ece, "ace": ace, "mcs": mcs}


def outcome(pair: tuple[float, float]) -> tuple[float, float]:
    """The per-sample form of all three: they are computed when aggregating."""
    return pair
