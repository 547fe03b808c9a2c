"""Scores questions under edits that are fitted, and the unedited model's only once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.out_of_memory import within_memory
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.likelihoods import Continuation, loglikelihoods
from lm_eval_kecal.scoring import Decoding, Probe, Score, score

# One model's scores without an edit, by all that decides them.
UneditedScores = dict[Any, Any]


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


@dataclass(frozen=True)
class Answerer:
    decoder: Decoder
    # None shares no scores.
    unedited: UneditedScores | None

    def answers(
        self,
        questions: Sequence[Question],
        edits: Mapping[Fact, Edit],
        collapsed: Mapping[Edit, bool | None],
        decode: bool,
    ) -> list[Answer]:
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
            lambda probe: (probe, decode) if probe.edit is NO_EDIT else None,
            lambda missing: score(self.decoder, missing, decode),
        )
        return [Answer(s, collapsed.get(p.edit)) for s, p in zip(scores, probes, strict=True)]

    def likelihoods(
        self, continuations: Sequence[Continuation], edited: bool
    ) -> list[tuple[float, bool]]:
        label = "Scoring the edited model" if edited else "Scoring the unedited model"
        return self._sharing_unedited(
            continuations,
            lambda continuation: None if edited else continuation,
            lambda missing: loglikelihoods(self.decoder, missing, label),
        )

    def _sharing_unedited(
        self, asked: Sequence[Any], key: Callable[[Any], Any], compute: Callable[[Any], list[Any]]
    ) -> list[Any]:
        """`key` is None for what is asked of an edited model."""
        shared = {} if self.unedited is None else self.unedited
        known = {one: shared[key(one)] for one in asked if key(one) in shared}
        if missing := [one for one in asked if one not in known]:
            computed = within_memory(self.decoder, lambda: compute(missing))
            known |= zip(missing, computed, strict=True)
        shared |= {key(one): result for one, result in known.items() if key(one) is not None}
        return [known[one] for one in asked]
