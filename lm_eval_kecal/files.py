"""Reading the files that users name."""

from pathlib import Path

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
