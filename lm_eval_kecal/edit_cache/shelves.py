"""Records on disk: a folder for each key, and in it a file for those that were made together."""

import errno
import json
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_kecal.cache import EDITS_LIMIT, cache_key
from lm_eval_kecal.cache_contents import cached_files, delete
from lm_eval_kecal.edit_cache.records import Record
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import WriteError
from lm_eval_kecal.fingerprint import exact_digest
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("cache of edits", 1)
# The folder is measured again once a run has written this share of the limit.
SLACK = 0.05
# By then, no run is still writing a file.
ABANDONED_NS = 3600 * 10**9
# Above what a file's header takes for a tensor, or for the name of a record.
HEADER_BYTES = 200

logger = logging.getLogger(__name__)


class Store:
    """The folder of all shelves. To stay within its limit, the longest unused file goes first."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self._limit = folder, limit
        self._room = 0
        # A run that is too large keeps its start, or each edit would be gone before its rerun.
        self._in_use: set[Path] = set()
        self._warned: set[str] = set()

    def use(self, path: Path) -> None:
        self._in_use.add(path)
        with suppress(OSError):
            os.utime(path)

    def reserve(self, size: int) -> bool:
        if self._room < size <= self._limit:
            self._make_room(size)
        if size > self._room:
            self.warn_once(
                f"This run's edits do not all fit in the cache. {EDITS_LIMIT} sets its size."
            )
            return False
        self._room -= size
        return True

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message)

    def _make_room(self, size: int) -> None:
        files, wanted = sorted(cached_files(self.folder)), size + int(SLACK * self._limit)
        free = self._limit - sum(file.size for file in files)
        before = time.time_ns() - ABANDONED_NS
        spare = [
            file
            for file in files
            if (file.path not in self._in_use if file.whole else file.modified_ns < before)
        ]
        if free + sum(file.size for file in spare) >= size:
            for file in spare:
                if free < wanted or not file.whole:
                    with suppress(OSError):
                        delete(file.path)
                        free += file.size
        self._room = min(free, wanted)


class Shelf:
    """It takes no lock: a file appears whole, and two runs' files for a key are equally good."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._folder = store, store.folder / key
        self._indexed: set[str] = set()
        self._files: dict[str, Path] = {}

    def read(
        self, names: Sequence[str], is_current: Callable[[list[Record]], bool] = bool
    ) -> dict[str, Record]:
        """A file that is damaged or not current is deleted, and so made again as a whole."""
        if not all(name in self._files for name in names):
            self._index()
        by_file: dict[Path, list[str]] = {}
        for name in filter(self._files.__contains__, names):
            by_file.setdefault(self._files[name], []).append(name)
        found: dict[str, Record] = {}
        for path, own in by_file.items():
            if (records := _read(path, own)) and is_current(list(records.values())):
                self._store.use(path)
                found |= records
            else:
                self._drop(path)
        return found

    def write(self, records: Mapping[str, Record]) -> None:
        places = {
            record: str(index) for index, record in enumerate(dict.fromkeys(records.values()))
        }
        parts = {place: _as_tensors(record) for record, place in places.items()}
        sizes = [x.nbytes + HEADER_BYTES for own in parts.values() for x in own.values()]
        if not self._store.reserve(sum(sizes) + HEADER_BYTES * (1 + len(records))):
            return
        plain = torch.contiguous_format
        parts = {
            place: {k: x.detach().to("cpu", copy=True, memory_format=plain) for k, x in own.items()}
            for place, own in parts.items()
        }
        digests = {place: _digest(own) for place, own in parts.items()}
        index = {name: [places[own], digests[places[own]]] for name, own in records.items()}
        path = self._folder / f"{cache_key(list(records))}.safetensors"
        try:
            FORMAT.write(path, parts, {"records": index})
        except WriteError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise InputError(
                    f"The disk that holds {self._store.folder} is full. Free some space or run "
                    f"`kecal cache --clear`, set KECAL_CACHE to a folder on another disk, or set "
                    f"{EDITS_LIMIT}=0 to keep no edits."
                ) from None
            self._store.warn_once(
                f"Cannot keep edits in {self._store.folder}: {error.cause}. The run goes on. "
                "To keep them, set KECAL_CACHE to another folder."
            )
        else:
            self._store.use(path)
            self._files |= dict.fromkeys(records, path)

    def discard(self, prefix: str) -> None:
        """The files that hold a record whose name starts with it."""
        self._index()
        for path in {path for name, path in self._files.items() if name.startswith(prefix)}:
            self._drop(path)

    def _index(self) -> None:
        listed: set[str] = set()
        with suppress(OSError):
            listed = {*os.listdir(self._folder)}  # noqa: PTH208  (a Path each is slow)
        for name in sorted(own for own in listed - self._indexed if own.endswith(".safetensors")):
            self._indexed.add(name)
            path = self._folder / name
            with suppress(InputError, KeyError, TypeError):
                self._files |= dict.fromkeys(FORMAT.header(path)["records"], path)

    def _drop(self, path: Path) -> None:
        self._indexed.discard(path.name)
        self._files = {name: own for name, own in self._files.items() if own != path}
        with suppress(OSError):
            delete(path)


def _as_tensors(record: Record) -> dict[str, Tensor]:
    """The text too, which keeps the header short."""
    text = torch.frombuffer(bytearray(json.dumps(record.text).encode()), dtype=torch.uint8)
    return {**record.tensors, "text": text}


def _digest(tensors: Mapping[str, Tensor]) -> str:
    """A machine that loses power may leave a file of the right length and the wrong bytes."""
    return cache_key({name: exact_digest(tensor) for name, tensor in tensors.items()})


def _read(path: Path, names: Sequence[str]) -> dict[str, Record] | None:
    with suppress(InputError, KeyError, TypeError, ValueError):
        index = FORMAT.header(path)["records"]
        digests = dict(index[name] for name in names)
        parts = FORMAT.tensors(path, only=digests)
        if all(_digest(parts[place]) == digest for place, digest in digests.items()):
            texts = {place: own.pop("text").numpy().tobytes() for place, own in parts.items()}
            records = {place: Record(json.loads(texts[place]), parts[place]) for place in parts}
            return {name: records[index[name][0]] for name in names}
    return None
