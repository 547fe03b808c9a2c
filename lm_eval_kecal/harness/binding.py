"""Joins a run's tasks to its model, and stops the runs that would give a wrong number."""

import logging
import sys
from collections.abc import Callable, MutableMapping
from typing import Any

from lm_eval.api.model import CachingLM
from lm_eval.api.task import ConfigurableTask

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.aggregation import outcome
from lm_eval_kecal.harness.task import FactTask

# The mean of these over tasks is not their value over the tasks' samples.
NOT_AVERAGEABLE = {"ece", "ace", "pre_ece", "pre_ace"}

logger = logging.getLogger(__name__)


def bind(arguments: MutableMapping[str, Any], unnest: Callable[[Any], Any]) -> None:
    """`arguments` are those of lm-eval's `evaluate`; `unnest` reads its nested form of tasks."""
    loaded = arguments["task_dict"]
    if "tasks" in loaded:
        groups, tasks = loaded.get("groups", {}), loaded["tasks"]
    else:
        groups, tasks = unnest(loaded)
    fact_tasks = {name: task for name, task in tasks.items() if isinstance(task, FactTask)}
    for name in tasks.keys() - fact_tasks.keys():
        _refuse_dropped_metrics(name, tasks[name])
    cached = isinstance(arguments["lm"], CachingLM)
    lm = arguments["lm"].lm if cached else arguments["lm"]

    # Other back ends must not pay for importing torch.
    model_module = sys.modules.get("lm_eval_kecal.harness.model")
    if model_module is None or not isinstance(lm, model_module.EditedLM):
        if fact_tasks:
            raise InputError(
                f"{', '.join(fact_tasks)} needs --model edited-hf. "
                "For the unedited model, add --model_args editor=none."
            )
        return

    if cached:
        logger.warning("Ignoring --use_cache: it keys on a request's text and knows no edits.")
        arguments["lm"] = lm
    lm.check_tasks_without_facts([name for name in tasks if name not in fact_tasks])
    for name, group in groups.items():
        averaged = NOT_AVERAGEABLE & {entry.metric for entry in group.aggregate_metric_list or ()}
        if averaged and any(isinstance(task, FactTask) for task in group.get_all_tasks()):
            raise InputError(
                f"The group {name} averages {', '.join(sorted(averaged))} over tasks, which is not "
                "the value over their samples. Take it out of aggregate_metric_list."
            )
    for task in fact_tasks.values():
        task.bind(lm.experiment)
    if samples := arguments.get("samples"):
        # lm-eval takes the documents in the data's order but labels them in the order given.
        ordered = {name: sorted(set(samples[name])) for name in fact_tasks if samples.get(name)}
        arguments["samples"] = samples | ordered


def _refuse_dropped_metrics(name: str, task: Any) -> None:
    """lm-eval's own `process_results` skips the metrics that it does not know."""
    stock = type(task).process_results is ConfigurableTask.process_results
    if stock and task.config.process_results is None:
        listed = [
            metric for metric, function in task._metric_fn_list.items() if function is outcome
        ]
        if listed:
            raise InputError(
                f"{name} lists {', '.join(listed)}, which lm-eval would leave out. Give the task a "
                "process_results that returns (confidence, correct) under each such name."
            )
