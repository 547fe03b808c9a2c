"""Runs the harness for tests, which share the loaded model and identical evaluations."""

import hashlib
import json
import os
import random
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_eval_kecal.cache import making
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing, stamp
from lm_eval_kecal.harness.patches import DEFAULT_PRETRAINED, MODEL_NAME
from lm_eval_kecal.results import Run, read_one_run
from lm_eval_kecal.start_up import collecting_less_garbage

# For `hf`, which would take one request at a time.
BATCH_SIZE = 16


class Evaluator:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # Only the last one, so that a suite over many models holds one.
        self._loaded: dict[str, Any] = {}
        self._unedited: dict[Any, Any] = {}
        self._tasks: dict[str, Any] = {}

    def evaluate(
        self,
        tasks: Any = ("counterfact",),
        model: Any = MODEL_NAME,
        limit: int | None = None,
        num_fewshot: int | None = None,
        apply_chat_template: bool = False,
        include_path: str | Path | None = None,
        settings: Mapping[str, Any] | None = None,
        **model_args: Any,
    ) -> Run:
        model_args |= {f"editor.{name}": value for name, value in (settings or {}).items()}
        model_args = {k: str(v) if isinstance(v, Path) else v for k, v in model_args.items()}
        if hasattr(model, "state_dict"):
            model, model_args["pretrained"] = MODEL_NAME, model
        if model == MODEL_NAME:
            model_args.setdefault("pretrained", DEFAULT_PRETRAINED)
        options = {
            "tasks": list(tasks) if isinstance(tasks, list | tuple) else [tasks],
            "limit": limit,
            "num_fewshot": num_fewshot,
            "apply_chat_template": apply_chat_template,
        }
        if not options["tasks"]:
            raise InputError("tasks is empty. Name one, such as counterfact_paraphrase.")
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InputError(f"limit must be a number of samples, not {limit!r}.")
        # As an object it is never equal to another: its tasks may read any file.
        tasks_folder = include_path and Path(include_path)
        folder = self._folder / _key(model, model_args, options, tasks_folder)
        with making(folder, "Give pytest another --basetemp."):
            if not folder.exists():
                with collecting_less_garbage(), _leaving_as_it_was(model_args.get("pretrained")):
                    run = self._run(model, model_args, options, tasks_folder)
                with replacing(folder) as partial:
                    run.save(partial)
        return read_one_run(folder)

    def _run(
        self, model: Any, model_args: dict[str, Any], options: dict[str, Any], folder: Any
    ) -> Any:
        from lm_eval_kecal.harness.runs import Tasks

        key = _key(options["tasks"], folder)
        if key not in self._tasks:
            self._tasks = {key: Tasks(options["tasks"], folder and str(folder))}
        metadata = {"calibration": True}
        if model != MODEL_NAME and "bins" in model_args:
            model_args = dict(model_args)
            metadata["bins"] = model_args.pop("bins")
        lm = self._model(model, model_args)
        # An object would be written out whole, and compared as a setting.
        named = {k: v if _is_plain(v) else _name(v) for k, v in model_args.items()}
        back_end = model if isinstance(model, str) else type(model).__name__
        return self._tasks[key].run(lm, named, options | {"metadata": metadata}, back_end)

    def _model(self, model: Any, model_args: dict[str, Any]) -> Any:
        from lm_eval_kecal.harness.arguments import Arguments
        from lm_eval_kecal.harness.runs import load_model

        if not isinstance(model, str):
            if model_args:
                raise InputError(f"{min(model_args)} cannot change a model that is already made.")
            return model
        arguments, loading = None, model_args
        if model == MODEL_NAME:
            arguments, loading = Arguments.split(model_args)
            loading["editor"] = "none"
        elif model in ("hf", "hf-auto", "huggingface"):
            import torch

            if "pretrained" not in loading:
                raise InputError(f'model="{model}" needs pretrained=, a name, folder or model.')
            # As edited-hf chooses them: float32 gives the sharpest gate.
            gpu = torch.cuda.is_available() and loading.get("device") != "cpu"
            chosen = (
                {"device": "cuda", "dtype": "auto"}
                if gpu
                else {"device": "cpu", "dtype": "float32"}
            )
            loading = chosen | {"batch_size": BATCH_SIZE} | loading
        if (key := _key(model, loading)) not in self._loaded:
            self._loaded, self._unedited = {}, {}
            self._loaded[key] = load_model(model, loading)
        lm = self._loaded[key]
        if arguments is not None:
            lm.experiment = arguments.experiment(lm.config, self._unedited)
        return lm


@contextmanager
def _leaving_as_it_was(pretrained: Any) -> Iterator[None]:
    """The harness seeds every generator, and puts a model in evaluation mode."""
    import numpy as np
    import torch

    states = random.getstate(), np.random.get_state()
    modules = pretrained.modules() if isinstance(pretrained, torch.nn.Module) else ()
    training = {module: module.training for module in modules}
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, was in training.items():
            module.training = was


def _key(*inputs: Any) -> str:
    """Equal only for equal inputs: a test may rewrite a file, or change an object."""

    def described(value: Any) -> Any:
        if isinstance(value, dict):
            inner = [value.get("pretrained"), value.get("subfolder")]
            weights = all(isinstance(part, str) for part in inner) and stamp(
                "/".join(map(str, inner))
            )
            return {str(key): described(own) for key, own in value.items()}, weights
        if isinstance(value, list | tuple):
            return [described(own) for own in value]
        if isinstance(value, str):
            return value, stamp(value)
        return value if _is_plain(value) else uuid.uuid4().hex

    data = os.environ.get("KECAL_DATA")
    text = json.dumps(described([*inputs, data, str(Path.cwd())]), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float | list | tuple | dict | None)


def _name(value: Any) -> str:
    name = getattr(value, "name_or_path", "") or type(value).__name__
    return str(value) if type(value).__name__ == "dtype" else f"{name} (in memory)"
