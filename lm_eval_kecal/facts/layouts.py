"""The names that files give to a fact's fields: KnowEdit's, ROME's, EasyEdit's and MEND's."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, lru_cache

REQUIRED_FIELDS = ("subject", "prompt", "target_new")
PROBE_NAMES = (
    *("portability", "portability_prompt", "portability_ground_truth"),
    *("locality", "locality_prompt", "locality_ground_truth", "neighborhood_prompts"),
)
# By field. Of two names for a single value, the first counts.
NAMES = {
    "subject": ("subject",),
    "prompt": ("prompt",),
    "target_new": ("target_new",),
    "ground_truth": ("ground_truth", "target_true"),
    "paraphrases": (
        *("rephrase", "rephrase_prompt", "paraphrases"),
        *("paraphrase", "paraphrase_prompts", "rephrase_prompts"),
    ),
    "train_paraphrases": ("train_paraphrases", "train_paraphrase"),
    **{name: (name,) for name in PROBE_NAMES},
}
# These are common words, so they count only where `src` stands in the place of `prompt`.
MEND_NAMES = {
    "prompt": "src",
    "target_new": "alt",
    "ground_truth": "answers",
    "locality_prompt": "loc",
    "locality_ground_truth": "loc_ans",
}
# These take any number of names, also numbered ones such as paraphrase_2.
LIST_FIELDS = ("paraphrases", "train_paraphrases")
# The published layouts have these, and no task needs them.
UNUSED = (
    *("id", "case_id", "pararel_idx", "relation_id", "requested_rewrite"),
    *("attribute_prompts", "generation_prompts", "pred", "cond"),
)
# Lets "rephrse" be "rephrase", but not "probability" be "portability".
SIMILARITY = 0.85


@dataclass(frozen=True)
class Layout:
    """What the keys of a record, or the columns of a table, stand for."""

    names: tuple[str, ...]
    # By field, its places among the names.
    places: dict[str, list[int]]
    ignored: list[int]

    @cached_property
    def missing(self) -> list[str]:
        return [field for field in REQUIRED_FIELDS if field not in self.places]

    @property
    def has_alt(self) -> bool:
        """Whether the new answer is MEND's `alt`."""
        return squashed(self.names[self.places["target_new"][0]]) == MEND_NAMES["target_new"]

    def meant(self, place: int) -> str | None:
        """The name that an ignored one is a slip for, by the look of it."""
        wanted = {
            squashed(name): name
            for field, names in NAMES.items()
            if field not in self.places or field in LIST_FIELDS
            for name in names
        }
        stem, _ = _numbered(squashed(self.names[place]))
        close = get_close_matches(stem, wanted, 1, SIMILARITY)
        return wanted[close[0]] if close else None


@lru_cache(maxsize=256)
def layout_of(names: tuple[str, ...]) -> Layout:
    plain = [squashed(name) for name in names]
    known = _known_names(plain)
    found: dict[str, list[tuple[int, int, int]]] = {}
    for place, name in enumerate(plain):
        stem, number = _numbered(name)
        if stem in known and (stem == name or known[stem][0] in LIST_FIELDS):
            field, rank = known[stem]
            found.setdefault(field, []).append((rank, number, place))
    places = {
        field: [at for rank, _, at in sorted(own) if field in LIST_FIELDS or rank == min(own)[0]]
        for field, own in found.items()
    }
    read, unused = {at for own in places.values() for at in own}, set(map(squashed, UNUSED))
    ignored = [at for at, name in enumerate(plain) if at not in read and name not in unused]
    return Layout(names, places, ignored)


def squashed(name: str) -> str:
    """The same for "target_new", "Target New" and "targetNew"."""
    return re.sub(r"[\W_]", "", name.casefold())


def _numbered(name: str) -> tuple[str, int]:
    stem = name.rstrip("0123456789")
    return stem, int(name[len(stem) :][:9] or 0)


def _known_names(present: Collection[str]) -> dict[str, tuple[str, int]]:
    """By squashed name, its field and its rank among that field's names."""
    known = {
        squashed(name): (field, rank)
        for field, names in NAMES.items()
        for rank, name in enumerate(names)
    }
    if "prompt" not in present and MEND_NAMES["prompt"] in present:
        known |= {squashed(name): (field, len(NAMES[field])) for field, name in MEND_NAMES.items()}
    return known
