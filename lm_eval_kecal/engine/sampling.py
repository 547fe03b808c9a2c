"""Text drawn from the model."""

import torch

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.engine.read_back import read_back


def sample_texts(
    decoder: Decoder, openings: list[list[int]], length: int, top_k: int, random: torch.Generator
) -> list[list[int]]:
    """Each opening, continued to `length` tokens among the `top_k` likeliest."""
    texts = [list(opening) for opening in openings]
    memory, spans = Memory(), [Span(opening) for opening in openings]
    for _ in range(length - min(map(len, texts))):
        pack = Pack(spans, decoder.device, memory, remember=True)
        logits = decoder.logits(decoder.hidden(pack)[[end - 1 for end in pack.starts[1:]]])
        best, candidates = read_back(logits.topk(min(top_k, logits.shape[1])))
        drawn = candidates.gather(1, best.softmax(-1).multinomial(1, generator=random))
        spans = [Span(*pair) for pair in zip(drawn.tolist(), pack.slots, strict=True)]
        for text, span in zip(texts, spans, strict=True):
            text += span.tokens
    return [text[:length] for text in texts]
