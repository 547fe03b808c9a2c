"""Tells one model's weights from another's."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from xxhash import xxh3_128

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
        digests = sorted(pool.map(_digest, parameters))
    # A LoRA adapter's strength is no weight.
    strengths = [m.scaling for m in model.modules() if isinstance(getattr(m, "scaling", 0), dict)]
    return hashlib.sha256(b"".join([*digests, *(repr(s).encode() for s in strengths)])).hexdigest()


def exact_digest(tensor: Tensor) -> str:
    """Of every bit, the dtype and the shape. XXH3 runs at the speed of memory."""
    digest = xxh3_128(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
    if tensor.numel():
        # Of one element, `flatten` alone may keep a stride that `view` refuses.
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def config_of(model: Any) -> dict[str, Any]:
    """What shapes the model's function besides its weights, such as its rotary base."""
    incidental = ("transformers_version", "dtype", "architectures", "use_cache")
    config = model.config.to_diff_dict()
    return {k: v for k, v in config.items() if k not in incidental and not k.startswith("_")}


def _digest(parameter: Tensor) -> bytes:
    rounded = parameter.detach().to(torch.bfloat16).cpu().contiguous()
    return hashlib.sha256(rounded.view(torch.int16).numpy().data).digest()
