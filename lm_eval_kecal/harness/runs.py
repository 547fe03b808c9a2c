"""Runs of the harness from Python, on a model that is already loaded."""

from argparse import ArgumentParser
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import lm_eval.evaluator
from lm_eval._cli.utils import MergeDictAction
from lm_eval.api.model import LM
from lm_eval.api.registry import get_model
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from torch.utils import collect_env

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.launch import launched_processes
from lm_eval_kecal.harness.patches import MODEL_NAME, TASK_FOLDER
from lm_eval_kecal.harness.task_index import quick_indexing
from lm_eval_kecal.temporary import overridden

# lm-eval asks for it after every run, and it starts pip.
_environment = cache(collect_env.get_pretty_env_info)


def parse_model_args(texts: list[str]) -> dict[str, Any]:
    """As the command `lm_eval` does."""
    parser = ArgumentParser(prog="kecal")
    parser.add_argument("--model_args", nargs="+", action=MergeDictAction, default={})
    parsed = parser.parse_args([f"--model_args={text}" for text in texts]).model_args
    return {key.strip(): value for key, value in parsed.items()}


def load_model(name: str, model_args: dict[str, Any]) -> LM:
    try:
        back_end = get_model(name)
    except (KeyError, ValueError):
        raise InputError(
            f"lm-eval has no back end {name!r}. A model's name or folder goes in pretrained=."
        ) from None
    return back_end.create_from_arg_obj(model_args)


@dataclass(frozen=True)
class Run:
    results: dict[str, Any]
    samples: dict[str, list[Any]]
    tracker: EvaluationTracker

    def save(self, folder: Path) -> None:
        """Writes what `lm_eval --log_samples --output_path` would."""
        self.tracker.output_path = str(folder / "results.json")
        self.tracker.save_results_aggregated(self.results, self.samples)
        for task, lines in self.samples.items():
            self.tracker.save_results_samples(task, lines)


class Tasks:
    def __init__(self, specs: list[Any], include_path: str | None = None) -> None:
        if launched_processes() > 1:
            raise InputError(
                "Studies and the pytest fixture run in one process. Start this without torchrun "
                "or accelerate launch, which are for lm_eval and simple_evaluate."
            )
        folders = [TASK_FOLDER]
        if include_path is not None:
            folders.append(Path(include_path).expanduser())
            if not folders[-1].is_dir():
                raise InputError(f"include_path {include_path!r} is no folder. Check the path.")
        self.manager = TaskManager(include_path=folders, include_defaults=False)
        self.specs = specs
        names = [spec for spec in specs if isinstance(spec, str)]
        # lm-eval's own take seconds to index, and a user's group may hold them.
        if self.manager.all_groups or not set(names) <= set(self.manager.all_tasks):
            with quick_indexing():
                self.manager = TaskManager(include_path=folders)
        for name in names:
            if name not in self.manager.all_tasks:
                close = get_close_matches(name, self.manager.all_tasks)
                raise InputError(
                    f"Unknown task {name!r}. The closest: {', '.join(close) or 'none'}."
                )

    @cached_property
    def _made(self) -> Any:
        return self.manager.load(self.specs)

    @property
    def loaded(self) -> dict[str, Any]:
        return self._made["tasks"]

    @property
    def groups(self) -> dict[str, Any]:
        groups = self._made["groups"].items()
        return {name: (own.child_names, repr(own.aggregate_metric_list)) for name, own in groups}

    def run(
        self, lm: LM, model_args: dict[str, Any], options: dict[str, Any], name: str = MODEL_NAME
    ) -> Run:
        tracker = EvaluationTracker()
        with overridden(collect_env, get_pretty_env_info=_environment):
            results = lm_eval.evaluator.simple_evaluate(
                model=lm,
                model_args=model_args,
                batch_size=model_args.get("batch_size"),
                device=model_args.get("device"),
                task_manager=self.manager,
                evaluation_tracker=tracker,
                **options,
            )
        results["config"]["model"] = tracker.general_config_tracker.model_source = name
        samples = results.pop("samples")
        return Run(results, samples, tracker)
