"""An edit's text, as tokens that go before every request of a task without facts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError


@dataclass(frozen=True)
class Lead:
    tokens: tuple[int, ...] = ()
    # If it starts with one. Otherwise that token may be a chat template's, and has to stay.
    bos: int | None = None

    @classmethod
    def of(cls, edit: Edit, decoder: Decoder) -> "Lead":
        """It takes half of the window at most, so the farthest demonstrations may go."""
        if not edit.prefix:
            return cls()
        for dropped in range(len(edit.demonstrations) + 1):
            text = "".join([*edit.demonstrations[dropped:], edit.prefix]).rstrip() + "\n"
            tokens = decoder.tokenizer.encode(text)
            if len(tokens) <= decoder.max_length // 2:
                bos = decoder.tokenizer.backend.bos_token_id
                return cls(tuple(tokens), bos if tokens[0] == bos else None)
        raise InputError(
            f"The facts take {len(tokens)} tokens of the prompt, over half of the model's window "
            f"of {decoder.max_length}. Edit fewer with edits=N, or use an editor of weights."
        )

    def before(self, context: Sequence[int]) -> tuple[int, ...]:
        return (*self.tokens, *self.without_bos(context))

    def without_bos(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[self.bos in tokens[:1] :]

    def before_rows(self, rows: Tensor, mask: Tensor, pad: int) -> tuple[Tensor, Tensor]:
        """For a batch that is padded on the left."""
        contexts = (row[kept.bool()].tolist() for row, kept in zip(rows, mask, strict=True))
        led = [rows.new_tensor(self.before(context)) for context in contexts]
        return (
            pad_sequence(led, True, pad, "left"),
            pad_sequence([torch.ones_like(row) for row in led], True, 0, "left"),
        )
