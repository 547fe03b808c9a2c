"""Giving a model's modules other forwards or other weights for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from lm_eval_kecal.temporary import overridden, updated

Forward = Callable[..., Any]


@contextmanager
def swapped(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in forwards.items():
            undo.enter_context(overridden(module, forward=forward))
        yield


@contextmanager
def with_weights(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Stand-ins for parameters, by name. Parameters that are tied to them follow."""
    stand_ins = {}
    for name, weight in weights.items():
        # Not `get_parameter`, which refuses an outer block's stand-in.
        own = attrgetter(name)(model)
        stand_ins[own] = weight.to(own.device, own.dtype)
    with ExitStack() as undo:
        for module in model.modules() if weights else ():
            own_ones = module._parameters
            if found := {name: stand_ins[x] for name, x in own_ones.items() if x in stand_ins}:
                undo.enter_context(updated(own_ones, found))
        yield
