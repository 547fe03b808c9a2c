"""How much work goes into one forward pass. It changes results only through rounding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import torch
from transformers import PreTrainedModel

Item = TypeVar("Item")

# Past these, matrix products get no faster and memory still grows.
CPU_TOKENS = {"score": 1536, "fit": 512}
GPU_TOKENS = 16_384
# Roughly how many hidden vectors a token keeps in each layer.
VECTORS_PER_TOKEN = {"score": 6, "fit": 48}


@dataclass(frozen=True)
class Budget:
    tokens: int
    facts: int | None = None
    # Told the tokens of each batch of several facts that is allowed.
    watcher: Callable[[int], None] | None = field(default=None, compare=False)

    @classmethod
    def fitting(cls, model: PreTrainedModel, work: str, facts: int | None) -> "Budget":
        device, config = model.device, model.config
        if device.type != "cuda":
            return cls(CPU_TOKENS[work], facts)
        # A model may be split over several, and the fullest sets the limit.
        gpus = {weight.device for weight in model.parameters() if weight.device.type == "cuda"}
        free = min(map(_free_bytes, gpus))
        vector = config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        return cls(min(GPU_TOKENS, free // 2 // (vector * VECTORS_PER_TOKEN[work])), facts)

    def allows(self, facts: int, tokens: int) -> bool:
        if facts <= 1:
            return True
        allowed = tokens <= self.tokens and facts <= (self.facts or facts)
        if allowed and self.watcher:
            self.watcher(tokens)
        return allowed

    def batches(self, items: Iterable[Item], size: Callable[[Item], int]) -> Iterator[list[Item]]:
        batch: list[Item] = []
        tokens = 0
        for item in items:
            if not self.allows(len(batch) + 1, tokens + size(item)):
                yield batch
                batch, tokens = [], 0
            batch.append(item)
            tokens += size(item)
        if batch:
            yield batch


def _free_bytes(gpu: torch.device) -> int:
    cached = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return torch.cuda.mem_get_info(gpu)[0] + cached


class Ceilings:
    """What running out of memory has taught: the most tokens of a batch, by kind of work."""

    def __init__(self) -> None:
        self._tokens: dict[str, int] = {}
        self._largest: dict[str, int] = {}

    def over(self, budget: Budget, work: str) -> Budget:
        tokens = min(budget.tokens, self._tokens.get(work, budget.tokens))
        return replace(budget, tokens=tokens, watcher=partial(self._saw, work))

    def start(self) -> None:
        self._largest = {}

    def halve(self) -> bool:
        """The largest batches since `start`. False if each held a single fact."""
        self._tokens |= {work: tokens // 2 for work, tokens in self._largest.items()}
        return bool(self._largest)

    def _saw(self, work: str, tokens: int) -> None:
        if tokens > self._largest.get(work, 0):
            self._largest[work] = tokens
