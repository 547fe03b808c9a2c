"""SERAC's settings."""

from pydantic import Field

from lm_eval_kecal.editors.base import Settings
from lm_eval_kecal.editors.retrieval import RETRIEVER


class SeracSettings(Settings):
    # A stored editor, in place of training one. It brings its own settings.
    path: str | None = Field(None, min_length=1, coerce_numbers_to_str=True)
    retriever: str = RETRIEVER
    scope_steps: int = Field(200, ge=1)
    blocks: int = Field(4, ge=1)
    rank: int = Field(8, ge=1, le=1024)
    steps: int = Field(120, ge=1)
    examples: int = Field(8, ge=1, le=256)
    lr: float = Field(0.002, gt=0)
    max_facts: int = Field(4000, ge=8)
    seed: int = Field(0, ge=0, lt=2**63)
