"""A probe while it is being scored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts.words import ARTICLES, content_words
from lm_eval_kecal.scoring.open_answers import MAX_TOKENS, first_sentence, may_become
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
    best: tuple[int, ...] = ()
    said: list[int] = field(default_factory=list)
    said_log_probs: list[float] = field(default_factory=list)

    @classmethod
    def of(cls, decoder: Decoder, probe: Probe) -> "Branch":
        """With as many of its edit's demonstrations as the window holds."""
        edit = probe.edit
        for dropped in range(len(edit.demonstrations) + 1):
            query = "".join([probe.lead, *edit.demonstrations[dropped:], edit.prefix, probe.query])
            text = decoder.tokenise(query, probe.answer, probe.after)
            branch = cls(decoder, probe, text)
            if decoder.holds(text := branch.longest if branch.is_open else text):
                return branch
        raise InputError(
            f"{probe.query!r:.200} and its answer take {text.size} tokens, but the model's window "
            f"holds {decoder.max_length}. Shorten the fact, use fewer shots or edits, or raise "
            "max_length."
        )

    @property
    def is_open(self) -> bool:
        return self.probe.decoding == "open" or isinstance(self.probe.decoding, tuple)

    @property
    def longest(self) -> Text:
        """With room for an open answer, so that the window never cuts one short."""
        spare = [0] * (MAX_TOKENS - len(self.text.answer))
        return self.text._replace(tokens=self.text.tokens + spare)

    @property
    def size(self) -> int:
        return (self.longest if self.probe.decoding == "open" else self.text).size

    def force(self, readings: Sequence[tuple[float, int, float]]) -> None:
        """Takes what `Decoder.read` gives at each of the answer's tokens."""
        self.log_probs, self.best, best_log_probs = zip(*readings, strict=True)
        # A model that says "unknown character" has not said the answer.
        unknown = self.decoder.tokenizer.unknown
        pairs = zip(self.best, self.text.answer, strict=True)
        self.hits = hits = tuple(ours == theirs != unknown for ours, theirs in pairs)
        # Up to and including its first error, teacher forcing is greedy decoding.
        known = len(hits) if all(hits) else hits.index(False) + 1
        self.said, self.said_log_probs = list(self.best[:known]), list(best_log_probs[:known])

    def goes_on(self, decode: bool) -> bool:
        decoding, beyond = self.probe.decoding, len(self.said) - len(self.text.answer)
        if beyond < 0 and (decode or self.is_open) and decoding != "forced":
            return True
        if self.is_open:
            text, ended = self._open()
            return not ended and (isinstance(decoding, str) or may_become(text, decoding))
        room = self.decoder.max_length - len(self.text.tokens)
        return decoding == "free" and beyond < min(SPARE_TOKENS, room) and not self._free()[1]

    def score(self) -> Score:
        probe, answer, decode = self.probe, self.text.answer, self.decoder.tokenizer.backend.decode
        if not math.isfinite(sum(self.log_probs) + sum(self.said_log_probs)):
            raise NumericsError(f"The score of {probe.query!r} -> {probe.answer.strip()!r}")
        generated, length = self._free()[0] if probe.decoding == "free" else None, 0
        if self.is_open:
            generated = self._open()[0]
            # An empty answer has the probability of the token that ended it.
            lengths = range(1, len(self.said))
            whole = (n for n in lengths if decode(self.said[:n]).startswith(generated))
            length = next(whole, len(self.said))
        return Score(
            loglikelihood=sum(self.log_probs),
            hits=self.hits,
            said=decode(self.said[: len(answer)]),
            said_log_probs=tuple(self.said_log_probs[: len(answer)]),
            opening=sum(self.log_probs[: 1 if decode(answer[:1]).strip() else 2]),
            generated=generated and generated.strip(),
            generated_log_probs=tuple(self.said_log_probs[:length]),
            said_tokens=tuple(self.said[: len(answer)]),
            forced_tokens=self.best,
        )

    def _until_special(self, tokens: list[int]) -> tuple[str, bool]:
        tokenizer = self.decoder.tokenizer
        end = next((i for i, token in enumerate(tokens) if token in tokenizer.endings), None)
        return tokenizer.backend.decode(tokens[:end]), end is not None

    def _open(self) -> tuple[str, bool]:
        """The open answer so far, and whether it has ended."""
        text, stopped = self._until_special(self.said[:MAX_TOKENS])
        sentence, ended = first_sentence(text)
        return sentence, stopped or ended or len(self.said) >= MAX_TOKENS

    def _free(self) -> tuple[str, bool]:
        """The free answer so far, and whether it has ended."""
        text, ended = self._until_special(self.said)
        if self.decoder.architecture.fills_blanks:
            return text, ended
        # A causal model marks no end, so it gets the right answer's number of words, on one line.
        text, line_break, _ = text.partition("\n")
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
        return text, ended or bool(line_break)
