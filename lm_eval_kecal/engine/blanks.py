"""T5, which answers by filling a blank in a text."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.packing import Rows
from lm_eval_kecal.engine.tokens import Text, Tokenizer
from lm_eval_kecal.errors import InputError

# The first marks the blank. The decoder repeats it, fills the blank, and ends with the second.
SENTINELS = ("<extra_id_0>", "<extra_id_1>")
# T5's positions are relative, so its config need not name the window that it was trained with.
WINDOW = 512


def decoder_for(model: PreTrainedModel, tokenizer: Tokenizer, **options: Any) -> Decoder:
    kind = BlankFiller if Architecture.of(model.config).fills_blanks else Decoder
    return kind(model, tokenizer, **options)


class Padded(Rows):
    """A batch of the decoder's tokens, each row with what the encoder made of its text."""

    def __init__(self, tokens: Sequence[Sequence[int]], encoded: Sequence[Tensor]) -> None:
        super().__init__([len(row) for row in tokens])
        device, width = encoded[0].device, max(self.lengths)
        self.footprints = [width] * len(tokens)
        self.tokens = _padded_tokens(tokens, device)
        self.encoded = pad_sequence(list(encoded), True)
        # As attention adds it. Of any other form, transformers reads back whether it hides a token.
        self.encoded_mask = _mask(encoded, device)[:, None, None].to(self.encoded.dtype).log()
        places = [width * row + i for row, n in enumerate(self.lengths) for i in range(n)]
        self._places = torch.tensor(places, device=device)

    def unpadded(self, states: Tensor) -> Tensor:
        return states.flatten(0, -2)[self._places.to(states.device)]

    def padded(self, states: Tensor) -> Tensor:
        return pad_sequence(list(states.split(self.lengths)), True)


class BlankFiller(Decoder):
    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: Tokenizer,
        max_length: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, tokenizer, max_length or WINDOW, **options)
        self._scale = model.config.d_model**-0.5 if model.config.scale_decoder_outputs else 1

    def _set_attention(self, undo: ExitStack) -> None:
        """T5 keeps its own: prompts of one length go together, so little is padded."""

    @cached_property
    def _sentinels(self) -> list[int]:
        vocabulary = self.tokenizer.backend.get_added_vocab()
        if not all(sentinel in vocabulary for sentinel in SENTINELS):
            raise InputError(
                f"The tokenizer of {self.name} lacks {' and '.join(SENTINELS)}, which mark the "
                "blank that T5 fills. Use the model's own tokenizer."
            )
        return [vocabulary[sentinel] for sentinel in SENTINELS]

    def tokenise(self, query: str, answer: str, after: str = ".") -> Text:
        backend, blank = self.tokenizer.backend, self._sentinels[0]
        own = backend.encode(answer.strip(), add_special_tokens=False, verbose=False)
        source = backend.encode(f"{query} {SENTINELS[0]}{after}", verbose=False)
        if not own or source.count(blank) > 1:
            raise InputError(
                f"T5 cannot be asked for {answer!r} after {query[-80:]!r}: the answer needs a "
                f"token, and the prompt no {SENTINELS[0]} of its own. Reword them."
            )
        start = self.model.config.decoder_start_token_id
        return Text([start, blank, *own[:-1]], own, tuple(source))

    def text(self, prompt: str, answer: str) -> Text:
        """With the token that ends the answer, so that the model learns where to stop."""
        tokens, own, source = super().text(prompt, answer)
        return Text([*tokens, own[-1]], [*own, self._sentinels[1]], source)

    def encode(self, texts: Sequence[Text]) -> list[Tensor]:
        sources = list(dict.fromkeys(text.source for text in texts))
        with self.autocast():
            states = self.model.get_encoder()(
                input_ids=_padded_tokens(sources, self.device),
                attention_mask=_mask(sources, self.device),
            ).last_hidden_state
        by_source = {
            source: row[: len(source)] for source, row in zip(sources, states, strict=True)
        }
        return [by_source[text.source] for text in texts]

    def pack(self, texts: Sequence[Text], encoded: Sequence[Any] | None = None) -> Padded:
        return Padded([text.tokens for text in texts], encoded or self.encode(texts))

    def _run(self, pack: Padded) -> Tensor:
        # The padding is on the right, where no token looks.
        output = self.model.get_decoder()(
            input_ids=pack.tokens,
            encoder_hidden_states=pack.encoded,
            encoder_attention_mask=pack.encoded_mask,
            use_cache=False,
        )
        return output.last_hidden_state * self._scale

    def closed(self, states: Tensor) -> Tensor:
        return super().closed(states) * self._scale

    def _as_a_block_returns(self, states: Tensor, pack: Padded) -> Any:
        # The first block makes the position bias that all the others use.
        attention: Any = self.parts.blocks[0].get_submodule("layer.0.SelfAttention")
        width = pack.tokens.shape[1]
        return pack.padded(states), attention.compute_bias(width, width), None


def _padded_tokens(rows: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device=device)


def _mask(rows: Sequence[Any], device: torch.device) -> Tensor:
    return _padded_tokens([[1] * len(row) for row in rows], device)
