"""Contrastive knowledge assessment (Dong et al. 2022)."""

import math
from collections.abc import Sequence
from itertools import islice
from statistics import fmean

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.scoring import Probe, Score, score

# The authors' smoothing.
ALPHA = 0.001


def cka(true: Sequence[Score], false: Sequence[Score]) -> float:
    """Below 1, the model finds the object likelier under false relations than under the true."""
    under_true, under_false = (fmean(math.exp(s.opening) for s in own) for own in (true, false))
    return (under_true + ALPHA) / (under_false + ALPHA)


def held_wrongly(decoder: Decoder, facts: Sequence[Fact]) -> list[bool]:
    probes = [
        Probe(prompt, f" {fact.target_new}")
        for fact in facts
        for prompt in (*fact.paraphrases, *fact.false_prompts)
    ]
    scores = iter(score(decoder, probes, decode=False, label="Finding the wrong facts"))
    return [
        cka(*(list(islice(scores, len(own))) for own in (fact.paraphrases, fact.false_prompts))) < 1
        for fact in facts
    ]
