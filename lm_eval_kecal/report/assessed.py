"""The figures of a knowledge assessment, with their intervals."""

import math
from dataclasses import replace

from lm_eval_kecal import intervals
from lm_eval_kecal.calibration import Floats
from lm_eval_kecal.intervals import Estimate, Resampled
from lm_eval_kecal.perplexity import MAX_LOSS
from lm_eval_kecal.results import PERPLEXITIES, SHARES, Assessment


def estimates(assessment: Assessment, prefix: str) -> dict[str, Estimate]:
    shares = {name: assessment.shares[prefix + name] for name in SHARES}
    # EM and F1 are means over a fact's templates, so only false_rate is a count.
    return {
        name: (
            intervals.proportion(own) if name == "false_rate" else intervals.mean(own).estimate()
        )
        for name, own in shares.items()
    } | {name: _exp(_mean_loss(assessment.losses[prefix + name])) for name in PERPLEXITIES}


def changes(assessment: Assessment) -> dict[str, Estimate]:
    """Paired: after less before for a share, and after over before for a perplexity."""
    shares, losses = assessment.shares, assessment.losses
    return {
        name: (intervals.mean(shares[name]) - intervals.mean(shares[f"pre_{name}"])).estimate()
        for name in SHARES
    } | {
        name: _exp(_mean_loss(losses[name]) - _mean_loss(losses[f"pre_{name}"]))
        for name in PERPLEXITIES
    }


def _mean_loss(rows: Floats) -> Resampled:
    """A ratio of two sums, written as the mean of one term a row, which can be resampled."""
    losses, tokens = rows.T
    ratio = losses.sum() / tokens.sum()
    terms = ratio + (losses - ratio * tokens) / tokens.mean()
    return intervals.mean(terms, (0, math.inf))


def _exp(loss: Resampled) -> Estimate:
    own = loss.estimate()
    value, low, high = (math.exp(min(x, MAX_LOSS)) for x in (own.value, own.low, own.high))
    return replace(own, value=value, low=low, high=high)
