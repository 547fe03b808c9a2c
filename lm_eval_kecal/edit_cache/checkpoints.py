"""How far a joint edit has come, so that a killed run goes on from there."""

from collections.abc import Iterator, Mapping
from itertools import count
from time import monotonic
from typing import Any

from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.edit_cache import KeptEdits
from lm_eval_kecal.edit_cache.records import Fitted
from lm_eval_kecal.editors.base import Editor

SECONDS = 5
# A large model's state is gigabytes, and writing it is to take no more than this of the time.
SHARE = 0.05


class Checkpoint:
    """Of one loop over the facts. Each one written replaces the last."""

    def __init__(self, kept: KeptEdits, name: str, editor: Editor[Any]) -> None:
        self._kept, self._name, self._editor = kept, name, editor
        self._due = monotonic() + SECONDS

    def resume(self, state: Mapping[str, Tensor]) -> tuple[int, Edit]:
        """Fills `state` in place. Gives the number of facts done, and their edit."""
        if (last := self._kept.load_unfinished(self._name)) is None:
            return 0, NO_EDIT
        for name, tensor in state.items():
            tensor.copy_(last.state[name])
        return last.done, last.edit

    def offer(self, done: int, edit: Edit, state: Mapping[str, Tensor]) -> None:
        if (start := monotonic()) >= self._due:
            # It ties the checkpoint to the trained editor that made it.
            trained = self._editor.describe_training()
            self._kept.store({self._name: Fitted(edit, trained=trained, done=done, state=state)})
            self._due = monotonic() + max(SECONDS, (monotonic() - start) / SHARE)


class Checkpoints:
    """Of the joint edit called `name`: one for each of its loops, in their order."""

    def __init__(self, kept: KeptEdits, name: str, editor: Editor[Any]) -> None:
        self._kept, self._prefix, self._editor = kept, f"{name} so far ", editor

    def __iter__(self) -> Iterator[Checkpoint]:
        return (Checkpoint(self._kept, f"{self._prefix}{loop}", self._editor) for loop in count())

    def discard(self) -> None:
        self._kept.discard(self._prefix)
