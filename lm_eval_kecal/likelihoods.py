"""Loglikelihoods of token sequences, with every shared beginning computed once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, starmap

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import BLANK, Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import NumericsError
from lm_eval_kecal.prefixes import shared_length
from lm_eval_kecal.progress import progress_bar

# Attending to this many remembered tokens takes about the memory of computing one.
PAST_PER_TOKEN = 16


@dataclass(frozen=True, order=True)
class Continuation:
    """The last `length` of `tokens` are scored."""

    tokens: tuple[int, ...]
    length: int

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.tokens[:-1]


def loglikelihoods(
    decoder: Decoder, continuations: Sequence[Continuation], label: str = "Scoring"
) -> list[tuple[float, bool]]:
    """Each one's loglikelihood, and whether it is the greedy one."""
    # Sorted, a sequence shares the most with the one before it.
    ordered = sorted(set(continuations))
    shared = _shared(ordered)
    costs = {
        one: len(one.inputs) - known + math.ceil(known / PAST_PER_TOKEN)
        for one, known in zip(ordered, shared, strict=False)
    }
    results: dict[Continuation, tuple[float, bool]] = {}
    with progress_bar(label, len(ordered), "request") as bar:
        # batch_size counts questions, so that their choices stay together.
        questions = (
            list(own) for _, own in groupby(ordered, lambda one: one.tokens[: -one.length])
        )
        for part in decoder.budget("score").batches(questions, lambda q: sum(costs[c] for c in q)):
            batch = [one for question in part for one in question]
            results |= zip(batch, _score_batch(decoder, batch), strict=True)
            bar.update(len(batch))
    return [results[one] for one in continuations]


def _shared(ordered: Sequence[Continuation]) -> list[int]:
    """How many of each one's inputs the one before it starts with."""
    return [0, *starmap(shared_length, pairwise(one.inputs for one in ordered))]


def _score_batch(decoder: Decoder, batch: list[Continuation]) -> list[tuple[float, bool]]:
    # A layer remembers its tokens before it attends, so a span can continue one of its own pack.
    # A new memory hands out its slots in order.
    spans, places, count = [], [], 0
    rows: list[int] = []
    for one, known in zip(batch, _shared(batch), strict=True):
        fresh = one.inputs[known:]
        spans.append(Span(fresh, [BLANK + 1 + row for row in rows[:known]]))
        rows = [*rows[:known], *range(count, count + len(fresh))]
        count += len(fresh)
        places += rows[-one.length :]
    hidden = decoder.hidden(Pack(spans, decoder.device, Memory(), remember=True))
    targets = [token for one in batch for token in one.tokens[-one.length :]]
    readings = decoder.read(hidden, places, targets)
    results = []
    for one, end in zip(batch, accumulate(one.length for one in batch), strict=True):
        log_probs, best, _ = zip(*readings[end - one.length : end], strict=True)
        if not math.isfinite(sum(log_probs)):
            text = decoder.tokenizer.backend.decode(one.tokens[-32:])
            raise NumericsError(f"The score of the text that ends in {text!r}")
        results.append((sum(log_probs), best == one.tokens[-one.length :]))
    return results
