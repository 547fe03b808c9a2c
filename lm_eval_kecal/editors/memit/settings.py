"""MEMIT's settings: their defaults for each model, and what an EasyEdit file means in them."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.settings import SearchSettings
from lm_eval_kecal.errors import InputError


class MemitSettings(SearchSettings):
    # How many blocks are edited. `layer` is the last of them.
    spread: int = Field(4, ge=1)
    # How many tokens of ordinary text weigh against one fact.
    weight: float = Field(200, gt=0)
    # How often the search runs again on the edited model, for the facts that do not hold yet.
    corrections: int = Field(1, ge=0, le=100)


# On GPT-2's training facts. The essence is model-written: under another relation, an edit is not
# to give its answer.
TUNED = {
    "clip": 1,
    "stop_loss": 0.15,
    "kl_weight": 0.5,
    "essence": "The name of the neighbour of {} is",
}
# From hparams/MEMIT in zjunlp/EasyEdit.
_GPT = {"lr": 0.5, "clip": 0.75, "steps": 25, "weight": 15_000, "decay": 0.5, "kl_weight": 0.0625}
_LLAMA = _GPT | {"clip": 4, "decay": 1e-3}
_BLOCKS_4_TO_8 = {"layer": 8, "spread": 5}
PUBLISHED: dict[Architecture, dict[str, Any]] = {
    Architecture("gpt2", 48, 1600): _GPT
    | {"layer": 17, "spread": 5, "steps": 20, "weight": 20_000},
    Architecture("gptj", 28, 4096): _GPT | {"layer": 8, "spread": 6},
    Architecture("llama", 32, 4096): _LLAMA | _BLOCKS_4_TO_8,
    Architecture("llama", 28, 3072): _LLAMA | _BLOCKS_4_TO_8,
    Architecture("mistral", 32, 4096): _LLAMA | _BLOCKS_4_TO_8,
    Architecture("qwen2", 28, 3584): _LLAMA | _BLOCKS_4_TO_8,
}
# No file sets these: they are in EasyEdit's compute_z.py and memit_main.py.
IN_EASYEDITS_CODE = {"stop_loss": 0.05, "essence": None, "context_lengths": [(10, 5)]}


def default_settings(architecture: Architecture) -> dict[str, Any]:
    return PUBLISHED.get(architecture, {"layer": architecture.depth // 4 + 1} | TUNED)


def implied_settings(hparams: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    easyedit.check_supported("MEMIT", hparams, architecture, layer_selection="all")
    if not isinstance(layers := hparams.get("layers"), list):
        return {}
    whole = layers and all(type(layer) is int for layer in layers)
    if not whole or layers[0] < 0 or layers != [*range(layers[0], layers[0] + len(layers))]:
        raise InputError("layers must be blocks in a row, such as [4, 5, 6].")
    return {"layer": layers[-1], "spread": len(layers)}


def easyedit_defaults(architecture: Architecture) -> dict[str, Any]:
    """For what an EasyEdit file leaves out, in place of our tuned values."""
    usual = _GPT if architecture.model_type in ("gpt2", "gptj") else _LLAMA
    return IN_EASYEDITS_CODE | PUBLISHED.get(architecture, usual)
