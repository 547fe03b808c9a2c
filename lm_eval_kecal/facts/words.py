"""Texts compared by their words."""

import re

ARTICLES = ("a", "an", "the")


def content_words(text: str) -> list[re.Match[str]]:
    """Its words but for the articles, unless it has no others."""
    words = list(re.finditer(r"\w+", text))
    return [word for word in words if word[0].casefold() not in ARTICLES] or words


def gist(text: str) -> tuple[str, ...]:
    """The same for texts that differ only in case, punctuation or articles."""
    return tuple(word[0].casefold() for word in content_words(text))


def wording(prompt: str) -> str:
    return " ".join(re.findall(r"\w+", prompt.casefold()))
