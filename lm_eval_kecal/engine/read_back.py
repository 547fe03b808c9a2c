"""Bringing tensors to the CPU, which waits for the GPU each time."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor


def read_back(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies on the CPU, in one transfer. None keeps the batch that it was cut from alive."""
    if all(x.device.type == "cpu" for x in tensors):
        return [x.clone() for x in tensors]
    # float64 holds every index exactly.
    dtypes = (x.dtype if x.is_floating_point() else torch.float64 for x in tensors)
    common = reduce(torch.promote_types, dtypes)
    joined = torch.cat([x.flatten().to(tensors[0].device, common) for x in tensors]).cpu()
    parts = zip(joined.split([x.numel() for x in tensors]), tensors, strict=True)
    return [part.view(x.shape).to(x.dtype, copy=True) for part, x in parts]
