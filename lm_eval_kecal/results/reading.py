"""From paths to runs."""

import re
from collections.abc import Sequence
from pathlib import Path

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.choice_tasks import read_choice_task
from lm_eval_kecal.results.facts import is_fact_task, read_fact_task
from lm_eval_kecal.results.groups import pooled_groups
from lm_eval_kecal.results.omissions import Omissions
from lm_eval_kecal.results.runs import Results, Run
from lm_eval_kecal.results.search import find
from lm_eval_kecal.results.stored import MAX_BINS, NotMeasuredError, ResultsFile

SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]*@|\?\S*=\S*")


class NoCalibrationError(NotMeasuredError):
    """The files can be read, but no task in them has calibration."""


def read_results(
    paths: Sequence[Path], confidence: str | None = None, bins: int | None = None
) -> Results:
    """The runs under `paths`, each once. `confidence` and `bins` replace their own."""
    if bins is not None and not 1 <= bins <= MAX_BINS:
        raise InputError(f"--bins must be from 1 to {MAX_BINS:,}, not {bins}.")
    runs: list[Run] = []
    left_out: list[str] = []
    seen: set[Path] = set()
    for path in paths:
        files, orphans = find(path)
        left_out += [f"{orphan} is left out: no results file has its time." for orphan in orphans]
        found = []
        for file in files:
            if file.resolve() in seen:
                continue
            seen.add(file.resolve())
            read = read_run(ResultsFile(file), confidence, bins)
            found += read.runs
            left_out += read.left_out
        runs += sorted(found, key=_order)
    if not runs:
        advice = (
            f"No task in {', '.join(map(str, paths))} has calibration. That takes a fact task or "
            "a multiple-choice task, run with --output_path and --log_samples."
        )
        raise NoCalibrationError(" ".join([advice, *left_out]))
    return Results(runs, left_out)


def read_one_run(path: Path) -> Run:
    files, _ = find(path)
    if len(files) > 1:
        raise InputError(
            f"{path} holds {len(files)} runs. Give one's results file, such as {max(files)}, or "
            "write each run to a new folder."
        )
    return read_results([path]).runs[0]


def read_run(file: ResultsFile, confidence: str | None = None, bins: int | None = None) -> Results:
    omissions = Omissions(file.path)
    tasks, choice_tasks = [], {}
    for name in sorted(file.content.configs):
        if is_fact_task(file, name):
            tasks.append(read_fact_task(file, name, confidence).over(bins))
        else:
            choice_tasks[name] = [t.over(bins) for t in read_choice_task(file, name, omissions)]
    tasks += pooled_groups(file, choice_tasks, omissions)
    tasks += [task for own in choice_tasks.values() for task in own]
    if not tasks:
        return Results([], omissions.lines() or [f"{file.path} is left out: it has no task."])
    by_key = {task.key: task for task in tasks}
    lines, config = omissions.lines(), file.content.config
    run = Run(file.path, file.time, _model(file), tasks[0].record, config, by_key, tuple(lines))
    return Results([run], lines)


def _model(file: ResultsFile) -> str:
    config, name = file.content.config, file.content.model_name
    given = config.get("model_args")
    # Where no argument names the model, the harness makes a name up. An object's has many lines.
    values = given.values() if isinstance(given, dict) else [given]
    named = name and name.isprintable() and any(name in str(value) for value in values)
    model = config.get("pretrained") or (name if named else config.get("model")) or "unnamed"
    return SECRET_IN_URL.sub("", str(model))


def _order(run: Run) -> tuple[str, bool, str, str, int, str]:
    mode, edits = (run.record.mode, run.record.edits) if run.record else ("", 0)
    edited = run.editor not in (None, "none")
    return run.model, edited, run.editor or "", mode, edits or 0, run.time
