"""How much work goes into one forward pass. It changes results only through rounding."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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

    @classmethod
    def fitting(cls, model: PreTrainedModel, work: str, facts: int | None) -> "Budget":
        device, config = model.device, model.config
        if device.type != "cuda":
            return cls(CPU_TOKENS[work], facts)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
        vector = config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
        return cls(min(GPU_TOKENS, free // 2 // (vector * VECTORS_PER_TOKEN[work])), facts)

    def allows(self, facts: int, tokens: int) -> bool:
        return facts <= 1 or (tokens <= self.tokens and facts <= (self.facts or facts))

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
