"""Giving a module another `forward` for a while."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

Forward = Callable[..., Any]


@contextmanager
def swapped(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    # accelerate, and an outer `swapped`, also set `forward` on the instance.
    earlier = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, original in earlier.items():
            if original is None:
                del vars(module)["forward"]
            else:
                vars(module)["forward"] = original
