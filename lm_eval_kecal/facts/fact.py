"""A fact to edit, and a set of them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.words import wording

PROBE_GROUPS = ("portability", "locality")


class Statement(NamedTuple):
    prompt: str
    answer: str


class FactProbe(NamedTuple):
    """A question about what follows from an edit, or about what it must leave alone."""

    # One of PROBE_GROUPS.
    group: str
    kind: str
    prompt: str
    # Each right answer, by all of its names.
    answers: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Relation:
    """Templates in which {} is the subject. The object follows. None is in two lists."""

    name: str
    label: str
    training: tuple[str, ...]
    validation: tuple[str, ...]
    test: tuple[str, ...]
    # Other relations that fit the same subjects and objects.
    false: tuple[str, ...]


@dataclass(frozen=True)
class Fact:
    """After the edit, `prompt` is to give `target_new` in place of `ground_truth`."""

    subject: str
    prompt: str
    target_new: str
    ground_truth: str | None = None
    # For tests only: no editor learns from those of a fact under test.
    paraphrases: tuple[str, ...] = ()
    # The prompt with another name for the subject.
    alias_prompts: tuple[str, ...] = ()
    # What the edit must leave alone.
    unrelated: tuple[Statement, ...] = ()
    # Other wordings of the prompt, which an editor may learn from.
    train_paraphrases: tuple[str, ...] = ()
    relation: Relation | None = None
    # The rest is for tests only, so facts that differ in nothing else share one edit.
    probes: tuple[FactProbe, ...] = field(default=(), compare=False)
    # (group, why some of its probes cannot be read). Only a task that asks them has to stop.
    unread: tuple[tuple[str, str], ...] = field(default=(), compare=False)
    # Lists of names that mean the same answer.
    synonyms: tuple[tuple[str, ...], ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        for name in ("subject", "prompt", "target_new"):
            if not getattr(self, name).strip():
                raise InputError(f"The fact {self} has an empty {name}. Fill it in.")
        if self.subject not in self.prompt:
            raise InputError(
                f"The prompt of the fact {self} does not contain its subject {self.subject!r}. "
                "Spell the subject as the prompt does, or put {} in its place."
            )
        for prompt in self.train_paraphrases:
            if wording(prompt) in map(wording, self.paraphrases):
                raise InputError(
                    f"The fact {self} has {prompt!r} both to train on and to test with. "
                    "Take it out of train_paraphrases."
                )

    def __str__(self) -> str:
        return f"{self.prompt!r} -> {self.target_new!r}"

    def names_of(self, answer: str) -> tuple[str, ...]:
        aliases = (name for names in self.synonyms if answer in names for name in names)
        return tuple(dict.fromkeys((answer, *aliases)))

    def worded(self, templates: Iterable[str]) -> tuple[str, ...]:
        return tuple(template.replace("{}", self.subject) for template in templates)

    @property
    def training_prompts(self) -> tuple[str, ...]:
        more = self.worded(self.relation.training) if self.relation else ()
        return tuple(dict.fromkeys((self.prompt, *self.train_paraphrases, *more)))

    @property
    def validation_prompts(self) -> tuple[str, ...]:
        return self.worded(self.relation.validation) if self.relation else ()

    @property
    def false_prompts(self) -> tuple[str, ...]:
        return self.worded(self.relation.false) if self.relation else ()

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
    # Records of MEND's layout that have no new answer.
    left_out: int = field(default=0, repr=False, compare=False)

    def describe(self) -> dict[str, object]:
        left_out = {"left_out": self.left_out} if self.left_out else {}
        return {"name": self.name, "sha256": self.sha256, "count": len(self.facts), **left_out}
