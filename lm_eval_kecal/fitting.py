"""A run's edits: taken from the cache, or else fitted, checked for collapse and stored there."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from lm_eval_kecal.collapse import perplexity_ratios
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


class Tally:
    """The record of training for all parts together, whichever runs fitted them."""

    def __init__(self) -> None:
        self._facts: set[Fact] = set()
        self._edited: set[Fact] = set()
        self._trained: dict[str, Any] | None = None

    def add(self, fitted: Mapping[Fact, Fitted]) -> None:
        for fact, own in fitted.items():
            self._facts.add(fact)
            if own.edit is not NO_EDIT:
                self._edited.add(fact)
            if fact in self._edited or not self._edited:
                self._trained = own.trained

    def described(self, editor: Editor[Any]) -> dict[str, Any] | None:
        counts = len(self._facts), len(self._edited)
        return self._trained and editor.recounted(self._trained, *counts)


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
    if found := kept.load([name], joint=True):
        return found[name]
    checkpoints = Checkpoints(kept, f"{name} so far")
    # Each try starts with `prepare`, which drops what the last one left half done.
    edit = within_memory(
        decoder, partial(joint_edit, editor, decoder, facts, training, mode, checkpoints)
    )
    (fitted,) = _checked(editor, decoder, [edit])
    kept.store({name: fitted})
    checkpoints.discard()
    return fitted


def _checked(editor: Editor[Any], decoder: Decoder, edits: list[Edit]) -> list[Fitted]:
    trained, distinct = editor.describe_training(), list(dict.fromkeys(edits))
    ratios: dict[Edit, float] = {}
    if editor.changes_weights:
        found = within_memory(decoder, partial(perplexity_ratios, decoder, distinct))
        ratios = dict(zip(distinct, found, strict=True))
    return [Fitted(edit, ratios.get(edit), trained) for edit in edits]
