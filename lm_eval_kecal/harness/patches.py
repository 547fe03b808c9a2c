"""Every change that we make to lm-eval. autoload.py calls each with the module it changes."""

import sys
from argparse import Namespace
from contextvars import ContextVar
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

from lm_eval_kecal.start_up import collect_less_garbage, collecting_less_garbage
from lm_eval_kecal.temporary import holding

MODEL_NAME = "edited-hf"
DEFAULT_PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
_PACKAGE = Path(__file__).parent.parent
# A wheel has the folder inside the package, a checkout beside it.
TASK_FOLDER = _PACKAGE / "tasks" if (_PACKAGE / "tasks").is_dir() else _PACKAGE.parent / "tasks"

# What a run's outer functions know and its inner ones need.
_metadata: ContextVar[dict[str, Any] | None] = ContextVar("metadata", default=None)
_calibrated: ContextVar[dict[str, Any] | None] = ContextVar("calibrated", default=None)
_cli_model: ContextVar[str | None] = ContextVar("cli_model", default=None)


def register_model(models: Any) -> None:
    from lm_eval.api.registry import model_registry

    if MODEL_NAME not in model_registry:
        model_registry.register(MODEL_NAME, target="lm_eval_kecal.harness.model:EditedLM")


def register_metrics(metrics: Any) -> None:
    """Name our aggregations, and give them the standard error that a custom one does not get."""
    from lm_eval_kecal.harness import aggregation
    from lm_eval_kecal.perplexity import Perplexity

    _register_yielding(aggregation.AGGREGATIONS, aggregation.outcome)
    stock = metrics.stderr_for_metric

    @wraps(stock)
    def stderr_for_metric(metric: Any, bootstrap_iters: int) -> Any:
        if isinstance(metric, aggregation.Calibration | Perplexity) and bootstrap_iters > 0:
            return metric.stderr
        return stock(metric, bootstrap_iters)

    metrics.stderr_for_metric = stderr_for_metric


def _register_yielding(aggregations: dict[str, Any], per_sample: Any) -> None:
    """A task that registers an `ece` of its own must keep working, so ours then makes way."""
    from lm_eval.api import registry

    for name, aggregation in aggregations.items():
        if name not in registry.aggregation_registry:
            registry.register_aggregation(name)(aggregation)
            registry.register_metric(metric=name, aggregation=name)(per_sample)
    # MCS is best at 0, so it has no direction.
    for name in ("ece", "ace"):
        registry.higher_is_better_registry.register(name, target=False)

    def yield_to_others(table: Any) -> None:
        stock = table.register

        def register(*aliases: str, **options: Any) -> Any:
            for name in aggregations.keys() & aliases:
                table._objs.pop(name, None)
            return stock(*aliases, **options)

        table.register = register

    for kind in ("aggregation", "metric", "metric_agg", "higher_is_better"):
        yield_to_others(getattr(registry, f"{kind}_registry"))


def add_task_folder(manager: Any) -> None:
    stock = manager.TaskManager.__init__

    @wraps(stock)
    def __init__(*args: Any, **kwargs: Any) -> None:
        call = signature(stock).bind(*args, **kwargs)
        given = call.arguments.get("include_path")
        if call.arguments.get("include_defaults", True):
            paths = given if isinstance(given, list | tuple) else [given] if given else []
            # Later folders win, so the user's come after ours.
            call.arguments["include_path"] = [TASK_FOLDER, *paths]
        stock(*call.args, **call.kwargs)
        args[0].include_path = given
        # A later folder's tag replaces ours, and a task that includes our YAML inherits the tag.
        index = args[0].task_index
        for name, entry in index.items():
            if entry.yaml_path and entry.yaml_path.parent == TASK_FOLDER:
                for tag in entry.tags:
                    index[tag].tags.add(name)

    manager.TaskManager.__init__ = __init__


def fill_cli_config(evaluate_config: Any) -> None:
    """Complete edited-hf's model arguments, and let it choose its batch size and device."""
    config_type = evaluate_config.EvaluatorConfig
    stock = config_type.from_cli.__func__

    @wraps(stock)
    def from_cli(cls: Any, namespace: Namespace) -> Any:
        config = stock(cls, namespace)
        _cli_model.set(config.model)
        if config.model == MODEL_NAME:
            collect_less_garbage()
            path = getattr(namespace, "config", None)
            in_file = cls.load_yaml_config(path) if path else {}
            # Without `pretrained`, the results' folder gets a random name.
            model_args = {"pretrained": DEFAULT_PRETRAINED}
            if in_file.get("model") == MODEL_NAME:
                # lm-eval drops these if --model_args has any, which would change the editor.
                model_args |= (
                    cls(model_args=in_file.get("model_args"))._parse_dict_args().model_args or {}
                )
            config.model_args = model_args | config.model_args
            # The command line fills in 1 and cuda:0 where the user gave none.
            for name in ("batch_size", "device"):
                if getattr(namespace, name, None) is None and name not in in_file:
                    setattr(config, name, None)
        return config

    config_type.from_cli = classmethod(from_cli)
    _index_quickly(config_type)


def _index_quickly(config_type: Any) -> None:
    """Only for edited-hf, so that no other run reads or writes our cache."""
    stock = config_type.process_tasks

    @wraps(stock)
    def process_tasks(config: Any, *args: Any, **kwargs: Any) -> Any:
        if config.model != MODEL_NAME:
            return stock(config, *args, **kwargs)
        from lm_eval_kecal.harness.task_index import quick_indexing

        with quick_indexing():
            return stock(config, *args, **kwargs)

    config_type.process_tasks = process_tasks


def bind_tasks_to_model(evaluator: Any) -> None:
    """Tasks learn the facts, editor and bins from the model, however each of them was made."""
    stock = evaluator.evaluate

    @wraps(stock)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        from lm_eval_kecal.harness.binding import evaluated

        arguments = signature(stock).bind(*args, **kwargs).arguments

        def run(calibrated: dict[str, Any]) -> Any:
            with holding(_calibrated, calibrated):
                return stock(**arguments)

        return evaluated(arguments, evaluator._handle_back_comp, _metadata.get() or {}, run)

    evaluator.evaluate = evaluate
    _read_arguments_before_the_model(evaluator)
    _pool_groups(evaluator)


def _read_arguments_before_the_model(evaluator: Any) -> None:
    """lm-eval builds tasks only after the model, too late to hear of a bad fact or download.

    It also drops `metadata` if the caller passes a task manager.
    """
    stock = evaluator.simple_evaluate

    @wraps(stock)
    def simple_evaluate(*args: Any, **kwargs: Any) -> Any:
        arguments = signature(stock).bind(*args, **kwargs).arguments
        with holding(_metadata, arguments.get("metadata")):
            if arguments["model"] != MODEL_NAME:
                return stock(**arguments)
            with collecting_less_garbage():
                from lm_eval_kecal.harness.early import read_facts_early, with_other_ranks

                with with_other_ranks(arguments):
                    read_facts_early(arguments)
                    return stock(**arguments)

    evaluator.simple_evaluate = simple_evaluate


def _pool_groups(evaluator: Any) -> None:
    stock = evaluator._process_results

    @wraps(stock)
    def _process_results(gathered: Any, groups: Any, bootstrap_iters: int | None) -> Any:
        from lm_eval_kecal.harness.pooling import with_pooled_groups

        return with_pooled_groups(stock, gathered, groups, bootstrap_iters, _calibrated.get() or {})

    evaluator._process_results = _process_results


def print_errors_plainly(harness: Any) -> None:
    """Our errors say all that there is to say, and a traceback would bury it."""
    from lm_eval_kecal.errors import InputError, NumericsError
    from lm_eval_kecal.harness.launch import RankError

    stock = harness.HarnessCLI.execute

    @wraps(stock)
    def execute(cli: Any, args: Namespace) -> None:
        # A --config file may name the model too, once it is read.
        _cli_model.set(getattr(args, "model", None))
        try:
            stock(cli, args)
        except KeyboardInterrupt:
            if _cli_model.get() != MODEL_NAME:
                raise
            print("Interrupted.", file=sys.stderr)
            sys.exit(130)
        except (InputError, NumericsError, RankError) as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, InputError) else 1)

    harness.HarnessCLI.execute = execute
