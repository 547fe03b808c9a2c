"""The loss of an answer's tokens, for editors that search by gradient."""

import torch
from torch import Tensor

from lm_eval_kecal.engine.decoder import Decoder


@torch.enable_grad()
def losses_and_gradients(
    decoder: Decoder, states: Tensor, answers: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its gradient at the hidden state. Few logits are held at a time."""
    losses = []
    gradients: list[Tensor] = []
    rows = decoder.head_rows
    for chunk, own in zip(states.detach().split(rows), answers[:, None].split(rows), strict=True):
        logits = decoder.logits(chunk.requires_grad_())
        probabilities = logits.detach().softmax(-1)
        right = probabilities.gather(1, own)
        losses.append(-right[:, 0].clamp(min=torch.finfo(right.dtype).tiny).log())
        errors = probabilities.scatter_(1, own, right - 1)
        gradients += torch.autograd.grad(logits, chunk, errors)
    return torch.cat(losses), torch.cat(gradients).float()
