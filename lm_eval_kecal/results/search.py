"""Finds the results files that a path stands for."""

import re
from collections.abc import Iterator
from pathlib import Path

from lm_eval_kecal.errors import InputError

# All that ties a results file to its samples files is the time in their names.
_TIME = r"_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?)"
RESULTS_NAME = re.compile(rf".*{_TIME}\.json", re.DOTALL)
SAMPLES_NAME = re.compile(rf"samples_.+{_TIME}\.jsonl", re.DOTALL)


def find(path: Path) -> tuple[list[Path], list[Path]]:
    """The results files that `path` stands for, and the samples files that belong to none."""
    if path.is_dir():
        files = list(_files_under(path, set()))
    elif not path.exists():
        raise InputError(f"{path} does not exist. Give the --output_path of an lm_eval run.")
    elif time := time_in(path, SAMPLES_NAME):
        files = [path, *sorted(path.parent.glob(f"*_{time}.json"))]
    else:
        files = [path]
    results = [file for file in files if time_in(file, RESULTS_NAME)]
    if not results:
        raise InputError(
            f"Found no results file at {path}. lm_eval names it results_TIME.json and puts "
            "samples_TASK_TIME.jsonl beside it, when run with --output_path and --log_samples. "
            "Keep those names, and give the folder or one of those files."
        )
    owners = {(file.parent, time_in(file, RESULTS_NAME)) for file in results}
    return results, [
        file
        for file in files
        if (time := time_in(file, SAMPLES_NAME)) and (file.parent, time) not in owners
    ]


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and does not pass over a folder that it cannot read."""
    visited.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files_under(path, visited)


def time_in(path: Path, pattern: re.Pattern[str]) -> str:
    match = pattern.fullmatch(path.name)
    return match[1] if match else ""
