"""Holds the figures from a task's samples against those of the results file."""

import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.assessment import PERPLEXITIES
from lm_eval_kecal.results.runs import BY_FACT, BY_PROBE, Task
from lm_eval_kecal.results.stored import RESTORE, NotMeasuredError, ResultsFile

# Sums taken in another order differ in their last digits. For a perplexity, this is relative.
TOLERANCE = 1e-9


def is_figure(value: Any, metric: str = "") -> bool:
    most = sys.float_info.max if metric.removeprefix("pre_") in PERPLEXITIES else 2
    return isinstance(value, int | float) and -2 <= value <= most


def agrees(recorded: Any, computed: float, metric: str = "") -> bool:
    return is_figure(recorded, metric) and math.isclose(
        recorded, computed, rel_tol=TOLERANCE, abs_tol=TOLERANCE
    )


def confirmed(
    task: Task, file: ResultsFile, name: str, binding: Callable[[str], bool] = lambda _: True
) -> Task:
    """With the harness's own values of the `binding` metrics, which the samples must give."""
    metrics = task.computed().metrics
    recorded = file.figures(name, task.filter, task.suffix)
    samples, results = file.samples_path(name), file.path.name
    for metric in filter(binding, ("pre_acc", *BY_FACT, *BY_PROBE)):
        if metric in recorded and metric not in metrics:
            raise InputError(
                f"{samples} lacks the {metric}{task.suffix} that {results} has. {RESTORE}"
            )
    for metric in filter(binding, metrics):
        value, full = recorded.get(metric), metric + task.suffix
        if value is None or not is_figure(value, metric):
            raise NotMeasuredError(f"{full} of {name} in {file.path} is {value!r}. {RESTORE}")
        if not agrees(value, metrics[metric], metric):
            raise InputError(
                f"{samples} gives {full} {metrics[metric]:.10g}, but {results} has {value:.10g}, "
                f"so one was changed or they are from different runs. {RESTORE}"
            )
        metrics[metric] = float(value)
    return replace(task, metrics=metrics)
