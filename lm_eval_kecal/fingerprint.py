"""Tells one model's weights from another's."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from lm_eval_kecal.errors import InputError


def fingerprint(model: nn.Module) -> str:
    """A hash of every weight. Rounded to bfloat16, so that float32 and bfloat16 copies agree."""
    parameters = list(model.parameters())
    if any(parameter.is_meta for parameter in parameters):
        raise InputError(
            "Some of the model's weights are offloaded, so it cannot be matched with a trained "
            "editor. Load it whole, on one or several devices."
        )
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        # Sorted, because modules' names and order are transformers' to change.
        return hashlib.sha256(b"".join(sorted(pool.map(_digest, parameters)))).hexdigest()


def _digest(parameter: Tensor) -> bytes:
    rounded = parameter.detach().to(torch.bfloat16).cpu().contiguous()
    return hashlib.sha256(rounded.view(torch.int16).numpy().data).digest()
