"""An edit is a value that is laid over a model. The model's weights never change."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import MappingProxyType

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds `x @ keys.T @ values` to a linear module's output."""

    keys: Tensor  # (rank, input width)
    values: Tensor  # (rank, output width)

    def cpu_copy(self) -> "LowRank":
        """One that does not keep the batch that it was cut from alive."""
        return LowRank(self.keys.to("cpu", copy=True), self.values.to("cpu", copy=True))


@dataclass(frozen=True, eq=False)
class Edit:
    # By module name.
    deltas: Mapping[str, LowRank] = field(default_factory=dict)
    # Text before the query: demonstrations, the most dispensable first, and then the prefix.
    demonstrations: tuple[str, ...] = ()
    prefix: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "deltas", MappingProxyType(dict(self.deltas)))


NO_EDIT = Edit()


def summed(edits: Sequence[Edit], device: torch.device) -> dict[str, LowRank]:
    """The deltas that do what all of the edits' do together."""
    deltas = {}
    for name in dict.fromkeys(name for edit in edits for name in edit.deltas):
        own = [edit.deltas[name] for edit in edits if name in edit.deltas]
        keys = torch.cat([delta.keys.to(device) for delta in own])
        values = torch.cat([delta.values.to(device) for delta in own])
        # Past full rank, more rows would only cost more.
        if len(keys) > min(keys.shape[1], values.shape[1]):
            whole = values.T @ keys
            identity = torch.eye(min(whole.shape), device=device)
            keys, values = (whole, identity) if len(whole) == len(identity) else (identity, whole.T)
        deltas[name] = LowRank(keys, values)
    return deltas


@contextmanager
def applied(
    model: nn.Module, edits: Sequence[Edit], owners: Tensor | None = None
) -> Iterator[None]:
    """Lay the edits' deltas over `model`: one edit for all rows of a batch, or one for each.

    Where several edits share a row, `owners` gives each token's index into `edits`.
    """
    with ExitStack() as hooks:
        for name in {name for edit in edits for name in edit.deltas}:
            overlay = _Overlay([edit.deltas.get(name) for edit in edits], owners)
            hooks.enter_context(model.get_submodule(name).register_forward_hook(overlay))
        yield


class _Overlay:
    def __init__(self, deltas: Sequence[LowRank | None], owners: Tensor | None) -> None:
        present = {index: delta for index, delta in enumerate(deltas) if delta is not None}
        sides = zip(*((delta.keys, delta.values) for delta in present.values()), strict=True)
        self.keys, self.values = (torch.cat(side) if side[1:] else side[0] for side in sides)
        ranks = torch.tensor([len(delta.keys) for delta in present.values()])
        self.key_owners = torch.tensor(list(present)).repeat_interleave(ranks)
        self.edit_count = len(deltas)
        self.owners = owners

    def __call__(self, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        device = output.device
        tokens = inputs[0].flatten(0, -2).to(device, torch.float32)
        owners = self._row_owners(output) if self.owners is None else self.owners
        own = owners.to(device)[:, None] == self.key_owners.to(device)
        with torch.autocast(device.type, enabled=False):
            change = torch.where(own, tokens @ self.keys.to(device).T, 0) @ self.values.to(device)
        return (output + change.view(output.shape)).to(output.dtype)

    def _row_owners(self, output: Tensor) -> Tensor:
        # OPT flattens the batch before its MLP, so the rows are counted in tokens.
        tokens = output.shape[:-1].numel()
        if self.edit_count > 1 and (
            len(output) != self.edit_count if output.ndim > 2 else tokens % self.edit_count
        ):
            raise ValueError(f"{self.edit_count} edits need a batch of {self.edit_count} rows.")
        return torch.arange(self.edit_count).repeat_interleave(tokens // self.edit_count)
