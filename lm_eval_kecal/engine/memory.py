"""Attention keys and values of tokens that were already computed."""

from collections.abc import Iterable

import torch
from torch import Tensor

BLANK = 0  # The slot that always holds zeros.


class Memory:
    """One slot a token, so sequences share a prefix by naming the same slots."""

    def __init__(self, first_layer: int = 0) -> None:
        self.first_layer = first_layer
        self._size = BLANK + 1
        self._free: list[int] = []
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    def reserve(self, count: int) -> list[int]:
        slots = [self._free.pop() for _ in range(min(count, len(self._free)))]
        end = self._size + count - len(slots)
        slots.extend(range(self._size, end))
        self._size = end
        return slots

    def release(self, slots: Iterable[int]) -> None:
        self._free.extend(slots)

    def write(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        if layer < self.first_layer:
            return
        stored_keys, stored_values = self._layers.get(layer, (keys[:0], values[:0]))
        self._layers[layer] = (
            self._with_room(stored_keys).index_copy_(0, slots, keys),
            self._with_room(stored_values).index_copy_(0, slots, values),
        )

    def read(self, layer: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer]
        return keys.index_select(0, slots), values.index_select(0, slots)

    def _with_room(self, stored: Tensor) -> Tensor:
        if len(stored) >= self._size:
            return stored
        # With slack, so that decoding does not copy everything at each token.
        room = stored.new_zeros(self._size * 5 // 4 - len(stored), *stored.shape[1:])
        return torch.cat([stored, room])
