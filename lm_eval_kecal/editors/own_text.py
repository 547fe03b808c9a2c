"""Text that the model writes itself, in place of a corpus."""

from collections.abc import Iterator

import torch

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.sampling import sample_texts

# Model-written. Facts are about names, so some of these lead into one.
OPENINGS = (
    *("The", "In", "It", "We", "Question:", "When", "This", "A"),
    *("The name of the", "The film was directed by", "She was born in", "According to"),
    *("The city of", "His father,", "The winner of the", "The people in this list are"),
)
TEXT_LENGTH, TEXTS_AT_ONCE, TOP_K = 32, 64, 1000


def own_texts(decoder: Decoder, seed: int) -> Iterator[list[list[int]]]:
    """Endless batches of what the model writes."""
    openings = [decoder.tokenizer.encode(opening) for opening in OPENINGS]
    starts = openings * (TEXTS_AT_ONCE // len(openings))
    length = min(TEXT_LENGTH + 1, decoder.max_length)
    random = torch.Generator().manual_seed(seed)
    while True:
        yield sample_texts(decoder, starts, length, TOP_K, random)
