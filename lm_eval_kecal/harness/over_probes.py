"""Aggregations in which every probe counts once, and standard errors come from whole facts.

Each is a `Calibration`, which is how lm-eval comes to ask for its standard error.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from lm_eval_kecal import calibration
from lm_eval_kecal.bootstrap import RESAMPLES
from lm_eval_kecal.harness.aggregation import Calibration


class FactMean(float):
    """The mean over a fact's probes to lm-eval's log, and their number to our aggregation."""

    probes: int


def of_fact(values: list[Any]) -> Any:
    """From one metric's value at each of a fact's probes."""
    if isinstance(values[0], tuple):
        return values
    mean = FactMean(fmean(values))
    mean.probes = len(values)
    return mean


def over_probes(way: Any) -> Calibration:
    """In place of `way`, which takes one value a fact."""
    if isinstance(way, Calibration):
        return _Binned(way.metric, way.bins)
    # As MCS, it has no bins, so a group may average it.
    return ProbeMean(calibration.mcs)


class ProbeMean(Calibration):
    def __call__(self, facts: Sequence[Any]) -> float:
        return fmean(facts, [fact.probes for fact in facts])

    def stderr(self, facts: Sequence[Any]) -> float:
        """Cluster-robust. With equally many probes a fact, it is the usual one over facts."""
        counts = np.array([fact.probes for fact in facts])
        terms = (np.array(facts) - self(facts)) * counts / counts.mean()
        return float(terms.std(ddof=1) / np.sqrt(len(facts)))


class _Binned(Calibration):
    def __call__(self, facts: Sequence[Any]) -> float:
        return super().__call__([pair for fact in facts for pair in fact])

    def stderr(self, facts: Sequence[Any]) -> float:
        # Sorted, so that the facts' order does not matter.
        own, random = [np.array(fact) for fact in sorted(facts)], np.random.default_rng(0)
        draws = (random.integers(len(own), size=len(own)) for _ in range(RESAMPLES))
        resampled = (np.concatenate([own[index] for index in draw]) for draw in draws)
        values = [self.metric(pairs[:, 0], pairs[:, 1], self.bins) for pairs in resampled]
        return float(np.std(values, ddof=1))
