"""Standard errors of calibration metrics. Past one sort, more samples cost no more."""

import numpy as np
from numpy.typing import ArrayLike

from lm_eval_kecal.calibration import OF_TALLY, Metric, Tally, equal_width_bins

RESAMPLES = 1000
# More distinct confidences than this are merged with their neighbours.
LEVELS, LEVELS_PER_BIN = 256, 16


def bootstrap_stderr(
    metric: Metric, confidence: ArrayLike, correct: ArrayLike, bins: int = 10, seed: int = 0
) -> float:
    """Standard deviation of `metric` over resampled samples, whatever their order."""
    levels, counts, hits = _merged(Tally.of(confidence, correct, bins), bins)
    size = int(counts.sum())
    # Resampling only changes how many samples are right, and how many wrong, at each level.
    shares = np.concatenate([hits, counts - hits]) / size
    random, of_tally = np.random.default_rng(seed), OF_TALLY[metric]
    draws = (random.multinomial(size, shares).reshape(2, -1) for _ in range(RESAMPLES))
    values = [of_tally(Tally(levels, right + wrong, right), bins) for right, wrong in draws]
    return float(np.std(values, ddof=1))


def _merged(tally: Tally, bins: int) -> Tally:
    """Into slices that are narrow both in rank and in confidence, and cross no bin's edge."""
    levels, counts, hits = tally
    slices = max(LEVELS, LEVELS_PER_BIN * bins)
    if len(levels) <= slices:
        return tally
    marks = (
        np.cumsum(counts) * slices // counts.sum()
        + equal_width_bins(levels, bins)
        + equal_width_bins(levels, LEVELS // 4)
    )
    which = np.unique(marks, return_inverse=True)[1]
    sizes = np.bincount(which, counts)
    means = np.bincount(which, counts * levels) / sizes
    # Rounding must not carry a mean across an edge.
    highest = levels[np.flatnonzero(np.diff(which, append=-1))]
    return Tally(np.minimum(means, highest), sizes, np.bincount(which, hits))
