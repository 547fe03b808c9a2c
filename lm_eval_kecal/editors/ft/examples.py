"""What fine-tuning learns from, and how it reaches the trained matrix."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.facts import Fact


@dataclass(frozen=True, eq=False)
class Example:
    """A text's tokens at which the matrix can affect the answer. Training changes none of this."""

    text: Text
    # What enters the matrix, and the residual stream after it.
    keys: Tensor
    residual: Tensor
    # Each unit's squared key, summed over all of the text's tokens.
    squares: Tensor
    # For `Decoder.pack`.
    encoded: Any


def training_texts(decoder: Decoder, facts: Sequence[Fact]) -> list[Text]:
    return [decoder.text(p, fact.target_new) for fact in facts for p in fact.training_prompts]


def read(decoder: Decoder, layer: int, texts: Sequence[Text]) -> Iterator[Example]:
    """In order, a batch at a time as they are asked for."""
    # No attention follows the last block, so its other tokens have no gradient.
    answers_only = layer == decoder.architecture.depth - 1
    for batch in decoder.budget("score").batches(texts, lambda text: text.size):
        encoded = decoder.encode(batch)
        pack = decoder.pack(batch, encoded)
        with nullcontext() if decoder.architecture.fills_blanks else decoder.stopping(layer):
            trace = decoder.trace(pack, layer)
        counts = [len(text.answer) for text in batch] if answers_only else pack.lengths
        rows = pack.last(counts)
        parts = (states[rows].split(counts) for states in (trace.keys, trace.residual))
        squares = (keys.float().square().sum(0) for keys in trace.keys.split(pack.lengths))
        yield from map(Example, batch, *parts, squares, encoded)
