"""A run, reduced to what a later one is held against, and its file."""

import hashlib
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, ValidationError

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import read_bytes, replacing, unique_keys
from lm_eval_kecal.report import names
from lm_eval_kecal.results import Outcomes, Run, Task
from lm_eval_kecal.results.stored import Share

FORMAT_VERSION = 1
MAX_FILE_MIB = 256
DIGITS = 6
RESTORE = "Restore it from version control, or delete it and write it again."

Correct = Literal[0, 1]
# Correct and confidence and then, if it has them, the same before editing.
Sample = tuple[Correct, Share] | tuple[Correct, Share, Correct, Share]


class MeasuredOn(BaseModel):
    """Figures compare only if all of this is equal."""

    model_config = ConfigDict(extra="forbid")

    asks: str
    bins: int = Field(ge=1, le=1000)
    confidence: str
    count: int = Field(ge=1)
    prompting: dict[str, Any]
    # A hash of the multiple-choice prompts and answer keys, which a task's definition decides.
    wording: str | None = None


class TaskBaseline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    measured_on: MeasuredOn
    metrics: dict[str, StrictFloat | None]
    # By a hash of the fact or question, so that their order does not matter.
    samples: dict[str, Sample] = {}
    # A group has its tasks' samples.
    pools: list[str] = []


class Baseline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1]
    # What may differ between two runs: it is shown, and judged by its effect.
    made_with: dict[str, str]
    tasks: dict[str, TaskBaseline] = Field(min_length=1)

    @classmethod
    def of(cls, run: Run) -> "Baseline":
        tasks = {key: _task_baseline(task, run) for key, task in run.tasks.items()}
        return cls(format_version=1, made_with=_made_with(run), tasks=tasks)

    def same_text_as(self, other: "Baseline") -> bool:
        """That of lm_ppl, under whatever name."""
        hashes = {own.made_with.get("text", "").rpartition(" ")[2] for own in (self, other)}
        return len(hashes) == 1

    def samples(self, task: str) -> dict[str, Sample]:
        own = [self.tasks[name] for name in (task, *self.tasks[task].pools) if name in self.tasks]
        return {key: sample for one in own for key, sample in one.samples.items()}


def sample_keys(task: Task) -> dict[int, str]:
    """By the outcomes' index. Copies of one fact are numbered."""
    copies: Counter[str] = Counter()
    keys = {}
    for index, question in sorted(task.questions.items()):
        key = (question.identity or f"{index:016x}")[-12:]
        copies[key] += 1
        keys[index] = key if copies[key] == 1 else f"{key}#{copies[key]}"
    return keys


def _task_baseline(task: Task, run: Run) -> TaskBaseline:
    def pairs(outcomes: Outcomes | None) -> dict[int, tuple[int, float]]:
        rows = outcomes.rows() if outcomes else ()
        return {index: (int(correct), round(conf, DIGITS)) for index, conf, correct in rows}

    # Without an editor, before is after.
    after, before = pairs(task.after), pairs(task.before if task.edited else None)
    keys = {} if task.members else sample_keys(task)
    pooled = (t for t in run.tasks.values() if t.name in task.members and t.suffix == task.suffix)
    return TaskBaseline(
        measured_on=MeasuredOn(
            asks=task.asks,
            bins=task.bins,
            confidence=task.confidence,
            count=len(task.after),
            prompting=task.prompting,
            wording=None if task.has_facts else _wording(task),
        ),
        metrics={
            name: round(value, DIGITS)
            for name, value in task.metrics.items()
            if task.edited or not name.startswith(("pre_", "mcs_shift"))
        },
        samples={key: (*after[i], *before.get(i, ())) for i, key in keys.items()},  # type: ignore[misc]
        pools=sorted(member.key for member in pooled),
    )


def _wording(task: Task) -> str:
    # A chat template is part of the model, and so may change.
    chat = "chat_template" in task.prompting
    lines = [(i, q.target, None if chat else q.prompt_hash) for i, q in task.questions.items()]
    return hashlib.sha256(json.dumps(sorted(lines)).encode()).hexdigest()[:12]


def _made_with(run: Run) -> dict[str, str]:
    made = {"model": run.model} | names.loaded_as(run)
    for record in filter(None, (task.record for task in run.tasks.values())):
        files = {"facts": record.facts, "train_facts": record.train_facts, "text": record.text}
        files["statistics"] = record.statistics
        made |= names.spelled({"editor_from": record.editor_from and str(record.editor_from)})
        made |= {key: f"{f.name} (sha256 {f.sha256:.8})" for key, f in files.items() if f}
        made |= names.spelled({"editor": record.editor, "mode": record.mode, "edits": record.edits})
        made |= names.spelled(record.settings, "editor.")
        made |= names.spelled({"trained": (record.trained or {}).get("sha256")})
    return made


def write_baseline(path: Path, baseline: Baseline) -> None:
    if path.exists():
        # A slip in the path must not cost another file, nor an old release a newer baseline.
        _content(path)
    content = baseline.model_dump(exclude_defaults=True)
    text = json.dumps(content, indent=2, sort_keys=True, allow_nan=False)
    # One line a sample. No text can match, since JSON escapes a text's line breaks.
    text = re.sub(r"\[\n[\d\s.,e-]+\]", lambda array: json.dumps(json.loads(array[0])), text)
    with replacing(path.resolve()) as partial:
        partial.write_text(text + "\n", encoding="utf-8", newline="\n")


def read_baseline(path: Path) -> Baseline:
    try:
        baseline = Baseline.model_validate(_content(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"][:4]))
        raise InputError(f"{path} is damaged: {where}: {first['msg']}. {RESTORE}") from None
    for name, task in baseline.tasks.items():
        if (found := len(baseline.samples(name))) != task.measured_on.count:
            raise InputError(
                f"{path} is damaged: {name} has {found} of {task.measured_on.count} samples. "
                f"{RESTORE}"
            )
    return baseline


def _content(path: Path) -> dict[str, Any]:
    raw = read_bytes(path, MAX_FILE_MIB)
    try:
        content = json.loads(raw, object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read the baseline {path}: {error}. {RESTORE}") from None
    if not isinstance(content, dict) or not {"format_version", "made_with"} <= content.keys():
        raise InputError(f"{path} is no baseline of lm-eval-kecal. Give another path.")
    if isinstance(content["format_version"], int) and content["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has format_version {content['format_version']!r:.20}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade lm-eval-kecal."
        )
    return content
