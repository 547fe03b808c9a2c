"""Reads the probes of a portability or locality task."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lm_eval_kecal.calibration import Floats
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.fact_samples import Probe
from lm_eval_kecal.results.runs import BY_FACT, BY_PROBE, Outcomes, Task
from lm_eval_kecal.results.stored import RESTORE, ResultsFile


def with_probes(task: Task, probes: Mapping[int, Probe], file: ResultsFile) -> Task:
    """`task`, with its probes as its outcomes. `probes` are by rising index."""
    held = {
        (task.confidence in p.outcomes, task.confidence in p.pre_outcomes, *sorted(p.shares))
        for p in probes.values()
    }
    if len(held) > 1 or not min(held)[0]:
        raise InputError(f"A probe in {file.samples_path(task.name)} lacks a figure. {RESTORE}")
    kinds = {}
    for kind in sorted({probe.kind for probe in probes.values()}):
        own = {index: probe for index, probe in probes.items() if probe.kind == kind}
        part = _on(task, own)
        facts = np.unique(part.after.facts, return_inverse=True)[1]
        shares = _shares(own, BY_FACT).items()
        others = {name: np.bincount(facts, x) / np.bincount(facts) for name, x in shares}
        kinds[kind] = replace(part, others=others).computed()
    return replace(_on(task, probes), kinds=kinds)


def _on(task: Task, probes: Mapping[int, Probe]) -> Task:
    name = task.confidence
    after = [(index, *probe.outcomes[name]) for index, probe in probes.items()]
    before = [(i, *p.pre_outcomes[name]) for i, p in probes.items() if name in p.pre_outcomes]
    return replace(
        task,
        after=Outcomes.of(after, of_probes=True),
        before=Outcomes.of(before, of_probes=True) if before else None,
        by_probe=_shares(probes, BY_PROBE),
    )


def _shares(probes: Mapping[int, Probe], names: tuple[str, ...]) -> dict[str, Floats]:
    columns = {n: [p.shares[n] for p in probes.values() if n in p.shares] for n in names}
    return {name: np.array(column) for name, column in columns.items() if column}
