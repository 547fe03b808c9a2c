"""Where each kind of model keeps its blocks, MLPs and head. No other module knows."""

from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lm_eval_kecal.errors import InputError, unknown


@dataclass(frozen=True)
class Layout:
    blocks: str
    # What lies between the last block and the head, where the model has it.
    closing: tuple[str, ...]
    # The MLP's output matrix within a block. A mixture of experts has no single one.
    mlp_output: str | None
    mlp_inputs: tuple[str, ...] = ()
    # The part of a block that returns the block's residual stream and nothing else.
    block_end: str = ""


_LLAMA = Layout("model.layers", ("model.norm",), "mlp.down_proj", ("mlp.gate_proj", "mlp.up_proj"))
_EXPERTS = Layout("model.layers", ("model.norm",), None)
_T5_MLP = "layer.2.DenseReluDense"

# By `config.model_type`.
LAYOUTS = {
    "gemma": _LLAMA,
    "gpt2": Layout("transformer.h", ("transformer.ln_f",), "mlp.c_proj", ("mlp.c_fc",)),
    "gpt_neox": Layout(
        "gpt_neox.layers",
        ("gpt_neox.final_layer_norm",),
        "mlp.dense_4h_to_h",
        ("mlp.dense_h_to_4h",),
    ),
    "gptj": Layout("transformer.h", ("transformer.ln_f",), "mlp.fc_out", ("mlp.fc_in",)),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "mixtral": _EXPERTS,
    "opt": Layout(
        "model.decoder.layers",
        ("model.decoder.final_layer_norm", "model.decoder.project_out"),
        "fc2",
        ("fc1",),
    ),
    "phi": Layout("model.layers", ("model.final_layernorm",), "mlp.fc2", ("mlp.fc1",)),
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_moe": _EXPERTS,
    # The decoder's. Its MLP has the one input matrix or the other, by `feed_forward_proj`.
    "t5": Layout(
        "decoder.block",
        ("decoder.final_layer_norm",),
        f"{_T5_MLP}.wo",
        (f"{_T5_MLP}.wi", f"{_T5_MLP}.wi_0"),
        "layer.2",
    ),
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
        depth = config.num_decoder_layers if config.is_encoder_decoder else config.num_hidden_layers
        return cls(config.model_type, depth, config.hidden_size)

    @property
    def fills_blanks(self) -> bool:
        """It answers by filling a blank in a text, where a causal model continues the text."""
        return self.model_type == "t5"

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
        self._layout = LAYOUTS[self.architecture.model_type]
        self.body: nn.Module = model.base_model
        self.head: nn.Module = model.get_output_embeddings()

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return list(self.model.get_submodule(self._layout.blocks))

    @cached_property
    def closing(self) -> list[nn.Module]:
        return [part for name in self._layout.closing if (part := attrgetter(name)(self.model))]

    def block_end(self, layer: int) -> nn.Module:
        return self.blocks[layer].get_submodule(self._layout.block_end)

    def mlp_input(self, layer: int) -> str:
        """The name of a matrix that reads what enters the MLP."""
        present = dict(self.blocks[layer].named_modules())
        name = next(name for name in self._layout.mlp_inputs if name in present)
        return f"{self._layout.blocks}.{layer}.{name}"

    def closing_norm(self, layer: int) -> nn.Module | None:
        """The norm between a block's last residual sum and its output, as in OPT-350M."""
        if getattr(self.model.config, "do_layer_norm_before", True):
            return None
        return self.blocks[layer].get_submodule("final_layer_norm")
