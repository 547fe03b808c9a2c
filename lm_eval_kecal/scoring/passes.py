"""The forward passes of one batch, on each kind of model. What probes share is computed once."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.engine.blanks import Padded
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Rows, Span
from lm_eval_kecal.prefixes import shared_length
from lm_eval_kecal.scoring.branches import Branch
from lm_eval_kecal.scoring.probes import Probe

# A tree goes into one batch, and a joint edit has all of a run's probes.
MAX_BRANCHES = 16
# Behind a long text, this many are still less work than the text.
MAX_BRANCHES_BEHIND_TEXT = 64
# The branches that share work.
Tree = list[Branch]


class CausalPasses:
    """The probes of one edit share the tokens that they all start with."""

    @staticmethod
    def trees(decoder: Decoder, probes: Sequence[Probe]) -> Iterator[Tree]:
        families: dict[object, list[Probe]] = {}
        for probe in probes:
            families.setdefault(probe if probe.edit is NO_EDIT else probe.edit, []).append(probe)
        for family in families.values():
            most = MAX_BRANCHES_BEHIND_TEXT if family[0].edit.prefix else MAX_BRANCHES
            for start in range(0, len(family), most):
                tree = [Branch.of(decoder, probe) for probe in family[start : start + most]]
                # Few-shot examples come before the text, which is then not shared.
                shared = CausalPasses.size(tree) <= MAX_BRANCHES * max(b.size + 1 for b in tree)
                step = most if shared else MAX_BRANCHES
                yield from (tree[first : first + step] for first in range(0, len(tree), step))

    @staticmethod
    def size(tree: Tree) -> int:
        return sum(branch.size + 1 for branch in tree) - len(_trunk(tree)) * (len(tree) - 1)

    def __init__(self, decoder: Decoder, trees: Sequence[Tree]) -> None:
        self._decoder, self._memory = decoder, Memory()
        trunks = self._pack([Span(_trunk(tree)) for tree in trees])
        if len(trunks.tokens):
            decoder.hidden(trunks, [tree[0].probe.edit for tree in trees])
        # The memory slots of the tokens that each branch has been through.
        self._past = {b: past for tree, past in zip(trees, trunks.slots, strict=True) for b in tree}

    def run(self, branches: Sequence[Branch], tokens: Sequence[list[int]]) -> tuple[Tensor, Rows]:
        """Since the last run, only a branch's last token may be new or different."""
        pasts = (self._past[b][: len(own) - 1] for b, own in zip(branches, tokens, strict=True))
        pack = self._pack([Span(own[len(p) :], p) for own, p in zip(tokens, pasts, strict=True)])
        self._past |= zip(branches, pack.slots, strict=True)
        return self._decoder.hidden(pack, [branch.probe.edit for branch in branches]), pack

    def _pack(self, spans: Sequence[Span]) -> Pack:
        return Pack(spans, self._decoder.device, self._memory, remember=True)


class BlankPasses:
    """The probes of one prompt share its encoding, whatever their edits and answers."""

    @staticmethod
    def trees(decoder: Decoder, probes: Sequence[Probe]) -> Iterator[Tree]:
        families: dict[object, Tree] = {}
        for probe in probes:
            branch = Branch.of(decoder, probe)
            families.setdefault(branch.text.source, []).append(branch)
        # So that little is padded.
        return iter(sorted(families.values(), key=lambda tree: tree[0].text.shape))

    @staticmethod
    def size(tree: Tree) -> int:
        return len(tree[0].text.source) + sum(len(branch.text.tokens) for branch in tree)

    def __init__(self, decoder: Decoder, trees: Sequence[Tree]) -> None:
        self._decoder = decoder
        encoded = zip(trees, decoder.encode([tree[0].text for tree in trees]), strict=True)
        self._encoded = {branch: states for tree, states in encoded for branch in tree}

    def run(self, branches: Sequence[Branch], tokens: Sequence[list[int]]) -> tuple[Tensor, Rows]:
        pack = Padded(tokens, [self._encoded[branch] for branch in branches])
        return self._decoder.hidden(pack, [branch.probe.edit for branch in branches]), pack


def _trunk(tree: Tree) -> list[int]:
    starts = [branch.text.context[:-1] for branch in tree]
    return starts[0][: shared_length(*starts)]
