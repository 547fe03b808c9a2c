"""Many facts in one model: the modes `batch` and `sequential`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_kecal.edit import NO_EDIT, Edit, applied, combined
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.progress import progress_bar, without_progress_bars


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
) -> Edit:
    """In `batch` each fact is fitted on the base model, and in `sequential` on the edits so far."""
    editor.prepare(decoder, training)
    if mode == "batch" or not editor.changes_weights:
        return editor.fit_together(decoder, facts, training)
    joint = NO_EDIT
    with progress_bar("Editing in sequence", len(facts)) as bar, without_progress_bars():
        for fact in facts:
            with applied(decoder.model, [joint]):
                edit = editor.fit_together(decoder, [fact], training)
            joint = combined([joint, edit], decoder.device)
            bar.update()
    return joint
