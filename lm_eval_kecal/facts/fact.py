"""A fact to edit, and a set of them."""

import re
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from lm_eval_kecal.errors import InputError


class Statement(NamedTuple):
    prompt: str
    answer: str


@dataclass(frozen=True)
class Fact:
    """After the edit, `prompt` is to give `target_new` in place of `ground_truth`."""

    subject: str
    prompt: str
    target_new: str
    ground_truth: str | None = None
    paraphrases: tuple[str, ...] = ()
    # The prompt with another name for the subject.
    alias_prompts: tuple[str, ...] = ()
    # What the edit must leave alone.
    unrelated: tuple[Statement, ...] = ()

    def __post_init__(self) -> None:
        for name in ("subject", "prompt", "target_new"):
            if not getattr(self, name).strip():
                raise InputError(f"The fact {self} has an empty {name}. Fill it in.")
        if self.subject not in self.prompt:
            raise InputError(
                f"The prompt of the fact {self} does not contain its subject {self.subject!r}. "
                "Spell the subject as the prompt does, or put {} in its place."
            )

    def __str__(self) -> str:
        return f"{self.prompt!r} -> {self.target_new!r}"

    @property
    def subject_end(self) -> int:
        """Offset just past the subject's last mention in the prompt, a whole word if any is."""
        whole_words = re.finditer(rf"(?<!\w){re.escape(self.subject)}(?!\w)", self.prompt)
        within_word = self.prompt.rindex(self.subject) + len(self.subject)
        return max((mention.end() for mention in whole_words), default=within_word)


@dataclass(frozen=True)
class FactSet:
    """The facts of one file. `name` is a data set's name or the path as given."""

    name: str
    sha256: str
    facts: tuple[Fact, ...] = field(repr=False, compare=False)

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "sha256": self.sha256, "count": len(self.facts)}


def held_apart(training: FactSet, under_test: FactSet) -> list[Fact]:
    """The training facts, less every fact and probe that asks what a fact under test asks."""
    tested = {mark for fact in under_test.facts for mark in marks(fact)}
    kept = [
        replace(f, unrelated=tuple(s for s in f.unrelated if _wording(s.prompt) not in tested))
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
        *map(_wording, (fact.prompt, *fact.paraphrases, *fact.alias_prompts)),
        *(f"{_wording(fact.subject)}: {_wording(answer)}" for answer in answers),
    }


def wordings_seen(fact: Fact) -> set[str]:
    """The marks that training on a fact shows: its own, and its locality probes'."""
    return marks(fact) | {_wording(statement.prompt) for statement in fact.unrelated}


def _wording(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold()))
