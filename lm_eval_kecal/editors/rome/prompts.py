"""The token sequences on which ROME fits a fact."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.rome.settings import SearchSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.sampling import sample_texts
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact

# ROME's recipe for generating contexts.
OPENINGS = ("The", "Therefore", "Because", "I", "You")
TOP_K = 5

OwnSettings = TypeVar("OwnSettings", bound=SearchSettings)


class Row(NamedTuple):
    tokens: list[int]
    # The index of the subject's last token.
    subject: int


@dataclass(frozen=True, eq=False)
class Prompts:
    fact: Fact
    answer: list[int]
    # The prompt and all but the answer's last token, in each context. Last, another text with the
    # subject: what the model says after it, the subject's essence, is to stay as it was.
    rows: list[Row]
    # The search starts from the model under this, which changes no block after the searched one.
    under: Edit = NO_EDIT

    @classmethod
    def of(
        cls, fact: Fact, templates: Sequence[str], decoder: Decoder, essence: str = "{}"
    ) -> "Prompts":
        tokenizer = decoder.tokenizer
        _, answer = tokenizer.encode_pair(fact.prompt, " " + fact.target_new)
        rows = []
        for template in templates:
            lead = template.removesuffix("{}")
            text = lead + fact.prompt
            subject = tokenizer.token_before(text, len(lead) + fact.subject_end)
            rows.append(Row(tokenizer.encode(text) + answer[:-1], subject))
        lead, rest = essence.split("{}")
        text = lead + fact.subject + rest
        subject = tokenizer.token_before(text, len(lead + fact.subject))
        rows.append(Row(tokenizer.encode(text), subject))
        if (length := max(len(row.tokens) for row in rows)) > decoder.max_length:
            raise InputError(
                f"The fact {fact!s:.200} takes {length} tokens in its longest context, but the "
                f"model's window holds {decoder.max_length}. Shorten it or raise max_length."
            )
        return cls(fact, answer, rows)

    @property
    def all_tokens(self) -> int:
        return sum(len(row.tokens) for row in self.rows)

    @property
    def live_tokens(self) -> int:
        return sum(len(row.tokens) - row.subject for row in self.rows)


def in_contexts(
    decoder: Decoder, settings: OwnSettings, facts: Sequence[Fact]
) -> tuple[OwnSettings, list[Prompts]]:
    """With the settings that name the contexts, since sampling depends on a device's rounding."""
    templates = settings.context_templates or tuple(
        generate_templates(decoder, settings.context_lengths, settings.seed)
    )
    prompts = [Prompts.of(fact, templates, decoder, settings.essence or "{}") for fact in facts]
    return settings.model_copy(update={"context_templates": templates}), prompts


def generate_templates(decoder: Decoder, shapes: Sequence[tuple[int, int]], seed: int) -> list[str]:
    """The bare prompt, and for each (length, count) that many contexts sampled from the model."""
    random = torch.Generator().manual_seed(seed)
    tokenizer = decoder.tokenizer
    templates = ["{}"]
    for length, count in shapes:
        openings = [tokenizer.encode(OPENINGS[index % len(OPENINGS)]) for index in range(count)]
        for text in sample_texts(decoder, openings, length, TOP_K, random):
            context = tokenizer.backend.decode(text, skip_special_tokens=True)
            templates.append(context.replace("{", "").replace("}", "") + ". {}")
    return templates
