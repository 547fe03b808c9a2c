"""Edits facts and answers questions about them, before and after."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval_kecal.collapse import PERPLEXITY_RATIO_LIMIT, perplexity_ratios
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, FactSet, held_apart, load_train_facts
from lm_eval_kecal.facts.contradictions import contradictions, warn_of_contradictions
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.joint import Joint, joint_edit
from lm_eval_kecal.likelihoods import Continuation, loglikelihoods
from lm_eval_kecal.progress import in_parts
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
    joint: Joint | None = field(default=None, init=False)
    _train_sets: dict[FactSet, FactSet] = field(default_factory=dict)
    _trained: dict[FactSet, dict[str, Any] | None] = field(default_factory=dict)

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
        return held_apart(self._train_set(under_test), under_test)

    def _train_set(self, under_test: FactSet) -> FactSet:
        if under_test not in self._train_sets:
            self._train_sets[under_test] = load_train_facts(self.train_facts, under_test)
        return self._train_sets[under_test]

    def _training_for_editor(self, under_test: FactSet) -> Sequence[Fact]:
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
            edit = joint_edit(self.editor, decoder, joint.facts, training, self.mode)
            self._trained[joint.fact_set] = self.editor.describe_training()
            name = f"of {len(joint.facts)} facts"
            joint.collapsed, joint.edit = self._collapsed(decoder, {edit: name}).get(edit), edit
        return joint.edit

    def store(self, decoder: Decoder, output: Path | None) -> Stored:
        assert self.facts is not None
        facts, training = self.taken_from(self.facts), self._training_for_editor(self.facts)
        return self.editor.store(decoder, facts, training, output)

    def answer(self, decoder: Decoder, questions: Sequence[Question]) -> list[Answer]:
        """Each fact's edit is fitted once, however many questions ask about it."""
        asked: dict[FactSet, dict[Fact, list[Question]]] = {}
        for question in questions:
            asked.setdefault(question.fact_set, {}).setdefault(question.fact, []).append(question)
        answers: dict[Question, Answer] = {}
        for fact_set, by_fact in asked.items():
            groups = list(by_fact.values())
            size = (not self.is_joint and self.editor.facts_at_once) or len(groups)
            for some in in_parts(groups, size, f"Editing with {self.editor.name}"):
                part = [question for group in some for question in group]
                answers |= zip(part, self._answer_part(decoder, fact_set, part), strict=True)
        return [answers[question] for question in questions]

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
            lambda missing: score(decoder, missing, self.decodes),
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
            lambda missing: loglikelihoods(decoder, missing, label),
        )

    def fitted(
        self, decoder: Decoder, fact_set: FactSet, facts: list[Fact]
    ) -> tuple[dict[Fact, Edit], dict[Edit, bool | None]]:
        """Each fact's edit, and whether it collapses the model."""
        if self.is_joint:
            edit = self.joint_edit(decoder)
            return dict.fromkeys(facts, edit), {edit: self._joint_collapsed}
        fitted = self.editor.fit(decoder, facts, self._training_for_editor(fact_set))
        self._trained[fact_set] = self.editor.describe_training()
        names = dict(zip(fitted, map(str, facts), strict=True))
        return dict(zip(facts, fitted, strict=True)), {**self._collapsed(decoder, names)}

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

    def _collapsed(self, decoder: Decoder, names: dict[Edit, str]) -> dict[Edit, bool]:
        if not self.editor.changes_weights:
            return {}
        collapsed = {}
        for edit, ratio in zip(names, perplexity_ratios(decoder, list(names)), strict=True):
            collapsed[edit] = ratio > PERPLEXITY_RATIO_LIMIT
            if collapsed[edit]:
                logger.warning(
                    "The edit %s collapsed the model: perplexity on ordinary text rose %.3g-fold. "
                    "It is kept, and counted in `collapsed`.",
                    names[edit],
                    ratio,
                )
        return collapsed
