"""Joins a run's tasks to its model, and stops the runs that would give a wrong number."""

import logging
import sys
from collections.abc import Callable, MutableMapping
from dataclasses import replace
from typing import Any

from lm_eval.api.model import CachingLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind
from lm_eval.utils import simple_parse_args_string

from lm_eval_kecal import calibration
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.aggregation import Calibration, outcome
from lm_eval_kecal.harness.task import FactTask

logger = logging.getLogger(__name__)


def read_facts_early(arguments: MutableMapping[str, Any]) -> None:
    """`arguments` are `simple_evaluate`'s. Raises what reading the tasks' own facts would."""
    model_args = arguments.get("model_args") or {}
    if isinstance(model_args, str):
        model_args = simple_parse_args_string(model_args)
    if any(key.strip() == "facts" and value is not None for key, value in model_args.items()):
        return  # The model reads these first of all.
    if arguments.get("task_manager") is None:
        metadata = model_args | (arguments.get("metadata") or {})
        arguments["task_manager"] = TaskManager(metadata=metadata)
    manager = arguments["task_manager"]
    index, tasks = manager.task_index, arguments.get("tasks") or []
    specs = [*tasks] if isinstance(tasks, list) else [tasks]
    for spec in specs:
        entry = index.get(spec) if isinstance(spec, str) else None
        if entry and entry.kind is Kind.TAG:
            specs += sorted(entry.tags - {spec})
        config = entry.cfg if entry else spec
        # Building any other task may download its data.
        if isinstance(config, dict) and FactTask.__name__ in str(config.get("class")):
            for task in manager.load([spec])["tasks"].values():
                task.fact_set  # noqa: B018


def bind(arguments: MutableMapping[str, Any], unnest: Callable[[Any], Any]) -> None:
    """`arguments` are those of lm-eval's `evaluate`; `unnest` reads its nested form of tasks."""
    loaded = arguments["task_dict"]
    if "tasks" in loaded:
        groups, tasks = loaded.get("groups", {}), loaded["tasks"]
    else:
        groups, tasks = unnest(loaded)
    fact_tasks = {name: task for name, task in tasks.items() if isinstance(task, FactTask)}
    others = {name: task for name, task in tasks.items() if name not in fact_tasks}
    lm = arguments["lm"].lm if isinstance(arguments["lm"], CachingLM) else arguments["lm"]

    # Other back ends must not pay for importing torch.
    model_module = sys.modules.get("lm_eval_kecal.harness.model")
    bins = None
    if model_module is not None and isinstance(lm, model_module.EditedLM):
        if arguments["lm"] is not lm:
            logger.warning("Ignoring --use_cache: it keys on a request's text and knows no edits.")
            arguments["lm"] = lm
        lm.check_tasks_without_facts(list(others))
        bins = lm.experiment.bins
        for task in fact_tasks.values():
            task.bind(lm.experiment)
    elif fact_tasks:
        raise InputError(
            f"{', '.join(fact_tasks)} needs --model edited-hf. "
            "For the unedited model, add --model_args editor=none."
        )
    for name, task in others.items():
        if isinstance(task, ConfigurableTask):
            _prepare_listed_metrics(name, task, bins)
    for name, group in groups.items():
        _refuse_averaged_calibration(name, group)
    if samples := arguments.get("samples"):
        # lm-eval takes the documents in the data's order but labels them in the order given.
        ordered = {name: sorted(set(samples[name])) for name in fact_tasks if samples.get(name)}
        arguments["samples"] = samples | ordered


def _prepare_listed_metrics(name: str, task: Any, bins: int | None) -> None:
    """For a task that has our metrics in its `metric_list`."""
    stock_results = type(task).process_results is ConfigurableTask.process_results
    for entry in task.config.metric_list or ():
        metric = entry["metric"]
        if stock_results and task._metric_fn_list.get(metric) is outcome:
            raise InputError(
                f"{name} lists {metric}, which lm-eval would leave out. Give the task a "
                "process_results that returns (confidence, correct) under that name."
            )
        if isinstance(aggregation := task._aggregation_list.get(metric), Calibration):
            chosen = entry.get("bins", bins or aggregation.bins)
            task._aggregation_list[metric] = replace(aggregation, bins=chosen)


def _refuse_averaged_calibration(name: str, group: Any) -> None:
    for entry in group.aggregate_metric_list or ():
        for task in group.get_all_tasks():
            aggregation = task.aggregation().get(entry.metric)
            if isinstance(aggregation, Calibration) and aggregation.metric is not calibration.mcs:
                raise InputError(
                    f"The group {name} averages {entry.metric} over tasks, which is not its value "
                    "over their samples. Take it out of aggregate_metric_list."
                )
