"""Fine-tuning's settings, and the order in which they have it see its examples."""

import random
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import LayerSettings
from lm_eval_kecal.errors import InputError

Item = TypeVar("Item")
Share = Annotated[float, Field(gt=0)] | Literal["auto"]
# What "auto" means, by `weights`. Both are shares of a tensor's root mean square.
RATES, BOUNDS = {"mlp": 0.01, "all": 0.001}, {"mlp": 0.2, "all": 1.0}
# After the default block. The last block's own edits reach further into other text.
LATER_BLOCKS = 2


class FineTuningSettings(LayerSettings):
    weights: Literal["mlp", "all"] = "mlp"
    epochs: int = Field(25, ge=1)
    examples: int = Field(32, ge=1, le=4096)
    lr: Share = "auto"
    bound: Share = "auto"
    stop_loss: float = Field(0.05, ge=0)
    seed: int = Field(0, ge=0, lt=2**63)

    @property
    def rate(self) -> float:
        return RATES[self.weights] if self.lr == "auto" else self.lr

    @property
    def limit(self) -> float:
        return BOUNDS[self.weights] if self.bound == "auto" else self.bound

    def resolved(self, architecture: Architecture) -> "FineTuningSettings":
        """With the numbers that the results are to record."""
        chosen: dict[str, float] = {"lr": self.rate, "bound": self.limit}
        if self.weights == "all":
            if self.layer != "last":
                raise InputError("editor.weights=all trains every layer. Leave editor.layer out.")
        elif "layer" in self.model_fields_set:
            chosen["layer"] = self.layer_in(architecture)
        else:
            chosen["layer"] = max(0, architecture.depth - 1 - LATER_BLOCKS)
        return self.model_copy(update=chosen)

    def schedule(self, examples: Iterable[Item]) -> Iterator[list[list[Item]]]:
        """For each epoch, the examples of each of its steps."""
        order, chance, size = list(examples), random.Random(self.seed), self.examples
        for _ in range(self.epochs):
            chance.shuffle(order)
            yield [order[first : first + size] for first in range(0, len(order), size)]
