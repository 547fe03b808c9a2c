"""One evaluation on several ranks. Rank 0 runs lm-eval as if alone, and deals out the model's work.

lm-eval's own way, a stride of the documents for each rank, draws other few-shot examples, pads with
duplicates, reorders the samples and fails on a rank without documents.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from lm_eval.api.instance import Instance

from lm_eval_kecal.cache import cache_key
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Answer, Question
from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.fingerprint import config_of, fingerprint
from lm_eval_kecal.fitting import Tally
from lm_eval_kecal.harness import handover
from lm_eval_kecal.harness.messages import Unsendable
from lm_eval_kecal.harness.ranks import Ranks
from lm_eval_kecal.progress import without_progress_bars
from lm_eval_kecal.temporary import overridden

if TYPE_CHECKING:
    from lm_eval_kecal.harness.model import EditedLM


def shared(
    lm: "EditedLM", ranks: Ranks, fact_sets: Sequence[FactSet], run: Callable[[], Any]
) -> Any:
    """What `run` gives on rank 0, and None on the others."""
    if ranks.rank:
        return Follower(lm, ranks, fact_sets).follow()
    leader = Leader(lm, ranks, fact_sets)
    leader.check_setups()
    with overridden(lm, leader=leader):
        results = run()
    for peer in ranks.peers:
        ranks.send(peer, ["done", None])
    return results


class _Member:
    """Does one rank's share of the work. Shares and their results are what `Ranks` can send."""

    def __init__(self, lm: "EditedLM", ranks: Ranks, fact_sets: Sequence[FactSet]) -> None:
        self.lm, self.ranks, self.experiment = lm, ranks, lm.experiment
        joint = self.experiment.joint
        self.fact_sets = [joint.fact_set] if joint else fact_sets
        # An earlier run's are not to be counted again.
        self.take_tallies()

    def setup(self) -> dict[str, str]:
        """All that must be the same on every rank, by the name that the user knows."""
        lm, experiment = self.lm, self.experiment
        records = [experiment.describe(fact_set) for fact_set in self.fact_sets]
        editor = experiment.editor
        settings = editor.settings.model_dump(exclude={*editor.sampled_settings})
        parts = {
            "version of lm-eval-kecal": version("lm-eval-kecal"),
            "model's config": config_of(lm.model),
            "dtype": [lm.model.dtype, lm.mixed_precision_dtype, lm.softmax_dtype],
            "tokenizer": [lm.fact_tokenizer().fingerprint(), lm.max_length],
            "editor": [editor.name, settings],
            "mode": experiment.mode,
            "choice of facts": experiment.joint and [*map(str, experiment.joint.facts)],
            "confidence": experiment.confidence,
            "facts": [record["facts"] for record in records],
            "train_facts": [record["train_facts"] for record in records],
            "text": [record.get("statistics") for record in records],
        }
        # Offloaded weights have no fingerprint.
        with suppress(InputError):
            parts["weights"] = fingerprint(lm.model)
        return {name: cache_key(part) for name, part in parts.items()}

    def work(self, kind: str, share: list[Any]) -> Any:
        if kind == "answer":
            return self._answer(share)
        method, edited = share[0][:2]
        requests = [Instance(method, {}, args, 0, (task, None, 1)) for *_, task, args in share]
        return self.lm.respond_alone(method, requests, edited, disable_tqdm=self.ranks.rank > 0)

    def _answer(self, share: list[Any]) -> list[Answer]:
        questions = []
        for which, index, rest in share:
            fact_set = self.fact_sets[which]
            questions.append(Question(fact_set=fact_set, fact=fact_set.facts[index], **rest))
        return self.lm.answer_alone(questions)

    def take_tallies(self) -> list[Tally]:
        return [self.experiment.take_tally(fact_set) for fact_set in self.fact_sets]


class Leader(_Member):
    _handed_over = False

    def check_setups(self) -> None:
        own = self.setup()
        for peer in self.ranks.peers:
            theirs = self.ranks.receive(peer)
            if differing := [name for name in own if theirs.get(name, own[name]) != own[name]]:
                raise InputError(
                    f"Rank {peer} differs from rank 0 in its {', '.join(differing)}. Give every "
                    "machine the same command, packages and files."
                )

    def answer(self, questions: Sequence[Question]) -> list[Answer]:
        """All tasks' questions come at once, so a fact goes to one rank, which fits it once."""
        self._hand_over()
        places = [{fact: i for i, fact in enumerate(own.facts)} for own in self.fact_sets]
        items = []
        for question in questions:
            rest = vars(question).copy()
            which = self.fact_sets.index(rest.pop("fact_set"))
            items.append([which, places[which][rest.pop("fact")], rest])
        answers = self._dealt("answer", items, [(which, index) for which, index, _ in items])
        if not self.experiment.is_joint:
            self._gather_tallies()
        return answers

    def respond(self, method: str, requests: Sequence[Instance], edited: bool) -> list[Any]:
        """A document's requests stay together, since its choices share their context."""
        self._hand_over()
        items = [[method, edited, request.task_name, request.args] for request in requests]
        return self._dealt("respond", items, [(r.task_name, r.doc_id) for r in requests])

    def _dealt(self, kind: str, items: Sequence[Any], keys: Sequence[Hashable]) -> list[Any]:
        ranks = self.ranks
        owners = {key: place % ranks.count for place, key in enumerate(dict.fromkeys(keys))}
        shares: dict[int, list[Any]] = {}
        for item, key in zip(items, keys, strict=True):
            shares.setdefault(owners[key], []).append(item)
        busy = [peer for peer in ranks.peers if peer in shares]
        for peer in busy:
            ranks.send(peer, [kind, shares[peer]])
        results = {0: iter(self.work(kind, shares[0]) if shares else ())}
        results |= {peer: iter(ranks.receive(peer)) for peer in busy}
        return [next(results[owners[key]]) for key in keys]

    def _hand_over(self) -> None:
        """Not before the first request, so that bad input is refused ahead of the slow part."""
        experiment, ranks = self.experiment, self.ranks
        if self._handed_over or not experiment.edits:
            return
        self._handed_over = True
        joint = experiment.joint
        with self.lm.decoder() as decoder:
            if joint is not None:
                edit = experiment.joint_edit(decoder)
                try:
                    for peer in ranks.peers:
                        ranks.send(peer, ["joint", [edit, joint.collapsed]])
                    return
                except Unsendable:
                    # An edit that only stores facts holds nothing fitted but the trained editor.
                    if experiment.editor.changes_weights:
                        raise
            learned = handover.learn(experiment, decoder, self.fact_sets)
        for peer in ranks.peers:
            ranks.send(peer, ["learned", learned])
            handover.hand_over(ranks, peer, learned)

    def _gather_tallies(self) -> None:
        by_rank = [self.take_tallies()]
        for peer in self.ranks.peers:
            self.ranks.send(peer, ["tallies", None])
            by_rank.append(self.ranks.receive(peer))
        for fact_set, *tallies in zip(self.fact_sets, *by_rank, strict=True):
            if len({own.trained.get("sha256") for own in tallies if own.trained is not None}) > 1:
                raise InputError(
                    "The ranks used different trained editors. Give every machine the same "
                    "editor.path."
                )
            self.experiment.add_tallies(fact_set, tallies)


class Follower(_Member):
    def follow(self) -> None:
        ranks, experiment = self.ranks, self.experiment
        ranks.send(0, self.setup())
        with ExitStack() as undo, without_progress_bars():
            while True:
                match ranks.receive(0, self.lm.device):
                    case ["done", _]:
                        return
                    case ["joint", [edit, collapsed]]:
                        assert experiment.joint is not None
                        experiment.joint.edit, experiment.joint.collapsed = edit, collapsed
                    case ["learned", learned]:
                        undo.enter_context(handover.taken_over(ranks, experiment, learned))
                    case ["tallies", _]:
                        ranks.send(0, self.take_tallies())
                    case [kind, share]:
                        ranks.send(0, self.work(kind, share))
