"""What is asked of a model, and what comes back."""

import math
from dataclasses import dataclass
from typing import Literal

from lm_eval_kecal.edit import NO_EDIT, Edit

CONFIDENCES = ("answer", "token_mean", "first_token")
# How far the model's own answer is followed:
#   forced   to its first error
#   length   to the right answer's length
#   free     to the end of a blank or, in a causal model, for the right answer's number of words
#   open     to the end of its sentence, whatever the right answer is
#   a tuple  as `length`, and as `open` for as long as it may become one of these answers
Decoding = Literal["forced", "length", "free", "open"] | tuple[str, ...]


@dataclass(frozen=True)
class Probe:
    """Scores `answer`, with its leading space, after `lead`, the edit's text and `query`."""

    query: str
    answer: str
    edit: Edit = NO_EDIT
    # Few-shot examples, or the start of a chat.
    lead: str = ""
    # What follows the answer. Only a model that fills blanks reads it.
    after: str = "."
    decoding: Decoding = "length"


@dataclass(frozen=True)
class Score:
    loglikelihood: float
    # Under teacher forcing, whether each token of the right answer was the model's first choice.
    hits: tuple[bool, ...]
    # The model's own greedy answer, to the right answer's length at most, and its tokens'
    # log-probabilities.
    said: str
    said_log_probs: tuple[float, ...]
    # The log-probability of the right answer's first token. A bare space tells nothing, so the
    # token after one counts with it.
    opening: float = math.nan
    # With free or open decoding: the model's whole answer and, if open, its log-probabilities.
    generated: str | None = None
    generated_log_probs: tuple[float, ...] = ()
    # The tokens of `said`, and the model's first choices under teacher forcing.
    said_tokens: tuple[int, ...] = ()
    forced_tokens: tuple[int, ...] = ()

    @property
    def is_greedy(self) -> bool:
        return all(self.hits)

    @property
    def token_accuracy(self) -> float:
        return sum(self.hits) / len(self.hits)

    def outcome(self, confidence: str) -> tuple[float, bool]:
        """(confidence, correct) under one of CONFIDENCES."""
        if confidence == "first_token":
            return math.exp(self.said_log_probs[0]), self.hits[0]
        if len(self.said_log_probs) < len(self.hits):
            raise ValueError(f"confidence={confidence} needs scores made with decode=True.")
        tokens = len(self.hits) if confidence == "token_mean" else 1
        return math.exp(sum(self.said_log_probs) / tokens), self.is_greedy
