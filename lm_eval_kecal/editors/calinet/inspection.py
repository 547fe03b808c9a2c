"""What trained slots hold, and what they do to a prompt."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.calinet.examples import read
from lm_eval_kecal.editors.calinet.stored import Adapter
from lm_eval_kecal.engine.decoder import Decoder


@dataclass(frozen=True)
class Firing:
    prompt: str
    answer: str
    # The length of what the slot adds, as a share of the residual stream's.
    strength: float


@dataclass(frozen=True)
class Slot:
    slot: int
    # Those whose logits its value raises the most.
    tokens: list[str]
    # How many facts fire it, and the strongest of them.
    fired_by: int
    facts: list[Firing]


@dataclass(frozen=True)
class Layer:
    """The likeliest next tokens and their probabilities, were this layer the last."""

    layer: int
    without: list[tuple[str, float]]
    with_slots: list[tuple[str, float]]


def describe_slots(
    decoder: Decoder, adapter: Adapter, chosen: Sequence[int], top: int, facts: int
) -> list[Slot]:
    slots, layer, learned = adapter.slots, adapter.header.layer, adapter.header.facts
    examples = read(decoder, layer, [decoder.text(*fact) for fact in learned], whole=False)
    # At the answer's first token, where the model picks it.
    inputs = torch.stack([example.inputs[0] for example in examples])
    norms = torch.stack([example.residual[0].float().norm() for example in examples])
    strengths = slots.firing(inputs) * slots.values.norm(dim=1) / norms[:, None]

    def logits(value: Tensor) -> Tensor:
        states = value[None].to(decoder.model.dtype)
        return decoder.logits(decoder.closed(decoder.block_output(layer, states)))[0]

    # Biases favour common tokens whatever the value is.
    unmoved, described = logits(torch.zeros_like(slots.values[0])), []
    # Training leaves some slots nearly idle, and their tokens mean nothing.
    peaks = strengths.amax(0).tolist()
    for index in sorted(chosen, key=lambda index: -peaks[index]):
        raised = _likeliest(decoder, logits(slots.values[index]) - unmoved, top)
        own = strengths[:, index]
        count = int((own > 0).sum())
        strongest = zip(*(x.tolist() for x in own.topk(min(facts, count))), strict=True)
        firing = [Firing(learned[i].prompt, learned[i].answer, share) for share, i in strongest]
        described.append(Slot(index, [token for token, _ in raised], count, firing))
    return described


def describe_layers(decoder: Decoder, adapter: Adapter, prompt: str, top: int) -> list[Layer]:
    without, with_slots = (_lens(decoder, prompt, edit, top) for edit in (NO_EDIT, adapter.edit))
    return list(map(Layer, range(len(without)), without, with_slots))


def _lens(decoder: Decoder, prompt: str, edit: Edit, top: int) -> list[list[tuple[str, float]]]:
    # Any answer will do: only the tokens before it are read.
    text = decoder.text(prompt, "it")
    pack, states = decoder.pack([text._replace(tokens=text.context)]), []
    with ExitStack() as hooks:
        for layer in range(decoder.architecture.depth):
            hook = decoder.parts.block_end(layer).register_forward_hook(
                lambda _, x, y: states.append(pack.unpadded(y)[-1].to(decoder.device))
            )
            hooks.enter_context(hook)
        decoder.hidden(pack, [edit])
    probabilities = decoder.logits(decoder.closed(torch.stack(states))).softmax(-1)
    return [_likeliest(decoder, row, top) for row in probabilities]


def _likeliest(decoder: Decoder, scores: Tensor, top: int) -> list[tuple[str, float]]:
    backend = decoder.tokenizer.backend
    # A head can be wider than the vocabulary.
    values, tokens = scores[: len(backend)].topk(min(top, len(scores), len(backend)))
    return list(zip((backend.decode([t]) for t in tokens.tolist()), values.tolist(), strict=True))
