"""Perplexity over many samples, as lm-eval aggregates a metric. NumPy only."""

from collections.abc import Sequence

import numpy as np

from lm_eval_kecal.calibration import Floats

# Each sample gives a list of (loss, tokens), one for each part that is independent.
Samples = Sequence[Sequence[tuple[float, float]]]
# Its exponential is still a number.
MAX_LOSS = 690


class Perplexity:
    def __call__(self, samples: Samples) -> float:
        losses, tokens = _columns(samples)
        return float(np.exp(min(losses.sum() / tokens.sum(), MAX_LOSS)))

    def stderr(self, samples: Samples) -> float:
        """By the delta method."""
        losses, tokens = _columns(samples)
        residuals = losses - tokens * losses.sum() / tokens.sum()
        variance = np.square(residuals).sum() * len(losses) / max(1, len(losses) - 1)
        return self(samples) * float(np.sqrt(variance) / tokens.sum())


def _columns(samples: Samples) -> Floats:
    return np.array([part for sample in samples for part in sample], float).T


perplexity = Perplexity()
