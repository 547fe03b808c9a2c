"""Reads what `lm_eval --output_path DIR --log_samples` wrote, without importing the harness."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from lm_eval_kecal import calibration
from lm_eval_kecal.calibration import Floats, Integers
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import read_bytes

NEWEST_FORMAT = 1
RESULTS_LIMIT_MIB = 256
SAMPLES_LIMIT_MIB = 1024
MAX_BINS = 1000
# Sums taken in another order differ in their last digits.
TOLERANCE = 1e-9

# All that ties a results file to its samples files is the time in their names.
_TIME = r"_(\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d(?:\.\d+)?)"
RESULTS_NAME = re.compile(rf".*{_TIME}\.json", re.DOTALL)
SAMPLES_NAME = re.compile(rf"samples_.+{_TIME}\.jsonl", re.DOTALL)
RESTORE = "Restore the file as lm_eval wrote it, or run lm_eval again."

Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Hit = Annotated[Share, Field(multiple_of=1)]
Schema = TypeVar("Schema", bound=BaseModel)


class FactsFile(BaseModel):
    name: str
    sha256: str
    count: int


class Record(BaseModel):
    """`configs.TASK.metadata.kecal` of a results file."""

    format_version: Literal[1]
    version: str
    editor: str
    settings: dict[str, Any]
    mode: str
    confidence: str
    bins: int = Field(ge=1)
    facts: FactsFile
    train_facts: FactsFile | None = None
    trained: dict[str, Any] | None = None


class Doc(BaseModel):
    index: int = Field(ge=0, lt=2**31)
    prompt: str
    paraphrase: str | None
    target: str
    said: str
    outcomes: dict[str, tuple[Share, bool]] = {}
    pre_outcomes: dict[str, tuple[Share, bool]] = {}


class Sample(BaseModel):
    doc: Doc
    acc: Hit
    conf: Share
    token_acc: Share | None = None
    collapsed: Hit | None = None
    pre_acc: Hit | None = None
    pre_conf: Share | None = None


class _TaskConfig(BaseModel):
    doc_to_text: Any = None
    description: Any = None
    num_fewshot: int | None = None
    metadata: dict[str, Any] | None = None


class _Count(BaseModel):
    effective: int = Field(ge=0)


class _ResultsFile(BaseModel):
    results: dict[str, dict[str, Any]] = {}
    configs: dict[str, _TaskConfig] = {}
    counts: dict[str, _Count] = Field({}, alias="n-samples")
    config: dict[str, Any] = {}
    chat_template: str | None = None
    system_instruction: str | None = None
    fewshot_as_multiturn: bool | None = None


@dataclass(frozen=True, eq=False)
class Outcomes:
    """One entry for each fact, in the order of the facts file."""

    index: Integers
    confidence: Floats
    correct: Floats

    def __len__(self) -> int:
        return len(self.index)

    def shared_with(self, other: "Outcomes") -> "Outcomes":
        kept = np.isin(self.index, other.index)
        return Outcomes(self.index[kept], self.confidence[kept], self.correct[kept])

    def metrics(self, bins: int) -> dict[str, float]:
        return {
            "acc": float(self.correct.mean()),
            "conf": float(self.confidence.mean()),
            "ece": calibration.ece(self.confidence, self.correct, bins),
            "ace": calibration.ace(self.confidence, self.correct, bins),
            "mcs": calibration.mcs(self.confidence, self.correct, bins),
        }


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    # "prompt" or "paraphrase".
    query: str
    record: Record
    # What the harness put before each prompt: examples, a description, a chat template.
    prompting: dict[str, Any]
    # By the fact's place in the facts file.
    docs: dict[int, Doc]
    # The definition that `after`, `before` and `metrics` follow; it need not be the record's.
    confidence: str
    after: Outcomes
    # Of the facts that have an old answer.
    before: Outcomes | None
    # Per fact, where the run has them: token_acc and collapsed.
    others: dict[str, Floats]
    metrics: dict[str, float]

    @property
    def edited(self) -> bool:
        return self.record.editor != "none"

    def asked(self, index: int) -> str:
        doc = self.docs[index]
        return (doc.paraphrase or "") if self.query == "paraphrase" else doc.prompt


@dataclass(frozen=True, eq=False)
class Run:
    path: Path
    time: str
    model: str
    editor: str
    # The results file's `config`.
    config: dict[str, Any]
    tasks: dict[str, Task]


@dataclass(frozen=True)
class Results:
    runs: list[Run]
    # One sentence for each thing that was found and left out.
    left_out: list[str]


def read_results(paths: Sequence[Path], confidence: str | None = None) -> Results:
    """The runs under `paths`, each once, under `confidence` or else their own definitions."""
    runs: list[Run] = []
    left_out: list[str] = []
    seen: set[Path] = set()
    for path in paths:
        files, orphans = _find(path)
        left_out += [f"{orphan} is left out: no results file has its time." for orphan in orphans]
        found = []
        for file in files:
            if file.resolve() in seen:
                continue
            seen.add(file.resolve())
            if run := _read_run(file, confidence):
                found.append(run)
            else:
                left_out.append(f"{file} is left out: it has no fact task.")
        runs += sorted(found, key=lambda r: (r.model, r.editor != "none", r.editor, r.time))
    if not runs:
        raise InputError(
            f"No fact task was run in {', '.join(map(str, paths))}. Report on the --output_path "
            "of a run such as: lm_eval --model edited-hf --tasks counterfact --log_samples"
        )
    return Results(runs, left_out)


def _find(path: Path) -> tuple[list[Path], list[Path]]:
    """The results files that `path` stands for, and the samples files that belong to none."""
    if path.is_dir():
        files = list(_files_under(path, set()))
    elif not path.exists():
        raise InputError(f"{path} does not exist. Give the --output_path of an lm_eval run.")
    elif time := _time(path, SAMPLES_NAME):
        files = [path, *sorted(path.parent.glob(f"*_{time}.json"))]
    else:
        files = [path]
    results = [file for file in files if _time(file, RESULTS_NAME)]
    if not results:
        raise InputError(
            f"Found no results file at {path}. lm_eval names it results_TIME.json and puts "
            "samples_TASK_TIME.jsonl beside it, when run with --output_path and --log_samples. "
            "Keep those names, and give the folder or one of those files."
        )
    owners = {(file.parent, _time(file, RESULTS_NAME)) for file in results}
    return results, [
        file
        for file in files
        if (time := _time(file, SAMPLES_NAME)) and (file.parent, time) not in owners
    ]


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links and does not pass over a folder that it cannot read."""
    visited.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    for path in paths:
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            yield from _files_under(path, visited)


def _time(path: Path, pattern: re.Pattern[str]) -> str:
    match = pattern.fullmatch(path.name)
    return match[1] if match else ""


def _read_run(path: Path, confidence: str | None) -> Run | None:
    file = _checked(_ResultsFile, _json(read_bytes(path, RESULTS_LIMIT_MIB), path), path)
    names = sorted(name for name, c in file.configs.items() if "kecal" in (c.metadata or {}))
    if not names:
        return None
    tasks = {name: _read_task(path, file, name) for name in names}
    if confidence:
        tasks = {name: _redefined(task, confidence, path) for name, task in tasks.items()}
    # A model that was passed as an object has no name.
    model = str(file.config.get("pretrained") or "unnamed model")
    editor = tasks[names[0]].record.editor
    return Run(path, _time(path, RESULTS_NAME), model, editor, file.config, tasks)


def _read_task(path: Path, file: _ResultsFile, name: str) -> Task:
    config = file.configs[name]
    record = _record((config.metadata or {})["kecal"], f"The record of {name} in {path}")
    if name not in file.results or name not in file.counts:
        raise InputError(f"{path} lists the task {name} without its results. {RESTORE}")
    samples_path = path.parent / f"samples_{name}_{_time(path, RESULTS_NAME)}.jsonl"
    samples = _read_samples(samples_path, file.counts[name].effective)
    prompting = {
        "num_fewshot": config.num_fewshot,
        "description": config.description,
        "chat_template": bool(file.chat_template),
        "system_instruction": file.system_instruction,
        "fewshot_as_multiturn": config.num_fewshot and file.fewshot_as_multiturn,
    }
    before = [
        (s.doc.index, s.pre_conf, s.pre_acc)
        for s in samples
        if s.pre_conf is not None and s.pre_acc is not None
    ]
    others = {
        metric: [value for s in samples if (value := getattr(s, metric)) is not None]
        for metric in ("token_acc", "collapsed")
    }
    task = Task(
        name=name,
        query=str(config.doc_to_text),
        record=record,
        prompting={key: value for key, value in prompting.items() if value},
        docs={s.doc.index: s.doc for s in samples},
        confidence=record.confidence,
        after=_outcomes([(s.doc.index, s.conf, s.acc) for s in samples]),
        before=_outcomes(before) if before else None,
        others={metric: np.array(values) for metric, values in others.items() if values},
        metrics={},
    )
    return replace(task, metrics=_confirmed(task, file.results[name], path, samples_path))


def _record(raw: Any, where: str) -> Record:
    version = raw.get("format_version") if isinstance(raw, dict) else None
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise InputError(
            f"{where} has format_version {version}, and this version reads up to {NEWEST_FORMAT}. "
            "Upgrade lm-eval-kecal."
        )
    record = _checked(Record, raw, where)
    if record.bins > MAX_BINS:
        raise InputError(
            f"{where} has {record.bins:,} bins, over a report's limit of {MAX_BINS:,}. "
            "Run with fewer."
        )
    return record


def _read_samples(path: Path, expected: int) -> list[Sample]:
    if not path.exists():
        raise InputError(
            f"{path} is missing, and a report needs each fact's answer. "
            "Run lm_eval with --log_samples, or move that run's results file away."
        )
    samples = []
    for number, line in enumerate(read_bytes(path, SAMPLES_LIMIT_MIB).splitlines(), 1):
        if line.strip():
            where = f"Line {number} of {path}"
            samples.append(_checked(Sample, _json(line, where), where))
    facts = len({sample.doc.index for sample in samples})
    if not 0 < facts == len(samples) == expected:
        raise InputError(
            f"{path} has {len(samples)} samples of {facts} facts, but the run scored {expected}, "
            f"so it is cut off or from another run. {RESTORE}"
        )
    return sorted(samples, key=lambda sample: sample.doc.index)


def _confirmed(task: Task, row: dict[str, Any], path: Path, samples: Path) -> dict[str, float]:
    """The harness's own figures, once the samples are seen to give them."""
    computed = _metrics(task)
    recorded = {name: row.get(f"{name},none") for name in computed}
    for name in ("pre_acc", "token_acc", "collapsed"):
        if f"{name},none" in row and name not in computed:
            raise InputError(f"{samples} lacks the {name} that {path.name} has. {RESTORE}")
    confirmed = {}
    for name, value in recorded.items():
        if not isinstance(value, int | float) or not -2 <= value <= 2:
            raise InputError(f"{name} of {task.name} in {path} is {value!r}. {RESTORE}")
        if not math.isclose(value, computed[name], abs_tol=TOLERANCE):
            raise InputError(
                f"{samples} gives {name} {computed[name]:.10g}, but {path.name} has {value:.10g}, "
                f"so one was changed or they are from different runs. {RESTORE}"
            )
        confirmed[name] = float(value)
    return confirmed


def _metrics(task: Task) -> dict[str, float]:
    metrics = task.after.metrics(task.record.bins)
    metrics |= {name: float(values.mean()) for name, values in task.others.items()}
    if task.before:
        metrics |= {f"pre_{k}": v for k, v in task.before.metrics(task.record.bins).items()}
        paired = task.after.shared_with(task.before)
        shifted = calibration.mcs(paired.confidence, paired.correct)
        metrics["mcs_shift"] = shifted - metrics["pre_mcs"]
    return metrics


def _redefined(task: Task, confidence: str, path: Path) -> Task:
    if confidence == task.confidence:
        return task

    def redefine(outcomes: Outcomes, field: str) -> Outcomes:
        stored = {index: getattr(task.docs[index], field) for index in outcomes.index.tolist()}
        if not all(confidence in by_definition for by_definition in stored.values()):
            raise InputError(
                f"The samples of {path} were scored with confidence={task.confidence} and do not "
                f"hold {confidence}. Leave out --confidence, or run lm_eval again with "
                f"confidence={confidence}."
            )
        return _outcomes([(index, *held[confidence]) for index, held in stored.items()])

    task = replace(
        task,
        confidence=confidence,
        after=redefine(task.after, "outcomes"),
        before=redefine(task.before, "pre_outcomes") if task.before else None,
    )
    return replace(task, metrics=_metrics(task))


def _outcomes(rows: Sequence[tuple[int, float, float]]) -> Outcomes:
    index, confidence, correct = np.array(rows, dtype=np.float64).T
    return Outcomes(index.astype(np.intp), confidence, correct)


def _json(content: bytes, where: Path | str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is cut off or is not JSON ({error}). {RESTORE}") from None


def _checked(schema: type[Schema], raw: Any, where: Path | str) -> Schema:
    try:
        return schema.model_validate(raw)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "its content"
        problem = (
            "is missing"
            if first["type"] == "missing"
            else f"is {first['input']!r:.60} ({first['msg']})"
        )
        raise InputError(f"{where} cannot be used: {field} {problem}. {RESTORE}") from None
