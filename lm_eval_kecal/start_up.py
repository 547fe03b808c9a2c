"""Python would search torch and transformers for garbage many times as they load."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

FULL_COLLECTION_AFTER = 1000


def collect_less_garbage() -> None:
    """For commands alone: it lasts, and it also skips the search at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_AFTER)
    atexit.register(gc.freeze)


@contextmanager
def collecting_less_garbage() -> Iterator[None]:
    """For a program that calls us, which gets its own settings back."""
    own = gc.get_threshold()
    gc.set_threshold(*own[:2], FULL_COLLECTION_AFTER)
    try:
        yield
    finally:
        gc.set_threshold(*own)
