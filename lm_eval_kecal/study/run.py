"""Runs the cells of a study that have no result yet."""

import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lm_eval_kecal.cache import making
from lm_eval_kecal.engine.out_of_memory import free_memory
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.experiment import UneditedScores
from lm_eval_kecal.files import replacing
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.runs import Tasks
from lm_eval_kecal.results import check_whole
from lm_eval_kecal.study.config import Cell, Study
from lm_eval_kecal.study.plan import Job, folder_of, jobs_of


@dataclass
class Outcome:
    folders: list[Path]
    # One line for each cell that failed.
    problems: list[str]


def run_study(study: Study, out: Path) -> Outcome:
    checked = jobs_of(study.cells())
    tasks = Tasks(study.tasks, study.include_path)
    problems: list[str] = []
    # By folder, so that cells that mean the same are one job.
    jobs: dict[Path, Job] = {}
    for job in checked:
        with _surviving([job.cell], problems):
            jobs.setdefault(folder_of(job, tasks, out / "runs"), job)
    with making(out / "runs" / ".study", "Give -o another folder."):
        waiting = {folder: job for folder, job in jobs.items() if not folder.exists()}
        _say(f"{len(jobs) - len(waiting)} of {len(jobs)} cells are done already.")
        while waiting:
            loading = next(iter(waiting.values())).loading
            sharing = {folder: job for folder, job in waiting.items() if job.loading == loading}
            waiting = {folder: job for folder, job in waiting.items() if folder not in sharing}
            with _surviving([job.cell for job in sharing.values()], problems):
                _run_on_one_model(sharing, tasks, problems)
            free_memory()
    return Outcome([folder for folder in jobs if folder.exists()], problems)


def _run_on_one_model(jobs: Mapping[Path, Job], tasks: Tasks, problems: list[str]) -> None:
    first = next(iter(jobs.values()))
    _say(f"Loading {first.cell.model}")
    lm = EditedLM(editor="none", **first.loading)
    unedited: UneditedScores = {}
    for folder, job in jobs.items():
        _say(f"Running {job.cell}")
        with _surviving([job.cell], problems):
            lm.experiment = job.arguments.experiment(lm.config, unedited)
            run = tasks.run(lm, job.cell.model_args, job.cell.options)
            with replacing(folder) as partial:
                run.save(partial)
                # lm-eval only logs a failed write, and a cell that is stored is not run again.
                check_whole(partial)
        free_memory()


@contextmanager
def _surviving(cells: Sequence[Cell], problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        expected = isinstance(error, InputError | NumericsError | OSError)
        if not expected:
            traceback.print_exc()
        cause = " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())
        for cell in cells:
            problems.append(f"{cell} failed: {cause}")
            _say(problems[-1])


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
