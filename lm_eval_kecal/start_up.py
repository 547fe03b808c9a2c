"""For commands alone: a program that calls us keeps its own settings."""

import atexit
import gc

FULL_COLLECTION_AFTER = 1000


def collect_less_garbage() -> None:
    """Python would search torch and transformers many times as they load, and again at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_AFTER)
    atexit.register(gc.freeze)
