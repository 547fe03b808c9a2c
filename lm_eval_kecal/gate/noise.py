"""How much of a metric's change another batch size, machine or dtype could have made."""

import math
from dataclasses import dataclass

import numpy as np

from lm_eval_kecal.results import Outcomes

FULL_PRECISION = ("float32", "float64")
# Two answers that tie at one token go on differently, so their confidences differ somewhat.
TIE_RATIO = 5


@dataclass(frozen=True)
class Noise:
    # A confidence that moves by no more than this has not changed.
    wobble: float
    # The share of samples that may be ties, which rounding decides.
    ties: float
    # Allowed on ECE, ACE and |MCS| besides: rounding can move the step at which a search stops.
    margin: float
    # Each sample's share of more such room, which averages out over many.
    scatter: float
    # The share by which the perplexity of ordinary text may change.
    text: float
    # And that of the triples' objects, whose few tokens depend on where a search stops.
    objects: float

    @classmethod
    def between(cls, *dtypes: str | None) -> "Noise":
        """A back end that names no dtype may well use half precision."""
        return FULL if all(dtype in FULL_PRECISION for dtype in dtypes) else HALF

    def allowance(self, metric: str, old: Outcomes, new: Outcomes, bins: int) -> float:
        """For acc, ece, ace or mcs."""
        steady = self._without_rounding(old, new)
        # This is exact for the samples that crossed a bin's edge.
        rounding = abs(abs(new.metrics(bins)[metric]) - abs(steady.metrics(bins)[metric]))
        return rounding + (0 if metric == "acc" else self.margin + self.scatter / len(old) ** 0.5)

    def of_mean(self, count: int) -> float:
        """For a share such as token_acc, of which no samples are kept."""
        return self._tie_count(count) / count

    def _tie_count(self, count: int) -> int:
        return math.ceil(self.ties * count)

    def _without_rounding(self, old: Outcomes, new: Outcomes) -> Outcomes:
        """`new`, with each sample whose change rounding can explain put back as in `old`."""
        flipped = old.correct != new.correct
        same = ~flipped & (np.abs(new.confidence - old.confidence) <= self.wobble)
        # An answer with over half of the probability has no rival to tie with.
        sureness = np.maximum(old.confidence, new.confidence)
        alike = sureness <= TIE_RATIO * np.minimum(old.confidence, new.confidence) + self.wobble
        ties = np.flatnonzero(flipped & alike & (sureness <= 0.5 + self.wobble))
        same[ties[np.argsort(sureness[ties], kind="stable")[: self._tie_count(len(old))]]] = True
        return Outcomes(
            new.index,
            np.where(same, old.confidence, new.confidence),
            np.where(same, old.correct, new.correct),
        )


FULL = Noise(wobble=0.002, ties=0.005, margin=0.005, scatter=0, text=0.002, objects=0.01)
HALF = Noise(wobble=0.05, ties=0.02, margin=0.01, scatter=0.1, text=0.02, objects=0.25)
