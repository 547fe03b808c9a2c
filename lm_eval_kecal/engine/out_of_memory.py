"""Going on with smaller batches when the GPU runs out of memory."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")
MIN_HEAD_ROWS = 16

logger = logging.getLogger(__name__)


class TooLarge(InputError):
    def __init__(self) -> None:
        super().__init__(
            "The GPU ran out of memory, and the batch cannot get smaller. Free the GPU, use "
            "dtype=bfloat16, or spread the model over several with parallelize=True."
        )


def within_memory(decoder: Decoder, work: Callable[[], Result]) -> Result:
    """`work` must be able to start again at any point."""
    last_try = False
    while True:
        decoder.ceilings.start()
        try:
            return work()
        except torch.OutOfMemoryError as error:
            if last_try:
                raise TooLarge from error
        # With no batch to halve, freed memory and fewer logits at a time may still be enough.
        last_try = not decoder.ceilings.halve()
        decoder.head_rows = max(MIN_HEAD_ROWS, decoder.head_rows // 2)
        # Only here, past `except`, has the traceback let go of the batch's tensors.
        _recover()


def in_halves_if_need_be(
    decoder: Decoder, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
) -> list[Result]:
    """Also for work that asks for no budget, and takes all of its items at once."""
    try:
        return within_memory(decoder, lambda: work(items))
    except TooLarge:
        if len(items) == 1:
            raise
    _recover()
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [result for half in halves for result in in_halves_if_need_be(decoder, work, half)]


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _recover() -> None:
    logger.warning("The GPU ran out of memory. Going on with smaller batches.")
    free_memory()
