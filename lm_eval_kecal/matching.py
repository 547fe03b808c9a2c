"""How well a generated answer matches the right one."""

from collections import Counter

from lm_eval_kecal.facts.words import gist


def exact_match(generated: str, answer: str) -> float:
    return float(_words(generated) == _words(answer))


def f1(generated: str, answer: str) -> float:
    ours, theirs = Counter(_words(generated)), Counter(_words(answer))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def _words(text: str) -> tuple[str, ...]:
    # An answer that is all punctuation must not match every other such text.
    return gist(text) or (text.strip(),)
