"""ROME's settings, and their defaults for each model."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Settings
from lm_eval_kecal.errors import InputError

Count = Annotated[int, Field(ge=1, le=1000)]


class SearchSettings(Settings):
    """Of the search for a value, which MEMIT shares."""

    layer: int = Field(ge=0)
    # As EasyEdit counts them: the loss is taken this often, and Adam moves between two.
    steps: int = Field(40, ge=2)
    lr: Annotated[float, Field(gt=0)] | Literal["auto"] = "auto"
    clip: float = Field(4, gt=0)
    kl_weight: float = Field(0.0625, ge=0)
    # The text after which the KL term is taken. None is the subject alone.
    essence: str | None = None
    decay: float = Field(0.5, ge=0)
    stop_loss: float = Field(0.05, ge=0)
    # Model-written. None has the model generate them, by `context_lengths` and `seed`.
    context_templates: tuple[str, ...] | None = (
        "{}",
        "It was a long day. {}",
        "Therefore, we can say this. {}",
    )
    context_lengths: tuple[tuple[Count, Count], ...] = ((5, 10), (10, 10))
    seed: int = Field(0, ge=0, lt=2**63)

    @model_validator(mode="before")
    @classmethod
    def _generate_contexts_if_asked_how(cls, given: dict[str, Any]) -> dict[str, Any]:
        asked = given.keys() & {"seed", "context_lengths"}
        return {"context_templates": None} | given if asked else given

    @field_validator("context_templates")
    @classmethod
    def _lead_into_the_prompt(cls, templates: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if templates is not None and (
            templates[:1] != ("{}",) or not all(text.endswith("{}") for text in templates)
        ):
            raise ValueError('each must end in {}, and the first must be "{}" alone')
        return templates

    @field_validator("essence")
    @classmethod
    def _name_the_subject(cls, text: str | None) -> str | None:
        if text is not None and text.count("{}") != 1:
            raise ValueError("it must hold {} once, for the subject")
        return text

    def check_layer(self, architecture: Architecture) -> None:
        if self.layer >= architecture.depth - 1:
            raise InputError(
                f"editor.layer={self.layer} leaves no block to carry the edit from the subject "
                f"to the answer. This model has {architecture.depth}, counted from 0: choose a "
                f"layer below {architecture.depth - 1}."
            )


class RomeSettings(SearchSettings):
    variant: Literal["guarded", "r-rome", "easyedit"] = "guarded"
    # "text" weighs every edit's key by the statistics of ordinary text, as the paper does.
    covariance: Literal["text"] | None = None


# Models go by their shape, which also holds for a local folder and for a fine-tuned copy.
# Tuned on training facts with benchmarks/tune.py.
TUNED: dict[Architecture, dict[str, Any]] = {
    Architecture("gpt2", 12, 768): {"layer": 3},
    Architecture("llama", 30, 576): {"layer": 6, "clip": 8},  # SmolLM2-135M
}

# From hparams/ROME in zjunlp/EasyEdit.
_GPT = {"steps": 20, "lr": 0.5, "decay": 0.5, "context_templates": None}
_LLAMA = _GPT | {"layer": 5, "steps": 25, "decay": 1e-3}
PUBLISHED: dict[Architecture, dict[str, Any]] = {
    Architecture("gpt2", 48, 1600): _GPT | {"layer": 17},  # GPT-2 XL
    Architecture("gptj", 28, 4096): _GPT | {"layer": 5},  # GPT-J-6B
    Architecture("llama", 32, 4096): _LLAMA,  # Llama-2-7B, Llama-3-8B
    Architecture("llama", 28, 3072): _LLAMA,  # Llama-3.2-3B
    Architecture("mistral", 32, 4096): _LLAMA,  # Mistral-7B
    Architecture("qwen2", 28, 3584): _LLAMA,  # Qwen2-7B, Qwen2.5-7B
}


def default_settings(architecture: Architecture) -> dict[str, Any]:
    # An early-middle block. The width enters through lr="auto".
    by_rule = {"layer": architecture.depth // 5, "clip": 8}
    return (TUNED | PUBLISHED).get(architecture, by_rule)
