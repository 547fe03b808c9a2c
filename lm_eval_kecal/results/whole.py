"""Checks that a run was written whole: lm-eval only logs a write that fails."""

from collections import Counter
from hashlib import sha256
from pathlib import Path

from pydantic import BaseModel

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results.reading import read_run
from lm_eval_kecal.results.search import find
from lm_eval_kecal.results.stored import NO_FILTER, RESTORE, ResultsFile


class _Line(BaseModel):
    filter: str = NO_FILTER
    doc_hash: str = ""
    prompt_hash: str = ""
    target_hash: str = ""


def check_whole(folder: Path) -> None:
    """Raises InputError if a results file, or the samples of any task, are missing or cut off."""
    for file in map(ResultsFile, find(folder)[0]):
        if not file.content.configs:
            raise InputError(f"{file.path} has no task. {RESTORE}")
        for name in file.content.configs:
            _check_samples(file, name)
        read_run(file)


def _check_samples(file: ResultsFile, name: str) -> None:
    lines = list(file.samples(name, _Line))
    counts = Counter(line.filter for line in lines)
    # The harness counts only documents that have a metric, so its hash is the closer check.
    too_few = any(counts[filter] < file.count(name) for filter in file.filters(name))
    hashes = "".join(line.doc_hash + line.prompt_hash + line.target_hash for line in lines)
    digest = sha256(hashes.encode()).hexdigest()
    if too_few or file.content.task_hashes.get(name, digest) != digest:
        raise file.cut_off(name, f"{len(lines)} samples")
