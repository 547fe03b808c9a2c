"""An edit is a value that is laid over a model. The model's weights never change."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TypeVar

import torch
from torch import Tensor, nn

from lm_eval_kecal.engine.read_back import read_back
from lm_eval_kecal.engine.swapping import with_weights

Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds `x @ keys.T @ values` to a linear module's output."""

    keys: Tensor  # (rank, input width)
    values: Tensor  # (rank, output width)


@dataclass(frozen=True, eq=False)
class Slots:
    """Adds `relu(x @ keys.T + biases) @ values` to an MLP's output, where x enters the MLP."""

    # The name of a module whose input is x.
    reads: str
    keys: Tensor  # (slots, width)
    biases: Tensor  # (slots,)
    values: Tensor  # (slots, width)

    def firing(self, inputs: Tensor) -> Tensor:
        return (inputs.to(self.keys) @ self.keys.T + self.biases).relu()


@dataclass(frozen=True, eq=False)
class Edit:
    # By module name.
    deltas: Mapping[str, LowRank] = field(default_factory=dict)
    # Text before the query: demonstrations, the most dispensable first, and then the prefix.
    demonstrations: tuple[str, ...] = ()
    prefix: str = ""
    # By the name of the MLP's output matrix.
    slots: Mapping[str, Slots] = field(default_factory=dict)
    # Stand-ins for whole parameters, by name.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    # In place of all the above: gives each query the edit that answers it, perhaps NO_EDIT.
    router: "Callable[[Sequence[str]], Sequence[Edit]] | None" = None

    def __post_init__(self) -> None:
        if self.router and any(part for name, part in vars(self).items() if name != "router"):
            raise ValueError("An edit with a router holds nothing else. Its router's edits do.")
        for name in ("deltas", "slots", "weights"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))


NO_EDIT = Edit()


def routed(edits: Sequence[Edit], queries: Sequence[str]) -> list[Edit]:
    """The edit that answers each query: its own, or the one that its own's router chooses."""
    asked: dict[Edit, dict[str, None]] = {}
    for edit, query in zip(edits, queries, strict=True):
        asked.setdefault(edit, {})[query] = None
    chosen = {
        edit: dict(zip(own, edit.router(list(own)), strict=True))
        for edit, own in asked.items()
        if edit.router
    }
    return [chosen[e][query] if e.router else e for e, query in zip(edits, queries, strict=True)]


def on_cpu(edits: Sequence[Edit]) -> list[Edit]:
    """With copies of their deltas, which leave the GPU together."""
    sides = iter(
        read_back([x for e in edits for d in e.deltas.values() for x in (d.keys, d.values)])
    )
    return [
        replace(edit, deltas={name: LowRank(next(sides), next(sides)) for name in edit.deltas})
        for edit in edits
    ]


def summed(edits: Sequence[Edit], device: torch.device) -> dict[str, LowRank]:
    """The deltas that do what all of the edits' do together."""
    deltas = {}
    for name, own in _by_module(edit.deltas for edit in edits).items():
        keys = torch.cat([delta.keys.to(device) for delta in own])
        values = torch.cat([delta.values.to(device) for delta in own])
        # Past full rank, more rows would only cost more.
        if len(keys) > min(keys.shape[1], values.shape[1]):
            whole = values.T @ keys
            identity = torch.eye(min(whole.shape), device=device)
            keys, values = (whole, identity) if len(whole) == len(identity) else (identity, whole.T)
        deltas[name] = LowRank(keys, values)
    return deltas


def combined(edits: Sequence[Edit], device: torch.device) -> Edit:
    """One edit that does what all of them do. Of whole weights and of text, the last one's hold."""
    slots = {}
    for name, own in _by_module(edit.slots for edit in edits).items():
        sides = zip(*((one.keys, one.biases, one.values) for one in own), strict=True)
        slots[name] = Slots(own[0].reads, *map(_joined, sides))
    weights = {name: weight for edit in edits for name, weight in edit.weights.items()}
    return replace(edits[-1], deltas=summed(edits, device), slots=slots, weights=weights)


@contextmanager
def applied(
    model: nn.Module, edits: Sequence[Edit], owners: Tensor | None = None
) -> Iterator[None]:
    """Lay the edits over `model`: one edit for all rows of a batch, or one for each.

    Where several edits share a row, `owners` gives each token's index into `edits`.
    """
    if any(edit.router for edit in edits):
        raise ValueError("This edit depends on the query. Apply what `routed` gives for it.")
    with ExitStack() as hooks:
        if any(edit.weights for edit in edits):
            if len(set(edits)) > 1:
                raise ValueError("An edit of whole weights shares a batch with no other.")
            hooks.enter_context(with_weights(model, edits[0].weights))
        for name in _by_module(edit.deltas for edit in edits):
            overlay = _Overlay([edit.deltas.get(name) for edit in edits], owners)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(overlay))
        for name, own in _by_module(edit.slots for edit in edits).items():
            beside = _SlotOverlay([edit.slots.get(name) for edit in edits], owners)
            reader = model.get_submodule(own[0].reads)
            hooks.enter_context(reader.register_forward_pre_hook(beside.read))
            hooks.enter_context(model.get_submodule(name).register_forward_hook(beside))
        yield


def _by_module(tables: Iterable[Mapping[str, Part]]) -> dict[str, list[Part]]:
    found: dict[str, list[Part]] = {}
    for table in tables:
        for name, part in table.items():
            found.setdefault(name, []).append(part)
    return found


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(tensors)) if tensors[1:] else tensors[0]


class _Overlay:
    def __init__(self, deltas: Sequence[LowRank | Slots | None], owners: Tensor | None) -> None:
        # Edits that share a delta share its keys, under the index of the last of them.
        present = {delta: index for index, delta in enumerate(deltas) if delta is not None}
        sides = zip(*((delta.keys, delta.values) for delta in present), strict=True)
        self.keys, self.values = map(_joined, sides)
        ranks = torch.tensor([len(delta.keys) for delta in present])
        self.key_owners = torch.tensor(list(present.values())).repeat_interleave(ranks)
        self.sharing = torch.tensor([-1 if delta is None else present[delta] for delta in deltas])
        self.edit_count = len(deltas)
        self.owners = owners

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        device = output.device
        owners = self._row_owners(output) if self.owners is None else self.owners
        own = self.sharing.to(owners.device)[owners, None].to(device) == self.key_owners.to(device)
        with torch.autocast(device.type, enabled=False):
            change = torch.where(own, self._weigh(inputs[0], device), 0) @ self.values.to(device)
        return (output + change.view(output.shape)).to(output.dtype)

    def _weigh(self, inputs: Tensor, device: torch.device) -> Tensor:
        """How much of each value each token gets."""
        return inputs.flatten(0, -2).to(device, torch.float32) @ self.keys.to(device).T

    def _row_owners(self, output: Tensor) -> Tensor:
        # OPT flattens the batch before its MLP, so the rows are counted in tokens.
        tokens = output.shape[:-1].numel()
        if self.edit_count > 1 and (
            len(output) != self.edit_count if output.ndim > 2 else tokens % self.edit_count
        ):
            raise ValueError(f"{self.edit_count} edits need a batch of {self.edit_count} rows.")
        return torch.arange(self.edit_count).repeat_interleave(tokens // self.edit_count)


class _SlotOverlay(_Overlay):
    def __init__(self, slots: Sequence[Slots | None], owners: Tensor | None) -> None:
        super().__init__(slots, owners)
        self.biases = _joined([one.biases for one in dict.fromkeys(slots) if one is not None])

    def read(self, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        self.entering = inputs[0]

    def _weigh(self, inputs: Tensor, device: torch.device) -> Tensor:
        return (super()._weigh(self.entering, device) + self.biases.to(device)).relu()
