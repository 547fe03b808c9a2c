"""SERAC's settings."""

from typing import Annotated, Literal

from pydantic import Field

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Settings
from lm_eval_kecal.editors.retrieval import RETRIEVER
from lm_eval_kecal.errors import InputError


class SeracSettings(Settings):
    # A stored editor, in place of training one. It brings its own settings.
    path: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    retriever: str = RETRIEVER
    scope_steps: int = Field(200, ge=1)
    blocks: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    rank: int = Field(8, ge=1, le=1024)
    steps: int = Field(120, ge=1)
    examples: int = Field(8, ge=1, le=256)
    lr: float = Field(0.002, gt=0)
    max_facts: int = Field(4000, ge=8)
    seed: int = Field(0, ge=0, lt=2**63)

    def blocks_in(self, architecture: Architecture) -> int:
        if self.blocks == "auto":
            return max(1, architecture.depth // 3)
        if self.blocks > architecture.depth:
            raise InputError(
                f"editor.blocks={self.blocks} is more than the model's {architecture.depth} "
                "blocks. Lower it."
            )
        return self.blocks
