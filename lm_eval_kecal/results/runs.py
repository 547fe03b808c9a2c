"""Runs and their tasks, as a report sees them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lm_eval_kecal import calibration
from lm_eval_kecal.calibration import Floats, Integers
from lm_eval_kecal.results.assessment import Assessment
from lm_eval_kecal.results.stored import NO_FILTER, FactsFile, Record

# The definitions of confidence on a multiple-choice task, by their metrics' suffix.
TOP_CHOICE = {"": "top_choice", "_norm": "top_choice_norm"}
# A probe's index is its fact's times this, plus its place among that fact's probes.
PROBE_STRIDE = 2**30
# The metrics that are plain means over facts, and over probes.
BY_FACT = ("token_acc", "token_unchanged", "forced_acc", "collapsed")
BY_PROBE = ("gen_acc", "unchanged")


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One entry for each fact, probe or question, by rising index."""

    index: Integers
    confidence: Floats
    correct: Floats
    of_probes: bool = False

    @classmethod
    def of(cls, rows: Iterable[tuple[int, float, float]], of_probes: bool = False) -> "Outcomes":
        index, *columns = zip(*sorted(rows), strict=True)
        confidence, correct = (np.array(column, float) for column in columns)
        return cls(np.array(index, np.intp), confidence, correct, of_probes)

    @property
    def facts(self) -> Integers:
        """The fact of each. Those of one fact are not independent."""
        return self.index // PROBE_STRIDE if self.of_probes else self.index

    @property
    def fact_count(self) -> int:
        return len(np.unique(self.facts))

    def rows(self) -> Iterable[tuple[int, float, float]]:
        columns = self.index.tolist(), self.confidence.tolist(), self.correct.tolist()
        return zip(*columns, strict=True)

    def __len__(self) -> int:
        return len(self.index)

    def shared_with(self, other: "Outcomes") -> "Outcomes":
        kept = np.isin(self.index, other.index)
        if kept.all():
            return self
        return Outcomes(self.index[kept], self.confidence[kept], self.correct[kept], self.of_probes)

    def metrics(self, bins: int) -> dict[str, float]:
        return {
            "acc": float(self.correct.mean()),
            "conf": float(self.confidence.mean()),
            "ece": calibration.ece(self.confidence, self.correct, bins),
            "ace": calibration.ace(self.confidence, self.correct, bins),
            "mcs": calibration.mcs(self.confidence, self.correct, bins),
        }


@dataclass(frozen=True)
class Question:
    task: str
    # A fact's place in the facts file, or else the harness's doc_id.
    number: int
    prompt: str
    # None where the samples do not tell.
    right_answer: str | None
    said: str | None
    # Where `prompt` is only the end of what the model read.
    prompt_hash: str | None = None
    # Of a fact: a hash that is the same in any file and at any place in it.
    identity: str | None = None
    # Of a multiple-choice question: its answer key, as the harness logs it.
    target: str | None = None


@dataclass(frozen=True, eq=False)
class Task:
    """A task or a group, under one definition of confidence."""

    name: str
    # A fact task's `doc_to_text`, and None for a multiple-choice one.
    query: str | None
    # None if the model was not edited-hf.
    record: Record | None
    # What the harness put before each prompt: examples, a description, a chat template.
    prompting: dict[str, Any]
    # By the outcomes' index, which is the same for one question in every run.
    questions: dict[int, Question]
    # What `after`, `before` and `metrics` follow; these need not be the record's.
    confidence: str
    bins: int
    after: Outcomes
    # For facts, of those that have an old answer.
    before: Outcomes | None
    # Those of BY_FACT that the run has, per fact.
    others: dict[str, Floats] = field(default_factory=dict)
    # Those of BY_PROBE, in the order of `after`.
    by_probe: dict[str, Floats] = field(default_factory=dict)
    # The same task on each kind of probe alone.
    kinds: dict[str, "Task"] = field(default_factory=dict)
    # For a task of triples, whose right answer is the same before and after.
    assessment: Assessment | None = None
    # Without `suffix`, which their names get in a file.
    metrics: dict[str, float] = field(default_factory=dict)
    suffix: str = ""
    filter: str = NO_FILTER
    # For a group: the tasks that it pools, and the harness's acc and pre_acc, which may be
    # means over those tasks.
    members: tuple[str, ...] = ()
    harness_accuracy: dict[str, float] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return f"{self.name}, length-normalised" if self.suffix else self.name

    @property
    def edited(self) -> bool:
        return self.record is not None and self.record.editor != "none"

    @property
    def has_facts(self) -> bool:
        return self.query is not None

    @property
    def has_probes(self) -> bool:
        return self.after.of_probes

    @property
    def generates(self) -> bool:
        return self.record is not None and self.record.generates

    @property
    def asks(self) -> str:
        return (self.query or "choices") + " by free generation" * self.generates

    @property
    def facts(self) -> FactsFile | None:
        """Those that it asks about."""
        return self.record.facts if self.record and self.has_facts else None

    @property
    def noun(self) -> str:
        return "probe" if self.has_probes else "fact" if self.has_facts else "question"

    def asked(self, index: int) -> str:
        return self.questions[index].prompt

    def computed(self) -> "Task":
        """With the metrics that its outcomes give."""
        metrics = self.after.metrics(self.bins)
        metrics |= {name: float(x.mean()) for name, x in (self.others | self.by_probe).items()}
        if self.before:
            metrics |= {f"pre_{k}": v for k, v in self.before.metrics(self.bins).items()}
            paired = self.after.shared_with(self.before)
            shifted = calibration.mcs(paired.confidence, paired.correct)
            metrics["mcs_shift"] = shifted - metrics["pre_mcs"]
        if self.assessment:
            metrics |= self.assessment.metrics()
        return replace(self, metrics=metrics)

    def over(self, bins: int | None) -> "Task":
        if bins is None or bins == self.bins:
            return self
        kinds = {kind: own.over(bins) for kind, own in self.kinds.items()}
        return replace(self, bins=bins, kinds=kinds).computed()


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    time: str
    model: str
    # None if the model was not edited-hf.
    record: Record | None
    # The results file's `config`.
    config: dict[str, Any]
    # By their `key`.
    tasks: dict[str, Task]
    # One sentence for each reason why some of its tasks are not among them.
    left_out: tuple[str, ...] = ()

    @property
    def editor(self) -> str | None:
        return self.record.editor if self.record else None


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    # One sentence for each thing that was found and left out.
    left_out: list[str]
