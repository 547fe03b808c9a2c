"""What MEND reads from the base model: the factors of a gradient, and the states of a text."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.facts import Fact


@dataclass(frozen=True)
class Site:
    """The MLP matrices of the last blocks."""

    architecture: Architecture
    blocks: int

    @property
    def first_block(self) -> int:
        return self.architecture.depth - self.blocks

    @property
    def modules(self) -> list[str]:
        layers = range(self.first_block, self.architecture.depth)
        return [name for layer in layers for name in self.architecture.mlp_matrices(layer)]


class Factors(NamedTuple):
    """A matrix's gradient is `inputs.T @ gradients`. Each has one row a token."""

    inputs: Tensor
    gradients: Tensor


@dataclass(frozen=True, eq=False)
class Passage:
    """A text as the base model sees it. Training changes none of this."""

    text: Text
    # What enters the first edited block.
    residual: Tensor
    # What enters the head.
    hidden: Tensor
    # By module, for the loss of the answer.
    factors: dict[str, Factors]


class Cue(NamedTuple):
    """The text whose gradient makes a fact's edit. Only its last `rows` tokens give factors."""

    text: Text
    rows: int

    @classmethod
    def of(cls, decoder: Decoder, fact: Fact, instruction: str | None = None) -> "Cue":
        text = bare = decoder.text(fact.prompt, fact.target_new)
        if instruction:
            # After a space, the prompt's first word would be other tokens than in a query.
            text = decoder.text(f"{instruction}\n{fact.prompt}", fact.target_new)
        return cls(text, len(bare.tokens))

    def cut(self, passage: Passage) -> Passage:
        pairs = passage.factors.items()
        factors = {name: Factors(*(x[-self.rows :] for x in pair)) for name, pair in pairs}
        return replace(passage, factors=factors)


def read_cues(decoder: Decoder, site: Site, cues: Sequence[Cue]) -> Iterator[list[Passage]]:
    waiting = iter(cues)
    for batch in read(decoder, site, [cue.text for cue in cues]):
        yield [next(waiting).cut(passage) for passage in batch]


def read(
    decoder: Decoder, site: Site, texts: Sequence[Text], with_factors: bool = True
) -> Iterator[list[Passage]]:
    """The passages, a batch at a time, in the model's dtype and on its device."""
    work = "fit" if with_factors else "score"
    for batch in decoder.budget(work).batches(texts, lambda text: len(text.tokens)):
        yield _read_batch(decoder, site, batch, site.modules if with_factors else [])


def _read_batch(
    decoder: Decoder, site: Site, texts: list[Text], modules: list[str]
) -> list[Passage]:
    pack = decoder.pack(texts)
    inputs: dict[str, Tensor] = {}
    outputs: dict[str, Tensor] = {}

    def record(name: str, _: nn.Module, x: tuple[Tensor, ...], y: Tensor) -> None:
        # The graph starts here, so nothing below the edited blocks is kept or differentiated.
        inputs[name], outputs[name] = x[0].detach(), y if y.requires_grad else y.requires_grad_()

    with ExitStack() as hooks, torch.enable_grad():
        for name in modules:
            module = decoder.model.get_submodule(name)
            hooks.enter_context(module.register_forward_hook(partial(record, name)))
        trace = decoder.trace(pack, site.first_block - 1)
        gradients: Sequence[Tensor] = ()
        if modules:
            logits = decoder.logits(trace.hidden[pack.last(len(text.answer) for text in texts)])
            answers = torch.tensor([t for text in texts for t in text.answer], device=logits.device)
            loss = cross_entropy(logits, answers, reduction="sum")
            gradients = torch.autograd.grad(loss, [outputs[name] for name in modules])

    last_block = site.architecture.mlp_matrices(site.architecture.depth - 1)
    passages = []
    for text, start, end in zip(texts, pack.starts, pack.starts[1:], strict=False):
        factors = {}
        for name, gradient in zip(modules, gradients, strict=True):
            # No attention follows the last block, so its other tokens have no gradient.
            rows = slice(end - len(text.answer) if name in last_block else start, end)
            factors[name] = Factors(*(x.flatten(0, -2)[rows] for x in (inputs[name], gradient)))
        passages.append(
            Passage(text, trace.residual[start:end], trace.hidden.detach()[start:end], factors)
        )
    return passages
