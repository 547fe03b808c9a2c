"""Loglikelihood and confidence of answers under edits."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from lm_eval_kecal.edit import NO_EDIT, Edit, routed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.swapping import with_weights
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.scoring.branches import Branch
from lm_eval_kecal.scoring.passes import BlankPasses, CausalPasses
from lm_eval_kecal.scoring.probes import CONFIDENCES, Decoding, Probe, Score

__all__ = ["CONFIDENCES", "Decoding", "Probe", "Score", "score"]


def score(
    decoder: Decoder, probes: Sequence[Probe], decode: bool = True, label: str = "Scoring"
) -> list[Score]:
    """Score each probe under its own edit. Without `decode`, a wrong answer ends at its error."""
    edits = routed([probe.edit for probe in probes], [probe.query for probe in probes])
    probes = [replace(probe, edit=edit) for probe, edit in zip(probes, edits, strict=True)]
    kind = BlankPasses if decoder.architecture.fills_blanks else CausalPasses
    by_weights: dict[Edit, list[Probe]] = {}
    for probe in dict.fromkeys(probes):
        by_weights.setdefault(probe.edit if probe.edit.weights else NO_EDIT, []).append(probe)
    scores: dict[Probe, Score] = {}
    with progress_bar(label, sum(map(len, by_weights.values())), "prompt") as bar:
        for edit, own in by_weights.items():
            # Whole weights also change what runs outside `Decoder.hidden`: the head, an encoder.
            with with_weights(decoder.model, edit.weights):
                for trees in decoder.budget("score").batches(kind.trees(decoder, own), kind.size):
                    branches = [branch for tree in trees for branch in tree]
                    _follow(decoder, kind(decoder, trees), branches, decode)
                    scores |= {branch.probe: branch.score() for branch in branches}
                    bar.update(len(branches))
    return [scores[probe] for probe in probes]


def _follow(
    decoder: Decoder, passes: CausalPasses | BlankPasses, branches: list[Branch], decode: bool
) -> None:
    """Through the right answers, and then greedily through the model's own."""
    answers = [branch.text.answer for branch in branches]
    hidden, pack = passes.run(branches, [branch.text.tokens for branch in branches])
    targets = [token for answer in answers for token in answer]
    readings = iter(decoder.read(hidden, pack.last(map(len, answers)), targets))
    for branch in branches:
        branch.force(list(islice(readings, len(branch.text.answer))))
    while branches := [branch for branch in branches if branch.goes_on(decode)]:
        hidden, pack = passes.run(branches, [b.text.context + b.said for b in branches])
        next_ones = decoder.read(hidden, pack.last([1] * len(branches)), [0] * len(branches))
        for branch, (_, token, log_prob) in zip(branches, next_ones, strict=True):
            branch.said.append(token)
            branch.said_log_probs.append(log_prob)
