"""Our files in the cache. KECAL_CACHE may be a folder with others too, so ours go by name."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from lm_eval_kecal.files import PARTIAL

KEY = "[0-9a-f]{24}"
# By folder: what it holds, and its files' paths within it.
KINDS = {
    "edits": ("fitted edits", rf"{KEY}/{KEY}\.safetensors"),
    "statistics": ("key statistics", rf"{KEY}\.safetensors"),
    "tasks": ("task indexes", rf"{KEY}\.json"),
    "editors": ("trained editors", rf"[\w-]+-{KEY}\.(safetensors|checkpoint)"),
}
# What a killed write leaves. safetensors has a temporary file of its own.
UNFINISHED = rf"({KEY}/)?{re.escape(PARTIAL)}\w{{8}}/(\.tmp\w+|.*{KEY}\.\w+)"


class CachedFile(NamedTuple):
    # First, so that the oldest sorts first.
    modified_ns: int
    path: Path
    size: int
    whole: bool


def cached_files(folder: Path) -> Iterator[CachedFile]:
    """`folder` is one of KINDS. Other runs may be adding and deleting files."""
    for path in _within(folder, depth=3):
        name = path.relative_to(folder).as_posix()
        whole = bool(re.fullmatch(KINDS[folder.name][1], name))
        if whole or re.fullmatch(UNFINISHED, name):
            with suppress(FileNotFoundError):
                status = path.lstat()
                yield CachedFile(status.st_mtime_ns, path, status.st_size, whole)


def delete(path: Path) -> None:
    """With the folders of ours that it leaves empty."""
    path.unlink(missing_ok=True)
    with suppress(OSError):
        while (path := path.parent).name not in KINDS:
            path.rmdir()


def _within(folder: Path, depth: int) -> Iterator[Path]:
    with suppress(OSError):
        for path in list(folder.iterdir()):
            if path.is_symlink() or not path.is_dir():
                yield path
            elif depth > 1:
                yield from _within(path, depth - 1)
