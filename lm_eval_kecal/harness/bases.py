"""Quantised and adapted base models: how they load, and which editors they take."""

from importlib.util import find_spec
from inspect import signature
from typing import Any

from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.errors import InputError, unknown

SWITCHES = ("load_in_4bit", "load_in_8bit")
OPTIONS = ("bnb_4bit_", "llm_int8_")


def split_quantisation(hf_args: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """A `BitsAndBytesConfig` or None, and the other arguments.

    lm-eval passes these on to transformers, which since version 5 takes only the config.
    """
    own = {k: v for k, v in hf_args.items() if k in SWITCHES or k.startswith(OPTIONS)}
    rest = {k: v for k, v in hf_args.items() if k not in own}
    if not any(own.get(name) for name in SWITCHES):
        if idle := [name for name in own if name not in SWITCHES]:
            raise InputError(f"{idle[0]} needs load_in_4bit=True or load_in_8bit=True.")
        return None, rest
    from transformers import BitsAndBytesConfig

    valid = signature(BitsAndBytesConfig).parameters.keys() - {"kwargs"}
    if misspelt := sorted(own.keys() - valid):
        raise unknown("model argument", misspelt[0], sorted(valid))
    try:
        return BitsAndBytesConfig(**own), rest
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot quantise with {own}: {error}") from None


def check_base(editor: Editor[Any], config: Any, asked: Any, hf_args: dict[str, Any]) -> None:
    """Before the weights load. `asked` is what `split_quantisation` gave."""
    stored: Any = getattr(config, "quantization_config", None)
    stored = stored.to_dict() if hasattr(stored, "to_dict") else stored
    switch = asked and next(name for name in SWITCHES if getattr(asked, name))
    if switch and stored:
        raise InputError(f"The checkpoint is quantised already. Take {switch} out.")
    gptq = next((name for name in ("autogptq", "gptqmodel") if hf_args.get(name)), None)
    method = stored and stored.get("quant_method", "bitsandbytes")
    quantised = (
        switch or gptq or (stored and f"the checkpoint's {getattr(method, 'value', method)}")
    )
    if quantised and editor.edits_hold == "weights":
        raise InputError(
            f"editor={editor.name} trains the model's own weights, which are quantised by "
            f"{quantised}. Load the model unquantised, or use another editor, such as rome."
        )
    if (editor.needs_gradients or editor.changes_weights) and (
        gptq or method not in (None, "bitsandbytes")
    ):
        # A kernel without a backward pass would drop its share of the gradient, without a word.
        undeclared = editor.origin is not None and not editor.changes_weights
        raise InputError(
            f"editor={editor.name} needs gradients, which a model quantised by {quantised} may "
            "not give. Use load_in_4bit or load_in_8bit on the unquantised model, or editor=ike."
            + " If it takes none, set needs_gradients = False on its class."
            * undeclared
        )
    if switch and not find_spec("bitsandbytes"):
        raise InputError(f"{switch} needs bitsandbytes. Run: pip install bitsandbytes")


def check_adapter(editor: Editor[Any], model: Any) -> None:
    if not editor.finds_weights_by_name:
        return
    matrices = tuple(map(editor.architecture.mlp_output, range(editor.architecture.depth)))
    for name, module in model.named_modules():
        if name.endswith(matrices) and hasattr(module, "base_layer"):
            raise InputError(
                f"editor={editor.name} finds the MLPs' weights by name, and this peft= adapter "
                "renames them. Merge it first, with PEFT's merge_and_unload()."
            )


def keep_differentiable(model: Any) -> None:
    """On some CPUs, bitsandbytes repacks 4-bit weights at first use, for inference alone."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                raise InputError(
                    "bitsandbytes has repacked this model's 4-bit weights for inference. Pass a "
                    "model that has not run yet, or give pretrained= its folder."
                )
            module.support_avx512bf16_for_cpu = False
