"""An edit as text and tensors, and back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank, Slots
from lm_eval_kecal.engine.decoder import Decoder

# The fields of an Edit that can be stored, and what the tables among them hold.
TEXTS = ("demonstrations", "prefix")
TABLES: dict[str, type] = {"deltas": LowRank, "slots": Slots, "weights": Tensor}


@dataclass(frozen=True)
class Fitted:
    """An edit, with all else that a run takes from fitting it."""

    edit: Edit
    # Of the collapse check. None where no weights are changed.
    perplexity_ratio: float | None = None
    # What `describe_training` gave.
    trained: dict[str, Any] | None = None
    # Of a joint edit that is not finished: how many facts it holds, and the editor's state.
    done: int = 0
    state: Mapping[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Record:
    # What JSON can hold.
    text: Any
    tensors: Mapping[str, Tensor]


def as_record(fitted: Fitted, **more: Any) -> Record | None:
    """None unless `as_fitted` would give all of it back."""
    edit, tensors = fitted.edit, dict[str, Tensor]()
    if not _is_known(edit):
        return None

    def described(value: Any) -> Any:
        if isinstance(value, LowRank | Slots):
            return {name: described(own) for name, own in vars(value).items()}
        if not isinstance(value, Tensor):
            return value
        tensors[name := str(len(tensors))] = value
        # The layout decides how a product rounds, and safetensors keeps none.
        return [name, torch.empty_like(value, device="meta").stride()]

    tables = {kind: getattr(edit, kind) for kind in TABLES} | {"state": fitted.state}
    text = {
        **{kind: {k: described(own) for k, own in table.items()} for kind, table in tables.items()},
        **{name: getattr(edit, name) for name in TEXTS},
        "edits": edit is not NO_EDIT,
        "figures": [fitted.perplexity_ratio, fitted.trained, fitted.done],
    }
    try:
        json.dumps(text)
    except (TypeError, ValueError):
        return None
    return Record(text | more, tensors)


def as_fitted(record: Record, decoder: Decoder, joint: bool) -> Fitted:
    """A joint edit meets every batch, so it goes on the model's device."""
    text, cpu = record.text, torch.device("cpu")
    device = decoder.device if joint else cpu

    def tensor(place: list[Any], device: torch.device) -> Tensor:
        stored = record.tensors[place[0]]
        made = torch.empty_strided(stored.shape, place[1], dtype=stored.dtype, device=device)
        return made.copy_(stored)

    def table(kind: str) -> dict[str, Any]:
        return {
            name: TABLES[kind](
                **{
                    k: tensor(own, device) if isinstance(own, list) else own
                    for k, own in part.items()
                }
            )
            for name, part in text[kind].items()
        }

    edit = Edit(
        deltas=table("deltas"),
        slots=table("slots"),
        weights={
            name: tensor(place, attrgetter(name)(decoder.model).device)
            for name, place in text["weights"].items()
        },
        demonstrations=tuple(text["demonstrations"]),
        prefix=text["prefix"],
    )
    ratio, trained, done = text["figures"]
    state = {name: record.tensors[place[0]] for name, place in text["state"].items()}
    return Fitted(edit if text["edits"] else NO_EDIT, ratio, trained, done, state)


def _is_known(edit: Edit) -> bool:
    others = {own.name for own in fields(edit)} - {*TEXTS, *TABLES}
    parts = ((kind, part) for name, kind in TABLES.items() for part in getattr(edit, name).values())
    return (
        type(edit) is Edit
        and all(_is_default(getattr(edit, name), getattr(NO_EDIT, name)) for name in others)
        and all(type(part) in (kind, torch.nn.Parameter) for kind, part in parts)
    )


def _is_default(value: object, default: object) -> bool:
    comparable = isinstance(value, str | int | float | tuple | Mapping)
    return value is default or (comparable and value == default)
