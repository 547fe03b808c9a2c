"""Loglikelihood and confidence of answers under edits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.progress import progress_bar

CONFIDENCES = ("answer", "token_mean", "first_token")
# A tree goes into one batch, and a joint edit has all of a run's probes.
MAX_BRANCHES = 16


@dataclass(frozen=True)
class Probe:
    """Scores `answer`, with its leading space, after `lead`, the edit's text and `query`."""

    query: str
    answer: str
    edit: Edit = NO_EDIT
    # Few-shot examples, or the start of a chat.
    lead: str = ""


@dataclass(frozen=True)
class Score:
    loglikelihood: float
    # Under teacher forcing, whether each token of the right answer was the model's first choice.
    hits: tuple[bool, ...]
    # The model's own greedy answer, as far as it was decoded, and its tokens' log-probabilities.
    said: str
    said_log_probs: tuple[float, ...]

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


def score(
    decoder: Decoder, probes: Sequence[Probe], decode: bool = True, label: str = "Scoring"
) -> list[Score]:
    """Score each probe under its own edit. Without `decode`, a wrong answer ends at its error."""
    families: dict[Edit | Probe, list[Probe]] = {}
    for probe in dict.fromkeys(probes):
        families.setdefault(probe if probe.edit is NO_EDIT else probe.edit, []).append(probe)
    trees = (
        _Tree([_branch(decoder, probe) for probe in family[start : start + MAX_BRANCHES]])
        for family in families.values()
        for start in range(0, len(family), MAX_BRANCHES)
    )
    scores: dict[Probe, Score] = {}
    with progress_bar(label, sum(map(len, families.values())), "prompt") as bar:
        for batch in decoder.budget("score").batches(trees, _Tree.size):
            scores |= _score_batch(decoder, batch, decode)
            bar.update(sum(len(tree.branches) for tree in batch))
    return [scores[probe] for probe in probes]


@dataclass
class _Branch:
    probe: Probe
    context: list[int]
    answer: list[int]
    said: list[int] = field(default_factory=list)
    said_log_probs: list[float] = field(default_factory=list)
    # Memory slots of the context and of all that was said but the last token.
    past: Sequence[int] = ()


class _Tree:
    """The probes of one edit. The tokens that they all start with are computed once."""

    def __init__(self, branches: list[_Branch]) -> None:
        self.branches = branches
        self.edit = branches[0].probe.edit
        columns = zip(*(branch.context[:-1] for branch in branches), strict=False)
        self.trunk = [tokens[0] for tokens in takewhile(lambda t: len(set(t)) == 1, columns)]

    def size(self) -> int:
        own = sum(len(b.context) + len(b.answer) - len(self.trunk) for b in self.branches)
        return len(self.trunk) + own


def _branch(decoder: Decoder, probe: Probe) -> _Branch:
    """Tokenise a probe with as many of its edit's demonstrations as the window holds."""
    edit = probe.edit
    for dropped in range(len(edit.demonstrations) + 1):
        text = "".join([probe.lead, *edit.demonstrations[dropped:], edit.prefix, probe.query])
        context, answer = decoder.tokenizer.encode_pair(text, probe.answer)
        length = len(context) + len(answer) - 1
        if length <= decoder.max_length:
            return _Branch(probe, context, answer)
    raise InputError(
        f"{probe.query!r:.200} and its answer take {length} tokens, but the model's window holds "
        f"{decoder.max_length}. Shorten the fact, use fewer shots or edits, or raise max_length."
    )


def _score_batch(decoder: Decoder, trees: list[_Tree], decode: bool) -> dict[Probe, Score]:
    memory = Memory()
    trunks = Pack([Span(tree.trunk) for tree in trees], decoder.device, memory, remember=True)
    if len(trunks.tokens):
        decoder.hidden(trunks, [tree.edit for tree in trees])
    branches = [branch for tree in trees for branch in tree.branches]
    spans = [
        Span((branch.context + branch.answer)[len(past) : -1], past)
        for tree, past in zip(trees, trunks.slots, strict=True)
        for branch in tree.branches
    ]
    pack = Pack(spans, decoder.device, memory, remember=True)
    hidden = decoder.hidden(pack, [branch.probe.edit for branch in branches])
    rows = [
        row
        for branch, end in zip(branches, pack.starts[1:], strict=True)
        for row in range(end - len(branch.answer), end)
    ]
    readings = iter(decoder.read(hidden, rows, [t for b in branches for t in b.answer]))

    forced = []
    for branch, slots in zip(branches, pack.slots, strict=True):
        right, best, best_log_probs = zip(*(next(readings) for _ in branch.answer), strict=True)
        hits = tuple(ours == theirs for ours, theirs in zip(best, branch.answer, strict=True))
        forced.append((sum(right), hits))
        # Up to and including its first error, teacher forcing is greedy decoding.
        known = len(hits) if all(hits) else hits.index(False) + 1
        branch.said, branch.said_log_probs = list(best[:known]), list(best_log_probs[:known])
        branch.past = slots[: len(branch.context) + known - 1]
    if decode:
        _finish_answers(decoder, branches, memory)

    scores = {}
    for branch, (loglikelihood, hits) in zip(branches, forced, strict=True):
        probe = branch.probe
        if not math.isfinite(loglikelihood + sum(branch.said_log_probs)):
            raise NumericsError(f"The score of {probe.query!r} -> {probe.answer.strip()!r}")
        said = decoder.tokenizer.backend.decode(branch.said)
        scores[probe] = Score(loglikelihood, hits, said, tuple(branch.said_log_probs))
    return scores


def _finish_answers(decoder: Decoder, branches: list[_Branch], memory: Memory) -> None:
    """Decode each wrong answer greedily to the right answer's length."""
    while branches := [branch for branch in branches if len(branch.said) < len(branch.answer)]:
        spans = [Span(branch.said[-1:], branch.past) for branch in branches]
        pack = Pack(spans, decoder.device, memory, remember=True)
        hidden = decoder.hidden(pack, [branch.probe.edit for branch in branches])
        readings = decoder.read(hidden, range(len(branches)), [0] * len(branches))
        for branch, slots, (_, token, log_prob) in zip(branches, pack.slots, readings, strict=True):
            branch.said.append(token)
            branch.said_log_probs.append(log_prob)
            branch.past = slots
