"""Gradient descent on one MLP's output matrix, for many separate edits at once.

The keys that enter the matrix are fixed, and so is the scale of each of their units. Every step
then lies in the span of the scaled keys. The change is kept in an orthonormal basis of that span,
where it has the same norm and no more rows than there are tokens.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from lm_eval_kecal.edit import LowRank
from lm_eval_kecal.editors.answer_loss import losses_and_gradients
from lm_eval_kecal.editors.ft.examples import Example
from lm_eval_kecal.editors.ft.settings import FineTuningSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import NumericsError
from lm_eval_kecal.facts import Fact

# Added to each unit's mean square, as a share of the mean over units.
DAMPING = 0.01
TINY = torch.finfo(torch.float32).tiny
PROBED_UNITS = 1024


class Descent:
    """One edit in training. `batch` holds the examples of its next step, and none once it ends."""

    def __init__(
        self, fact: Fact, examples: Sequence[Example], settings: FineTuningSettings, norm: float
    ) -> None:
        self.fact = fact  # The first, if it learns several.
        self._stop_loss = settings.stop_loss
        self._longest_step, self._limit = settings.rate * norm, settings.limit * norm
        self._answer_tokens = sum(len(example.text.answer) for example in examples)
        # As in Adafactor. Otherwise a few outsized units, which all texts share, take the edit.
        squares = torch.stack([example.squares for example in examples]).sum(0)
        self._scale = (squares / squares.mean().clamp(min=TINY) + DAMPING).rsqrt()
        if sum(len(example.keys) for example in examples) < len(squares):
            self._basis = torch.linalg.qr((_keys(examples) * self._scale).T).Q
        else:
            self._basis = torch.eye(len(squares), device=squares.device)
        self._values = squares.new_zeros(self._basis.shape[1], examples[0].residual.shape[1])
        self._epochs = settings.schedule(examples)
        self._start_epoch()

    @property
    def batch(self) -> list[Example]:
        return self._batches[0] if self._batches else []

    @property
    def tokens(self) -> int:
        return sum(len(example.keys) for example in self.batch)

    def delta(self) -> LowRank:
        return LowRank(self._basis.T.contiguous(), self._values)

    def residuals(self) -> Iterator[Tensor]:
        """Of each example in the batch, under the change so far."""
        changes = _keys(self.batch) @ self._basis @ self._values
        own = changes.split([len(example.keys) for example in self.batch])
        return (example.residual + change for example, change in zip(self.batch, own, strict=True))

    def step(self, loss: float, errors: Tensor) -> None:
        """`loss` is the batch's sum, and `errors` its gradient at the matrix's outputs."""
        if not math.isfinite(loss):
            raise NumericsError(f"The fine-tuning loss of {self.fact}")
        keys = _keys(self._batches.pop(0))
        self._epoch_loss += loss / self._answer_tokens
        if not self._batches and self._epoch_loss < self._stop_loss:
            return
        direction = (keys * self._scale @ self._basis).T @ errors
        direction /= direction.norm().clamp(min=TINY)
        slope = (keys @ self._basis @ direction * errors).sum().clamp(min=TINY)
        # Polyak's step, to where the loss would be 0 if it fell in a line. It seldom overshoots.
        self._values -= (loss / slope).clamp(max=self._longest_step) * direction
        self._values *= (self._limit / self._values.norm().clamp(min=TINY)).clamp(max=1)
        if not self._batches:
            self._start_epoch()

    def _start_epoch(self) -> None:
        self._batches, self._epoch_loss = next(self._epochs, []), 0.0


def descend(decoder: Decoder, layer: int, descents: Iterable[Descent]) -> Iterator[Descent]:
    """Yield each descent after each of its steps. When it ends, a waiting one takes its place."""
    budget, waiting = decoder.budget("fit"), iter(descents)
    active: list[Descent] = []
    upcoming = next(waiting, None)
    while upcoming or active:
        tokens = sum(descent.tokens for descent in active)
        while upcoming and budget.allows(len(active) + 1, tokens := tokens + upcoming.tokens):
            active.append(upcoming)
            upcoming = next(waiting, None)
        work = (pair for one in active for pair in zip(one.batch, one.residuals(), strict=True))
        parts = budget.batches(work, lambda pair: len(pair[1]))
        losses, errors = zip(*(_backward(decoder, layer, part) for part in parts), strict=True)
        token_losses = iter(torch.cat(losses).tolist())
        by_descent = torch.cat(errors).split([descent.tokens for descent in active])
        for descent, own in zip(active, by_descent, strict=True):
            count = sum(len(example.text.answer) for example in descent.batch)
            descent.step(sum(islice(token_losses, count)), own)
            yield descent
        active = [descent for descent in active if descent.batch]


def matrix_norm(decoder: Decoder, matrix: Any, width: int) -> float:
    """Frobenius's, without earlier edits. `width` is that of the keys."""
    if type(matrix) in (nn.Linear, Conv1D) and not matrix.weight.is_meta:
        return math.hypot(*matrix.weight.float().norm(dim=1).tolist())
    # Quantised, offloaded or adapted: what it makes of each unit is a row of its weight.
    units = torch.eye(width, device=decoder.device, dtype=decoder.model.dtype)
    bias = matrix.forward(torch.zeros_like(units[:1])).float()
    norms = [(matrix.forward(some) - bias).norm(dim=1) for some in units.split(PROBED_UNITS)]
    return math.hypot(*torch.cat(norms).tolist())


def _keys(examples: Sequence[Example]) -> Tensor:
    return torch.cat([example.keys for example in examples]).float()


@torch.enable_grad()
def _backward(
    decoder: Decoder, layer: int, work: Sequence[tuple[Example, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Each answer token's loss, and the gradient of their sum at the examples' residuals."""
    examples, residuals = zip(*work, strict=True)
    texts = [example.text for example in examples]
    residual = torch.cat(residuals).to(examples[0].residual.dtype).requires_grad_()
    if layer == decoder.architecture.depth - 1:
        hidden = decoder.closed(decoder.block_output(layer, residual))
    else:
        pack = decoder.pack(texts, [example.encoded for example in examples])
        with decoder.resuming(layer, residual, pack):
            hidden = decoder.hidden(pack)[pack.last(len(text.answer) for text in texts)]
    answers = torch.tensor([token for t in texts for token in t.answer], device=decoder.device)
    losses, errors = losses_and_gradients(decoder, hidden, answers)
    (gradient,) = torch.autograd.grad(hidden, residual, errors.to(hidden))
    return losses, gradient.float()
