"""Values as JSON and plain tensors, so that ranks exchange no pickles."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

PACKAGE = "lm_eval_kecal."


class Unsendable(TypeError):
    pass


def encoded(value: Any, tensors: list[Tensor]) -> Any:
    """For `json.dumps`. The value's tensors are left out, and added to `tensors`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        tensors.append(value)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": [list(value.shape), dtype, value.device.type == "cpu"]}
    if isinstance(value, list):
        return [encoded(one, tensors) for one in value]
    if type(value) is tuple:
        return {"tuple": encoded([*value], tensors)}
    if isinstance(value, Mapping):
        return {"dict": encoded([[*item] for item in value.items()], tensors)}
    kind = type(value)
    if _is_ours(kind):
        own = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return {"object": [kind.__module__, kind.__name__, encoded(own, tensors)]}
    raise Unsendable(f"A {kind.__name__} cannot be sent to another rank. Run in one process.")


def decoded(value: Any, tensor: Callable[[list[int], str, bool], Tensor]) -> Any:
    """`tensor` gives each in turn, from its shape, its dtype and whether it was on the CPU."""
    match value:
        case list():
            return [decoded(one, tensor) for one in value]
        case {"tensor": about}:
            return tensor(*about)
        case {"tuple": items}:
            return tuple(decoded(items, tensor))
        case {"dict": items}:
            return dict(decoded(items, tensor))
        case {"object": [module, name, own]}:
            if not _is_ours(kind := getattr(sys.modules.get(module), name, object)):
                raise TypeError(f"Another rank sent a {module}.{name}, which is not known here.")
            return kind(**decoded(own, tensor))
    return value


def _is_ours(kind: type) -> bool:
    return is_dataclass(kind) and kind.__module__.startswith(PACKAGE)
