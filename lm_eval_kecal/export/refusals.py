"""What cannot be exported, and why. Each check runs as early as its answer is known."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.errors import InputError

OTHER_EDITOR = "Use an editor that changes weights, such as editor=rome."
_TEXT = f"are text for the prompt, which no weights hold. {OTHER_EDITOR}"
# By the field of `Edit`.
REASONS = {
    "demonstrations": _TEXT,
    "prefix": _TEXT,
    "router": "are stored facts and a classifier that picks, for each prompt, the model that "
    f"answers it. No one set of weights does that. {OTHER_EDITOR}",
    "slots": "are extra slots beside an MLP, for which the stock architecture has no place. "
    "Store them with `kecal train calinet -o FILE`, or use editor=rome or editor=ft.",
    "weights": "replace whole weights, which a LoRA adapter cannot hold. Leave --lora out.",
}
QUANTISING = (
    "load_in_4bit",
    "load_in_8bit",
    "autogptq",
    "gptqmodel",
    "gguf_file",
    "quantization_config",
)


def check_editor(editor: type[Editor[Any]] | Editor[Any], lora: bool) -> None:
    _check_parts(editor.name, filter(None, [editor.edits_hold]), lora)
    if not editor.changes_weights:
        raise InputError(f"editor={editor.name} changes no weights to export. {OTHER_EDITOR}")


def check_edit(editor: str, edit: Edit, lora: bool) -> None:
    """An editor's class need not tell what its edits hold."""
    parts = [field.name for field in fields(edit) if getattr(edit, field.name)]
    if not parts:
        raise InputError(f"editor={editor} changed nothing to export. Check its settings.")
    _check_parts(editor, parts, lora)


def check_single(facts: int) -> None:
    if facts > 1:
        raise InputError(
            f"mode=single makes a model for each of the {facts} facts, and an export is one model. "
            "Give mode=batch or mode=sequential, or edits=1."
        )


def check_base(model_args: Mapping[str, Any], lora: bool) -> None:
    """From `hf`'s arguments and the model's config, before the weights load."""
    if model_args.get("peft"):
        raise _has_adapter()
    for key in ("delta", "subfolder"):
        if lora and model_args.get(key):
            raise InputError(
                f"An adapter would be loaded on pretrained= without {key}=. Leave --lora out."
            )
    if any(map(model_args.get, QUANTISING)) or _config(model_args).get("quantization_config"):
        raise _quantised()


def check_loaded(model: Any) -> None:
    # transformers loads an adapter that it finds in the model's folder.
    if getattr(model, "peft_config", None):
        raise _has_adapter()
    if not all(weight.is_floating_point() for weight in model.parameters()):
        raise _quantised()
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "Some of the model's weights are offloaded, so it cannot be exported. Load it whole, "
            "on its GPUs or with --device cpu."
        )


def _check_parts(editor: str, parts: Iterable[str], lora: bool) -> None:
    for part in parts:
        if part != "deltas" and (lora or part != "weights"):
            reason = REASONS.get(part, f"hold `{part}`, which no weights do. {OTHER_EDITOR}")
            raise InputError(f"The edits of editor={editor} {reason}")


def _config(model_args: Mapping[str, Any]) -> dict[str, Any]:
    place = {key: str(model_args[key]) for key in ("revision", "subfolder") if model_args.get(key)}
    try:
        return PreTrainedConfig.get_config_dict(str(model_args["pretrained"]), **place)[0]
    except (OSError, ValueError):
        return {}  # Loading the model says what is wrong.


def _has_adapter() -> InputError:
    return InputError(
        "The base has a PEFT adapter, which the export would lack. Merge it first, with PEFT's "
        "merge_and_unload() and save_pretrained(), and give that folder as pretrained=."
    )


def _quantised() -> InputError:
    return InputError(
        "The base is quantised, and its weights are too coarse to hold an edit. Export from the "
        "unquantised model."
    )
