"""Checks a study's cells before any model loads, and gives each its folder."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.harness.arguments import Arguments
from lm_eval_kecal.study.config import Cell


@dataclass(frozen=True)
class Job:
    cell: Cell
    arguments: Arguments
    # The arguments that load the model. Jobs with equal ones share it.
    loading: dict[str, Any]
    folder: Path


def plan(cells: Sequence[Cell], tasks: dict[str, Any], out: Path) -> list[Job]:
    """`tasks` are the loaded fact tasks. Cells that mean the same become one job."""
    jobs: dict[Path, Job] = {}
    for cell in cells:
        try:
            arguments, loading = Arguments.split(cell.model_args)
            facts = [arguments.facts or task.fact_set for task in tasks.values()]
            name = _folder_name(cell, facts, tasks)
        except InputError as error:
            raise InputError(f"{cell}: {error}") from None
        jobs.setdefault(out / name, Job(cell, arguments, loading, out / name))
    return list(jobs.values())


def _folder_name(cell: Cell, facts: list[FactSet], tasks: dict[str, Any]) -> str:
    """Named after all that the cell reads, so a changed input never meets an old result."""
    inputs = {
        "version": version("lm-eval-kecal"),
        "model_args": cell.model_args,
        "options": cell.options,
        "facts": [fact_set.sha256 for fact_set in facts],
        "tasks": {name: task.definition for name, task in tasks.items()},
        "files": {key: _stamp(value) for key, value in cell.model_args.items()},
    }
    digest = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
    words = f"{Path(cell.model_args['pretrained']).name} {cell.editor}"
    return re.sub(r"[^\w=]+", "-", words, flags=re.ASCII).strip("-")[:100] + f"-{digest[:10]}"


def _stamp(value: Any) -> Any:
    """Changes with the file, or the model's folder, that an argument names."""
    if not isinstance(value, str) or not value:
        return None
    path = Path(value).expanduser()
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    if any((path / name).is_file() for name in ("config.json", "adapter_config.json")):
        # Weights are too large to read for this.
        files = sorted(file for file in path.iterdir() if file.is_file())
        return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return None
