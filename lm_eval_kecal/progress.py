"""Progress bars with the time left."""

import sys
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

from lm_eval_kecal.temporary import holding

_hidden = ContextVar("hidden", default=False)


def progress_bar(label: str, total: int, unit: str = "fact", done: int = 0) -> "tqdm[Any]":
    # Work ends in bursts, so the overall rate predicts best. A log gets few lines.
    interval = 0.5 if sys.stderr.isatty() else 15
    return tqdm(
        desc=label,
        initial=done,
        total=total,
        unit=unit,
        smoothing=0,
        mininterval=interval,
        maxinterval=60,
        disable=_hidden.get(),
    )


def without_progress_bars() -> AbstractContextManager[None]:
    """For the steps of a job that has a bar of its own."""
    return holding(_hidden, True)
