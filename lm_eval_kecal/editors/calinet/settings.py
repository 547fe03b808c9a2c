"""CaliNet's settings."""

from typing import Annotated, Literal

from pydantic import Field

from lm_eval_kecal.editors.base import LayerSettings

MIN_SLOTS, MIN_STEPS, MIN_SILENCE_TOKENS = 16, 150, 4000


class CaliNetSettings(LayerSettings):
    # Stored slots, in place of training some. They bring their own settings.
    path: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    train_on: Literal["all", "wrong"] = "all"
    slots: Annotated[int, Field(ge=1, le=16_384)] | Literal["auto"] = "auto"
    steps: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    examples: int = Field(128, ge=1, le=4096)
    lr: float = Field(0.003, gt=0)
    silence: float = Field(50, ge=0)
    locality: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    silence_tokens: Annotated[int, Field(ge=1, le=1_000_000)] | Literal["auto"] = "auto"
    seed: int = Field(0, ge=0, lt=2**63)

    def slots_for(self, facts: int) -> int:
        """On T5-base, the paper's sizes: 0.1M parameters for 100 facts, and 0.5M for 1,000."""
        if self.slots == "auto":
            return max(MIN_SLOTS, round(64 * (facts / 100) ** 0.7))
        return self.slots

    def silence_tokens_for(self, facts: int) -> int:
        if self.silence_tokens == "auto":
            return max(MIN_SILENCE_TOKENS, round(400 * facts**0.5))
        return self.silence_tokens

    def locality_for(self, facts: int) -> float:
        """Many facts already make the slots tell subjects apart."""
        return max(1, 10 / facts**0.5) if self.locality == "auto" else self.locality

    def steps_for(self, facts: int) -> int:
        return max(MIN_STEPS, round(100 * facts**0.5)) if self.steps == "auto" else self.steps
