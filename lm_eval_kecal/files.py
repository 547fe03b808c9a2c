"""Reading and writing the files that users name."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from lm_eval_kecal.errors import InputError

PARTIAL = ".partial-"


class WriteError(InputError):
    errno: int | None
    cause: str | None


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read((limit_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit_mib << 20:
        raise InputError(f"{path} is larger than the limit of {limit_mib} MiB. Use a smaller file.")
    return content


def check_no_zero_byte(content: bytes, where: str, fix: str) -> None:
    """UTF-16 without a BOM passes for UTF-8, and would fail later for a false reason."""
    if (at := content.find(0)) >= 0:
        line = content.count(b"\n", 0, at) + 1
        raise InputError(
            f"Line {line} of {where} holds a zero byte, as text in UTF-16 does and text in UTF-8 "
            f"does not. {fix}"
        )


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which keeps the last of two values without a word."""
    if len(fields := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"{key!r} is there twice")
    return fields


def stamp(name: str) -> Any:
    """Changes with the file, or the files in the folder, that `name` may be."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    # Unlike pathlib's, these take any text for a path that does not exist.
    if os.path.isfile(path):  # noqa: PTH113
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    files = sorted(path.iterdir()) if name and os.path.isdir(path) else []  # noqa: PTH112
    # A model's weights are too large to read for this.
    return [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=PARTIAL) as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        failure = WriteError(
            f"Cannot write {path}: {error.strerror}. Check the path and the free space."
        )
        failure.errno, failure.cause = error.errno, error.strerror
        raise failure from None
