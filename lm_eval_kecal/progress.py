"""Progress bars with the time left."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm import tqdm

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


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """For the steps of a job that has a bar of its own."""
    token = _hidden.set(True)
    try:
        yield
    finally:
        _hidden.reset(token)
