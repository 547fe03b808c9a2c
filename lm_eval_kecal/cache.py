"""Where what is costly to make is kept between runs."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lm_eval_kecal.errors import InputError

EDITS_LIMIT, DEFAULT_GB = "KECAL_EDIT_CACHE_GB", 10

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("KECAL_CACHE") or user_cache_path("kecal")).expanduser()


def edits_limit() -> int:
    """The most bytes of fitted edits to keep. 0 switches their cache off."""
    given = os.environ.get(EDITS_LIMIT) or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= (size := float(given) * 10**9) < math.inf:
            return int(size)
    raise InputError(f"{EDITS_LIMIT} is {given!r:.40}. Give a number of gigabytes, or 0 for none.")


def cache_key(made_from: object) -> str:
    text = json.dumps(made_from, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@contextmanager
def making(path: Path, fix: str = "Set KECAL_CACHE to another folder.") -> Iterator[None]:
    """Lets one process at a time make `path`. Fails at once if it could not be stored."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            logger.warning("Waiting for another run that is writing to %s.", path.parent)
            lock.acquire()
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {error.strerror}. {fix}") from None
    try:
        yield
    finally:
        lock.release()
