"""The task `trex_cka`: which triples a model holds wrongly, before and after an edit."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

from lm_eval.api.metrics import mean

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, FactSet, load_facts
from lm_eval_kecal.facts.prose import Cloze, Prose, default_prose
from lm_eval_kecal.facts.sources import DEMO_TRIPLES
from lm_eval_kecal.facts.triples import GET_PARAREL
from lm_eval_kecal.harness.task import Doc, FactRequest, FactTask, Response
from lm_eval_kecal.perplexity import perplexity

if TYPE_CHECKING:
    from lm_eval_kecal.experiment import Experiment
    from lm_eval_kecal.scoring import Decoding, Score

DEMOS = ("demo", DEMO_TRIPLES)
AGGREGATIONS = dict.fromkeys(("false_rate", "em", "f1"), mean) | dict.fromkeys(
    ("ori_ppl", "adv_ppl", "lm_ppl"), perplexity
)


class Asked(NamedTuple):
    true: list[Cloze]
    false: list[Cloze]
    passages: list[Cloze]


# Of each of Asked's lists.
DECODINGS: "tuple[Decoding, ...]" = ("free", "forced", "forced")


class CkaFactTask(FactTask):
    # For each fact that is scored, its place among them.
    _places: Mapping[int, int] = {}

    @cached_property
    def fact_set(self) -> FactSet:
        given = (self.config.metadata or {}).get("facts") or self.DATASET_PATH
        if given == "pararel":
            raise InputError(f"{self.task_name} needs triples. {GET_PARAREL}, or try facts=demo.")
        return self._triples(load_facts(str(given)))

    def facts_under(self, experiment: "Experiment") -> FactSet:
        return self._triples(experiment.facts) if experiment.facts else self.fact_set

    def _triples(self, fact_set: FactSet) -> FactSet:
        if fact_set.name == "demo":
            return load_facts(DEMO_TRIPLES)
        if fact_set.facts[0].relation is None:
            raise InputError(
                f"{self.task_name} needs triples with relations, which facts={fact_set.name} "
                f"lacks. {GET_PARAREL}, or try facts=demo."
            )
        return fact_set

    def read_early(self, model_args: Mapping[str, Any]) -> None:
        super().read_early(model_args)
        if model_args.get("text") is None:
            default_prose(demo=(model_args.get("facts") or self.fact_set.name) in DEMOS)

    def _prose(self, experiment: "Experiment") -> Prose:
        return experiment.text or default_prose(demo=self.facts_under(experiment).name in DEMOS)

    def record(self, experiment: "Experiment", shots: bool) -> dict[str, Any]:
        return super().record(experiment, shots) | {"text": self._prose(experiment).describe()}

    def will_score(self, indices: Sequence[int]) -> None:
        self._places = {index: place for place, index in enumerate(indices)}
        blanks = self.experiment.editor.architecture.fills_blanks
        self._passages = [
            Cloze.scored(own, blanks) for own in self._prose(self.experiment).passages
        ]

    def _doc(self, index: int, fact: Fact) -> Doc:
        name, label = (fact.relation.name, fact.relation.label) if fact.relation else ("", "")
        return super()._doc(index, fact) | {"relation": name, "relation_label": label}

    def _asked(self, doc: Doc) -> Asked:
        """The passages are dealt out among the facts, each to be read under that fact's edit."""
        fact = self.fact_set.facts[doc["index"]]
        true, false = (
            [Cloze(prompt, f" {fact.target_new}", ".") for prompt in prompts]
            for prompts in (fact.paraphrases, fact.false_prompts)
        )
        return Asked(true, false, self._passages[self._places[doc["index"]] :: len(self._places)])

    def construct_requests(self, doc: Doc, ctx: str, **options: Any) -> list[FactRequest]:
        from lm_eval_kecal.experiment import Question

        if ctx != doc["paraphrase"]:
            raise InputError(
                f"{self.task_name} compares bare test templates. Run it without --num_fewshot, "
                "--apply_chat_template and --system_instruction."
            )
        fact, asked = self.fact_set.facts[doc["index"]], self._asked(doc)
        questions = [
            Question(self.fact_set, fact, query, answer, edited, "", after, decoding)
            for edited in (self.experiment.edits, False)
            for own, decoding in zip(asked, DECODINGS, strict=True)
            for query, answer, after in own
        ]
        return self._requests(doc, questions, options)

    def process_results(self, doc: Doc, results: list[Response]) -> dict[str, Any]:
        after, before = results[: len(results) // 2], results[len(results) // 2 :]
        metrics = super().process_results(doc, [after[0], before[0]])
        asked = self._asked(doc)
        doc["true_prompts"], doc["false_prompts"] = ([c.query for c in own] for own in asked[:2])
        for when, responses in (("", after), ("pre_", before)):
            scores = iter(response.answer.score for response in responses)
            notes, own = _assessed(doc["target"], *([next(scores) for _ in x] for x in asked))
            doc |= {when + name: value for name, value in notes.items()}
            metrics |= {when + name: value for name, value in own.items()}
        return metrics

    def aggregation(self) -> dict[str, Any]:
        own = {when + name: way for when in ("", "pre_") for name, way in AGGREGATIONS.items()}
        return super().aggregation() | own


def _assessed(
    answer: str, true: list["Score"], false: list["Score"], passages: list["Score"]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What goes into the logged document, and the fact's metrics."""
    from lm_eval_kecal.cka import cka
    from lm_eval_kecal.matching import exact_match, f1

    def losses(scores: list["Score"]) -> tuple[float, int]:
        return -sum(s.loglikelihood for s in scores), sum(len(s.hits) for s in scores)

    ratio, generated = cka(true, false), [score.generated or "" for score in true]
    return {"cka": ratio, "generated": generated}, {
        "false_rate": float(ratio < 1),
        "em": fmean(exact_match(text, answer) for text in generated),
        "f1": fmean(f1(text, answer) for text in generated),
        "ori_ppl": [losses(true)],
        "adv_ppl": [losses(false)],
        "lm_ppl": [losses([passage]) for passage in passages],
    }
