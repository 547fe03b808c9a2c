"""Holds what is about to be written to the edit that was fitted, on the facts' own prompts."""

from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_kecal.edit import Edit, applied
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.scoring import Probe, Score, score

# Of an answer's mean log-probability. Half precision has noise of this size with any weights.
TOLERANCE, HALF_TOLERANCE = 0.01, 0.5


class DisagreementError(ArithmeticError):
    """The export would not be the model that was fitted."""

    def __init__(self, cause: str, precision: str) -> None:
        fix = "Try other editor settings" if _is_full(precision) else "Give dtype=float32"
        super().__init__(f"In {precision}, {cause}, so nothing was written. {fix}.")


@dataclass(frozen=True)
class Agreement:
    # For each fact, whether the export's greedy answer is the new one.
    holds: list[bool]
    # The largest difference in a new answer's mean log-probability.
    gap: float


def verified(decoder: Decoder, facts: Sequence[Fact], fitted: Edit, exported: Edit) -> Agreement:
    probes = [Probe(fact.prompt, f" {fact.target_new}") for fact in facts]

    def scores(edit: Edit) -> list[Score]:
        with applied(decoder.model, [edit]):
            return score(decoder, probes, decode=False, label="Checking the export")

    pairs = list(zip(scores(fitted), scores(exported), strict=True))
    lost = [f for f, (a, b) in zip(facts, pairs, strict=True) if a.is_greedy and not b.is_greedy]
    if lost:
        cause = f"the export loses {len(lost)} of the edits, such as {lost[0]}"
        raise DisagreementError(cause, decoder.precision)
    gap = max(abs(a.loglikelihood - b.loglikelihood) / len(a.hits) for a, b in pairs)
    if gap > (TOLERANCE if _is_full(decoder.precision) else HALF_TOLERANCE):
        cause = f"the export moves a new answer's mean log-probability by {gap:.2g}"
        raise DisagreementError(cause, decoder.precision)
    return Agreement([b.is_greedy for _, b in pairs], gap)


def _is_full(precision: str) -> bool:
    return "float16" not in precision
