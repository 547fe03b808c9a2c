"""An edit as a whole model."""

from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.pytorch_utils import Conv1D
from transformers.utils import GENERATION_CONFIG_NAME

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.swapping import with_weights
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.export.agreement import DisagreementError
from lm_eval_kecal.temporary import overridden

# Of the change to the weights, along its own direction.
MAX_ROUNDED_AWAY = 0.05


def merged(decoder: Decoder, edit: Edit) -> Edit:
    """The same edit as whole weights, in the model's dtype."""
    model, weights = decoder.model, dict(edit.weights)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    meant = kept = 0.0
    for name, delta in edit.deltas.items():
        module = model.get_submodule(name)
        own: Tensor = module.weight
        if uses[own] > 1:
            raise InputError(
                f"The edit changes {name}, whose weight is tied to another module's, so merging "
                "would change both. Use --lora, or edit another module."
            )
        change = delta.values.to(own.device).T @ delta.keys.to(own.device)
        change = change.T if is_transposed(module) else change
        before = weights.get(f"{name}.weight", own).to(own).to(change.dtype)
        weights[f"{name}.weight"] = after = (before + change).to(own.dtype)
        meant += torch.sum(change * change).item()
        kept += torch.sum(change * (after - before)).item()
    # The facts' prompts may not show this, where the edit is weak.
    if kept < (1 - MAX_ROUNDED_AWAY) * meant:
        cause = f"merging rounds {1 - kept / meant:.0%} of the edit away"
        raise DisagreementError(cause, decoder.precision)
    return Edit(weights=weights)


def is_transposed(module: nn.Module) -> bool:
    """GPT-2's matrices are (input, output)."""
    return isinstance(module, Conv1D)


def write_model(folder: Path, decoder: Decoder, edit: Edit) -> None:
    model = decoder.model
    # save_pretrained refuses generation settings that published models have and that load well,
    # such as a temperature without sampling.
    with with_weights(model, edit.weights), overridden(model, generation_config=GenerationConfig()):
        model.save_pretrained(folder)
    model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
    decoder.tokenizer.backend.save_pretrained(folder)
