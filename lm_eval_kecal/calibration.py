"""Calibration metrics over (confidence, correct) pairs. NumPy only."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm_eval_kecal.errors import InputError

Floats = NDArray[np.float64]
Integers = NDArray[np.intp]
Metric = Callable[[ArrayLike, ArrayLike, int], float]

MAX_BINS = 1_000_000
# So many samples stay in the processor's cache from one step to the next.
BLOCK = 32_768


class Tally(NamedTuple):
    """Samples by confidence: how many have each level, and how many of those are right."""

    levels: Floats
    counts: NDArray[Any]
    hits: NDArray[Any]

    @classmethod
    def of(cls, confidence: ArrayLike, correct: ArrayLike, bins: int) -> "Tally":
        """With distinct levels, in rising order."""
        confidence, correct = _checked(confidence, correct, bins)
        levels, level_of, counts = np.unique(confidence, return_inverse=True, return_counts=True)
        return cls(levels, counts, np.bincount(level_of, correct))

    @property
    def gaps(self) -> Floats:
        return self.counts * self.levels - self.hits

    def ece(self, bins: int) -> float:
        return float(np.abs(_gaps_by_bin(self.levels, self.gaps, bins)).sum() / self.counts.sum())

    def ace(self, bins: int) -> float:
        ranks, gaps = (np.concatenate([[0], np.cumsum(x)]) for x in (self.counts, self.gaps))
        sizes = equal_count_sizes(int(ranks[-1]), bins)
        # Ties share their mean correctness: an edge among them takes its part of their gap.
        at_edges = np.interp(np.concatenate([[0], np.cumsum(sizes)]), ranks, gaps)
        return float(np.mean(np.abs(np.diff(at_edges)) / sizes))

    def mcs(self, bins: int) -> float:
        return float(self.gaps.sum() / self.counts.sum())


def ece(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """Expected calibration error over equal-width bins (low, high]; 0 is in the first."""
    confidence, correct = _paired(confidence, correct, bins)
    gaps = np.zeros(bins)
    for start in range(0, len(confidence), BLOCK):
        levels, hits = _in_range(confidence, correct, start, start + BLOCK)
        gaps += _gaps_by_bin(levels, levels - hits, bins)
    return float(np.abs(gaps).sum() / len(confidence))


def ace(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """Adaptive calibration error: the unweighted mean gap over equal-count bins."""
    return Tally.of(confidence, correct, bins).ace(bins)


def mcs(confidence: ArrayLike, correct: ArrayLike, bins: int = 10) -> float:
    """Miscalibration score: above 0 is overconfident, below 0 underconfident.

    The gaps keep their signs, so the bins cancel and their number changes nothing.
    """
    confidence, correct = _checked(confidence, correct, bins)
    return float(np.mean(confidence - correct))


OF_TALLY: dict[Metric, Callable[[Tally, int], float]] = {
    ece: Tally.ece,
    ace: Tally.ace,
    mcs: Tally.mcs,
}


def ece_if_calibrated(confidence: ArrayLike, bins: int = 10) -> float:
    """The exact mean ECE of a model that is right just as often as these confidences say."""
    confidence, _ = _checked(confidence, np.zeros(np.shape(confidence)), bins)
    which = equal_width_bins(confidence, bins)
    total = 0.0
    for occupied in np.unique(which):
        chances = confidence[which == occupied]
        total += _hit_distribution(chances) @ np.abs(np.arange(len(chances) + 1) - chances.sum())
    return float(total / len(confidence))


def equal_width_bins(confidence: Floats, bins: int) -> Integers:
    """The number of each confidence's bin."""
    which = (confidence * bins).astype(np.intp)
    # An edge belongs to the bin below. k / bins is the float that a user types for it.
    which -= confidence <= which / bins
    return np.maximum(which, 0, out=which)


def equal_count_sizes(count: int, bins: int) -> Integers:
    """Of ACE's bins, as numpy.array_split cuts them."""
    bins = min(bins, count)
    return count // bins + (np.arange(bins) < count % bins)


def check_bins(bins: object) -> None:
    if isinstance(bins, bool) or not isinstance(bins, Integral) or not 1 <= int(bins) <= MAX_BINS:
        raise InputError(f"bins must be a whole number from 1 to {MAX_BINS:,}, not {bins!r}.")


def _gaps_by_bin(confidence: Floats, gaps: Floats, bins: int) -> NDArray[Any]:
    return np.bincount(equal_width_bins(confidence, bins), gaps, minlength=bins)


def _hit_distribution(chances: Floats) -> Floats:
    """The probabilities of 0, 1, 2... hits among independent tries."""
    if len(chances) == 1:
        return np.array([1 - chances[0], chances[0]])
    half = len(chances) // 2
    return np.convolve(_hit_distribution(chances[:half]), _hit_distribution(chances[half:]))


def _checked(confidence: ArrayLike, correct: ArrayLike, bins: int) -> tuple[Floats, Floats]:
    return _in_range(*_paired(confidence, correct, bins), 0, None)


def _paired(
    confidence: ArrayLike, correct: ArrayLike, bins: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    check_bins(bins)
    confidence, correct = np.asarray(confidence), np.asarray(correct)
    if confidence.ndim != 1 or confidence.shape != correct.shape or not confidence.size:
        raise InputError(
            "confidence and correct must be flat, non-empty and of one length; "
            f"their shapes are {confidence.shape} and {correct.shape}."
        )
    return confidence, correct


def _in_range(
    all_confidence: NDArray[Any], all_correct: NDArray[Any], start: int, end: int | None
) -> tuple[Floats, Floats]:
    confidence = all_confidence[start:end].astype(np.float64, copy=False)
    correct = all_correct[start:end].astype(np.float64, copy=False)
    for name, values, valid, rule in (
        ("confidence", confidence, (confidence >= 0) & (confidence <= 1), "from 0 to 1"),
        ("correct", correct, (correct == 0) | (correct == 1), "0 or 1"),
    ):
        if not valid.all():
            first = int(valid.argmin())
            raise InputError(
                f"{name}[{start + first}] is {values[first]}; every value must be {rule}."
            )
    return confidence, correct
