"""IKE (Zheng et al. 2023): the fact goes into the prompt, behind demonstrations of its use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.editors.retrieval import RETRIEVER, by_nearness
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, Statement

# On training facts, with benchmarks/tune.py: GPT-2 copies less well behind more demonstrations.
TUNED = {Architecture("gpt2", 12, 768): {"demonstrations": 4}}


class IkeSettings(Settings):
    demonstrations: int = Field(16, ge=0, le=1000)
    # The paper's mix.
    copy_weight: float = Field(4, ge=0)
    update_weight: float = Field(12, ge=0)
    retain_weight: float = Field(16, ge=0)
    retriever: str = RETRIEVER


class Ike(Editor[IkeSettings]):
    name = "ike"
    settings_type = IkeSettings
    needs_gradients = False
    edits_hold = "prefix"
    easyedit_names: ClassVar[Mapping[str, str]] = {
        "k": "demonstrations",
        "sentence_model_name": "retriever",
    }

    def __init__(self, settings: IkeSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        weights = {
            "copy": settings.copy_weight,
            "update": settings.update_weight,
            "retain": settings.retain_weight,
        }
        if not any(weights.values()):
            raise InputError("One of copy_weight, update_weight and retain_weight must be above 0.")
        self._kinds = _interleaved(weights, settings.demonstrations)
        self.needs_training_facts = bool(self._kinds)

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return TUNED.get(architecture, {})

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        if not self._kinds:
            return [Edit(prefix=_prefix(fact)) for fact in facts]
        if not training:
            raise InputError("IKE needs training facts to show, or editor.demonstrations=0.")
        shown = [_demonstrations(training, index) for index in range(len(training))]
        rankings = by_nearness(
            [_claim(fact) for fact in facts],
            [_claim(fact) for fact in training],
            self.settings.retriever,
            decoder.device,
        )
        edits = []
        for fact, ranking in zip(facts, rankings, strict=True):
            nearest_first = [shown[i][kind] for i, kind in zip(ranking, self._kinds, strict=False)]
            edits.append(Edit(demonstrations=tuple(reversed(nearest_first)), prefix=_prefix(fact)))
        return edits

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        """Every fact is stated, behind the last one's demonstrations."""
        (last,) = self.fit(decoder, facts[-1:], training)
        return replace(last, prefix=_prefix(*facts))


def _interleaved(weights: Mapping[str, float], count: int) -> list[str]:
    """`count` kinds, in the weights' proportion over every stretch from the start."""
    turns = [((n + 0.5) / w, kind) for kind, w in weights.items() if w for n in range(count)]
    return [kind for _, kind in sorted(turns)[:count]]


def _demonstrations(training: Sequence[Fact], index: int) -> dict[str, str]:
    """A training fact's demonstration of each kind. It is copied where it has nothing else."""
    fact = training[index]
    copy = Statement(fact.prompt, fact.target_new)
    reworded = (Statement(p, fact.target_new) for p in (*fact.paraphrases, *fact.alias_prompts))
    neighbour = training[index - 1]
    unrelated = list(fact.unrelated)
    if neighbour.ground_truth and neighbour.subject != fact.subject:
        unrelated.append(Statement(neighbour.prompt, neighbour.ground_truth))

    def shown(statements: Iterable[Statement]) -> str:
        prompt, answer = next(iter(statements), copy)
        return f"{_prefix(fact)}{prompt} {answer}\n\n"

    return {"copy": shown([copy]), "update": shown(reworded), "retain": shown(unrelated)}


def _claim(fact: Fact) -> str:
    return f"{fact.prompt} {fact.target_new}"


def _prefix(*facts: Fact) -> str:
    return "".join(f"New Fact: {_claim(fact)}\n" for fact in facts) + "Prompt: "
