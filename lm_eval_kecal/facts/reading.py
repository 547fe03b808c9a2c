"""Reads the facts of a file, in any of the built-in formats."""

import hashlib
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.delimited import delimited_records
from lm_eval_kecal.facts.fact import FactSet
from lm_eval_kecal.facts.json_files import json_records
from lm_eval_kecal.facts.layouts import Layout
from lm_eval_kecal.facts.records import Record, fact_of
from lm_eval_kecal.files import read_bytes

MAX_FILE_MIB = 256
# Of the faults in a file, and of the things that a note is about.
MAX_NAMED = 10
OTHER_TABLES = (".xls", ".xlsb", ".ods", ".numbers", ".parquet")

logger = logging.getLogger(__name__)


def read_facts(path: Path, name: str | None = None) -> FactSet:
    content = read_bytes(path, MAX_FILE_MIB)
    facts, faults, left_out = [], [], []
    notes: list[str] = []
    layouts: dict[tuple[str, ...], Layout] = {}
    for record in _records(path, content, notes):
        layouts[record.layout.names] = record.layout
        try:
            if fact := fact_of(record):
                facts.append(fact)
            else:
                left_out.append(record.where)
        except InputError as error:
            faults.append(f"{path}, {record.where}: {error}")
        if len(faults) == MAX_NAMED:
            faults.append("What follows has not been checked.")
            break
    if faults:
        raise InputError("\n".join(faults))
    if not facts:
        raise InputError(
            f"{path} holds no list of facts. Add one, with a subject, a prompt and a new answer."
        )
    if ignored := _ignored(layouts):
        notes.append(f"Ignored, as no field of a fact: {', '.join(ignored)}.")
    if left_out:
        notes.append(
            f"Left out {len(left_out)} with an empty `alt`, as MEND and EasyEdit do: "
            f"{', '.join(left_out[:MAX_NAMED])}."
        )
    for note in notes:
        _warn_once(f"{path}: {note}")
    digest = hashlib.sha256(content).hexdigest()
    return FactSet(name or str(path), digest, tuple(facts), len(left_out))


def _records(path: Path, content: bytes, notes: list[str]) -> Iterator[Record]:
    """What the format's reader passes over goes into `notes`."""
    suffix = path.suffix.lower()
    if suffix in OTHER_TABLES:
        raise InputError(f"{path}: {suffix} files cannot be read. Save it as xlsx or CSV.")
    if suffix in (".csv", ".tsv"):
        return delimited_records(content, str(path), notes)
    if suffix in (".xlsx", ".xlsm"):
        from lm_eval_kecal.facts.workbooks import workbook_records

        return workbook_records(content, str(path), notes)
    return json_records(content, str(path))


def _ignored(layouts: dict[tuple[str, ...], Layout]) -> list[str]:
    places = {names[at]: (own, at) for names, own in layouts.items() for at in own.ignored}
    meant = {name: own.meant(at) for name, (own, at) in places.items() if name}
    return [
        f"{name!r:.60}" + (f" (did you mean {meant[name]!r}?)" if meant[name] else "")
        for name in sorted(meant, key=lambda name: not meant[name])
    ]


@cache
def _warn_once(message: str) -> None:
    """Each task of a run reads the file."""
    logger.warning(message)
