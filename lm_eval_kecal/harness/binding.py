"""Joins a run's tasks to its model, and stops the runs that would give a wrong number."""

import logging
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from lm_eval.api.model import CachingLM
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator_utils import get_sample_size

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.aggregation import Calibration
from lm_eval_kecal.harness.choice_tasks import ChoiceCalibration, calibration_of, reason_left_out
from lm_eval_kecal.harness.task import FactTask
from lm_eval_kecal.temporary import overridden

logger = logging.getLogger(__name__)


def evaluated(
    arguments: MutableMapping[str, Any],
    unnest: Callable[[Any], Any],
    metadata: Mapping[str, Any],
    run: Callable[[dict[str, ChoiceCalibration]], Any],
) -> Any:
    """`arguments` are those of lm-eval's `evaluate`; `unnest` reads its nested form of tasks.

    `run` gets the calibration of each multiple-choice task that has any of our metrics.
    """
    loaded = arguments["task_dict"]
    tasks = loaded["tasks"] if "tasks" in loaded else unnest(loaded)[1]
    lm = _edited_model(arguments)
    if lm is None or lm.ranks is None:
        with _bound(arguments, tasks, lm, metadata) as calibrations:
            return run(calibrations)
    from lm_eval_kecal.harness.sharing import shared

    with lm.ranks.running(), _bound(arguments, tasks, lm, metadata) as calibrations:
        fact_sets = {task.fact_set for task in tasks.values() if isinstance(task, FactTask)}
        in_order = sorted(fact_sets, key=lambda own: own.name)
        return shared(lm, lm.ranks, in_order, lambda: run(calibrations))


@contextmanager
def _bound(
    arguments: MutableMapping[str, Any],
    tasks: Mapping[str, Any],
    lm: Any,
    metadata: Mapping[str, Any],
) -> Iterator[dict[str, ChoiceCalibration]]:
    fact_tasks = {name: task for name, task in tasks.items() if isinstance(task, FactTask)}
    others = {name: task for name, task in tasks.items() if name not in fact_tasks}
    if samples := arguments.get("samples"):
        # lm-eval takes the documents in the data's order but labels them in the order given.
        ordered = {name: sorted(set(samples[name])) for name in fact_tasks if samples.get(name)}
        arguments["samples"] = samples | ordered
    if lm is not None:
        lm.check_tasks_without_facts(list(others))
        scored: set[int] = set()
        for name, task in fact_tasks.items():
            task.bind(lm.experiment)
            _check_choices(name, task, arguments.get("samples") or {}, metadata)
            task.will_score(own := _scored(name, task, arguments))
            scored.update(own)
        lm.experiment.joint = _joint(lm.experiment, fact_tasks, scored)
    elif fact_tasks:
        raise InputError(
            f"{', '.join(fact_tasks)} needs --model edited-hf. "
            "For the unedited model, add --model_args editor=none."
        )
    if not isinstance(flag := metadata.get("calibration", False), bool):
        raise InputError(
            f"""calibration is {flag!r}. Write --metadata '{{"calibration": true}}'."""
        )
    with ExitStack() as undo:
        prepared = {name: _prepare(name, task, lm, metadata, undo) for name, task in others.items()}
        calibrations = {name: own for name, own in prepared.items() if own}
        if lm is not None:
            whole = frozenset(name for name, own in calibrations.items() if own.whole)
            undo.enter_context(overridden(lm, compared_tasks=whole))
        yield calibrations


def _edited_model(arguments: MutableMapping[str, Any]) -> Any:
    lm = arguments["lm"].lm if isinstance(arguments["lm"], CachingLM) else arguments["lm"]
    # Other back ends must not pay for importing torch.
    model_module = sys.modules.get("lm_eval_kecal.harness.model")
    if model_module is None or not isinstance(lm, model_module.EditedLM):
        return None
    if arguments["lm"] is not lm:
        logger.warning("Ignoring --use_cache: it keys on a request's text and knows no edits.")
        arguments["lm"] = lm
    return lm


def _check_choices(
    name: str, task: FactTask, samples: Mapping[str, list[int]], metadata: Mapping[str, Any]
) -> None:
    if metadata.get("bins", task.experiment.bins) != task.experiment.bins:
        raise InputError(f"{name} takes its bins from the model. Give --model_args bins=N.")
    if (last := max(samples.get(name) or [0])) >= (count := len(task.eval_docs)):
        raise InputError(
            f"--samples asks for fact {last}, but {name} has {count}, counted from 0. "
            "Choose among those, or raise edits=."
        )


def _scored(name: str, task: FactTask, arguments: Mapping[str, Any]) -> list[int]:
    limit, samples = get_sample_size(task, arguments.get("limit")), arguments.get("samples") or {}
    return task.chosen(limit=limit, samples=samples.get(name))


def _joint(experiment: Any, fact_tasks: dict[str, FactTask], scored: set[int]) -> Any:
    """What all tasks and all ranks are to see edited: the facts that any of them scores."""
    from lm_eval_kecal.joint import Joint

    if not experiment.is_joint:
        return None
    fact_sets = {task.fact_set for task in fact_tasks.values()} or {experiment.facts}
    if len(fact_sets) > 1 or None in fact_sets:
        raise InputError(
            f"mode={experiment.mode} edits one set of facts, and these tasks do not name one. "
            "Give it with facts=, such as facts=counterfact, or for trex_cka facts=demo_triples."
        )
    (fact_set,) = fact_sets
    facts = experiment.taken_from(fact_set)
    if fact_tasks and experiment.edit_count is None:
        facts = [facts[index] for index in sorted(scored)]
    return Joint(fact_set, facts)


def _prepare(
    name: str, task: Any, lm: Any, metadata: Mapping[str, Any], undo: ExitStack
) -> ChoiceCalibration | None:
    """For a task without facts."""
    own = getattr(task.config, "metadata", None)
    asked = (own if isinstance(own, dict) else {}) | {**metadata}
    # A task's own metadata may use the word for something else.
    whole = flag if isinstance(flag := asked.get("calibration"), bool) else lm is not None
    bins = asked.get("bins", 10) if lm is None else metadata.get("bins", lm.experiment.bins)
    undo.enter_context(overridden(task, **_over_bins(task, bins)))
    reason = reason_left_out(task) if whole else None
    if calibration := calibration_of(name, task, bins, whole):
        undo.enter_context(overridden(task, **calibration.overrides()))

    def dump_config(stock: Callable[[], dict[str, Any]] = task.dump_config) -> dict[str, Any]:
        config, records = stock(), {}
        if whole:
            version = {"format_version": choices.FORMAT_VERSION}
            left_out = calibration.left_out if calibration else reason
            records[choices.RECORD] = version | {"bins": bins, "left_out": left_out}
        if lm is not None:
            joint = lm.experiment.joint
            records["kecal"] = lm.experiment.describe(joint and joint.fact_set)
        return config | {"metadata": (config.get("metadata") or {}) | records}

    if whole or lm is not None:
        undo.enter_context(overridden(task, dump_config=dump_config))
    return calibration


def _over_bins(task: Any, bins: int) -> dict[str, Any]:
    """For a task that names our aggregations in its `metric_list`."""
    if not isinstance(task, ConfigurableTask):
        return {}
    ways = dict(getattr(task, "_aggregation_list", {}))
    for entry in task.config.metric_list or ():
        if isinstance(way := ways.get(entry["metric"]), Calibration):
            ways[entry["metric"]] = way.over(entry.get("bins", bins))
    return (
        {"_aggregation_list": ways}
        if any(isinstance(w, Calibration) for w in ways.values())
        else {}
    )
