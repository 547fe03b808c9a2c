"""95% intervals for figures over facts or questions, and their paired differences. NumPy only."""

import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from lm_eval_kecal import calibration
from lm_eval_kecal.calibration import Floats, Integers

RESAMPLES = 4000
TAIL = 0.025
Z = NormalDist().inv_cdf(1 - TAIL)
# A bin's gap has a known sign once it is this many standard errors from 0.
KNOWN_SIGN = 2.5
FACTS_PER_BLOCK = 1024


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float
    n: int

    @property
    def sign(self) -> int:
        """0 if the value cannot be told from 0."""
        return (self.low > 0) - (self.high < 0)


@dataclass(frozen=True)
class Resampled:
    """A figure with, for each resample, the most and the least that it overstates the truth by.

    The two differ only where absolute values bias the figure. A fact's weight in a resample
    depends on its position alone, so figures over the same facts in the same order are paired.
    """

    value: float
    most: Floats
    least: Floats
    n: int
    limits: tuple[float, float]

    def __sub__(self, other: "Resampled") -> "Resampled":
        if self.n != other.n:
            raise ValueError(f"Cannot pair {self.n} facts with {other.n}.")
        return Resampled(
            self.value - other.value,
            self.most - other.least,
            self.least - other.most,
            self.n,
            (self.limits[0] - other.limits[1], self.limits[1] - other.limits[0]),
        )

    def estimate(self) -> Estimate:
        # Resampling cannot show an outcome that the sample lacks. One imagined fact at each
        # extreme does, and gives a sample without any spread the rule of three's width.
        unseen = np.random.default_rng(0).laplace(size=RESAMPLES) / self.n
        low = self.value - float(np.quantile(self.most + unseen, 1 - TAIL))
        high = self.value - float(np.quantile(self.least + unseen, TAIL))
        return Estimate(self.value, max(low, self.limits[0]), min(high, self.limits[1]), self.n)


def proportion(hits: Floats) -> Estimate:
    """Wilson's score interval."""
    n, share = len(hits), float(hits.mean())
    centre = (n * share + Z**2 / 2) / (n + Z**2)
    half = Z * math.sqrt(n * share * (1 - share) + Z**2 / 4) / (n + Z**2)
    return Estimate(share, centre - half if share else 0.0, centre + half if share < 1 else 1.0, n)


def mean(values: Floats, limits: tuple[float, float] = (0.0, 1.0)) -> Resampled:
    errors = _errors_of_sums(values / len(values), np.zeros(len(values), np.intp))[0]
    return Resampled(float(values.mean()), errors, errors, len(values), limits)


def mcs(confidence: Floats, correct: Floats) -> Resampled:
    return mean(confidence - correct, (-1.0, 1.0))


def abs_mcs(confidence: Floats, correct: Floats) -> Resampled:
    return ece(confidence, correct, bins=1)


def ece(confidence: Floats, correct: Floats, bins: int) -> Resampled:
    return sum_of_gaps(
        calibration.ece(confidence, correct, bins),
        (confidence - correct) / len(confidence),
        calibration.equal_width_bins(confidence, bins),
    )


def ace(confidence: Floats, correct: Floats, bins: int) -> Resampled:
    sizes = calibration.equal_count_sizes(len(confidence), bins)
    which = np.empty(len(confidence), np.intp)
    which[np.argsort(confidence, kind="stable")] = np.repeat(np.arange(len(sizes)), sizes)
    terms = (confidence - correct) / (len(sizes) * sizes[which])
    return sum_of_gaps(calibration.ace(confidence, correct, bins), terms, which)


def sum_of_gaps(value: float, terms: Floats, which: Integers) -> Resampled:
    """For the sum over bins of |the sum of a bin's terms|."""
    which = np.unique(which, return_inverse=True)[1]
    gaps = np.bincount(which, terms)[:, None]
    errors = _errors_of_sums(terms, which)
    outward = np.where(gaps < 0, -errors, errors)
    # If a bin's true gap is 0, noise in either direction adds to the figure.
    known = np.abs(gaps) > KNOWN_SIGN * errors.std(axis=1, keepdims=True)
    most = np.where(known, outward, np.abs(errors))
    return Resampled(value, most.sum(axis=0), outward.sum(axis=0), len(terms), (0.0, 1.0))


def _errors_of_sums(terms: Floats, which: Integers) -> Floats:
    """(bins, resamples): each bin's sum of terms, less that sum with the facts reweighted."""
    per_fact = np.bincount(which, terms)[:, None] / len(terms)
    errors = np.zeros((len(per_fact), RESAMPLES))
    for turn, start in enumerate(range(0, len(terms), FACTS_PER_BLOCK)):
        block = slice(start, start + FACTS_PER_BLOCK)
        centred = (np.arange(len(per_fact))[:, None] == which[block]) * terms[block] - per_fact
        # One table serves any number of facts: in a resample, each block reads another column.
        errors -= np.roll(centred @ _weights()[: centred.shape[1]], turn, axis=1)
    return errors


@cache
def _weights() -> Floats:
    """The Bayesian bootstrap's weights, less their mean."""
    return np.random.default_rng(1).standard_exponential((FACTS_PER_BLOCK, RESAMPLES)) - 1
