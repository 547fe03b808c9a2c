"""Faster forms of a frozen model's modules on the CPU. They compute the same functions."""

import os
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from lm_eval_kecal.engine.swapping import Forward

# Packed weights are up to two more copies of the model, so a larger one goes without.
# oneDNN then lays a weight out anew in each product, which costs about a tenth.
MAX_PACKED_BYTES = 3 << 30
# oneDNN picks a weight layout for a typical number of rows; any number then works.
TYPICAL_ROWS = 256

# oneDNN and torch's wrapper of it keep kernels for the last 1,024 shapes. Nearly every pack has a
# new shape, so that would be most of a gigabyte that is never used again.
for _cache_size in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_cache_size, "64")


def faster_forwards(model: nn.Module) -> dict[nn.Module, Forward]:
    parameters = list(model.parameters())
    if any(parameter.device.type != "cpu" for parameter in parameters):
        return {}
    pack = sum(parameter.nbytes for parameter in parameters) <= MAX_PACKED_BYTES
    forwards: dict[nn.Module, Forward] = {}
    for module in model.modules():
        if "forward" in vars(module):
            continue
        if type(module) is NewGELUActivation:
            forwards[module] = partial(nn.functional.gelu, approximate="tanh")
        elif type(module) in (nn.Linear, Conv1D):
            layer: Any = module
            if _onednn_has(layer.weight.dtype):
                weight = layer.weight.T if type(module) is Conv1D else layer.weight
                frozen = _FrozenLinear(weight, layer.bias, pack)
                forwards[module] = partial(_unless_replaced, layer, layer.weight, frozen)
    return forwards


def frozen_linear(weight: Tensor, bias: Tensor | None) -> Forward:
    if weight.device.type == "cpu" and _onednn_has(weight.dtype):
        return _FrozenLinear(weight, bias, pack=True)
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _unless_replaced(layer: Any, weight: Tensor, frozen: Forward, x: Tensor) -> Tensor:
    return frozen(x) if layer.weight is weight else type(layer).forward(layer, x)


def _onednn_has(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or not torch.backends.mkl.is_available():
        return False  # Only x86 builds are tested.
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


class _FrozenLinear:
    """The oneDNN product that torch.compile emits for frozen weights, without compiling."""

    def __init__(self, weight: Tensor, bias: Tensor | None, pack: bool) -> None:
        self.weight, self.bias, self.pack = weight, bias, pack

    @cached_property
    def forward_weight(self) -> Tensor:
        return _packed(self.weight) if self.pack else self.weight

    @cached_property
    def backward_weight(self) -> Tensor:
        return _packed(self.weight.T) if self.pack else self.weight.T

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad:
            return _Differentiable.apply(x, self)
        return _product(x, self.forward_weight, self.bias)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, linear: _FrozenLinear) -> Tensor:
        ctx.linear = linear
        return _product(x, linear.forward_weight, linear.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _product(gradients[0], ctx.linear.backward_weight, None), None


def _packed(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), TYPICAL_ROWS)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
