"""The task behind every YAML file in tasks/."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import datasets
from lm_eval.api.instance import Instance
from lm_eval.api.metrics import mean
from lm_eval.api.task import ConfigurableTask

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts import Fact, FactSet, load_facts
from lm_eval_kecal.harness import aggregation

if TYPE_CHECKING:
    from lm_eval_kecal.experiment import Answer, Experiment, Question
    from lm_eval_kecal.scoring import Decoding

Doc = dict[str, Any]

# lm-eval's other keys would have no effect here.
YAML_KEYS = (
    *("task", "task_alias", "tag", "class", "metadata", "dataset_path", "doc_to_text"),
    *("description", "num_fewshot", "fewshot_delimiter"),
)
# The right answers of few-shot examples are the true ones, so that they teach no false fact.
FEWSHOT_TARGET = "ground_truth"


@dataclass
class FactRequest(Instance):
    question: "Question | None" = None


class Response(tuple[float, bool]):
    """(loglikelihood, is_greedy) to lm-eval, and the whole answer to our task."""

    answer: "Answer"


class FactTask(ConfigurableTask):
    """`dataset_path` names the facts, and `doc_to_text` which of `queries` is asked."""

    queries: tuple[str, ...] = ("prompt", "paraphrase")
    decoding: "Decoding" = "length"

    def __init__(self, config: dict[str, Any]) -> None:
        for key in config:
            if key not in YAML_KEYS:
                raise unknown(f"key of the task {config.get('task')}:", key, YAML_KEYS)
        config = {key: value for key, value in config.items() if key != "class"}
        # What the YAML file says, wherever it lies.
        self.definition = {key: value for key, value in config.items() if key != "metadata"}
        self._alias = config.get("task_alias")
        if config.get("doc_to_text") not in self.queries:
            raise unknown("doc_to_text", config.get("doc_to_text"), self.queries)
        self._experiment: Experiment | None = None
        super().__init__(
            config=config
            | {
                "output_type": "loglikelihood",
                "test_split": "test",
                "doc_to_target": "target",
                "metric_list": [],
                "fewshot_config": {"samples": [], "doc_to_target": FEWSHOT_TARGET},
            }
        )
        del self.dataset, self.task_docs

    def download(self, *args: Any, **kwargs: Any) -> None:
        # The base class wants to see a document. Which facts to read is known only from the model.
        blank = dict.fromkeys(self._doc(0, Fact("-", "-", "-")), "")
        self.dataset = {"test": datasets.Dataset.from_list([blank])}

    @cached_property
    def dataset(self) -> dict[str, Any]:
        fact_set, experiment = self.fact_set, self._experiment
        facts = experiment.taken_from(fact_set) if experiment else fact_set.facts
        return {"test": [self._doc(index, fact) for index, fact in enumerate(facts)]}

    @cached_property
    def task_docs(self) -> list[Doc]:
        return self.eval_docs

    @cached_property
    def fact_set(self) -> FactSet:
        return load_facts(str((self.config.metadata or {}).get("facts") or self.DATASET_PATH))

    @property
    def experiment(self) -> "Experiment":
        if self._experiment is None:
            raise InputError(f"Run {self.task_name} through lm_eval, simple_evaluate or evaluate.")
        return self._experiment

    def read_early(self, model_args: Mapping[str, Any]) -> None:
        """Before the model loads: raises what reading the task's own data would."""
        if model_args.get("facts") is None:
            self.fact_set  # noqa: B018

    def facts_under(self, experiment: "Experiment") -> FactSet:
        return experiment.facts or self.fact_set

    def record(self, experiment: "Experiment", shots: bool) -> dict[str, Any]:
        return experiment.describe(self.facts_under(experiment), shots)

    def will_score(self, indices: Sequence[int]) -> None:
        """Told once it is bound, for a task whose questions depend on how many facts there are."""

    def bind(self, experiment: "Experiment") -> None:
        self._experiment = experiment
        for stale in ("dataset", "task_docs", "fact_set"):
            self.__dict__.pop(stale, None)
        self.fact_set = self.facts_under(experiment)
        name = self.fact_set.name
        self.config.task_alias = (self._alias or self.task_name) + (
            "" if name == self.DATASET_PATH else f" (facts={name})"
        )
        if self.config.num_fewshot:
            self._draw_examples_from(experiment.training(self.fact_set))

    def dump_config(self) -> dict[str, Any]:
        config = super().dump_config()
        if self._experiment is not None:
            record = self.record(self._experiment, bool(self.config.num_fewshot))
            config["metadata"] = config.get("metadata", {}) | {"kecal": record}
        return config

    def _draw_examples_from(self, training: list[Fact]) -> None:
        docs = [self._doc(index, fact) for index, fact in enumerate(training) if fact.ground_truth]
        if len(docs) < self.config.num_fewshot:
            raise InputError(
                f"Only {len(docs)} training facts have an old answer. Lower --num_fewshot, "
                "or give train_facts a larger file."
            )
        self.sampler.replace_df([*map(self._example, docs)])

    def _example(self, doc: Doc) -> Doc:
        return doc | {"paraphrase": doc["paraphrase"] or doc["prompt"]}

    def chosen(self, **options: Any) -> list[int]:
        """The facts that `limit` or `samples` choose, also those that it asks nothing about."""
        return [doc["index"] for _, doc in super().doc_iterator(**options)]

    def _doc(self, index: int, fact: Fact) -> Doc:
        unedited = self._experiment is not None and not self._experiment.edits
        return {
            "index": index,
            "subject": fact.subject,
            "prompt": fact.prompt,
            "paraphrase": next(iter(fact.paraphrases), None),
            "target_new": fact.target_new,
            "ground_truth": fact.ground_truth,
            "target": fact.ground_truth if unedited else fact.target_new,
        }

    # The base class takes an answer such as "[1]" for a list, so the fields are read as they are.
    def doc_to_target(self, doc: Doc, doc_to_target: str | None = None) -> str:
        return doc[doc_to_target or "target"]

    def doc_to_text(self, doc: Doc, doc_to_text: str | None = None) -> str:
        text = doc[self.config.doc_to_text]
        if text is None:
            raise InputError(
                f"{self._name(doc)} has no paraphrase, which {self.task_name} asks. "
                'Add "rephrase" to it, or run only the task of original prompts.'
            )
        return text

    def _name(self, doc: Doc) -> str:
        return f"The fact {self.fact_set.facts[doc['index']]} (record {doc['index']})"

    def build_all_requests(self, **options: Any) -> None:
        # Cached requests are keyed by the task's name, whatever the facts and the editor were.
        options |= {"cache_requests": False, "rewrite_requests_cache": False}
        # In a chat, the reply opens with the prompt. The answer then follows it after a space, as
        # it did when it was edited in; at the start of a reply it would be other tokens.
        opening = self.config.doc_to_text if options.get("apply_chat_template") else None
        self.config.gen_prefix = opening
        self.fewshot_cfg.gen_prefix = opening if options.get("fewshot_as_multiturn") else None
        super().build_all_requests(**options)

    def construct_requests(self, doc: Doc, ctx: str, **options: Any) -> list[FactRequest]:
        from lm_eval_kecal.experiment import Question

        if doc["target"] is None:
            raise InputError(
                f"{self._name(doc)} has no old answer, which is the right one with editor=none. "
                'Add "ground_truth" to it.'
            )
        fact = self.fact_set.facts[doc["index"]]
        query = self.doc_to_text(doc)
        lead = self._lead(ctx, query)
        answers = [(doc["target"], self.experiment.edits), (fact.ground_truth, False)]
        questions = [
            Question(self.fact_set, fact, query, f" {answer}", edited, lead, decoding=self.decoding)
            for answer, edited in answers
            if answer is not None
        ]
        return self._requests(doc, questions, options)

    def _lead(self, ctx: str, query: str) -> str:
        lead, found, rest = ctx.rpartition(query)
        if not found or rest:
            raise InputError(f"The chat template changed the prompt {query!r}. Run without it.")
        return lead

    def _requests(
        self, doc: Doc, questions: Sequence["Question"], options: Mapping[str, Any]
    ) -> list[FactRequest]:
        # lm-eval hashes a request's document, which is to stay free of the scores that we log.
        asked = deepcopy(doc)
        return [
            FactRequest(
                request_type="loglikelihood",
                doc=asked,
                arguments=(question.lead + question.query, question.answer),
                idx=index,
                metadata=options["metadata"],
                question=question,
            )
            for index, question in enumerate(questions)
        ]

    def process_results(self, doc: Doc, results: list[Response]) -> dict[str, Any]:
        return self._judged(doc, *(response.answer for response in results))

    def _judged(self, doc: Doc, after: "Answer", *before: "Answer") -> dict[str, Any]:
        # lm-eval logs the document with each sample, and averages everything returned here.
        doc["said"], doc["outcomes"] = after.score.said, self._outcomes(after)
        metrics = self._metrics(after) | {"token_acc": after.score.token_accuracy}
        if after.collapsed is not None:
            metrics["collapsed"] = float(after.collapsed)
        if not before:
            return metrics
        doc["pre_said"], doc["pre_outcomes"] = before[0].score.said, self._outcomes(before[0])
        return aggregation.before_and_after(self._metrics(before[0]), metrics)

    def _outcomes(self, answer: "Answer") -> dict[str, tuple[float, bool]]:
        """So that a report can use another definition of confidence without another run."""
        return {name: answer.score.outcome(name) for name in self.experiment.confidences}

    def _metrics(self, answer: "Answer") -> dict[str, Any]:
        return aggregation.of_sample(*answer.score.outcome(self.experiment.confidence))

    def aggregation(self) -> dict[str, Any]:
        own = dict.fromkeys(("token_acc", "collapsed"), mean)
        return aggregation.aggregations(self.experiment.bins, "") | own

    def higher_is_better(self) -> dict[str, bool]:
        return aggregation.directions(self.aggregation())
