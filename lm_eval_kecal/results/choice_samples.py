"""What one logged multiple-choice sample tells: its choices, their scores and the right one."""

import ast
import re
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from pydantic import BaseModel, ConfigDict

from lm_eval_kecal import choices
from lm_eval_kecal.results.stored import NO_FILTER

SHOWN_CHARACTERS = 240


class LeftOutError(Exception):
    """Its message is the reason why a task has no calibration."""


class Line(BaseModel):
    """The task's metrics are its other fields."""

    model_config = ConfigDict(extra="allow")

    doc_id: int
    doc_hash: str
    prompt_hash: str
    filter: str = NO_FILTER
    target: Any
    arguments: Any
    filtered_resps: Any

    def metric(self, name: str) -> Any:
        return (self.model_extra or {}).get(name)


@dataclass(frozen=True)
class Sample:
    line: Line
    contexts: list[str]
    continuations: list[str]
    loglikelihoods: list[float]

    @classmethod
    def of(cls, line: Line) -> "Sample":
        try:
            requests = [line.arguments[f"gen_args_{n}"] for n in range(len(line.arguments))]
            pairs = [(request["arg_0"], request["arg_1"]) for request in requests]
            scores = [float(score) for score, _ in line.filtered_resps]
        except (KeyError, TypeError, ValueError):
            pairs, scores = [], []
        # With mutual information, each choice is also scored without its context.
        count = len(pairs) // (1 if line.metric("acc_mutual_info") is None else 2)
        texts = all(isinstance(text, str) for pair in pairs for text in pair)
        if not count or not texts or len(scores) != len(pairs):
            raise LeftOutError("its samples do not hold one loglikelihood for each choice")
        contexts, continuations = map(list, zip(*pairs[:count], strict=True))
        return cls(line, contexts, continuations, scores[:count])

    @property
    def choices_in_context(self) -> bool:
        return any(context != self.contexts[0] for context in self.contexts)

    def texts(self, delimiter: str) -> list[str]:
        return [continuation.removeprefix(delimiter) for continuation in self.continuations]

    def scores(self, delimiter: str, suffix: str) -> list[float]:
        lengths = [len(text) for text in self.texts(delimiter)]
        return choices.choice_scores(self.loglikelihoods, lengths, suffix)

    def lists_answers(self, delimiter: str) -> bool:
        target = str(self.line.target)
        if not target.startswith("[") or target in self.texts(delimiter):
            return False
        try:
            return isinstance(ast.literal_eval(target), list)
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            return False

    def golds(self, delimiter: str) -> set[int]:
        """The choices that the target may mean: logged as text, "1" is a place or a choice."""
        target, texts = str(self.line.target), self.texts(delimiter)
        places = {"False": 0, "True": 1} | {str(place): place for place in range(len(texts))}
        golds = {texts.index(target)} if target in texts else set()
        if target in places:
            golds.add(places[target])
        elif golds and re.fullmatch(r"-?\d+", target):
            # As a place it is out of range, and then the harness counts every choice wrong.
            golds.add(-1)
        return golds

    def is_unlabelled(self, delimiter: str) -> bool:
        """As in a test split whose answers are hidden."""
        return self.line.target in ("", "-1", "None") and not self.golds(delimiter)

    def shown(self, delimiter: str) -> tuple[str, list[str]]:
        """The question's end, and the choices."""
        if not self.choices_in_context:
            return _end(self.contexts[0]), self.texts(delimiter)
        start = commonprefix(self.contexts).rfind(" ") + 1  # noqa: RUF071 (text, not paths)
        question = f"{self.contexts[0][:start]}___{self.continuations[0]}"
        return _end(question), [_end(context[start:]) for context in self.contexts]


def _end(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else f"...{text[-SHOWN_CHARACTERS:]}"
