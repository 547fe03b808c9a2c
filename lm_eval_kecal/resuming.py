"""Long loops over facts, which a killed run takes up where they were."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.progress import progress_bar, without_progress_bars
from lm_eval_kecal.temporary import holding

if TYPE_CHECKING:
    from lm_eval_kecal.edit_cache.checkpoints import Checkpoint

Item = TypeVar("Item")
# ROME's batch runs empty at the end of each part, so a part fills it ten times or so.
CPU_PART, GPU_PART = 256, 2048

_checkpoints: "ContextVar[Iterator[Checkpoint]]" = ContextVar("checkpoints")


def joint_part(device: torch.device) -> int:
    """Not by the clock, nor by what the cache holds: a batch decides how its edits round."""
    return CPU_PART if device.type == "cpu" else GPU_PART


def keeping(checkpoints: "Iterable[Checkpoint] | None") -> AbstractContextManager[None]:
    """Within this, each call of `part_by_part` takes the next of them."""
    return holding(_checkpoints, iter(checkpoints or ()))


def part_by_part(
    label: str,
    facts: Sequence[Item],
    size: int,
    step: Callable[[Edit, Sequence[Item]], Edit],
    state: Callable[[], Mapping[str, Tensor]] = dict,
    keep_last: bool = False,
) -> Edit:
    """`step` takes the edit so far and a part, and gives the edit after it.

    `state` gives the tensors that the steps change, which resuming fills in place.
    Without `keep_last`, the last step always runs, as an editor's record of training needs.
    """
    checkpoint = next(_checkpoints.get(iter(())), None)
    done, edit = checkpoint.resume(state()) if checkpoint else (0, NO_EDIT)
    with ExitStack() as stack:
        # A resumed run skips steps, so the loops within them could not be told apart.
        stack.enter_context(keeping(None))
        bar = None
        if size < len(facts):
            bar = stack.enter_context(progress_bar(label, len(facts), done=done))
            stack.enter_context(without_progress_bars())
        while part := facts[done : done + size]:
            edit = step(edit, part)
            done += len(part)
            if bar is not None:
                bar.update(len(part))
            if checkpoint and (keep_last or done < len(facts)):
                checkpoint.offer(done, edit, state())
    return edit
