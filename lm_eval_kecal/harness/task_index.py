"""Keeps lm-eval's 14,000 task files parsed. Its own code still finds them and builds the index."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from lm_eval.tasks import _index

from lm_eval_kecal.cache import cache_folder, cache_key
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing
from lm_eval_kecal.temporary import overridden

FORMAT_VERSION = 1
STOCK_FOLDER = Path(_index.__file__).parent
# How lm-eval reads a file for its index.
OPTIONS = {"resolve_func": False, "recursive": True}


@contextmanager
def quick_indexing(folder: Path = STOCK_FOLDER) -> Iterator[None]:
    """Within this, a `TaskManager` parses the files of `folder` only if any of them has changed."""
    try:
        path = cache_folder() / "tasks" / f"{cache_key(folder)}.json"
        key = cache_key([FORMAT_VERSION, yaml.__version__, yaml.__with_libyaml__, _stamps(folder)])
    except (OSError, RuntimeError):
        # A dangling link, or no home folder.
        key = None
    if key is None:
        yield
        return
    parse, kept, real = _index.load_yaml, _read(path, key), folder.resolve()
    new: dict[str, Any] = {}

    def load_yaml(file: Path, **options: Any) -> dict[str, Any]:
        if options == OPTIONS and str(file) in kept:
            return kept.pop(str(file))
        sources: set[Path] = set()
        config = parse(file, **options, _seen=sources)
        if options == OPTIONS and all(own.is_relative_to(real) for own in sources):
            # JSON has no dates, and no numbers as keys.
            with suppress(TypeError, ValueError):
                if (copy := json.loads(json.dumps(config))) == config:
                    new[str(file)] = copy
        return config

    missed = not kept
    with overridden(_index, load_yaml=load_yaml):
        yield
    if missed and new:
        with suppress(InputError), replacing(path) as partial:
            partial.write_text(json.dumps({"key": key, "configs": new}))


def _stamps(folder: Path) -> list[tuple[str, int, int, int]]:
    """Of every file, since a task may include any, and lm-eval's parser is among them."""
    stamps = []
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - {"__pycache__"}
        for file in (f"{parent}/{name}" for name in names):
            own = os.stat(file)  # noqa: PTH116  (a Path for each would double the time)
            stamps.append((file, own.st_size, own.st_mtime_ns, own.st_ctime_ns))
    return sorted(stamps)


def _read(path: Path, key: str) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["key"] == key:
            return dict(stored["configs"])
    return {}
