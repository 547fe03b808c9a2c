"""Every change that we make to lm-eval. autoload.py calls each with the module it changes."""

from argparse import Namespace
from functools import wraps
from inspect import signature
from pathlib import Path
from typing import Any

MODEL_NAME = "edited-hf"
DEFAULT_PRETRAINED = "HuggingFaceTB/SmolLM2-135M"
_PACKAGE = Path(__file__).parent.parent
# A wheel has the folder inside the package, a checkout beside it.
TASK_FOLDER = _PACKAGE / "tasks" if (_PACKAGE / "tasks").is_dir() else _PACKAGE.parent / "tasks"


def register_model(models: Any) -> None:
    from lm_eval.api.registry import model_registry

    if MODEL_NAME not in model_registry:
        model_registry.register(MODEL_NAME, target="lm_eval_kecal.harness.model:EditedLM")


def register_metrics(metrics: Any) -> None:
    """Name our aggregations, and give them the standard error that a custom one does not get."""
    from lm_eval_kecal.harness import aggregation

    aggregation.register()
    stock = metrics.stderr_for_metric

    @wraps(stock)
    def stderr_for_metric(metric: Any, bootstrap_iters: int) -> Any:
        if isinstance(metric, aggregation.Calibration) and bootstrap_iters > 0:
            return metric.stderr
        return stock(metric, bootstrap_iters)

    metrics.stderr_for_metric = stderr_for_metric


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

    manager.TaskManager.__init__ = __init__


def free_cli_defaults(evaluate_config: Any) -> None:
    """The command line fills in batch size 1 and cuda:0. Let edited-hf choose its own."""
    config_type = evaluate_config.EvaluatorConfig
    stock = config_type.from_cli.__func__

    @wraps(stock)
    def from_cli(cls: Any, namespace: Namespace) -> Any:
        config = stock(cls, namespace)
        if config.model == MODEL_NAME:
            # Without it, the results' folder gets a random name.
            config.model_args = {"pretrained": DEFAULT_PRETRAINED} | config.model_args
            path = getattr(namespace, "config", None)
            in_file = cls.load_yaml_config(path) if path else {}
            for name in ("batch_size", "device"):
                if getattr(namespace, name, None) is None and name not in in_file:
                    setattr(config, name, None)
        return config

    config_type.from_cli = classmethod(from_cli)


def bind_tasks_to_model(evaluator: Any) -> None:
    """Tasks learn the facts, editor and bins from the model, however each of them was made."""
    stock = evaluator.evaluate

    @wraps(stock)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        from lm_eval_kecal.harness.binding import bind

        call = signature(stock).bind(*args, **kwargs)
        bind(call.arguments, evaluator._handle_back_comp)
        return stock(*call.args, **call.kwargs)

    evaluator.evaluate = evaluate
