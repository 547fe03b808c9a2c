"""The folder that an export goes to. Nothing but an earlier export's files is ever deleted."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.export import record
from lm_eval_kecal.files import replacing


@contextmanager
def replacing_export(path: Path, overwrite: bool, sources: Sequence[str]) -> Iterator[Path]:
    """An empty folder that becomes `path` once it is whole. `sources` name the base model."""
    # Through a link, so that the files land on the disk that it points to.
    path = Path(os.path.realpath(path.expanduser()))
    earlier = None
    try:
        with replacing(path) as partial:
            _check(path, overwrite, sources)
            partial.mkdir()
            yield partial
            # Again, because fitting may have taken hours.
            _check(path, overwrite, sources)
            if path.exists():
                # No rename replaces a folder that holds files.
                earlier = path.rename(path.with_name(f"{partial.parent.name}-earlier"))
    except BaseException:
        if earlier is not None and not path.exists():
            earlier.rename(path)
        raise
    if earlier is not None:
        shutil.rmtree(earlier)


def _check(path: Path, overwrite: bool, sources: Sequence[str]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give -o a new folder.")
    if os.path.ismount(path) or Path.cwd().is_relative_to(path):
        raise InputError(
            f"{path} is a mount point or holds the working directory, so it cannot be replaced "
            "whole. Give -o a new folder inside it."
        )
    if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: it is protected. Give -o a new folder.")
    if not any(path.iterdir()):
        return
    if any(Path(os.path.realpath(source)).is_relative_to(path) for source in sources):
        raise InputError(f"{path} holds the base model, which stays. Give -o a new folder.")
    if (written := record.files_written(path)) is None:
        raise InputError(
            f"{path} holds files and is no earlier export, so it is never replaced. "
            "Give -o a new folder."
        )
    if not overwrite:
        raise InputError(f"{path} holds an earlier export. Give --overwrite, or -o a new folder.")
    if added := sorted(record.files_in(path) - written):
        raise InputError(
            f"{path} holds files that the earlier export did not write: {', '.join(added):.200}. "
            "Move them out, or give -o a new folder."
        )
