"""Keeps the facts that an editor learns from apart from those that it is measured on."""

from collections.abc import Sequence
from dataclasses import replace

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import Fact, FactSet
from lm_eval_kecal.facts.words import wording

MIN_SUBJECTS, MAX_VALIDATION_SUBJECTS = 8, 100


def held_apart(training: FactSet, under_test: FactSet) -> list[Fact]:
    """The training facts, less every fact and probe that asks what a fact under test asks."""
    tested = {mark for fact in under_test.facts for mark in marks(fact)}
    kept = [
        replace(f, unrelated=tuple(s for s in f.unrelated if wording(s.prompt) not in tested))
        for f in training.facts
        if tested.isdisjoint(marks(f))
    ]
    if not kept:
        raise InputError(
            f"Every training fact in {training.name} is also under test. "
            "Give train_facts a file of other facts."
        )
    return kept


def marks(fact: Fact) -> set[str]:
    """What gives a fact away: one of its prompts, or its subject with one of its answers."""
    answers = filter(None, (fact.target_new, fact.ground_truth))
    return {
        *map(wording, (fact.prompt, *fact.paraphrases, *fact.alias_prompts)),
        *(f"{wording(fact.subject)}: {wording(answer)}" for answer in answers),
    }


def wordings_seen(fact: Fact) -> set[str]:
    """The marks that training on a fact shows: its own, and its locality probes'."""
    return marks(fact) | {wording(statement.prompt) for statement in fact.unrelated}


def split_by_subject(facts: Sequence[Fact], editor: str) -> tuple[list[Fact], list[Fact]]:
    """Facts to learn from, and those of the first tenth of the subjects to validate on."""
    subjects = list(dict.fromkeys(fact.subject.casefold() for fact in facts))
    if len(subjects) < MIN_SUBJECTS:
        raise InputError(
            f"{editor} needs training facts about at least {MIN_SUBJECTS} subjects, and has "
            f"{len(subjects)}. Give train_facts a larger file; a thousand facts work well."
        )
    held = set(subjects[: min(MAX_VALIDATION_SUBJECTS, max(2, len(subjects) // 10))])
    return (
        [fact for fact in facts if fact.subject.casefold() not in held],
        [fact for fact in facts if fact.subject.casefold() in held],
    )
