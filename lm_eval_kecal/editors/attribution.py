"""Integrated gradients of a token's probability, for each neuron of a model's MLPs.

A layer's neurons are scaled at the last token alone. That cannot change the tokens before it or the
blocks below, so each point of the path runs one token through the blocks above.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from lm_eval_kecal.engine.decoder import Decoder, MlpTrace
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.engine.read_back import read_back

# So many remembered tokens take the room of one that is computed with gradients.
PAST_PER_TOKEN = 24


class Prediction(NamedTuple):
    """`token`, as what follows a span of one token."""

    span: Span
    token: int


class Attribution(NamedTuple):
    # Both (layers from the first one asked for, neurons).
    scores: Tensor
    activations: Tensor
    # The norm of the residual stream after the last MLP.
    stream_norm: Tensor


def attribute(
    decoder: Decoder,
    memory: Memory,
    predictions: Sequence[Prediction],
    first_layer: int,
    steps: int,
) -> Iterator[Attribution]:
    """A layer's scores add up to the probability that is lost when its neurons are silenced."""
    # Gauss-Legendre quadrature, moved from [-1, 1] to [0, 1].
    nodes, weights = (torch.tensor(x / 2).float().to(decoder.device) for x in leggauss(steps))
    budget = decoder.budget("fit")
    budget = replace(budget, tokens=min(budget.tokens, decoder.head_rows))
    for batch in budget.batches(
        predictions, lambda one: steps * (1 + len(one.span.past) // PAST_PER_TOKEN)
    ):
        spans = [one.span for one in batch]
        path = Pack([span for span in spans for _ in range(steps)], decoder.device, memory)
        tokens = torch.tensor([[one.token] for one in batch for _ in range(steps)]).to(
            decoder.device
        )
        scores, activations = [], []
        for layer, trace in traces(decoder, Pack(spans, decoder.device, memory), first_layer):
            slopes = _slopes(decoder, layer, trace, path, nodes + 0.5, tokens)
            activations.append(trace.keys.float())
            scores.append(activations[-1] * (weights[:, None] * slopes).sum(1))
        norms = trace.residual.float().norm(dim=-1)
        parts = torch.stack(scores, 1), torch.stack(activations, 1), norms
        yield from map(Attribution, *read_back(parts))


def traces(decoder: Decoder, pack: Pack, first_layer: int) -> Iterator[tuple[int, MlpTrace]]:
    """Of each layer in turn, for the price of one pass."""
    trace = None
    for layer in range(first_layer, decoder.architecture.depth):
        below = decoder.resuming(layer - 1, trace.residual) if trace else nullcontext()
        with below, decoder.stopping(layer):
            trace = decoder.trace(pack, layer)
        yield layer, trace


def _slopes(
    decoder: Decoder, layer: int, trace: MlpTrace, path: Pack, scales: Tensor, tokens: Tensor
) -> Tensor:
    """The probability's gradient at each scale of the activations: (tokens, scales, neurons)."""
    matrix = decoder.model.get_submodule(decoder.architecture.mlp_output(layer))
    scaled = (scales[:, None] * trace.keys[:, None]).to(trace.keys.dtype).requires_grad_()
    without_mlp = (trace.residual.float() - trace.values)[:, None]
    with torch.enable_grad():
        with decoder.autocast():
            residual = without_mlp + matrix(scaled).to(decoder.device)
        with decoder.resuming(layer, residual.flatten(0, 1).to(trace.residual.dtype)):
            logits = decoder.logits(decoder.hidden(path))
        log_probs = logits.log_softmax(-1).gather(1, tokens)
        # Through the logarithm, since a small probability's gradient is 0 in half precision.
        (gradient,) = torch.autograd.grad(log_probs.sum(), scaled)
    return gradient * log_probs.detach().exp().view(-1, len(scales), 1)
