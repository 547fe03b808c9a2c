"""Reads a fact task."""

import json
from collections.abc import Mapping
from dataclasses import replace
from hashlib import sha256

import numpy as np

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import PROBE_GROUPS
from lm_eval_kecal.results.confirming import confirmed
from lm_eval_kecal.results.fact_samples import (
    Answered,
    Doc,
    Probe,
    ProbedDoc,
    ProbedSample,
    Sample,
    TripleSample,
)
from lm_eval_kecal.results.probes import with_probes
from lm_eval_kecal.results.runs import BY_FACT, PROBE_STRIDE, Outcomes, Question, Task
from lm_eval_kecal.results.stored import RESTORE, Record, ResultsFile
from lm_eval_kecal.results.triples import is_assessed, read_assessment


def is_fact_task(file: ResultsFile, name: str) -> bool:
    """edited-hf leaves its record on every task that it runs."""
    config = file.content.configs[name]
    metadata = config.metadata or {}
    return (
        "kecal" in metadata
        and choices.RECORD not in metadata
        and config.output_type != "multiple_choice"
        and "conf,none" in file.row(name)
    )


def read_fact_task(file: ResultsFile, name: str, confidence: str | None) -> Task:
    config, record = file.content.configs[name], file.record(name, "kecal", Record)
    if record is None or record.facts is None:
        raise InputError(f"The record of {name} in {file.path} names no facts. {RESTORE}")
    query = str(config.doc_to_text)
    schema: type[Sample] = ProbedSample if query in PROBE_GROUPS else Sample
    schema = TripleSample if is_assessed(file, name, record) else schema
    samples = sorted(file.samples(name, schema), key=lambda sample: sample.doc.index)
    docs = {sample.doc.index: sample.doc for sample in samples}
    if not 0 < len(docs) == len(samples) == file.count(name):
        raise file.cut_off(name, f"{len(samples)} samples of {len(docs)} facts")
    before = [
        (s.doc.index, s.pre_conf, s.pre_acc)
        for s in samples
        if s.pre_conf is not None and s.pre_acc is not None
    ]
    others = {
        metric: [value for s in samples if (value := getattr(s, metric)) is not None]
        for metric in BY_FACT
    }
    triples = [sample for sample in samples if isinstance(sample, TripleSample)]
    task = Task(
        name=name,
        query=query,
        record=record,
        prompting=file.prompting(name, description=config.description),
        questions={index: _question(name, doc, query) for index, doc in docs.items()},
        confidence=record.confidence,
        bins=record.bins,
        after=Outcomes.of((s.doc.index, s.conf, s.acc) for s in samples),
        before=Outcomes.of(before) if before else None,
        others={metric: np.array(values) for metric, values in others.items() if values},
        assessment=read_assessment(file, name, record, triples) if triples else None,
    )
    probes = {
        index * PROBE_STRIDE + place: probe
        for index, doc in docs.items()
        for place, probe in enumerate(doc.probes if isinstance(doc, ProbedDoc) else ())
    }
    if probes:
        asked = {i: _probe(task.questions[i // PROBE_STRIDE], p) for i, p in probes.items()}
        task = with_probes(replace(task, questions=asked), probes, file)
    task = confirmed(task, file, name)
    return _redefined(task, probes or docs, confidence or task.confidence, file)


def _question(task: str, doc: Doc, query: str) -> Question:
    asked = (doc.paraphrase or "") if query == "paraphrase" else doc.prompt
    fact = [doc.subject, doc.prompt, asked, doc.target_new, doc.ground_truth]
    identity = _hash(*fact, *doc.answers, *doc.pre_answers)
    return Question(task, doc.index, asked, doc.target, doc.said.removeprefix(" "), None, identity)


def _probe(fact: Question, probe: Probe) -> Question:
    return replace(
        fact,
        prompt=probe.prompt,
        right_answer=probe.answers[0],
        said=probe.said.removeprefix(" "),
        identity=_hash(fact.identity, probe.kind, probe.prompt, *probe.answers),
    )


def _hash(*texts: str | None) -> str:
    return sha256(json.dumps(texts).encode()).hexdigest()


def _redefined(
    task: Task, docs: Mapping[int, Answered], confidence: str, file: ResultsFile
) -> Task:
    if confidence == task.confidence:
        return task

    def redefine(outcomes: Outcomes, field: str) -> Outcomes:
        stored = {index: getattr(docs[index], field) for index in outcomes.index.tolist()}
        if not all(confidence in by_definition for by_definition in stored.values()):
            raise InputError(
                f"The samples of {file.path} were scored with confidence={task.confidence} and "
                f"do not hold {confidence}. Leave out --confidence, or run lm_eval again with "
                f"confidence={confidence}."
            )
        return Outcomes.of([(i, *held[confidence]) for i, held in stored.items()], task.has_probes)

    task = replace(
        task,
        confidence=confidence,
        after=redefine(task.after, "outcomes"),
        before=redefine(task.before, "pre_outcomes") if task.before else None,
        kinds={kind: _redefined(own, docs, confidence, file) for kind, own in task.kinds.items()},
    )
    return task.computed()
