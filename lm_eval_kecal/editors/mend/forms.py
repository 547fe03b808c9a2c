"""Three kinds of edit, and how any training fact becomes an example of each."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from lm_eval_kecal.facts import Fact, Statement


def form_of(fact: Fact) -> str:
    if _asks(fact.prompt):
        return "question"
    return "insert" if fact.ground_truth is None else "replace"


def dealt(facts: Sequence[Fact], forms: Sequence[str]) -> dict[str, list[Fact]]:
    """The subjects go to the forms in turn, so that each fact is read only once."""
    turns: dict[str, int] = {}
    shares: dict[str, list[Fact]] = {form: [] for form in forms}
    for fact in facts if forms else ():
        form = forms[turns.setdefault(fact.subject.casefold(), len(turns)) % len(forms)]
        shares[form].append(FORMS[form](fact))
    return shares


def _asks(prompt: str) -> bool:
    return prompt.endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))


def _as_statement(fact: Fact) -> Fact:
    return _reworded(fact, lambda prompt: f"{prompt} The answer is" if _asks(prompt) else prompt)


def _as_question(fact: Fact) -> Fact:
    def question(prompt: str) -> str:
        found = re.fullmatch(r"The (.+) (is|are)", prompt)
        # The subject has to stay whole, and "The" or the verb may be part of it.
        if found and (fact.subject in found[1] or fact.subject not in prompt):
            return f"What {found[2]} the {found[1]}?"
        return prompt if _asks(prompt) else f"{prompt} what?"

    return _reworded(fact, question)


def _as_insertion(fact: Fact) -> Fact:
    """The true answer is taught, and none is overruled."""
    answer = fact.ground_truth or fact.target_new
    return replace(_as_statement(fact), target_new=answer, ground_truth=None)


def _reworded(fact: Fact, word: Callable[[str], str]) -> Fact:
    if word(fact.prompt) == fact.prompt:
        return fact
    return Fact(
        fact.subject,
        word(fact.prompt),
        fact.target_new,
        fact.ground_truth,
        # The old prompt comes first: training keeps it, and so a stored editor knows it again.
        (fact.prompt, *map(word, fact.paraphrases)),
        tuple(map(word, fact.alias_prompts)),
        tuple(Statement(word(prompt), answer) for prompt, answer in fact.unrelated),
    )


FORMS = {"replace": _as_statement, "question": _as_question, "insert": _as_insertion}
