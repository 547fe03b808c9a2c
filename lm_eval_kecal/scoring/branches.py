"""A probe while it is being scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts.fact import ARTICLES, content_words
from lm_eval_kecal.scoring.probes import Probe, Score

# A free answer is cut off this many tokens past the right one's length.
SPARE_TOKENS = 8


@dataclass(eq=False)
class Branch:
    decoder: Decoder
    probe: Probe
    text: Text
    log_probs: Sequence[float] = ()
    hits: tuple[bool, ...] = ()
    said: list[int] = field(default_factory=list)
    said_log_probs: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, decoder: Decoder, probe: Probe) -> "Branch":
        """With as many of its edit's demonstrations as the window holds."""
        edit = probe.edit
        for dropped in range(len(edit.demonstrations) + 1):
            query = "".join([probe.lead, *edit.demonstrations[dropped:], edit.prefix, probe.query])
            text = decoder.tokenise(query, probe.answer, probe.after)
            if decoder.holds(text):
                return cls(decoder, probe, text)
        raise InputError(
            f"{probe.query!r:.200} and its answer take {text.size} tokens, but the model's window "
            f"holds {decoder.max_length}. Shorten the fact, use fewer shots or edits, or raise "
            "max_length."
        )

    def force(self, readings: Sequence[tuple[float, int, float]]) -> None:
        """Takes what `Decoder.read` gives at each of the answer's tokens."""
        self.log_probs, best, best_log_probs = zip(*readings, strict=True)
        # A model that says "unknown character" has not said the answer.
        unknown = self.decoder.tokenizer.unknown
        pairs = zip(best, self.text.answer, strict=True)
        self.hits = hits = tuple(ours == theirs != unknown for ours, theirs in pairs)
        # Up to and including its first error, teacher forcing is greedy decoding.
        known = len(hits) if all(hits) else hits.index(False) + 1
        self.said, self.said_log_probs = list(best[:known]), list(best_log_probs[:known])

    def goes_on(self, decode: bool) -> bool:
        decoding, beyond = self.probe.decoding, len(self.said) - len(self.text.answer)
        if beyond < 0 and decode and decoding != "forced":
            return True
        room = self.decoder.max_length - len(self.text.tokens)
        return decoding == "free" and beyond < min(SPARE_TOKENS, room) and not self._free()[1]

    def score(self) -> Score:
        probe, answer, decode = self.probe, self.text.answer, self.decoder.tokenizer.backend.decode
        if not math.isfinite(sum(self.log_probs) + sum(self.said_log_probs)):
            raise NumericsError(f"The score of {probe.query!r} -> {probe.answer.strip()!r}")
        return Score(
            loglikelihood=sum(self.log_probs),
            hits=self.hits,
            said=decode(self.said[: len(answer)]),
            said_log_probs=tuple(self.said_log_probs[: len(answer)]),
            opening=sum(self.log_probs[: 1 if decode(answer[:1]).strip() else 2]),
            generated=self._free()[0].strip() if probe.decoding == "free" else None,
        )

    def _free(self) -> tuple[str, bool]:
        """The free answer so far, and whether it has ended."""
        tokenizer = self.decoder.tokenizer
        end = next((i for i, token in enumerate(self.said) if token in tokenizer.endings), None)
        text = tokenizer.backend.decode(self.said[:end])
        if self.decoder.architecture.fills_blanks:
            return text, end is not None
        # A causal model marks no end, so it gets as many words as the right answer has.
        wanted = content_words(self.probe.answer)
        counts_articles = any(word[0].casefold() in ARTICLES for word in wanted)
        words = [
            w for w in content_words(text) if counts_articles or w[0].casefold() not in ARTICLES
        ]
        if 0 < len(wanted) <= len(words):
            cut = words[len(wanted) - 1].end()
            # The next token may still lengthen the last word, or finish its last character.
            if text[cut:].rstrip("\N{REPLACEMENT CHARACTER}"):
                return text[:cut], True
        return text, end is not None
