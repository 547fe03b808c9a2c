"""Edits facts and answers questions about them, before and after."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from lm_eval_kecal.collapse import PERPLEXITY_RATIO_LIMIT, perplexity_ratios
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact, FactSet, held_apart, load_train_facts
from lm_eval_kecal.scoring import CONFIDENCES, Probe, Score, score

# Of the record in a results file.
FORMAT_VERSION = 1

# One model's scores without an edit, by probe and by whether wrong answers were decoded.
UneditedScores = dict[tuple[Probe, bool], Score]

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
    _train_sets: dict[FactSet, FactSet] = field(default_factory=dict)
    _trained: dict[FactSet, dict[str, Any] | None] = field(default_factory=dict)

    @property
    def edits(self) -> bool:
        return not isinstance(self.editor, NoEditor)

    @property
    def decodes(self) -> bool:
        return self.confidence != "first_token"

    @property
    def confidences(self) -> tuple[str, ...]:
        """The definitions that this run's scores allow."""
        return CONFIDENCES if self.decodes else (self.confidence,)

    def training(self, under_test: FactSet) -> list[Fact]:
        # Apart from the whole file, so that --limit does not change what is shown.
        return held_apart(self._train_set(under_test), under_test)

    def _train_set(self, under_test: FactSet) -> FactSet:
        if under_test not in self._train_sets:
            self._train_sets[under_test] = load_train_facts(self.train_facts, under_test)
        return self._train_sets[under_test]

    def describe(self, under_test: FactSet, with_training: bool = False) -> dict[str, Any]:
        trained = with_training or self.editor.needs_training_facts
        return {
            "format_version": FORMAT_VERSION,
            "version": version("lm-eval-kecal"),
            "editor": self.editor.name,
            "settings": self.editor.settings.model_dump(mode="json"),
            "mode": "single",
            "confidence": self.confidence,
            "bins": self.bins,
            "facts": under_test.describe(),
            "train_facts": self._train_set(under_test).describe() if trained else None,
            "trained": self._trained.get(under_test),
        }

    def answer(self, decoder: Decoder, questions: Sequence[Question]) -> list[Answer]:
        """Each fact's edit is fitted once, however many questions ask about it."""
        asked: dict[FactSet, dict[Fact, list[Question]]] = {}
        for question in questions:
            asked.setdefault(question.fact_set, {}).setdefault(question.fact, []).append(question)
        answers: dict[Question, Answer] = {}
        for fact_set, by_fact in asked.items():
            groups = list(by_fact.values())
            size = self.editor.facts_at_once or len(groups)
            for start in range(0, len(groups), size):
                part = [question for group in groups[start : start + size] for question in group]
                answers |= zip(part, self._answer_part(decoder, fact_set, part), strict=True)
        return [answers[question] for question in questions]

    def _answer_part(
        self, decoder: Decoder, fact_set: FactSet, questions: list[Question]
    ) -> list[Answer]:
        edits: dict[Fact, Edit] = {}
        if facts := list({question.fact: None for question in questions if question.edited}):
            training = self.training(fact_set) if self.editor.needs_training_facts else ()
            edits = dict(zip(facts, self.editor.fit(decoder, facts, training), strict=True))
            self._trained[fact_set] = self.editor.describe_training()
        collapsed = self._collapsed(decoder, edits) if self.editor.changes_weights and edits else {}
        probes = [
            Probe(q.query, q.answer, edits[q.fact] if q.edited else NO_EDIT, q.lead)
            for q in questions
        ]
        scores = self._scores(decoder, probes)
        return [Answer(scores[probe], collapsed.get(probe.edit)) for probe in probes]

    def _scores(self, decoder: Decoder, probes: list[Probe]) -> dict[Probe, Score]:
        shared = {} if self.unedited is None else self.unedited
        scores = {p: shared[p, self.decodes] for p in probes if (p, self.decodes) in shared}
        if missing := [probe for probe in probes if probe not in scores]:
            scores |= zip(missing, score(decoder, missing, self.decodes), strict=True)
        shared |= {(p, self.decodes): s for p, s in scores.items() if p.edit is NO_EDIT}
        return scores

    def _collapsed(self, decoder: Decoder, edits: dict[Fact, Edit]) -> dict[Edit, bool]:
        ratios = perplexity_ratios(decoder, list(edits.values()))
        collapsed = {}
        for (fact, edit), ratio in zip(edits.items(), ratios, strict=True):
            collapsed[edit] = ratio > PERPLEXITY_RATIO_LIMIT
            if collapsed[edit]:
                logger.warning(
                    "The edit %s collapsed the model: perplexity on ordinary text rose %.3g-fold. "
                    "It stays in the metrics and is counted in `collapsed`.",
                    fact,
                    ratio,
                )
        return collapsed
