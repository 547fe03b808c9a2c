"""MEND's settings."""

from typing import Annotated, Any, Literal

from pydantic import Field

from lm_eval_kecal.editors.base import Settings

Rate = Annotated[float, Field(gt=0)] | Literal["auto"]


class MendSettings(Settings):
    # A stored editor, in place of training one. It brings its own settings.
    path: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    blocks: int = Field(3, ge=1)
    rank: int = Field(256, ge=1, le=16_384)
    steps: int = Field(600, ge=1)
    examples: int = Field(10, ge=1, le=256)
    edit_weight: float = Field(0.1, gt=0)
    locality_weight: float = Field(1, ge=0)
    lr: Rate = "auto"
    rate: Rate = "auto"
    rate_lr: Rate = "auto"
    validate_every: int = Field(100, ge=1)
    patience: int = Field(300, ge=1)
    max_facts: int = Field(4000, ge=8)
    seed: int = Field(0, ge=0, lt=2**63)

    def of_training(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"path"})
