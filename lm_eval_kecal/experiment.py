"""Edits facts and answers questions about them, before and after."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval_kecal.collapse import PERPLEXITY_RATIO_LIMIT
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.edit_cache import EditCache, KeptEdits
from lm_eval_kecal.edit_cache.records import Fitted
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.out_of_memory import within_memory
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, FactSet, held_apart, load_train_facts
from lm_eval_kecal.facts.contradictions import contradictions, warn_of_contradictions
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.fitting import Tally, fitted_alone, fitted_jointly, part_size
from lm_eval_kecal.joint import Joint
from lm_eval_kecal.likelihoods import Continuation, loglikelihoods
from lm_eval_kecal.progress import progress_bar, without_progress_bars
from lm_eval_kecal.scoring import CONFIDENCES, Decoding, Probe, Score, score

# Of the record in a results file.
FORMAT_VERSION = 1

# One model's scores without an edit, by all that decides them.
UneditedScores = dict[Any, Any]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Question:
    """Put to the model under the edit of `fact` or, if not `edited`, to the base model."""

    fact_set: FactSet
    fact: Fact
    query: str
    answer: str
    edited: bool
    lead: str = ""
    after: str = "."
    decoding: Decoding = "length"


@dataclass(frozen=True)
class Answer:
    score: Score
    # None where no weights were changed.
    collapsed: bool | None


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
    _train_sets: dict[FactSet, FactSet] = field(default_factory=dict)
    _held_apart: dict[FactSet, list[Fact]] = field(default_factory=dict)
    _trained: dict[FactSet, dict[str, Any] | None] = field(default_factory=dict)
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

    @property
    def _joint_collapsed(self) -> bool | None:
        return self.joint.collapsed if self.joint else None

    def taken_from(self, fact_set: FactSet) -> Sequence[Fact]:
        if (self.edit_count or 0) > len(fact_set.facts):
            raise InputError(
                f"edits={self.edit_count}, but {fact_set.name} has {len(fact_set.facts)} facts. "
                "Lower it, or give more facts."
            )
        return fact_set.facts[: self.edit_count]

    def training(self, under_test: FactSet) -> list[Fact]:
        # Apart from the whole file, so that --limit does not change what is shown.
        if under_test not in self._held_apart:
            self._held_apart[under_test] = held_apart(self._train_set(under_test), under_test)
        return list(self._held_apart[under_test])

    def _train_set(self, under_test: FactSet) -> FactSet:
        if under_test not in self._train_sets:
            self._train_sets[under_test] = load_train_facts(self.train_facts, under_test)
        return self._train_sets[under_test]

    def _training_for_editor(self, under_test: FactSet) -> Sequence[Fact]:
        self.editor.hold_apart(under_test)
        return self.training(under_test) if self.editor.needs_training_facts else ()

    def describe(self, under_test: FactSet | None, with_training: bool = False) -> dict[str, Any]:
        trained = under_test and (with_training or self.editor.needs_training_facts)
        text = self.text if self.editor.gathers_statistics(self.mode) else None
        return {
            "format_version": FORMAT_VERSION,
            "version": version("lm-eval-kecal"),
            "editor": self.editor.name,
            **({"editor_from": asdict(self.editor.origin)} if self.editor.origin else {}),
            "settings": self.editor.settings.model_dump(mode="json"),
            **({"statistics": text.describe_spare()} if text else {}),
            "mode": self.mode,
            "edits": self.joint and (self.editor.facts_held or len(self.joint.facts)),
            **({"contradictions": len(contradictions(self.joint.facts))} if self.joint else {}),
            "collapsed": self._joint_collapsed,
            "confidence": self.confidence,
            "bins": self.bins,
            "facts": under_test and under_test.describe(),
            "train_facts": self._train_set(under_test).describe()
            if under_test and trained
            else None,
            "trained": under_test and self._trained.get(under_test),
        }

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
            self._trained[joint.fact_set] = fitted.trained
            joint.collapsed = _collapsed(fitted, f"of {len(joint.facts)} facts")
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
            self._tallies.pop(fact_set, None)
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
        probes = [
            Probe(
                q.query,
                q.answer,
                edits[q.fact] if q.edited else NO_EDIT,
                q.lead,
                q.after,
                q.decoding,
            )
            for q in questions
        ]
        scores = self._sharing_unedited(
            probes,
            lambda probe: (probe, self.decodes) if probe.edit is NO_EDIT else None,
            lambda missing: within_memory(decoder, lambda: score(decoder, missing, self.decodes)),
        )
        return [Answer(s, collapsed.get(p.edit)) for s, p in zip(scores, probes, strict=True)]

    def likelihoods(
        self, decoder: Decoder, continuations: Sequence[Continuation], edited: bool
    ) -> list[tuple[float, bool]]:
        """`edited` tells whether the caller has laid the joint edit over the model."""
        label = "Scoring the edited model" if edited else "Scoring the unedited model"
        return self._sharing_unedited(
            continuations,
            lambda continuation: None if edited else continuation,
            lambda missing: within_memory(decoder, lambda: loglikelihoods(decoder, missing, label)),
        )

    def fitted(
        self, decoder: Decoder, fact_set: FactSet, facts: list[Fact]
    ) -> tuple[dict[Fact, Edit], dict[Edit, bool | None]]:
        """Each fact's edit, and whether it collapses the model."""
        if self.is_joint:
            edit = self.joint_edit(decoder)
            return dict.fromkeys(facts, edit), {edit: self._joint_collapsed}
        training = self._training_for_editor(fact_set)
        kept = self._kept_edits(decoder, fact_set, training)
        made = fitted_alone(self.editor, decoder, facts, training, kept)
        by_fact = dict(zip(facts, made, strict=True))
        tally = self._tallies.setdefault(fact_set, Tally())
        tally.add(by_fact)
        self._trained[fact_set] = tally.described(self.editor)
        collapsed = {own.edit: _collapsed(own, str(fact)) for fact, own in by_fact.items()}
        return {fact: own.edit for fact, own in by_fact.items()}, collapsed

    def _kept_edits(
        self, decoder: Decoder, fact_set: FactSet, training: Sequence[Fact]
    ) -> KeptEdits:
        if (cache := self.cache) is None:
            return KeptEdits()
        opened = partial(cache.opened, decoder, fact_set, training, self.mode)
        return decoder.kept((cache, fact_set, self.mode), opened)

    def _sharing_unedited(
        self, asked: Sequence[Any], key: Callable[[Any], Any], compute: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """`key` is None for what is asked of an edited model."""
        shared = {} if self.unedited is None else self.unedited
        known = {one: shared[key(one)] for one in asked if key(one) in shared}
        if missing := [one for one in asked if one not in known]:
            known |= zip(missing, compute(missing), strict=True)
        shared |= {key(one): result for one, result in known.items() if key(one) is not None}
        return [known[one] for one in asked]


def _collapsed(fitted: Fitted, name: str) -> bool | None:
    if (ratio := fitted.perplexity_ratio) is None:
        return None
    if ratio > PERPLEXITY_RATIO_LIMIT:
        logger.warning(
            "The edit %s collapsed the model: perplexity on ordinary text rose %.3g-fold. "
            "It is kept, and counted in `collapsed`.",
            name,
            ratio,
        )
    return ratio > PERPLEXITY_RATIO_LIMIT
