"""Many facts in one model: the modes `batch` and `sequential`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval_kecal.edit import NO_EDIT, Edit, applied, combined
from lm_eval_kecal.edit_cache.checkpoints import Checkpoints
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
    checkpoints: Checkpoints | None = None,
) -> Edit:
    """In `batch` each fact is fitted on the base model, and in `sequential` on the edits so far."""
    editor.prepare(decoder, training)
    if mode == "batch" or not editor.changes_weights:
        return editor.fit_together(decoder, facts, training)
    # Not an inherited one, since a subclass may keep more between its facts.
    state = editor.sequence_state() if "sequence_state" in vars(type(editor)) else None
    done, joint = checkpoints.resume(state) if checkpoints and state is not None else (0, NO_EDIT)
    with progress_bar("Editing in sequence", len(facts), done=done) as bar, without_progress_bars():
        for count, fact in enumerate(facts[done:], done + 1):
            with applied(decoder.model, [joint]):
                edit = editor.fit_together(decoder, [fact], training)
            joint = combined([joint, edit], decoder.device)
            bar.update()
            if checkpoints and state is not None and count < len(facts):
                checkpoints.offer(count, joint, editor.sequence_state() or {})
    return joint
