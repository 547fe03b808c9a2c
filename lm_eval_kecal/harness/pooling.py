"""Groups get calibration from their tasks' samples, since ECE is no average of ECEs."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lm_eval.evaluator_utils import _compute_task_aggregations

from lm_eval_kecal import calibration, choices
from lm_eval_kecal.harness import aggregation
from lm_eval_kecal.harness.aggregation import ACCURACIES
from lm_eval_kecal.harness.choice_tasks import ChoiceCalibration
from lm_eval_kecal.harness.over_probes import ProbeMean
from lm_eval_kecal.temporary import overridden

logger = logging.getLogger(__name__)

# lm-eval's, by task: its object and, by (metric, filter), its samples' values.
Gathered = Mapping[str, Mapping[str, Any]]
_GONE = object()


def with_pooled_groups(
    stock: Callable[..., Any],
    gathered: Gathered,
    groups: Mapping[str, Any] | None,
    bootstrap_iters: int | None,
    calibrations: Mapping[str, ChoiceCalibration],
) -> Any:
    """lm-eval's `_process_results`, which aggregates the tasks and then the groups."""
    added = {}
    for name, own in calibrations.items():
        values = gathered[name]["raw_metrics"]
        own.drop_undefined(name, values)
        added[name] = {key: values.pop(key) for key in [*values] if key[0] in own.added}
    members = {name: _members(group, gathered) for name, group in (groups or {}).items()}
    with ExitStack() as undo:
        for name, group in (groups or {}).items():
            undo.enter_context(
                overridden(group, **_averaging_before_as_after(group, members[name]))
            )
        results = stock(gathered, groups, bootstrap_iters)
    for name, values in added.items():
        task = gathered[name]["task"]
        results.metrics[name] |= _compute_task_aggregations(task, values, bootstrap_iters)[0]
    calibrated = {name for name, own in calibrations.items() if own.whole and not own.left_out}
    for name, group in (groups or {}).items():
        merged = results.metrics[name] | _pooled(group, members[name], calibrated, bootstrap_iters)
        results.metrics[name] = {key: value for key, value in merged.items() if value is not _GONE}
    return results


def _members(group: Any, gathered: Gathered) -> Gathered:
    # A task without a configured name makes up a new one each time, and has none of our metrics.
    names = (task.task_name for task in group.get_all_tasks())
    return {name: gathered.get(name, {"raw_metrics": {}}) for name in names}


def _averaging_before_as_after(group: Any, tasks: Gathered) -> dict[str, Any]:
    """`pre_acc` is weighted as the group weights `acc`, so that the two compare."""
    entries = group.aggregate_metric_list or []
    everywhere = [{metric for metric, _ in own["raw_metrics"]} for own in tasks.values()]
    unlisted = ACCURACIES.intersection(*everywhere) - {entry.metric for entry in entries}
    added = [
        replace(entry, metric=f"pre_{entry.metric}")
        for entry in entries
        if f"pre_{entry.metric}" in unlisted
    ]
    return {"aggregate_metric_list": entries + added} if added else {}


def _pooled(
    group: Any, tasks: Gathered, calibrated: set[str], bootstrap_iters: int | None
) -> dict[str, Any]:
    listed = {entry.metric for entry in group.aggregate_metric_list or ()}
    by_size = {entry.metric for entry in group.aggregate_metric_list or () if entry.weight_by_size}
    whole: set[str] = set()
    if tasks.keys() <= calibrated:
        whole = aggregation.aggregations(1, *choices.CORRECTNESS).keys() - ACCURACIES - listed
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
        # lm-eval would weight by facts, where ECE is pooled over probes.
        averaged |= key[0] in by_size and all(isinstance(way, ProbeMean) for way in ways)
        if not averaged and key[0] not in whole:
            continue
        if any(way != ways[0] for way in ways) or (not averaged and len(having) < len(tasks)):
            logger.warning(
                "No %s for the group %s: not all of its tasks have it over the same bins, or some "
                "count facts and others probes.",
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
