"""An edit as a LoRA adapter in PEFT's format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch.nn.functional import pad

from lm_eval_kecal.edit import Edit, LowRank
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.export.merged import is_transposed

# What vLLM's --max-lora-rank takes.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def rank_of(edit: Edit) -> int:
    return max(len(delta.keys) for delta in edit.deltas.values())


def as_adapter(edit: Edit) -> Edit:
    """The same edit with one rank for all modules, because vLLM reads no `rank_pattern`."""
    rank, deltas = rank_of(edit), {}
    for name, delta in edit.deltas.items():
        # A server casts the factors to half precision, whose range a tiny key or a huge value
        # would leave. Powers of two even them out and round nothing.
        ratio = delta.values.norm(dim=1, keepdim=True) / delta.keys.norm(dim=1, keepdim=True)
        scale = (ratio.log2() / 2).round().nan_to_num(0, 0, 0).exp2()
        rows = (0, 0, 0, rank - len(delta.keys))
        deltas[name] = LowRank(pad(delta.keys * scale, rows), pad(delta.values / scale, rows))
    return Edit(deltas)


def write_adapter(folder: Path, decoder: Decoder, edit: Edit, base: Mapping[str, Any]) -> None:
    tensors = {
        f"base_model.model.{name}.lora_{side}.weight": factor.contiguous()
        for name, delta in edit.deltas.items()
        for side, factor in (("A", delta.keys), ("B", delta.values.T))
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    # Not through PEFT's LoraConfig, which adds every key of its own release.
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if decoder.architecture.fills_blanks else "CAUSAL_LM",
        "base_model_name_or_path": base["name"],
        "revision": base["revision"],
        "target_modules": sorted(edit.deltas),
        "r": rank_of(edit),
        # The scaling is lora_alpha / r.
        "lora_alpha": rank_of(edit),
        "lora_dropout": 0.0,
        "fan_in_fan_out": any(is_transposed(decoder.model.get_submodule(n)) for n in edit.deltas),
        "bias": "none",
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(f"{json.dumps(config, indent=1)}\n", "utf-8")


def serving_advice(rank: int) -> str:
    if enough := [limit for limit in VLLM_RANKS if limit >= rank]:
        return f"The adapter has rank {rank}, so vLLM needs --max-lora-rank {enough[0]} or more."
    return (
        f"The adapter has rank {rank}, and vLLM takes at most {VLLM_RANKS[-1]}. "
        "To serve these edits there, export without --lora."
    )
