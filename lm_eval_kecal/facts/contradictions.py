"""Facts that one model cannot hold at the same time."""

import logging
from collections.abc import Iterable

from lm_eval_kecal.facts.fact import Fact

NAMED = 3

logger = logging.getLogger(__name__)


def contradictions(facts: Iterable[Fact]) -> dict[str, list[str]]:
    """The prompts that have several new answers, with those answers."""
    answers: dict[str, dict[str, None]] = {}
    for fact in facts:
        answers.setdefault(fact.prompt, {})[fact.target_new] = None
    return {prompt: list(own) for prompt, own in answers.items() if len(own) > 1}


def warn_of_contradictions(facts: Iterable[Fact]) -> None:
    if found := contradictions(facts):
        named = (
            f"{prompt!r} -> {' or '.join(map(repr, answers)):.200}"
            for prompt, answers in list(found.items())[:NAMED]
        )
        logger.warning(
            "Prompts with different new answers: %d, such as %s. In batch and sequential mode one "
            "model holds them all, so at most one answer of each can be right.",
            len(found),
            "; ".join(named),
        )
