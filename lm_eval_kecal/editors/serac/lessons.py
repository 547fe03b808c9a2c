"""Training facts as SERAC learns from them."""

import random
from collections.abc import Sequence

from lm_eval_kecal.facts import Fact, Statement
from lm_eval_kecal.facts.apart import split_by_subject

MAX_PROBES = 4


def split(facts: Sequence[Fact], limit: int, seed: int) -> tuple[list[Fact], list[Fact]]:
    """Facts to learn from, and those of a tenth of the subjects to measure on."""
    by_subject: dict[str, list[Fact]] = {}
    for fact in random.Random(seed).sample(facts, min(limit, len(facts))):
        by_subject.setdefault(fact.subject.casefold(), []).append(_used(fact))
    return split_by_subject([fact for own in by_subject.values() for fact in own], "SERAC")


def _used(fact: Fact) -> Fact:
    """All that training reads of a fact: its `paraphrases` are in scope, its `unrelated` not."""
    inside = (*fact.paraphrases, *fact.alias_prompts)
    # "The job of X, which is not <the new answer>, is": these ask about this very fact.
    others = [
        Statement(probe.prompt, probe.answers[0][0])
        for probe in fact.probes
        if probe.kind == "forgetfulness" and fact.target_new in probe.prompt
    ]
    return Fact(
        fact.subject,
        fact.prompt,
        fact.target_new,
        paraphrases=inside[:MAX_PROBES],
        unrelated=(*fact.unrelated[:MAX_PROBES], *others[:1]),
    )
