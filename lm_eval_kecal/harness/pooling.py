"""Groups get calibration from their tasks' samples, since ECE is no average of ECEs."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lm_eval.evaluator_utils import _compute_task_aggregations

from lm_eval_kecal import calibration, choices
from lm_eval_kecal.harness import aggregation
from lm_eval_kecal.harness.choice_tasks import listed_metrics, overridden

logger = logging.getLogger(__name__)

# lm-eval's, by task: its object and, by (metric, filter), its samples' values.
Gathered = Mapping[str, Mapping[str, Any]]
_GONE = object()
_ACCURACIES = {f"{when}{name}" for name in choices.CORRECTNESS.values() for when in ("", "pre_")}


def with_pooled_groups(
    stock: Callable[..., Any],
    gathered: Gathered,
    groups: Mapping[str, Any] | None,
    bootstrap_iters: int | None,
    calibrated: frozenset[str],
) -> Any:
    """lm-eval's `_process_results`. `calibrated` names the tasks that have all our metrics."""
    for name, own in gathered.items():
        if name in calibrated or listed_metrics(own["task"]):
            _drop_undefined(name, own["raw_metrics"])
    with ExitStack() as undo:
        for group in (groups or {}).values():
            undo.enter_context(overridden(group, **_averaging_before_as_after(group, gathered)))
        results = stock(gathered, groups, bootstrap_iters)
    for name, group in (groups or {}).items():
        merged = results.metrics[name] | _pooled(group, gathered, calibrated, bootstrap_iters)
        results.metrics[name] = {key: value for key, value in merged.items() if value is not _GONE}
    return results


def _drop_undefined(name: str, values: dict[tuple[str, str], list[Any]]) -> None:
    """One NaN takes a task's calibration out, and leaves its other metrics to the run."""
    for suffix in choices.CORRECTNESS:
        ours = aggregation.aggregations(1, suffix).keys() - _ACCURACIES
        keys = [key for key in values if key[0] in ours]
        firsts = (v[0] if isinstance(v, tuple) else v for key in keys for v in values[key])
        if any(map(math.isnan, firsts)):
            logger.warning("No ece%s for %s: %s.", suffix, name, choices.NOT_FINITE)
            for key in keys:
                del values[key]


def _averaging_before_as_after(group: Any, gathered: Gathered) -> dict[str, Any]:
    """`pre_acc` is weighted as the group weights `acc`, so that the two compare."""
    entries = group.aggregate_metric_list or []
    tasks = (gathered[task.task_name] for task in group.get_all_tasks())
    everywhere = [{metric for metric, _ in own["raw_metrics"]} for own in tasks]
    unlisted = _ACCURACIES.intersection(*everywhere) - {entry.metric for entry in entries}
    added = [
        replace(entry, metric=f"pre_{entry.metric}")
        for entry in entries
        if f"pre_{entry.metric}" in unlisted
    ]
    return {"aggregate_metric_list": entries + added} if added else {}


def _pooled(
    group: Any, gathered: Gathered, calibrated: frozenset[str], bootstrap_iters: int | None
) -> dict[str, Any]:
    tasks = {task.task_name: gathered[task.task_name] for task in group.get_all_tasks()}
    listed = {entry.metric for entry in group.aggregate_metric_list or ()}
    whole: set[str] = set()
    if tasks.keys() <= calibrated:
        whole = aggregation.aggregations(1, *choices.CORRECTNESS).keys() - _ACCURACIES - listed
    elif tasks.keys() & calibrated:
        missing = min(tasks.keys() - calibrated)
        logger.warning(
            "No calibration for the group %s: its task %s has none.", group.name, missing
        )

    metrics: dict[str, Any] = {}
    for key in dict.fromkeys(key for own in tasks.values() for key in own["raw_metrics"]):
        if key[0] not in whole | listed:
            continue
        having = [own for own in tasks.values() if key in own["raw_metrics"]]
        ways = [own["task"].aggregation().get(key[0]) for own in having]
        averaged = key[0] in listed and any(map(_is_binned, ways))
        if not averaged and key[0] not in whole:
            continue
        if any(way != ways[0] for way in ways) or (not averaged and len(having) < len(tasks)):
            logger.warning(
                "No %s for the group %s: not all of its tasks have it, over the same bins.",
                key[0],
                group.name,
            )
            metrics |= dict.fromkeys((",".join(key), "_stderr,".join(key)), _GONE)
            continue
        samples = [value for own in having for value in own["raw_metrics"][key]]
        metrics |= _compute_task_aggregations(having[0]["task"], {key: samples}, bootstrap_iters)[0]
    return metrics


def _is_binned(way: Any) -> bool:
    return isinstance(way, aggregation.Calibration) and way.metric is not calibration.mcs
