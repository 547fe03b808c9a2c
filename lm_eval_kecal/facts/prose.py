"""Ordinary text, cut into the passages on which perplexity is measured."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.records import CONTROL_CHARACTER
from lm_eval_kecal.facts.sources import demo_prose, hub_file
from lm_eval_kecal.files import read_bytes

MAX_FILE_MIB = 64
PASSAGES, PASSAGE_WORDS, BLANK_WORDS = 400, 32, 3
WIKITEXT = "Salesforce/wikitext", "wikitext-2-raw-v1/test-00000-of-00001.parquet"


def ordinary_passages() -> list[str]:
    """Model-written prose that editors may learn from. No metric reads it."""
    return Path(__file__).with_name("ordinary.txt").read_text(encoding="utf-8").splitlines()


class Cloze(NamedTuple):
    """The answer and what comes after it have their leading spaces."""

    query: str
    answer: str
    after: str

    @classmethod
    def of(cls, words: Sequence[str], start: int, end: int) -> "Cloze":
        after = "".join(f" {word}" for word in words[end:])
        return cls(" ".join(words[:start]), " " + " ".join(words[start:end]), after or ".")

    @classmethod
    def scored(cls, words: Sequence[str], fills_blanks: bool) -> "Cloze":
        """A blank in the middle, or else all but the first word."""
        middle = len(words) // 2
        return cls.of(words, *((middle, middle + BLANK_WORDS) if fills_blanks else (1, len(words))))


@dataclass(frozen=True)
class Prose:
    name: str
    passages: tuple[tuple[str, ...], ...] = field(repr=False)
    # Others of the same length, for an editor's key statistics. lm_ppl reads none of their words.
    spare: tuple[str, ...] = field(repr=False)

    @classmethod
    def of(cls, name: str, text: str) -> "Prose":
        """Passages that lie evenly over the text and do not overlap."""
        words = text.split()
        count = min(PASSAGES, len(words) // PASSAGE_WORDS)
        if not count:
            raise InputError(
                f"{name} has {len(words)} words. Give text= at least {PASSAGE_WORDS}, with spaces "
                f"between them; {PASSAGES * PASSAGE_WORDS:,} are used."
            )
        starts = [index * len(words) // count for index in range(count + 1)]
        spare = (
            " ".join(words[start : start + PASSAGE_WORDS])
            for first, end in pairwise(starts)
            for start in range(first + PASSAGE_WORDS, end - PASSAGE_WORDS + 1, PASSAGE_WORDS)
        )
        passages = (tuple(words[start : start + PASSAGE_WORDS]) for start in starts[:-1])
        return cls(name, tuple(passages), tuple(spare))

    @staticmethod
    def words_for(spare: int) -> int:
        return (1 + -(-spare // PASSAGES)) * PASSAGES * PASSAGE_WORDS

    def describe_spare(self) -> dict[str, object]:
        return self._described(self.spare)

    def describe(self) -> dict[str, object]:
        return self._described([" ".join(words) for words in self.passages])

    def _described(self, passages: Sequence[str]) -> dict[str, object]:
        digest = hashlib.sha256("\n".join(passages).encode()).hexdigest()
        return {"name": self.name, "sha256": digest, "count": len(passages)}


def read_prose(name: str) -> Prose:
    path = Path(name).expanduser()
    try:
        text = read_bytes(path, MAX_FILE_MIB).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: {error}. Save it as plain text in UTF-8.") from None
    if hidden := CONTROL_CHARACTER.search(text):
        raise InputError(f"{path} holds the character {hidden[0]!r}. Save it as plain UTF-8 text.")
    return Prose.of(name, text)


@cache
def default_prose(demo: bool) -> Prose:
    if demo:
        return Prose.of("demo", demo_prose())
    from pyarrow.parquet import read_table

    fix = "Give --model_args text=FILE, a plain-text file of ordinary prose, or try facts=demo."
    lines = read_table(hub_file(*WIKITEXT, fix))["text"].to_pylist()
    return Prose.of("wikitext-2", "\n".join(lines))
