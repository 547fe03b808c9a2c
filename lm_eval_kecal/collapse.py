"""Finds the edits that wreck a model's grasp of ordinary text."""

import math
from collections.abc import Sequence

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import demo_prose
from lm_eval_kecal.facts.prose import Cloze
from lm_eval_kecal.scoring import Probe, score

PERPLEXITY_RATIO_LIMIT = 10
WORDS = 16


def perplexity_ratios(decoder: Decoder, edits: Sequence[Edit]) -> list[float]:
    """Each edited model's perplexity on a line of prose, over the base model's."""
    line = Cloze.scored(demo_prose().split()[:WORDS], decoder.architecture.fills_blanks)
    probes = [Probe(line.query, line.answer, edit, after=line.after) for edit in (NO_EDIT, *edits)]
    base, *edited = score(decoder, probes, decode=False, label="Checking for collapse")
    rises = ((base.loglikelihood - s.loglikelihood) / len(base.hits) for s in edited)
    return [math.exp(min(rise, 700)) for rise in rises]
