"""Training facts as SERAC learns from them."""

import random
from collections.abc import Sequence

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, Statement

MAX_PROBES = 4
MIN_SUBJECTS, MAX_VALIDATION_SUBJECTS = 8, 100


def split(facts: Sequence[Fact], limit: int, seed: int) -> tuple[list[Fact], list[Fact]]:
    """Facts to learn from, and those of a tenth of the subjects to measure on."""
    by_subject: dict[str, list[Fact]] = {}
    for fact in random.Random(seed).sample(facts, min(limit, len(facts))):
        by_subject.setdefault(fact.subject.casefold(), []).append(_used(fact))
    groups = list(by_subject.values())
    if len(groups) < MIN_SUBJECTS:
        raise InputError(
            f"SERAC's training facts have {len(groups)} subjects, and it needs {MIN_SUBJECTS}. "
            "Give train_facts a larger file; a thousand facts work well."
        )
    held = min(MAX_VALIDATION_SUBJECTS, max(2, len(groups) // 10))
    learning, validation = (
        [fact for group in part for fact in group] for part in (groups[held:], groups[:held])
    )
    return learning, validation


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
