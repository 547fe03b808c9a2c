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
from lm_eval_kecal.scoring import Probe, Score, score

# Of the record in a results file.
FORMAT_VERSION = 1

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
    _train_sets: dict[FactSet, FactSet] = field(default_factory=dict)

    @property
    def edits(self) -> bool:
        return not isinstance(self.editor, NoEditor)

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
        }

    def answer(self, decoder: Decoder, questions: Sequence[Question]) -> list[Answer]:
        """Each fact's edit is fitted once, however many questions ask about it."""
        edits: dict[tuple[FactSet, Fact], Edit] = {}
        for fact_set in dict.fromkeys(q.fact_set for q in questions if q.edited):
            facts = list({q.fact: None for q in questions if q.edited and q.fact_set == fact_set})
            training = self.training(fact_set) if self.editor.needs_training_facts else ()
            fitted = self.editor.fit(decoder, facts, training)
            edits |= {(fact_set, fact): edit for fact, edit in zip(facts, fitted, strict=True)}
        collapsed = self._collapsed(decoder, edits) if self.editor.changes_weights and edits else {}
        probes = [
            Probe(q.query, q.answer, edits[q.fact_set, q.fact] if q.edited else NO_EDIT, q.lead)
            for q in questions
        ]
        scores = score(decoder, probes, decode=self.confidence != "first_token")
        return [Answer(s, collapsed.get(p.edit)) for s, p in zip(scores, probes, strict=True)]

    def _collapsed(
        self, decoder: Decoder, edits: dict[tuple[FactSet, Fact], Edit]
    ) -> dict[Edit, bool]:
        ratios = perplexity_ratios(decoder, list(edits.values()))
        collapsed = {}
        for ((_, fact), edit), ratio in zip(edits.items(), ratios, strict=True):
            collapsed[edit] = ratio > PERPLEXITY_RATIO_LIMIT
            if collapsed[edit]:
                logger.warning(
                    "The edit %s collapsed the model: perplexity on ordinary text rose %.3g-fold. "
                    "It stays in the metrics and is counted in `collapsed`.",
                    fact,
                    ratio,
                )
        return collapsed
