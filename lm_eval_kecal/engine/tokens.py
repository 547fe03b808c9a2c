"""Text to tokens, split between prompt and answer as lm-eval's `hf` splits them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from lm_eval_kecal.errors import InputError


class Text(NamedTuple):
    """A prompt and its answer. The last `len(answer)` tokens are those that predict it."""

    tokens: list[int]
    answer: list[int]
    # What an encoder reads, where the model has one.
    source: tuple[int, ...] = ()

    @property
    def context(self) -> list[int]:
        return self.tokens[: len(self.tokens) - len(self.answer) + 1]

    @property
    def size(self) -> int:
        return len(self.source) + len(self.tokens)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.tokens), len(self.source)


@dataclass(frozen=True)
class Tokenizer:
    backend: PreTrainedTokenizerBase
    # None leaves it to the tokenizer.
    add_bos_token: bool | None = None

    @cached_property
    def unknown(self) -> int | None:
        """The token of characters that the vocabulary lacks. GPT-2's only stands in for one."""
        token = self.backend.unk_token_id
        return None if token == self.backend.eos_token_id else token

    @cached_property
    def endings(self) -> frozenset[int]:
        """The special tokens, each of which ends an answer."""
        return frozenset(self.backend.all_special_ids) - {self.unknown}

    def encode(self, text: str) -> list[int]:
        return self._encoding(text)["input_ids"]

    def encode_pair(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        """The context's own tokens, and those of the whole text that come after as many."""
        context_tokens = self.encode(context.rstrip())
        answer_tokens = self.encode(context + answer)[len(context_tokens) :]
        if not answer_tokens:
            raise InputError(
                f"The answer {answer!r} gets no token after {context[-80:]!r}. Reword it."
            )
        return context_tokens, answer_tokens

    def token_before(self, text: str, offset: int) -> int:
        """The index of the last token that holds a character before `offset`."""
        if not self.backend.is_fast:
            raise InputError("Finding a subject takes a fast tokenizer: use_fast_tokenizer=True.")
        spans = self._encoding(text, return_offsets_mapping=True)["offset_mapping"]
        return max(index for index, (start, end) in enumerate(spans) if start < min(offset, end))

    def fingerprint(self) -> list[int]:
        """Differs with the vocabulary, and with whether a BOS is added."""
        return self.encode("The capital of Côte d'Ivoire, since 1983, is Yamoussoukro.")

    def _encoding(self, text: str, **options: bool) -> Any:
        bos = self.backend.bos_token
        special = self.add_bos_token is not False and not (bos and text.startswith(bos))
        return self.backend(text, add_special_tokens=special, verbose=False, **options)
