"""Checks a study's cells before any model loads, and gives each its folder."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.facts.prose import read_prose
from lm_eval_kecal.files import stamp
from lm_eval_kecal.harness.arguments import Arguments
from lm_eval_kecal.harness.runs import Tasks
from lm_eval_kecal.harness.task import FactTask
from lm_eval_kecal.study.config import Cell

# `hf` finds a model's config by these.
CONFIG_KEYS = ("revision", "subfolder", "gguf_file", "trust_remote_code")
# The arguments and settings that can name a file or a model's folder.
PATH_KEYS = ("pretrained", "tokenizer", "peft", "delta", "retriever", "path")
# These change a result only by rounding, so a study can resume with others.
INCIDENTAL = ("batch_size", "max_batch_size", "device")


@dataclass(frozen=True)
class Job:
    cell: Cell
    arguments: Arguments
    # The arguments that load the model. Jobs with equal ones share it.
    loading: dict[str, Any]


def jobs_of(cells: Sequence[Cell]) -> list[Job]:
    """Raises what is wrong whichever model loads."""
    # So that a large grid holds one copy of its facts.
    readers = cache(load_facts), cache(read_prose)
    jobs = []
    for cell in cells:
        try:
            jobs.append(Job(cell, *Arguments.split(cell.model_args, *readers)))
        except InputError as error:
            raise InputError(f"{cell}: {error}") from None
    return jobs


def folder_of(job: Job, tasks: Tasks, out: Path) -> Path:
    """It is named after all that the cell reads."""
    cell, arguments, loading = job.cell, job.arguments, job.loading
    where = {key: loading[key] for key in CONFIG_KEYS if key in loading}
    experiment = arguments.experiment(AutoConfig.from_pretrained(loading["pretrained"], **where))
    shots = bool(cell.options["num_fewshot"])
    named = loading | experiment.editor.settings.model_dump()
    inputs = {
        "loading": {key: value for key, value in loading.items() if key not in INCIDENTAL},
        "options": {key: value for key, value in cell.options.items() if key != "tasks"},
        "tasks": {name: _describe(task, experiment, shots) for name, task in tasks.loaded.items()},
        "groups": tasks.groups,
        "edits": experiment.edit_count,
        "files": {key: stamp(str(named[key])) for key in PATH_KEYS if named.get(key)},
        "subfolder": stamp(f"{loading['pretrained']}/{loading.get('subfolder') or ''}"),
    }
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    words = f"{Path(loading['pretrained']).name} {experiment.editor.name}"
    name = re.sub(r"[^\w.]+", "-", words, flags=re.ASCII).strip("-.")[:100]
    return out / f"{name}-{digest[:10]}"


def _describe(task: Any, experiment: Experiment, shots: bool) -> Any:
    if isinstance(task, FactTask):
        shots = shots or bool(task.config.num_fewshot)
        return task.definition, task.record(experiment, shots)
    config = task.dump_config()
    config["metadata"] = (config.get("metadata") or {}) | {"config_source": None}
    # A function prints with its address, and `datasets` fingerprints a mapped set at random.
    definition = re.sub(r" at 0x\w+", "", json.dumps(config, sort_keys=True, default=repr))
    documents = hashlib.sha256(json.dumps(list(task.eval_docs), default=str).encode()).hexdigest()
    return definition, task.VERSION, documents, experiment.describe(experiment.facts)
