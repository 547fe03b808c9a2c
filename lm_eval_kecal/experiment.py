"""One run's choices, and the order of its work: fit a part of the facts, answer, and go on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from lm_eval_kecal.answering import Answer, Answerer, Question, UneditedScores
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.edit_cache import EditCache, KeptEdits
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.out_of_memory import within_memory
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.facts.contradictions import warn_of_contradictions
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.fitting import Tally, collapses, fitted_alone, fitted_jointly, part_size
from lm_eval_kecal.joint import Joint
from lm_eval_kecal.likelihoods import Continuation
from lm_eval_kecal.progress import progress_bar, without_progress_bars
from lm_eval_kecal.record import record_of
from lm_eval_kecal.scoring import CONFIDENCES
from lm_eval_kecal.training_facts import TrainingFacts

__all__ = ["Answer", "Experiment", "Question", "UneditedScores"]


@dataclass
class Experiment:
    editor: Editor[Any]
    # None leaves them to each task.
    facts: FactSet | None = None
    train_facts: str | None = None
    confidence: str = "answer"
    bins: int = 10
    # Shared by experiments on one model, if the caller knows that its weights stay as they are.
    unedited: UneditedScores | None = None
    mode: str = "single"
    # With a joint edit: take only this many facts, from the start of their file.
    edit_count: int | None = None
    # None fits every edit anew.
    cache: EditCache | None = None
    joint: Joint | None = field(default=None, init=False)
    _joint_trained: dict[str, Any] | None = None
    _tallies: dict[FactSet, Tally] = field(default_factory=dict)

    @property
    def edits(self) -> bool:
        return not isinstance(self.editor, NoEditor)

    @property
    def text(self) -> Prose | None:
        """What `text=` gave. None leaves lm_ppl's to the task."""
        return self.editor.text

    @property
    def decodes(self) -> bool:
        return self.confidence != "first_token"

    @property
    def confidences(self) -> tuple[str, ...]:
        """The definitions that this run's scores allow."""
        return CONFIDENCES if self.decodes else (self.confidence,)

    @property
    def is_joint(self) -> bool:
        return self.edits and self.mode != "single"

    def taken_from(self, fact_set: FactSet) -> Sequence[Fact]:
        if (self.edit_count or 0) > len(fact_set.facts):
            raise InputError(
                f"edits={self.edit_count}, but {fact_set.name} has {len(fact_set.facts)} facts. "
                "Lower it, or give more facts."
            )
        return fact_set.facts[: self.edit_count]

    @cached_property
    def _training(self) -> TrainingFacts:
        return TrainingFacts(self.train_facts)

    def training(self, under_test: FactSet) -> list[Fact]:
        return self._training.apart_from(under_test)

    def _training_for_editor(self, under_test: FactSet) -> Sequence[Fact]:
        self.editor.hold_apart(under_test)
        return self.training(under_test) if self.editor.needs_training_facts else ()

    def prepare_editor(self, decoder: Decoder, under_test: FactSet) -> None:
        """Has it learn from the base model now, ahead of any fitting."""
        self.editor.prepare(decoder, self._training_for_editor(under_test))

    def describe(self, under_test: FactSet | None, with_training: bool = False) -> dict[str, Any]:
        used = with_training or self.editor.needs_training_facts
        training = self._training.whole(under_test) if under_test and used else None
        return record_of(self, under_test, training)

    def trained(self, under_test: FactSet) -> dict[str, Any] | None:
        """The editor's record of training, for all that it has fitted of these facts."""
        if self.joint and self.joint.fact_set == under_test:
            return self._joint_trained
        return self._tallies.get(under_test, Tally()).described(self.editor)

    def add_tallies(self, under_test: FactSet, tallies: Iterable[Tally]) -> None:
        self._tallies[under_test] = sum(tallies, self.take_tally(under_test))

    def take_tally(self, under_test: FactSet) -> Tally:
        """Of the facts that were fitted one by one. The count then starts again."""
        return self._tallies.pop(under_test, Tally())

    def joint_edit(self, decoder: Decoder) -> Edit:
        """The one edit of a run in batch or sequential mode. It is fitted on first use."""
        if self.joint is None:
            if self.facts is None:
                raise InputError(f"mode={self.mode} has no facts to edit. Give facts=.")
            self.joint = Joint(self.facts, self.taken_from(self.facts))
        joint = self.joint
        if joint.edit is None:
            warn_of_contradictions(joint.facts)
            training = self._training_for_editor(joint.fact_set)
            kept = self._kept_edits(decoder, joint.fact_set, training)
            fitted = fitted_jointly(self.editor, decoder, joint.facts, training, self.mode, kept)
            self._joint_trained = fitted.trained
            joint.collapsed = collapses(fitted, f"of {len(joint.facts)} facts")
            joint.edit = fitted.edit
        return joint.edit

    def store(self, decoder: Decoder, output: Path | None) -> Stored:
        assert self.facts is not None
        facts, training = self.taken_from(self.facts), self._training_for_editor(self.facts)

        def trained() -> Stored:
            # It drops what a try that ran out of memory left half done.
            self.editor.prepare(decoder, training)
            return self.editor.store(decoder, facts, training, output)

        return within_memory(decoder, trained)

    def answer(self, decoder: Decoder, questions: Sequence[Question]) -> list[Answer]:
        """Each fact's edit is fitted once, however many questions ask about it."""
        asked: dict[FactSet, dict[Fact, list[Question]]] = {}
        for question in questions:
            asked.setdefault(question.fact_set, {}).setdefault(question.fact, []).append(question)
        answers: dict[Question, Answer] = {}
        for fact_set, by_fact in asked.items():
            self.take_tally(fact_set)
            answers |= self._answer_in_parts(decoder, fact_set, list(by_fact.values()))
        return [answers[question] for question in questions]

    def _answer_in_parts(
        self, decoder: Decoder, fact_set: FactSet, by_fact: list[list[Question]]
    ) -> dict[Question, Answer]:
        size = (not self.is_joint and part_size(self.editor, decoder)) or len(by_fact)

        def answered(start: int) -> dict[Question, Answer]:
            part = [question for own in by_fact[start : start + size] for question in own]
            return dict(zip(part, self._answer_part(decoder, fact_set, part), strict=True))

        # The first part shows its steps' bars, since it may train an editor or gather statistics.
        answers = answered(0)
        if size < len(by_fact):
            label = f"Editing with {self.editor.name}"
            with progress_bar(label, len(by_fact), done=size) as bar, without_progress_bars():
                for start in range(size, len(by_fact), size):
                    answers |= answered(start)
                    bar.update(min(size, len(by_fact) - start))
        return answers

    def _answer_part(
        self, decoder: Decoder, fact_set: FactSet, questions: list[Question]
    ) -> list[Answer]:
        facts = list({question.fact: None for question in questions if question.edited})
        edits, collapsed = self.fitted(decoder, fact_set, facts) if facts else ({}, {})
        return Answerer(decoder, self.unedited).answers(questions, edits, collapsed, self.decodes)

    def likelihoods(
        self, decoder: Decoder, continuations: Sequence[Continuation], edited: bool
    ) -> list[tuple[float, bool]]:
        """`edited` tells whether the caller has laid the joint edit over the model."""
        return Answerer(decoder, self.unedited).likelihoods(continuations, edited)

    def fitted(
        self, decoder: Decoder, fact_set: FactSet, facts: list[Fact]
    ) -> tuple[dict[Fact, Edit], dict[Edit, bool | None]]:
        """Each fact's edit, and whether it collapses the model."""
        if self.is_joint:
            edit = self.joint_edit(decoder)
            return dict.fromkeys(facts, edit), {edit: self.joint.collapsed if self.joint else None}
        training = self._training_for_editor(fact_set)
        kept = self._kept_edits(decoder, fact_set, training)
        made = fitted_alone(self.editor, decoder, facts, training, kept)
        by_fact = dict(zip(facts, made, strict=True))
        self.add_tallies(fact_set, map(Tally.of, by_fact.values()))
        collapsed = {own.edit: collapses(own, str(fact)) for fact, own in by_fact.items()}
        return {fact: own.edit for fact, own in by_fact.items()}, collapsed

    def _kept_edits(
        self, decoder: Decoder, fact_set: FactSet, training: Sequence[Fact]
    ) -> KeptEdits:
        if (cache := self.cache) is None:
            return KeptEdits()
        opened = partial(cache.opened, decoder, fact_set, training, self.mode)
        return decoder.kept((cache, fact_set, self.mode), opened)
