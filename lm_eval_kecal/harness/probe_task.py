"""The portability and locality tasks, in which a fact has any number of probes."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

from lm_eval.api.metrics import mean

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import PROBE_GROUPS, Fact
from lm_eval_kecal.harness.gen_task import generated_one_of
from lm_eval_kecal.harness.over_probes import of_fact, over_probes
from lm_eval_kecal.harness.task import Doc, FactRequest, FactTask, Response

if TYPE_CHECKING:
    from lm_eval_kecal.experiment import Answer

# lm-eval makes one context a fact. It is made around this, which each probe then replaces.
PLACEHOLDER = "{probe}"
# EasyEdit's figures, and so averaged as there: within a kind, over a fact's kinds, over facts.
BY_KIND = ("token_acc", "token_unchanged")


class ProbeFactTask(FactTask):
    queries = PROBE_GROUPS

    def _doc(self, index: int, fact: Fact) -> Doc:
        group = self.config.doc_to_text
        probes = [
            {"kind": p.kind, "prompt": p.prompt, "answers": [x for own in p.answers for x in own]}
            for p in fact.probes
            if p.group == group
        ]
        own = {"target": fact.target_new, group: PLACEHOLDER, "probes": probes}
        return super()._doc(index, fact) | own

    def _example(self, doc: Doc) -> Doc:
        return doc | {self.config.doc_to_text: doc["prompt"]}

    def will_score(self, indices: Sequence[int]) -> None:
        group, docs = self.config.doc_to_text, [self.eval_docs[index] for index in indices]
        for doc in docs:
            if fault := dict(self.fact_set.facts[doc["index"]].unread).get(group):
                raise InputError(f"{self._name(doc)} has probes that cannot be read. {fault}")
        if not any(doc["probes"] for doc in docs):
            raise InputError(
                f"None of the {len(docs)} chosen facts of {self.fact_set.name} has a {group} "
                f"probe, which {self.task_name} asks. Choose facts that have, as most of "
                f'facts=counterfact do, or add "{group}" to yours.'
            )

    def doc_iterator(self, **options: Any) -> Iterator[tuple[int, Doc]]:
        return ((number, doc) for number, doc in super().doc_iterator(**options) if doc["probes"])

    def construct_requests(self, doc: Doc, ctx: str, **options: Any) -> list[FactRequest]:
        from lm_eval_kecal.experiment import Question

        fact, lead = self.fact_set.facts[doc["index"]], self._lead(ctx, PLACEHOLDER)
        # A portability probe has no old answer to score the base model on.
        sides = [self.experiment.edits, *[False] * (self.config.doc_to_text == "locality")]
        questions = [
            Question(
                self.fact_set,
                fact,
                probe["prompt"],
                f" {probe['answers'][0]}",
                edited,
                lead.replace(PLACEHOLDER, probe["prompt"]),
                decoding=tuple(probe["answers"]),
            )
            for edited in sides
            for probe in doc["probes"]
        ]
        return self._requests(doc, questions, options)

    def process_results(self, doc: Doc, results: list[Response]) -> dict[str, Any]:
        probes, answers = doc["probes"], [response.answer for response in results]
        each = [self._probed(probe, *answers[i :: len(probes)]) for i, probe in enumerate(probes)]
        kinds: dict[str, list[dict[str, Any]]] = {}
        for probe, own in zip(probes, each, strict=True):
            kinds.setdefault(probe["kind"], []).append(own)
        return {
            name: fmean(fmean(own[name] for own in kind) for kind in kinds.values())
            if name in (*BY_KIND, "collapsed")
            else of_fact([own[name] for own in each])
            for name in each[0]
        }

    def _probed(self, probe: Doc, after: "Answer", *before: "Answer") -> dict[str, Any]:
        """One probe's metrics. What a report needs of them is logged in `probe`."""
        new = after.score
        shares = {
            "token_acc": new.token_accuracy,
            "gen_acc": float(generated_one_of(new, probe["answers"])),
        }
        # Without an editor, the model would be held against itself.
        if before and self.experiment.edits:
            old = before[0].score
            forced = zip(new.forced_tokens, old.forced_tokens, strict=True)
            shares["unchanged"] = float(new.said_tokens == old.said_tokens)
            shares["token_unchanged"] = fmean(now == was for now, was in forced)
        probe["shares"] = shares
        return self._judged(probe, after, *before) | shares

    def aggregation(self) -> dict[str, Any]:
        ways = super().aggregation() | dict.fromkeys(("gen_acc", "unchanged"), mean)
        pooled = {name: over_probes(way) for name, way in ways.items()}
        return pooled | dict.fromkeys((*BY_KIND, "collapsed"), mean)
