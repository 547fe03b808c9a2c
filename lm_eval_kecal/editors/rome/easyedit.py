"""What an EasyEdit hparams file for ROME means in our settings."""

from collections.abc import Mapping
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.errors import InputError

NAMES = {
    "layers": "layer",
    "v_num_grad_steps": "steps",
    "v_lr": "lr",
    "v_weight_decay": "decay",
    "clamp_norm_factor": "clip",
    "kl_factor": "kl_weight",
    "context_template_length_params": "context_lengths",
}
# v_loss_layer changes nothing in EasyEdit either: its loss reads the model's logits.
OTHER_KEYS = frozenset(
    {
        "fact_token",
        "mom2_adjustment",
        "rewrite_module_tmp",
        "v_loss_layer",
        "layer_module_tmp",
        "mlp_module_tmp",
        "attn_module_tmp",
        "ln_f_module",
        "lm_head_module",
        "mom2_dataset",
        "mom2_n_samples",
        "mom2_dtype",
    }
)


def check_supported(
    method: str, hparams: Mapping[str, Any], architecture: Architecture, **more: Any
) -> None:
    """Refuses a file whose edit we would not make."""
    supported = {"fact_token": "subject_last", "rewrite_module_tmp": architecture.mlp_output("{}")}
    for key, value in (supported | more).items():
        if hparams.get(key, value) != value:
            raise InputError(
                f"{key} is {hparams[key]!r:.80}, but {method} on this {architecture.model_type} "
                f"model takes only {value!r}. Change it, or check that pretrained= is the file's "
                "model."
            )


def implied_settings(hparams: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    check_supported("ROME", hparams, architecture)
    settings: dict[str, Any] = {"variant": "easyedit", "context_templates": None}
    if not isinstance(adjusted := hparams.get("mom2_adjustment", False), bool):
        raise InputError(f"mom2_adjustment is {adjusted!r:.80}. Write true or false.")
    if adjusted:
        settings["covariance"] = "text"
    if isinstance(layers := hparams.get("layers"), list):
        if len(layers) != 1:
            raise InputError(
                f"layers has {len(layers)} entries, but ROME edits one layer. Keep one."
            )
        settings["layer"] = layers[0]
    return settings
