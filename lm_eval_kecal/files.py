"""Reading and writing the files that users name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from lm_eval_kecal.errors import InputError


def read_bytes(path: Path, limit_mib: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read((limit_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(content) > limit_mib << 20:
        raise InputError(f"{path} is larger than the limit of {limit_mib} MiB. Use a smaller file.")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only once it is whole."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
            yield Path(folder, path.name)
            Path(folder, path.name).replace(path)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Check the path and the free space."
        ) from None
