"""Reads the assessment of a fact task that asks about triples."""

from collections.abc import Sequence

import numpy as np

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.assessment import PERPLEXITIES, SHARES, Assessment, Triple
from lm_eval_kecal.results.fact_samples import TripleSample
from lm_eval_kecal.results.stored import RESTORE, NotMeasuredError, Record, ResultsFile

SIDES = ("", "pre_")


def is_assessed(file: ResultsFile, name: str, record: Record) -> bool:
    """Either sign will do, so that a file that lost the other is refused, not half read."""
    return record.text is not None or "false_rate,none" in file.row(name)


def read_assessment(
    file: ResultsFile, name: str, record: Record, samples: Sequence[TripleSample]
) -> Assessment:
    path = file.samples_path(name)
    if record.text is None:
        raise InputError(f"The record of {name} in {file.path} names no text. {RESTORE}")
    if not any(sample.lm_ppl for sample in samples):
        raise NotMeasuredError(f"{path} holds no passage for lm_ppl. {RESTORE}")
    triples = [*map(_triple, samples)]
    for sample, triple in zip(samples, triples, strict=True):
        if fault := _fault(sample, triple):
            raise InputError(f"In {path}, fact {triple.index} has {fault}. {RESTORE}")
    shares, losses = ([side + m for side in SIDES for m in own] for own in (SHARES, PERPLEXITIES))
    return Assessment(
        triples,
        record.text,
        {metric: np.array([getattr(s, metric) for s in samples]) for metric in shares},
        {metric: np.array([x for s in samples for x in getattr(s, metric)]) for metric in losses},
    )


def _triple(sample: TripleSample) -> Triple:
    doc = sample.doc
    names = doc.relation, doc.relation_label, doc.subject, doc.target
    return Triple(doc.index, *names, doc.cka, doc.pre_cka, doc.generated, doc.pre_generated)


def _fault(sample: TripleSample, triple: Triple) -> str | None:
    if (sample.false_rate, sample.pre_false_rate) != (triple.wrong, triple.was_wrong):
        return "a false_rate that its cka does not give"
    for metric in PERPLEXITIES:
        if len(getattr(sample, metric)) != len(getattr(sample, f"pre_{metric}")):
            return f"{metric} and pre_{metric} of different lengths"
    return None
