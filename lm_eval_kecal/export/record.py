"""The file that says what an export holds, and marks its folder as one."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

NAME = "kecal_export.json"
FORMAT, FORMAT_VERSION = "kecal export", 1


def write(folder: Path, content: Mapping[str, Any]) -> None:
    """After the export's other files, which it lists."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION}
    record = {**header, **content, "files": sorted(files_in(folder) | {NAME})}
    text = json.dumps(record, indent=1, ensure_ascii=False)
    (folder / NAME).write_text(f"{text}\n", "utf-8")


def files_in(folder: Path) -> set[str]:
    files = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(folder).as_posix() for path in files}


def files_written(folder: Path) -> set[str] | None:
    """None if the folder is no export."""
    try:
        record = json.loads((folder / NAME).read_bytes())
        return set(record["files"]) if record["format"] == FORMAT else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def without_paths(value: Any) -> Any:
    """An export gets uploaded, so this machine's absolute paths are cut to their last part."""
    if isinstance(value, Mapping):
        return {key: without_paths(own) for key, own in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    # Unlike pathlib's, it takes any text. A prompt may start with a slash too.
    if isinstance(value, str) and Path(value).is_absolute() and os.path.exists(value):  # noqa: PTH110
        return Path(value).name
    return value
