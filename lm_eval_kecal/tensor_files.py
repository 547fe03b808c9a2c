"""Our stored tensors: safetensors files that name their format and its version."""

import json
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing
from lm_eval_kecal.temporary import holding

_noted: ContextVar[set[Path] | None] = ContextVar("noted", default=None)


@contextmanager
def noting_files() -> Iterator[set[Path]]:
    """Gives the tensor files that are read or written within it."""
    paths: set[Path] = set()
    with holding(_noted, paths):
        yield paths


def _note(path: Path) -> None:
    if (paths := _noted.get()) is not None:
        paths.add(path)


@dataclass(frozen=True)
class TensorFormat:
    name: str
    version: int

    def write(
        self, path: Path, parts: Mapping[str, Mapping[str, Tensor]], header: Mapping[str, Any]
    ) -> None:
        _note(path)
        tensors = {f"{part}/{key}": x for part, own in parts.items() for key, x in own.items()}
        # One entry, because safetensors writes several in a random order.
        own = json.dumps({"format": self.name, "format_version": self.version, **header})
        with replacing(path) as partial:
            partial.touch()
            usual = partial.stat().st_mode
            try:
                save_file(tensors, partial, {"kecal": own})
            except SafetensorError as error:
                # Its text is all that it tells of the cause.
                code = re.search(r"\(os error (\d+)\)", str(error))
                raise OSError(code and int(code[1]), str(error)) from error
            # safetensors lets only the owner read, and a cache may be shared.
            partial.chmod(usual)

    def header(self, path: Path) -> dict[str, Any]:
        with self._opened(path) as file:
            header = json.loads((file.metadata() or {}).get("kecal", "{}"))
        if not isinstance(header, dict) or header.pop("format", None) != self.name:
            raise InputError(f"{path} is no {self.name} of lm-eval-kecal. Check the path.")
        if (version := header.pop("format_version", None)) != self.version:
            raise InputError(
                f"{path} has format version {version!r:.20}, and this release reads version "
                f"{self.version}. Upgrade lm-eval-kecal."
            )
        return header

    def tensors(
        self, path: Path, only: Container[str] | None = None
    ) -> dict[str, dict[str, Tensor]]:
        parts: dict[str, dict[str, Tensor]] = {}
        with self._opened(path) as file:
            for name in file.keys():  # noqa: SIM118  (it is no dict)
                part, _, key = name.partition("/")
                if only is None or part in only:
                    parts.setdefault(part, {})[key] = file.get_tensor(name)
        return parts

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        _note(path)
        try:
            with safe_open(path, "pt") as file:
                yield file
        except (OSError, SafetensorError, ValueError, RecursionError) as error:
            raise InputError(
                f"Cannot read the {self.name} {path}: {error}. Check the path; if the file is "
                "damaged, delete it and train again."
            ) from None
