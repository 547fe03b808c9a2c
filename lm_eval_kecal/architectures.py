"""Where each kind of model keeps its blocks, MLPs and head. No other module knows."""

from dataclasses import dataclass
from functools import cached_property

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lm_eval_kecal.errors import InputError, unknown


@dataclass(frozen=True)
class Layout:
    blocks: str
    # The MLP's output matrix within a block. A mixture of experts has no single one.
    mlp_output: str | None
    mlp_inputs: tuple[str, ...] = ()


_LLAMA = Layout("model.layers", "mlp.down_proj", ("mlp.gate_proj", "mlp.up_proj"))
_EXPERTS = Layout("model.layers", None)

# By `config.model_type`.
LAYOUTS = {
    "gemma": _LLAMA,
    "gpt2": Layout("transformer.h", "mlp.c_proj", ("mlp.c_fc",)),
    "gpt_neox": Layout("gpt_neox.layers", "mlp.dense_4h_to_h", ("mlp.dense_h_to_4h",)),
    "gptj": Layout("transformer.h", "mlp.fc_out", ("mlp.fc_in",)),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _EXPERTS,
    "opt": Layout("model.decoder.layers", "fc2", ("fc1",)),
    "phi": Layout("model.layers", "mlp.fc2", ("mlp.fc1",)),
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _EXPERTS,
}


@dataclass(frozen=True)
class Architecture:
    """What a model's config tells, so that settings are checked before any weights load."""

    model_type: str
    depth: int
    width: int

    @classmethod
    def of(cls, config: PreTrainedConfig) -> "Architecture":
        if config.model_type not in LAYOUTS:
            raise unknown("architecture", config.model_type, LAYOUTS)
        return cls(config.model_type, config.num_hidden_layers, config.hidden_size)

    def mlp_output(self, layer: int | str) -> str:
        """The name of the matrix that writes the MLP's result."""
        layout = LAYOUTS[self.model_type]
        if layout.mlp_output is None:
            raise InputError(
                f"{self.model_type} is a mixture-of-experts model, whose weights cannot be "
                "edited. Use editor=ike or a dense model."
            )
        return f"{layout.blocks}.{layer}.{layout.mlp_output}"

    def mlp_matrices(self, layer: int) -> list[str]:
        layout = LAYOUTS[self.model_type]
        inputs = (f"{layout.blocks}.{layer}.{name}" for name in layout.mlp_inputs)
        return [*inputs, self.mlp_output(layer)]


class Parts:
    """The modules of a loaded model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.architecture = Architecture.of(model.config)
        self.body: nn.Module = model.base_model
        self.head: nn.Module = model.get_output_embeddings()

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.get_submodule(LAYOUTS[self.architecture.model_type].blocks))

    def closing_norm(self, layer: int) -> nn.Module | None:
        """The norm between a block's last residual sum and its output, as in OPT-350M."""
        if getattr(self.model.config, "do_layer_norm_before", True):
            return None
        return self.blocks[layer].get_submodule("final_layer_norm")
