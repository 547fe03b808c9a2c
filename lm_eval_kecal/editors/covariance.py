"""The keys that an edit is to leave alone, as the inverse of their second moment."""

from collections.abc import Iterator, Sequence
from itertools import islice

import torch
from torch import Tensor

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.engine.sampling import sample_texts
from lm_eval_kecal.progress import progress_bar

# Model-written. Facts are about names, so some of these lead into one.
OPENINGS = (
    *("The", "In", "It", "We", "Question:", "When", "This", "A"),
    *("The name of the", "The film was directed by", "She was born in", "According to"),
    *("The city of", "His father,", "The winner of the", "The people in this list are"),
)
TEXT_LENGTH, TEXTS_AT_ONCE, TOP_K = 32, 64, 1000
TOKENS_PER_UNIT = 4
# Added to the diagonal, as a share of its mean: there are few tokens for so many units.
RIDGE = 0.01
# A token of an edited fact counts as this many of ordinary text.
FACT_WEIGHT = 10


def own_texts(decoder: Decoder, seed: int) -> Iterator[list[list[int]]]:
    """Endless batches of what the model writes."""
    openings = [decoder.tokenizer.encode(opening) for opening in OPENINGS]
    starts = openings * (TEXTS_AT_ONCE // len(openings))
    length = min(TEXT_LENGTH + 1, decoder.max_length)
    random = torch.Generator().manual_seed(seed)
    while True:
        yield sample_texts(decoder, starts, length, TOP_K, random)


class KeyCovariance:
    """Starts from text that the model writes itself, so it needs no corpus."""

    def __init__(self, decoder: Decoder, layer: int, seed: int) -> None:
        self._layer = layer
        width = self._keys(decoder, [decoder.tokenizer.encode(OPENINGS[-1])]).shape[1]
        rounds = -(-TOKENS_PER_UNIT * width // (TEXT_LENGTH * TEXTS_AT_ONCE))
        moment = torch.zeros(width, width, device=decoder.device)
        with progress_bar("Writing text for key statistics", rounds * TEXTS_AT_ONCE, "text") as bar:
            for texts in islice(own_texts(decoder, seed), rounds):
                keys = self._keys(decoder, texts)
                moment.addmm_(keys.T, keys)
                bar.update(len(texts))
        moment.diagonal().add_(RIDGE * moment.diagonal().mean())
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(moment.double()))

    def add(self, decoder: Decoder, texts: Sequence[list[int]]) -> None:
        """By Woodbury's identity. Edits of this layer do not change its keys."""
        for batch in decoder.budget("fit").batches(texts, len):
            keys = self._keys(decoder, batch).double()
            weighed = keys @ self.inverse
            gram = weighed @ keys.T
            gram.diagonal().add_(1 / FACT_WEIGHT)
            self.inverse.addmm_(weighed.T, torch.linalg.solve(gram, weighed), alpha=-1)

    def _keys(self, decoder: Decoder, texts: Sequence[list[int]]) -> Tensor:
        pack = Pack([Span(text) for text in texts], decoder.device)
        # A text's first token has outsized activations.
        return decoder.trace(pack, self._layer).keys[pack.positions > 0].float()
