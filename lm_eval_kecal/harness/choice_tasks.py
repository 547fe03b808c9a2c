"""Adds calibration to the harness's own multiple-choice tasks, for the length of one run."""

import logging
import math
from typing import Any

from lm_eval.api.task import ConfigurableTask, MultipleChoiceTask

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness import aggregation
from lm_eval_kecal.temporary import overridden

logger = logging.getLogger(__name__)


class ComparedResponse(tuple[float, bool]):
    """(loglikelihood, is_greedy) of the edited model, which carries the base model's."""

    before: tuple[float, bool]


def reason_left_out(task: Any) -> str | None:
    if "bypass" in getattr(task, "_metric_fn_list", {}):
        return choices.PREDICTIONS_ONLY
    kind = type(task)
    output_type = "multiple_choice" if isinstance(task, MultipleChoiceTask) else task.OUTPUT_TYPE
    stock = (
        isinstance(task, ConfigurableTask)
        and not callable(task.config.process_results)
        and kind.process_results is ConfigurableTask.process_results
        and kind.construct_requests is ConfigurableTask.construct_requests
    )
    several = bool(getattr(task, "multiple_target", 0))
    if reason := choices.reason_left_out(output_type, not stock, several):
        return reason
    taken = task._metric_fn_list.keys() & aggregation.aggregations(1, "", "_norm").keys()
    if own := sorted(taken - {"acc", "acc_norm"} - set(listed_metrics(task))):
        return f"it has a metric of its own named {own[0]}"
    return None


def listed_metrics(task: Any) -> list[str]:
    """Ours that the task's YAML lists and leaves to us."""
    functions = getattr(task, "_metric_fn_list", {})
    return [name for name, function in functions.items() if function is aggregation.outcome]


class ChoiceCalibration:
    """With `whole`, all the metrics; without, those that the task lists."""

    def __init__(self, task: Any, bins: int, whole: bool) -> None:
        self.task, self.whole = task, whole
        self.suffixes = [""] + ["_norm"] * ("acc_norm" in task._metric_fn_list)
        self.listed = listed_metrics(task)
        self.aggregations = aggregation.aggregations(bins, *self.suffixes)
        for entry in task.config.metric_list or ():
            if entry["metric"] in self.listed and entry["metric"] != "mcs":
                for name in (entry["metric"], f"pre_{entry['metric']}"):
                    self.aggregations[name] = self.aggregations[name].over(entry.get("bins", bins))
        for name in choices.CORRECTNESS.values():
            if name in task._metric_fn_list:
                del self.aggregations[name]
                self.aggregations[f"pre_{name}"] = task._aggregation_list[name]
        # What a group must not average, since the stock task does not report it.
        self.added = () if "acc" in task._metric_fn_list else ("acc", "pre_acc")
        self._lists_gold = "likelihood" in task._metric_fn_list
        self._labelled = False
        self.left_out: str | None = None
        self._stock_results, self._stock_choices = task.process_results, task.doc_to_choice

    def overrides(self) -> dict[str, Any]:
        """The task's attributes to replace."""
        task = self.task
        wanted = {k: v for k, v in self.aggregations.items() if self.whole or k in self.listed}
        directions = aggregation.directions(wanted)
        return {
            "process_results": self._process_results,
            "_aggregation_list": task._aggregation_list | wanted,
            "_higher_is_better": directions | task._higher_is_better,
            # The stock code works out only the metrics that it finds here.
            "_metric_fn_list": dict.fromkeys(("acc", "likelihood")) | task._metric_fn_list,
        }

    def drop_undefined(self, name: str, values: dict[tuple[str, str], list[Any]]) -> None:
        """Takes out of the gathered samples what has no value, and leaves the run its others."""
        for suffix in self.suffixes:
            ours = aggregation.aggregations(1, suffix).keys() - aggregation.ACCURACIES
            keys = [key for key in values if key[0] in ours]
            firsts = (v[0] if isinstance(v, tuple) else v for key in keys for v in values[key])
            if self._labelled and not any(map(math.isnan, firsts)):
                continue
            reason = choices.NOT_FINITE if self._labelled else choices.UNLABELLED
            if not self.left_out:
                logger.warning(
                    "No calibration%s for %s: %s.", suffix and " of acc_norm", name, reason
                )
            if not suffix:
                self.left_out = reason
            for key in keys:
                del values[key]

    def _process_results(self, doc: Any, results: list[Any]) -> dict[str, Any]:
        # Rendering the choices costs as much as all the rest, so the stock code shares ours.
        rendered = self._stock_choices(doc)
        lengths = [len(choice) for choice in rendered]
        with overridden(self.task, doc_to_choice=lambda *_: rendered):
            stock = self._stock_results(doc, results)
            gold, _ = stock["likelihood"] if self._lists_gold else stock.pop("likelihood")
            self._labelled = self._labelled or gold in range(len(lengths))
            ours = self._metrics(stock, results, lengths)
            if not self.whole:
                kept = {k: v for k, v in stock.items() if k in self.task._aggregation_list}
                return kept | {name: ours[name] for name in self.listed}
            if all(isinstance(response, ComparedResponse) for response in results):
                before = [response.before for response in results]
                earlier = self._metrics(self._stock_results(doc, before), before, lengths)
                ours = aggregation.before_and_after(earlier, ours)
        return ours | stock

    def _metrics(
        self, stock: dict[str, Any], results: list[Any], lengths: list[int]
    ) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        loglikelihoods = [response[0] for response in results]
        for suffix in self.suffixes:
            confidence = choices.top_share(choices.choice_scores(loglikelihoods, lengths, suffix))
            metrics |= aggregation.of_sample(confidence, stock[choices.CORRECTNESS[suffix]], suffix)
        return metrics


def calibration_of(name: str, task: Any, bins: int, whole: bool) -> ChoiceCalibration | None:
    listed = listed_metrics(task)
    if not whole and not listed:
        return None
    reason = reason_left_out(task)
    if reason and listed and type(task).process_results is ConfigurableTask.process_results:
        raise InputError(
            f"{name} lists {listed[0]}, but {reason}. Give the task a process_results that "
            "returns (confidence, correct) under that name."
        )
    if whole and reason:
        logger.warning("No calibration for %s: %s.", name, reason)
    return ChoiceCalibration(task, bins, whole) if reason is None else None
