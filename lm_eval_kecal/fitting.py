"""A run's edits: taken from the cache, or else fitted, checked for collapse and stored there."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from lm_eval_kecal.collapse import PERPLEXITY_RATIO_LIMIT, perplexity_ratios
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.edit_cache import KeptEdits
from lm_eval_kecal.edit_cache.checkpoints import Checkpoints
from lm_eval_kecal.edit_cache.keys import key_of_facts
from lm_eval_kecal.edit_cache.records import Fitted
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.out_of_memory import in_halves_if_need_be, within_memory
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.joint import joint_edit

# A part is what a killed run loses. These fill ROME's batch a few times over.
CPU_PART, GPU_PART = 48, 192
# Slots and whole weights are trained for one fact after another.
SLOW_PART = 4

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tally:
    """The record of training for many facts, whichever parts, runs or ranks fitted them."""

    facts: int = 0
    edited: int = 0
    # What `describe_training` gave for one of them.
    trained: dict[str, Any] | None = None

    @classmethod
    def of(cls, fitted: Fitted) -> "Tally":
        return cls(1, int(fitted.edit is not NO_EDIT), fitted.trained)

    def __add__(self, other: "Tally") -> "Tally":
        # A record from a call that edited nothing may lack the size of an edit.
        telling = max(other, self, key=lambda own: (own.edited > 0, own.facts > 0))
        return Tally(self.facts + other.facts, self.edited + other.edited, telling.trained)

    def described(self, editor: Editor[Any]) -> dict[str, Any] | None:
        return self.trained and editor.recounted(self.trained, self.facts, self.edited)


def part_size(editor: Editor[Any], decoder: Decoder) -> int | None:
    """How many facts are fitted, stored, scored and dropped before the next. None is all.

    Not by the clock, nor by what the cache holds: a batch decides how its edits round.
    """
    if not editor.changes_weights:
        # Text is small and quick to make, and its retrieval is best done once.
        return editor.facts_at_once
    size = CPU_PART if decoder.device.type == "cpu" else GPU_PART
    size = SLOW_PART if editor.edits_hold in ("slots", "weights") else size
    size = max(size, decoder.batch_size or 0)
    return min(size, editor.facts_at_once or size)


def fitted_alone(
    editor: Editor[Any],
    decoder: Decoder,
    facts: Sequence[Fact],
    training: Sequence[Fact],
    kept: KeptEdits,
) -> list[Fitted]:
    """Each fact's own edit."""
    names = {key_of_facts([fact]): fact for fact in facts}
    found = kept.load(list(names))

    def fit(missing: Sequence[str]) -> list[Fitted]:
        edits = editor.fit(decoder, [names[name] for name in missing], training)
        return _checked(editor, decoder, edits)

    if missing := [name for name in names if name not in found]:
        made = dict(zip(missing, in_halves_if_need_be(decoder, fit, missing), strict=True))
        kept.store(made)
        found |= made
    by_fact = {fact: found[name] for name, fact in names.items()}
    return [by_fact[fact] for fact in facts]


def fitted_jointly(
    editor: Editor[Any],
    decoder: Decoder,
    facts: Sequence[Fact],
    training: Sequence[Fact],
    mode: str,
    kept: KeptEdits,
) -> Fitted:
    name = key_of_facts(facts)
    checkpoints = Checkpoints(kept, name, editor)
    if (fitted := kept.load([name], joint=True).get(name)) is None:
        # Each try starts with `prepare`, which drops what the last one left half done.
        edit = within_memory(
            decoder, partial(joint_edit, editor, decoder, facts, training, mode, checkpoints)
        )
        (fitted,) = _checked(editor, decoder, [edit])
        kept.store({name: fitted})
    # Also those of a run that was killed just here.
    checkpoints.discard()
    return fitted


def collapses(fitted: Fitted, name: str) -> bool | None:
    """Warns if it does. None where no weights were changed."""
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


def _checked(editor: Editor[Any], decoder: Decoder, edits: list[Edit]) -> list[Fitted]:
    trained, distinct = editor.describe_training(), list(dict.fromkeys(edits))
    ratios: dict[Edit, float] = {}
    if editor.changes_weights:
        found = within_memory(decoder, partial(perplexity_ratios, decoder, distinct))
        ratios = dict(zip(distinct, found, strict=True))
    return [Fitted(edit, ratios.get(edit), trained) for edit in edits]
