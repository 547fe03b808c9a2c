"""Resamples figures over probes. A fact's probes are not independent, so they move together."""

from dataclasses import replace

import numpy as np

from lm_eval_kecal import calibration, intervals
from lm_eval_kecal.calibration import Floats, Integers
from lm_eval_kecal.intervals import Estimate, Resampled
from lm_eval_kecal.results import Outcomes


def share(values: Floats, facts: Integers) -> Estimate:
    """Its n counts probes."""
    return replace(_mean(values, facts).estimate(), n=len(values))


def resampled(outcomes: Outcomes, metric: str, bins: int) -> Resampled:
    confidence, correct, facts = outcomes.confidence, outcomes.correct, outcomes.facts
    gaps = confidence - correct
    if metric in ("acc", "conf"):
        return _mean(correct if metric == "acc" else confidence, facts)
    if metric == "mcs":
        return _mean(gaps, facts, (-1.0, 1.0))
    if metric == "ace":
        value = calibration.ace(confidence, correct, bins)
        sizes = calibration.equal_count_sizes(len(gaps), bins)
        ranks = np.argsort(np.argsort(confidence, kind="stable"))
        which = np.repeat(np.arange(len(sizes)), sizes)[ranks]
        gaps *= sizes.mean() / sizes[which]
    else:
        bins = 1 if metric == "abs_mcs" else bins
        value = calibration.ece(confidence, correct, bins)
        which = calibration.equal_width_bins(confidence, bins)
    parts = [_absolute(_by_fact(gaps * (which == one), facts)) for one in np.unique(which)]
    most, least = np.sum([(part.most, part.least) for part in parts], axis=0)
    return replace(parts[0], value=value, most=most, least=least)


def _mean(values: Floats, facts: Integers, limits: tuple[float, float] = (0.0, 1.0)) -> Resampled:
    return replace(intervals.mean(_by_fact(values, facts), limits), value=float(values.mean()))


def _absolute(terms: Floats) -> Resampled:
    """Of one bin's gap, which is the mean of `terms`."""
    one_bin = np.zeros(len(terms), np.intp)
    return intervals.sum_of_gaps(abs(terms.mean()), terms / len(terms), one_bin)


def _by_fact(values: Floats, facts: Integers) -> Floats:
    """The mean over probes is a ratio of two sums. This writes it as a mean over facts."""
    which = np.unique(facts, return_inverse=True)[1]
    sums = np.bincount(which, values - values.mean())
    return values.mean() + sums * len(sums) / len(values)
