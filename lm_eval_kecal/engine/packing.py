"""Many sequences in one row of tokens.

Everything but attention treats tokens one by one, so it runs on the packed row with no padding.
Attention, which transformers lets us replace, sets the sequences apart again.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from lm_eval_kecal.engine.batching import Budget
from lm_eval_kecal.engine.memory import BLANK, Memory
from lm_eval_kecal.prefixes import shared_length

ATTENTION = "kecal_packed"
# Each span gets a copy of its past, padded to the longest in its bucket. Up to this length, that
# costs little. Spans that share more take one copy together.
SHORT_PAST = 128


class Span(NamedTuple):
    """Tokens to compute, after the remembered tokens whose slots are `past`."""

    tokens: Sequence[int]
    past: Sequence[int] = ()


@dataclass
class _Bucket:
    """Spans of similar length, padded to one shape for attention, or one row of a family."""

    rows: int
    width: int
    keys: int
    # (rows, width): how far each query may look.
    positions: Tensor
    has_past: bool
    # For a family: each key's position, and for each query the keys of the other spans.
    key_positions: Tensor | None = None
    foreign: Tensor | None = None


class Rows:
    """Where the tokens of one forward pass lie. Outside the model, they are never padded."""

    def __init__(self, lengths: list[int]) -> None:
        self.lengths = lengths
        self.starts = list(accumulate(lengths, initial=0))
        # How many places each sequence takes inside the model.
        self.footprints = lengths

    def last(self, counts: Iterable[int]) -> list[int]:
        """The rows of that many last tokens of each sequence."""
        ends = zip(counts, self.starts[1:], strict=False)
        return [row for count, end in ends for row in range(end - count, end)]

    def unpadded(self, states: Tensor) -> Tensor:
        return states.flatten(0, -2)


class Pack(Rows):
    """The layout of one forward pass. With `remember`, its tokens go into `memory`."""

    def __init__(
        self,
        spans: Sequence[Span],
        device: torch.device,
        memory: Memory | None = None,
        remember: bool = False,
    ) -> None:
        def tensor(values: Sequence[Any]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        super().__init__([len(span.tokens) for span in spans])
        self.tokens = tensor([token for span in spans for token in span.tokens])
        self.positions = tensor([len(s.past) + i for s in spans for i in range(len(s.tokens))])
        self._memory = memory or Memory()
        fresh = self._memory.reserve(len(self.tokens)) if remember else []
        self._fresh = tensor(fresh) if remember else None
        # For each span, the `past` of a span that continues it.
        self.slots = [
            [*span.past, *fresh[start : start + len(span.tokens)]]
            for span, start in zip(spans, self.starts, strict=False)
        ]

        def size_class(index: int) -> tuple[int, int]:
            past = len(spans[index].past) // SHORT_PAST
            return (self.lengths[index] - 1).bit_length(), past.bit_length()

        self._buckets: list[_Bucket] = []
        self._masks: dict[tuple[Any, ...], Tensor] = {}
        # Where each token goes among the padded queries and keys, and what else the keys hold.
        query_places, key_places = [0] * len(self.tokens), [0] * len(self.tokens)
        past_slots: list[int] = []
        queries = 0

        def place(index: int, past: Sequence[int], width: int, keys: int) -> None:
            nonlocal queries
            length, own = self.lengths[index], slice(self.starts[index], self.starts[index + 1])
            first_key = len(past_slots) + len(past)
            query_places[own] = range(queries, queries + length)
            key_places[own] = range(first_key, first_key + length)
            past_slots.extend([*past, *[BLANK] * (keys - len(past))])
            queries += width

        alone = {index for index, length in enumerate(self.lengths) if length}
        for shared, members in _families(spans):
            alone.difference_update(members)
            past_slots += spans[members[0]].past[:shared]
            for index in members:
                length, past = self.lengths[index], spans[index].past[shared:]
                place(index, past, length, len(past) + length)
            self._buckets.append(_family_bucket([spans[i] for i in members], shared, device))
        for _, group in groupby(sorted(sorted(alone), key=size_class), size_class):
            members = list(group)
            width = max(self.lengths[i] for i in members)
            keys = max(self.lengths[i] + len(spans[i].past) for i in members)
            for index in members:
                place(index, spans[index].past, width, keys)
            pasts = [len(spans[i].past) for i in members]
            positions = (tensor(pasts)[:, None] + tensor(range(width))).clamp(max=keys - 1)
            self._buckets.append(_Bucket(len(members), width, keys, positions, any(pasts)))
        self._query_places, self._key_places = tensor(query_places), tensor(key_places)
        self._past_slots = tensor(past_slots)

    def attend(
        self,
        layer: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
    ) -> Tensor:
        """Attention over tensors of shape (tokens, heads, head width)."""
        device = query.device
        if self._fresh is not None:
            self._memory.write(layer, self._fresh.to(device), key, value)
        if any(bucket.has_past for bucket in self._buckets):
            keys, values = self._memory.read(layer, self._past_slots.to(device))
        else:
            keys, values = (x.new_zeros(len(self._past_slots), *x.shape[1:]) for x in (key, value))
        query_counts = [bucket.rows * bucket.width for bucket in self._buckets]
        key_counts = [bucket.rows * bucket.keys for bucket in self._buckets]
        query_places, key_places = self._query_places.to(device), self._key_places.to(device)
        queries = query.new_zeros(sum(query_counts), *query.shape[1:])
        outputs = [
            self._attend_within(index, padded, scale, window)
            for index, padded in enumerate(
                zip(
                    queries.index_copy_(0, query_places, query).split(query_counts),
                    keys.index_copy_(0, key_places, key).split(key_counts),
                    values.index_copy_(0, key_places, value).split(key_counts),
                    strict=True,
                )
            )
        ]
        return torch.cat(outputs).index_select(0, query_places)

    def _attend_within(
        self, index: int, padded: tuple[Tensor, Tensor, Tensor], scale: float, window: int | None
    ) -> Tensor:
        query, key, value = padded
        bucket = self._buckets[index]
        heads, key_heads = query.shape[1], key.shape[1]
        key, value = (x.unflatten(0, (bucket.rows, -1)).transpose(1, 2) for x in (key, value))
        query = query.unflatten(0, (bucket.rows, -1)).transpose(1, 2)
        if not bucket.has_past and bucket.keys <= (window or bucket.keys):
            output = scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=scale, enable_gqa=heads != key_heads
            )
        else:
            # Heads that share their keys become one longer query, so no key is copied.
            sharing = heads // key_heads
            mask = self._mask(index, sharing, window, query)
            output = scaled_dot_product_attention(
                query.reshape(bucket.rows, key_heads, sharing * bucket.width, -1),
                key,
                value,
                attn_mask=mask,
                scale=scale,
            ).reshape(bucket.rows, heads, bucket.width, -1)
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, index: int, sharing: int, window: int | None, like: Tensor) -> Tensor:
        name = (index, sharing, window, like.device, like.dtype)
        if name not in self._masks:
            bucket = self._buckets[index]
            positions = bucket.positions.to(like.device).repeat(1, sharing)[:, None, :, None]
            keys = bucket.key_positions
            keys = torch.arange(bucket.keys, device=like.device) if keys is None else keys
            behind = positions - keys.to(like.device)
            hidden = (behind < 0) | (behind >= (window or bucket.keys))
            if bucket.foreign is not None:
                hidden |= bucket.foreign.to(like.device).repeat(sharing, 1)
            self._masks[name] = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[name]


def _families(spans: Sequence[Span]) -> Iterator[tuple[int, list[int]]]:
    """The spans whose pasts start alike, with how many slots they share."""
    by_start: dict[tuple[int, ...], list[int]] = {}
    for index, span in enumerate(spans):
        if span.tokens and len(span.past) > SHORT_PAST:
            by_start.setdefault(tuple(span.past[:SHORT_PAST]), []).append(index)
    for members in by_start.values():
        shared = shared_length(*(spans[index].past for index in members))
        # A query also looks at its relatives' keys, to no use. So they are kept fewer.
        sizes = {i: len(spans[i].past) + len(spans[i].tokens) - shared for i in members}
        for family in Budget(shared).batches(members, sizes.__getitem__):
            if family[1:]:
                yield shared, family


def _family_bucket(spans: Sequence[Span], shared: int, device: torch.device) -> _Bucket:
    ends = [len(span.past) + len(span.tokens) for span in spans]
    queries = [(i, at) for i, end in enumerate(ends) for at in range(len(spans[i].past), end)]
    keys = [(-1, at) for at in range(shared)]
    keys += [(i, at) for i, end in enumerate(ends) for at in range(shared, end)]
    (askers, positions), (owners, key_positions) = (
        torch.tensor(pairs, device=device).T for pairs in (queries, keys)
    )
    foreign = (owners >= 0) & (owners != askers[:, None])
    return _Bucket(1, len(queries), len(keys), positions[None], True, key_positions, foreign)


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    kecal_pack: Pack,
    scaling: float,
    sliding_window: int | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    layer: Any = module.layer_idx
    query, key, value = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    return kecal_pack.attend(layer, query, key, value, scaling, sliding_window)[None], None


AttentionInterface.register(ATTENTION, _packed_attention)
