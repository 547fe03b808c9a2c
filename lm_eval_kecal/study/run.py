"""Runs the cells of a study that have no result yet."""

import gc
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.experiment import UneditedScores
from lm_eval_kecal.files import replacing
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.runs import FactTasks
from lm_eval_kecal.results import read_results
from lm_eval_kecal.study.config import Study
from lm_eval_kecal.study.plan import Job, plan


@dataclass
class Outcome:
    folders: list[Path] = field(default_factory=list)
    # One line for each cell that failed.
    problems: list[str] = field(default_factory=list)


def run_study(study: Study, out: Path) -> Outcome:
    tasks = FactTasks(study.include_path)
    jobs = plan(study.cells(), tasks.load(study.tasks), out / "runs")
    waiting = [job for job in jobs if not job.folder.exists()]
    _say(f"{len(jobs) - len(waiting)} of {len(jobs)} cells are done already.")
    problems: list[str] = []
    while waiting:
        sharing = [job for job in waiting if job.loading == waiting[0].loading]
        waiting = [job for job in waiting if job.loading != sharing[0].loading]
        with _surviving(sharing, problems):
            _run_on_one_model(sharing, tasks, problems)
    return Outcome([job.folder for job in jobs if job.folder.exists()], problems)


def _run_on_one_model(jobs: Sequence[Job], tasks: FactTasks, problems: list[str]) -> None:
    _say(f"Loading {jobs[0].cell.model}")
    # With no editor, so that one cell's settings cannot keep the others from their model.
    lm = EditedLM(editor="none", **jobs[0].loading)
    unedited: UneditedScores = {}
    for job in jobs:
        _say(f"Running {job.cell}")
        with _surviving([job], problems), replacing(job.folder) as partial:
            lm.experiment = job.arguments.experiment(lm.config, unedited)
            tasks.run(lm, job.cell.model_args, job.cell.options, partial)
            # lm-eval only logs a failed write, and a cell that is stored is not run again.
            read_results([partial])


@contextmanager
def _surviving(jobs: Sequence[Job], problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        expected = isinstance(error, InputError | NumericsError)
        if not expected:
            traceback.print_exc()
        cause = " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())
        for job in jobs:
            problems.append(f"{job.cell} failed: {cause}")
            _say(problems[-1])
    gc.collect()
    torch.cuda.empty_cache()


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
