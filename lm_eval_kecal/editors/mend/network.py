"""MEND's hypernetwork: equations 2 to 4 of Mitchell et al. (2022)."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from lm_eval_kecal.edit import Edit, LowRank
from lm_eval_kecal.editors.mend.factors import Factors

# By module: the widths of its input and of its output.
Shapes = Mapping[str, Sequence[int]]

# As a share of the mean over the units.
MIN_DEVIATION = 0.1
# With rate=auto: about how far the untrained editor lowers an answer token's loss.
FIRST_NATS = 8.0


class _Layer(nn.Module):
    """z + relu(scale * U V z + shift), with a scale and a shift for each matrix that shares it."""

    def __init__(self, width: int, rank: int, sharers: int) -> None:
        super().__init__()
        self.v = nn.Parameter(torch.empty(min(rank, width), width))
        # Zero, so that the layer starts as the identity.
        self.u = nn.Parameter(torch.zeros(width, min(rank, width)))
        self.bias = nn.Parameter(torch.zeros(width))
        self.scale = nn.Parameter(torch.ones(sharers, width))
        self.shift = nn.Parameter(torch.zeros(sharers, width))

    def forward(self, z: Tensor, rows: list[int]) -> Tensor:
        mixed = nn.functional.linear(nn.functional.linear(z, self.v), self.u, self.bias)
        parts = zip(self.shift, mixed.split(rows), self.scale, strict=True)
        # Unlike relu, clamp has a gradient at 0, where training starts.
        return z + torch.cat([torch.addcmul(*part) for part in parts]).clamp(min=0)


class _Group(nn.Module):
    """For the matrices of one shape."""

    mean: Tensor
    deviation: Tensor
    first_rate: Tensor

    def __init__(self, names: list[str], widths: Sequence[int], rank: int) -> None:
        super().__init__()
        self.names, self.widths = names, list(widths)
        self.layers = [_Layer(sum(widths), rank, len(names)) for _ in range(2)]
        self.hidden, self.output = self.layers
        self.register_buffer("mean", torch.zeros(len(names), sum(widths)))
        self.register_buffer("deviation", torch.ones(len(names), sum(widths)))
        # The learned rate is their product, so that one step size suits every matrix.
        self.register_buffer("first_rate", torch.ones(len(names)))
        self.gains = nn.ParameterList(torch.ones(()) for _ in names)

    def joined(self, facts: Sequence[Mapping[str, Factors]], name: str) -> Tensor:
        sides = zip(*(fact[name] for fact in facts), strict=True)
        return torch.cat([torch.cat(side).to(self.mean) for side in sides], dim=1)

    def forward(self, facts: Sequence[Mapping[str, Factors]]) -> dict[str, list[LowRank]]:
        normalised = [
            self.joined(facts, name).sub_(mean).div_(deviation)
            for name, mean, deviation in zip(self.names, self.mean, self.deviation, strict=True)
        ]
        rows, z = [len(part) for part in normalised], torch.cat(normalised)
        for layer in self.layers:
            z = layer(z, rows)
        deltas = {}
        rates = self.first_rate * torch.stack(list(self.gains))
        for name, part, rate in zip(self.names, z.split(rows), rates, strict=True):
            keys, gradients = part.split(self.widths, dim=1)
            ranks = [len(fact[name].inputs) for fact in facts]
            deltas[name] = list(map(LowRank, keys.split(ranks), (-rate * gradients).split(ranks)))
        return deltas


class Hypernetwork(nn.Module):
    """Maps each token's factors of a gradient to those of an edit."""

    def __init__(self, shapes: Shapes, rank: int) -> None:
        super().__init__()
        self.shapes = {name: (inputs, outputs) for name, (inputs, outputs) in shapes.items()}
        self.groups = [
            _Group([name for name in shapes if self.shapes[name] == widths], widths, rank)
            for widths in dict.fromkeys(self.shapes.values())
        ]
        for group in self.groups:
            self.add_module("x".join(map(str, group.widths)), group)

    def forward(self, facts: Sequence[Mapping[str, Factors]]) -> list[Edit]:
        deltas = {name: own for group in self.groups for name, own in group(facts).items()}
        return [Edit({name: deltas[name][i] for name in deltas}) for i in range(len(facts))]

    @torch.no_grad()
    def start(self, facts: Sequence[Mapping[str, Factors]], rate: float | None, seed: int) -> None:
        """Draw the weights, and take the inputs' statistics from the training facts."""
        generator = torch.Generator().manual_seed(seed)
        for group in self.groups:
            for layer in group.layers:
                layer.v.copy_(torch.randn(layer.v.shape, generator=generator))
            for index, name in enumerate(group.names):
                deviation, mean = torch.std_mean(group.joined(facts, name), dim=0, correction=0)
                inputs, gradients = deviation.split(group.widths)
                for side in (inputs, gradients):
                    # A unit that training facts never fire must not blow up on one that does.
                    side.clamp_(min=(side.mean() * MIN_DEVIATION).clamp(min=1e-20))
                group.mean[index], group.deviation[index] = mean, deviation
                # To first order, a token's own update lowers its loss by rate times these sums.
                by_scale = FIRST_NATS / len(self.shapes) / (inputs.sum() * gradients.sum())
                group.first_rate[index] = by_scale if rate is None else rate
