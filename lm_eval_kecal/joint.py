"""Many facts in one model: the modes `batch` and `sequential`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_kecal.edit import Edit, applied, combined
from lm_eval_kecal.edit_cache.checkpoints import Checkpoints
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.resuming import keeping, part_by_part


@dataclass
class Joint:
    """The facts that a run edits together and, once it is fitted, their edit."""

    fact_set: FactSet
    facts: Sequence[Fact]
    edit: Edit | None = None
    # None where no weights are changed.
    collapsed: bool | None = None


def joint_edit(
    editor: Editor[Any],
    decoder: Decoder,
    facts: Sequence[Fact],
    training: Sequence[Fact],
    mode: str,
    checkpoints: Checkpoints | None = None,
) -> Edit:
    """In `batch` each fact is fitted on the base model, and in `sequential` on the edits so far."""
    editor.prepare(decoder, training)
    if mode == "batch" or not editor.changes_weights:
        # A plugin's own method may count on every part passing through `fit`, or regroup them.
        ours = type(editor).fit_together.__module__.partition(".")[0] == __package__
        with keeping(checkpoints if ours else None):
            return editor.fit_together(decoder, facts, training)

    def add_fact(joint: Edit, one: Sequence[Fact]) -> Edit:
        with applied(decoder.model, [joint]):
            edit = editor.fit_together(decoder, list(one), training)
        return combined([joint, edit], decoder.device)

    # Not an inherited one, since a subclass may keep more between its facts.
    resumes = "sequence_state" in vars(type(editor)) and editor.sequence_state() is not None
    with keeping(checkpoints if resumes else None):
        return part_by_part(
            "Editing in sequence", facts, 1, add_fact, lambda: editor.sequence_state() or {}
        )
