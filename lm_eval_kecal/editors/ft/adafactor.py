"""torch's Adafactor at its defaults. torch's own reads two norms back for each weight and step."""

from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

DECAY = -0.8
EPSILON = torch.finfo(torch.float32).eps
# Steps are scaled to a weight's root mean square, or to this if it is smaller.
MIN_SCALE = 1e-3


class Adafactor:
    def __init__(self, weights: Iterable[Tensor], lr: float) -> None:
        self._weights, self._lr = list(weights), lr
        self._steps: Counter[Tensor] = Counter()
        self._squares: dict[Tensor, list[Tensor]] = {}

    @torch.no_grad()
    def step(self) -> None:
        """Uses up the gradients."""
        for weight in self._weights:
            if (gradient := weight.grad) is None:
                continue
            self._steps[weight] += 1
            update = self._variance(weight, gradient).clamp(min=EPSILON**2).rsqrt_().mul_(gradient)
            rate = _rms(weight).clamp(min=MIN_SCALE) * min(self._lr, self._steps[weight] ** -0.5)
            weight.addcmul_(update, -rate / _rms(update).clamp(min=1))
            weight.grad = None

    def _variance(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """Of a matrix, only the rows' and the columns' running mean squares are kept."""
        squares = [gradient.square()]
        if weight.ndim > 1:
            squares = [squares[0].mean(dim, keepdim=True) for dim in (-1, -2)]
        kept = self._squares.setdefault(weight, squares)
        for mean, now in zip(kept, squares, strict=True):
            mean.lerp_(now, self._steps[weight] ** DECAY)
        if weight.ndim < 2:
            return kept[0]
        rows, columns = kept
        return (rows @ columns).div_(rows.mean(-2, keepdim=True).clamp(min=EPSILON))


def _rms(tensor: Tensor) -> Tensor:
    return tensor.norm() / tensor.numel() ** 0.5
