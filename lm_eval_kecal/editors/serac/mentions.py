"""Where a text names a subject, perhaps in another spelling, and what it asks about it."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lm_eval_kecal.facts.words import ARTICLES

WORD = re.compile(r"[\w\u0300-\u036f]+[+#]*")
NUMBER = re.compile(r".*\d.*|[ivx]{2,}|[vx]")
# Within a name, only these lie between two words.
JOINER = re.compile(r"[ \-\u2013]+")
EARLIER_SENTENCES = re.compile(r".*(?:\w\w[.!?]\s|\n)", re.DOTALL)
# A capital letter does not make these part of the name that follows.
OPENERS = (*ARTICLES, "in", "on", "at", "for", "to", "is", "was", "did", "does", "when", "after")
# Stands for the subject in a frame.
BLANK = "X"
# How many more words than the subject another name for it may have.
SPARE_WORDS = 3
# Shares of letter triples: of a subject's in a text that may name it, and of two spellings.
MIN_SHARED, SAME_WORD = 0.3, 0.5


class Mention(NamedTuple):
    words: tuple[str, ...]
    # The text from the start of its sentence, with BLANK in its place.
    frame: str


class Likeness(NamedTuple):
    """How a mention compares with a subject."""

    same: float
    spelling: float
    # The shares of the subject's words, and of the mention's, that the other lacks.
    missing: float
    added: float
    replaced: float
    other_numbers: float
    # One word more or less makes another name of a single word: Sudan, South Sudan.
    single_word: float

    @classmethod
    def of(cls, subject: Sequence[str], mention: Sequence[str]) -> "Likeness":
        same, missing, added = subject == mention, _lost(subject, mention), _lost(mention, subject)
        return cls(
            same=same,
            spelling=_overlap(subject, mention),
            missing=missing,
            added=added,
            replaced=bool(missing and added),
            other_numbers=[*filter(NUMBER.fullmatch, subject)]
            != [*filter(NUMBER.fullmatch, mention)],
            single_word=not same and min(len(subject), len(mention)) == 1,
        )


def words_of(text: str) -> tuple[str, ...]:
    return tuple(map(_folded, WORD.findall(text)))


def find(subject: tuple[str, ...], text: str) -> Mention | None:
    """The stretch of `text` that is most like the subject's words, widened to a whole name."""
    places, words = list(WORD.finditer(text)), words_of(text)
    if (span := _likest(subject, words)) is None:
        return None

    def goes_on(index: int, left: int) -> bool:
        gap, first = text[places[left].end() : places[left + 1].start()], places[index][0][0]
        return bool(JOINER.fullmatch(gap)) and (first.isupper() or first.isdigit())

    start, end = span
    while start > 0 and goes_on(start - 1, start - 1) and words[start - 1] not in OPENERS:
        start -= 1
    while end < len(words) and goes_on(end, end - 1):
        end += 1
    before, after = text[: places[start].start()], text[places[end - 1].end() :]
    if earlier := EARLIER_SENTENCES.match(before):
        before = before[earlier.end() :]
    # A name's closing bracket goes with it.
    if "(" in text[places[start].start() : places[end - 1].end()]:
        after = after.removeprefix(")")
    return Mention(words[start:end], f"{before}{BLANK}{after}".strip())


class Subjects:
    """Finds, among many subjects, the few that a text may name."""

    def __init__(self, subjects: Iterable[tuple[str, ...]]) -> None:
        self.subjects = list(dict.fromkeys(subjects))
        triples = list(map(_triples, self.subjects))
        self._sizes = np.array([max(1, len(own)) for own in triples])
        holders: dict[str, list[int]] = {}
        for index, own in enumerate(triples):
            for triple in own:
                holders.setdefault(triple, []).append(index)
        self._holders = {triple: np.array(own) for triple, own in holders.items()}

    def nearest(self, text: str, count: int) -> list[tuple[str, ...]]:
        held = [self._holders[t] for t in _triples(words_of(text)) if t in self._holders]
        if not held:
            return []
        shared = np.bincount(np.concatenate(held), minlength=len(self.subjects))
        (near,) = (shared >= MIN_SHARED * self._sizes).nonzero()
        # Those that are there whole come first, and of them the longest.
        order = np.lexsort((-shared[near], -shared[near] / self._sizes[near]))
        return [self.subjects[index] for index in near[order[:count]]]


def _likest(subject: tuple[str, ...], words: tuple[str, ...]) -> tuple[int, int] | None:
    for start in reversed(range(len(words))):
        if subject and words[start : start + len(subject)] == subject:
            return start, start + len(subject)
    kin = [index for index, word in enumerate(words) if any(_kin(word, own) for own in subject)]
    spans = [(i, j + 1) for i in kin for j in kin if 0 <= j - i < len(subject) + SPARE_WORDS]
    return max(
        spans,
        key=lambda span: (_overlap(subject, words[slice(*span)]), span[0] - span[1], span[0]),
        default=None,
    )


def _lost(words: Sequence[str], others: Sequence[str]) -> float:
    """Here an initial counts as the word that it starts."""
    kept = (
        any(_kin(w, other) or w[0] == other or other[0] == w for other in others) for w in words
    )
    return 1 - sum(kept) / len(words)


def _kin(word: str, other: str) -> bool:
    shorter, longer = sorted((word, other), key=len)
    shortened = len(shorter) >= (2 if len(longer) == 3 else 3) and longer.startswith(shorter)
    return shortened or _overlap([word], [other]) > SAME_WORD


def _overlap(words: Sequence[str], others: Sequence[str]) -> float:
    ours, theirs = _triples(words), _triples(others)
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def _triples(words: Iterable[str]) -> set[str]:
    return set().union(*map(_word_triples, words))


@lru_cache(maxsize=2**16)
def _word_triples(word: str) -> frozenset[str]:
    padded = f" {word} "
    return frozenset(padded[start : start + 3] for start in range(len(word)))


@lru_cache(maxsize=2**16)
def _folded(word: str) -> str:
    letters = unicodedata.normalize("NFKD", word.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter)) or word
