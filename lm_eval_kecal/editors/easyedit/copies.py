"""The copy of the model that EasyEdit writes into, and the edit that is read from it."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from lm_eval_kecal.errors import InputError


def stock_copy(model: Any) -> Any:
    """With the weights that now lie over `model`, but without a Decoder's packed forwards."""
    weights = list(model.parameters())
    if len({w.device for w in weights}) > 1 or any(
        w.is_meta or not w.is_floating_point() for w in weights
    ):
        raise InputError(
            "editor=easyedit cannot copy a model that is quantised, offloaded or sharded. Load it "
            "whole on one device, or use another editor."
        )
    copied: dict[int, Any] = {id(w): nn.Parameter(w.detach().clone()) for w in weights}
    copied |= {id(m.forward): None for m in model.modules() if "forward" in vars(m)}
    copy = deepcopy(model, copied)
    for module in copy.modules():
        vars(module).pop("forward", None)
    # The default, as EasyEdit loads it: kernels differ at padding, which some methods read.
    copy.set_attn_implementation(copy.get_correct_attn_implementation(None))
    return copy


def changed_weights(model: nn.Module, edited: nn.Module) -> dict[str, Tensor]:
    """Only those that `model` has too. `reproduces` tells whether they are the whole edit."""
    before = dict(model.named_parameters())
    return {
        name: weight.detach()
        for name, weight in edited.named_parameters()
        if name in before and not torch.equal(weight, before[name])
    }


@torch.no_grad()
def logits_of(model: Any, tokens: Tensor) -> Tensor:
    return model.eval()(input_ids=tokens, use_cache=False).logits


@torch.no_grad()
def reproduces(model: Any, weights: Mapping[str, Tensor], tokens: Tensor, logits: Tensor) -> bool:
    copy = stock_copy(model)
    for name, weight in weights.items():
        copy.get_parameter(name).copy_(weight)
    return torch.allclose(logits_of(copy, tokens), logits, atol=1e-4, equal_nan=True)
