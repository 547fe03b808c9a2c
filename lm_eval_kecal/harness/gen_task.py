"""The `_gen` tasks: the model answers freely, and decides for itself where to stop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lm_eval.api.metrics import mean

from lm_eval_kecal.facts import Fact
from lm_eval_kecal.harness.task import Doc, FactTask

if TYPE_CHECKING:
    from lm_eval_kecal.experiment import Answer, Experiment
    from lm_eval_kecal.scoring import Score


class GenFactTask(FactTask):
    decoding = "open"

    def record(self, experiment: "Experiment", shots: bool) -> dict[str, Any]:
        return super().record(experiment, shots) | {"generates": True}

    def _doc(self, index: int, fact: Fact) -> Doc:
        doc = super()._doc(index, fact)
        right = {"answers": doc["target"], "pre_answers": fact.ground_truth}
        return doc | {key: [*fact.names_of(one)] if one else [] for key, one in right.items()}

    def _judged(self, doc: Doc, after: "Answer", *before: "Answer") -> dict[str, Any]:
        olds = (_freely(answer, doc["pre_answers"]) for answer in before)
        forced = {
            "token_acc": after.score.token_accuracy,
            "forced_acc": float(after.score.is_greedy),
        }
        return super()._judged(doc, _freely(after, doc["answers"]), *olds) | forced

    def aggregation(self) -> dict[str, Any]:
        return super().aggregation() | {"forced_acc": mean}


def generated_one_of(score: "Score", answers: Sequence[str]) -> bool:
    from lm_eval_kecal.matching import exact_match

    return any(exact_match(score.generated or "", answer) for answer in answers)


def _freely(answer: "Answer", answers: Sequence[str]) -> "Answer":
    """With the open answer as what was said. Its tokens are right or wrong together."""
    score, own = answer.score, answer.score.generated_log_probs
    hits = (generated_one_of(score, answers),) * len(own)
    said = score.generated or ""
    return replace(answer, score=replace(score, said=said, said_log_probs=own, hits=hits))
