"""Runs the cells of a study that have no result yet."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lm_eval_kecal.cache import making
from lm_eval_kecal.engine.out_of_memory import free_memory
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.experiment import UneditedScores
from lm_eval_kecal.files import replacing
from lm_eval_kecal.harness.arguments import Arguments
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.runs import Tasks
from lm_eval_kecal.results import check_whole
from lm_eval_kecal.study.config import Cell, Study
from lm_eval_kecal.study.plan import Job, check, plan


@dataclass
class Outcome:
    folders: list[Path]
    # One line for each cell that failed.
    problems: list[str]


def run_study(study: Study, out: Path) -> Outcome:
    cells = study.cells()
    check(cells)
    tasks = Tasks(study.tasks, study.include_path)
    problems: list[str] = []
    # By folder, so that cells that mean the same are one job.
    jobs: dict[Path, Job] = {}
    for cell in cells:
        with _surviving([cell], problems):
            job = plan(cell, tasks, out / "runs")
            jobs.setdefault(job.folder, job)
    with making(out / "runs" / ".study", "Give -o another folder."):
        waiting = [job for job in jobs.values() if not job.folder.exists()]
        _say(f"{len(jobs) - len(waiting)} of {len(jobs)} cells are done already.")
        while waiting:
            sharing = [job for job in waiting if job.loading == waiting[0].loading]
            waiting = [job for job in waiting if job.loading != sharing[0].loading]
            with _surviving([job.cell for job in sharing], problems):
                _run_on_one_model(sharing, tasks, problems)
            free_memory()
    return Outcome([folder for folder in jobs if folder.exists()], problems)


def _run_on_one_model(jobs: Sequence[Job], tasks: Tasks, problems: list[str]) -> None:
    _say(f"Loading {jobs[0].cell.model}")
    lm = EditedLM(editor="none", **jobs[0].loading)
    unedited: UneditedScores = {}
    for job in jobs:
        _say(f"Running {job.cell}")
        with _surviving([job.cell], problems):
            lm.experiment = Arguments.split(job.cell.model_args)[0].experiment(lm.config, unedited)
            run = tasks.run(lm, job.cell.model_args, job.cell.options)
            with replacing(job.folder) as partial:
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
