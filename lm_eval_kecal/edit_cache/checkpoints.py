"""How far a sequence of edits has come, so that a killed run goes on from there."""

from collections.abc import Mapping
from time import monotonic

from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.edit_cache import KeptEdits
from lm_eval_kecal.edit_cache.records import Fitted

SECONDS = 5
# A large model's state is gigabytes, and writing it is to take no more than this of the time.
SHARE = 0.05


class Checkpoints:
    def __init__(self, kept: KeptEdits, name: str) -> None:
        self._kept, self._name = kept, name
        self._due = monotonic() + SECONDS

    def resume(self, state: Mapping[str, Tensor]) -> tuple[int, Edit]:
        """Fills `state` in place. Gives the number of facts done, and their edit."""
        last = self._kept.load([self._name], joint=True).get(self._name)
        if last is None:
            return 0, NO_EDIT
        for name, tensor in state.items():
            tensor.copy_(last.state[name])
        return last.done, last.edit

    def offer(self, done: int, edit: Edit, state: Mapping[str, Tensor]) -> None:
        if (start := monotonic()) >= self._due:
            self._kept.store({self._name: Fitted(edit, done=done, state=state)})
            self._due = monotonic() + max(SECONDS, (monotonic() - start) / SHARE)

    def discard(self) -> None:
        self._kept.discard(self._name)
