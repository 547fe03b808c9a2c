"""What an EasyEdit hparams file for MEND means in our settings."""

from collections.abc import Mapping
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.mend.factors import Site
from lm_eval_kecal.errors import InputError

NAMES = {
    "edit_lr": "rate",
    "lr_lr": "rate_lr",
    "cedit": "edit_weight",
    "cloc": "locality_weight",
}
# EasyEdit counts these in batches, of which a step accumulates several.
_IN_BATCHES = {
    "max_iters": "steps",
    "val_interval": "validate_every",
    "early_stop_patience": "patience",
}
_ONLY = {
    "alg": "MEND",
    "act": "relu",
    "combine": True,
    "delta_only": False,
    "dropout": 0,
    "grad_clip": 100,
    "init": "id",
    "lr_scale": 1,
    "mlp_class": "IDMLP",
    "n_hidden": 1,
    "no_grad_layers": None,
    "norm": True,
    "one_sided": False,
    "opt": "Adam",
    "shared": True,
    "train_base": False,
    "x_only": False,
}
_UNREAD = (
    *("model_class", "tokenizer_class", "tokenizer_name", "half", "cbase", "hidden_dim"),
    *("silent", "verbose", "debug", "save", "model_save_pt", "log_interval", "eval_log_interval"),
    *("eval_only", "final_eval", "early_stop_key", "val_batch_size", "val_steps"),
)
OTHER_KEYS = frozenset(
    {"archive", "inner_params", "batch_size", "accumulate_bs", *_IN_BATCHES, *_ONLY, *_UNREAD}
)


def implied_settings(hparams: Mapping[str, Any], architecture: Architecture) -> dict[str, Any]:
    """Refuses a file whose editor we would not train."""
    if hparams.get("archive") is not None:
        raise InputError(
            "archive names an EasyEdit checkpoint, which is a pickle and is not loaded. "
            "Take the line out to train an editor with these settings."
        )
    for key, value in (_ONLY | {"batch_size": 1}).items():
        if hparams.get(key, value) != value:
            raise InputError(f"{key} is {hparams[key]!r:.80}, but MEND here takes only {value!r}.")
    examples = _count(hparams, "accumulate_bs") if "accumulate_bs" in hparams else 10
    settings = {"examples": examples}
    for key, name in _IN_BATCHES.items():
        if key in hparams:
            settings[name] = max(1, _count(hparams, key) // examples)
    if "inner_params" in hparams:
        settings["blocks"] = _blocks(hparams["inner_params"], architecture)
    return settings


def _count(hparams: Mapping[str, Any], key: str) -> int:
    if type(hparams[key]) is not int or hparams[key] < 1:
        raise InputError(f"{key} is {hparams[key]!r:.80}. Write a whole number from 1.")
    return hparams[key]


def _blocks(names: Any, architecture: Architecture) -> int:
    given = sorted(map(str, names)) if isinstance(names, list) else []
    for blocks in range(1, architecture.depth + 1):
        if given == sorted(f"{name}.weight" for name in Site(architecture, blocks).modules):
            return blocks
    last = ", ".join(f"{name}.weight" for name in Site(architecture, 1).modules)
    raise InputError(
        f"inner_params must list all MLP matrices of the last blocks, such as {last}. "
        "Change it, or check that pretrained= is the file's model."
    )
