"""The harness's files and our records in them, checked as they are read."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import read_bytes
from lm_eval_kecal.results.search import RESULTS_NAME, time_in

RESULTS_LIMIT_MIB = 256
SAMPLES_LIMIT_MIB = 1024
MAX_BINS = 1000
NEWEST_FORMATS = {"kecal": 1, choices.RECORD: choices.FORMAT_VERSION}
NO_FILTER = "none"
RESTORE = "Restore the file as lm_eval wrote it, or run lm_eval again."

Share = Annotated[float, Field(ge=0, le=1, allow_inf_nan=False)]
Hit = Annotated[Share, Field(multiple_of=1)]
Schema = TypeVar("Schema", bound=BaseModel)


class NotMeasuredError(InputError):
    """The files can be read, but a figure is missing from them or is no number."""


class FactsFile(BaseModel):
    name: str
    sha256: str
    count: int


class Package(BaseModel):
    package: str
    version: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


class Record(BaseModel):
    """`configs.TASK.metadata.kecal` of a results file."""

    format_version: Literal[1]
    version: str
    editor: str
    settings: dict[str, Any]
    mode: str
    edits: int | None = None
    collapsed: bool | None = None
    confidence: str
    bins: int = Field(ge=1)
    facts: FactsFile | None
    train_facts: FactsFile | None = None
    trained: dict[str, Any] | None = None
    # For lm_ppl. Its count is of passages.
    text: FactsFile | None = None
    # For key statistics, unless the model wrote its own. Its count is of passages too.
    statistics: FactsFile | None = None
    # Of an editor that is not ours.
    editor_from: Package | None = None
    # Whether the answers were generated freely.
    generates: bool = False


class ChoicesRecord(BaseModel):
    """`configs.TASK.metadata.kecal_choices`: the run was asked for calibration."""

    format_version: Literal[1]
    bins: int = Field(ge=1)
    left_out: str | None


class TaskConfig(BaseModel):
    output_type: Any = None
    doc_to_text: Any = None
    doc_to_choice: Any = None
    process_results: Any = None
    target_delimiter: Any = " "
    gen_prefix: Any = None
    description: Any = None
    num_fewshot: int | None = None
    metric_list: list[dict[str, Any]] | None = None
    metadata: dict[str, Any] | None = None


class _Count(BaseModel):
    effective: int = Field(ge=0)


class _Content(BaseModel):
    results: dict[str, dict[str, Any]] = {}
    configs: dict[str, TaskConfig] = {}
    counts: dict[str, _Count] = Field({}, alias="n-samples")
    group_subtasks: dict[str, list[str]] = {}
    task_hashes: dict[str, str] = {}
    config: dict[str, Any] = {}
    model_name: str | None = None
    lm_eval_version: str | None = None
    # Back ends that keep their template to themselves log an empty one.
    chat_template: str | None = None
    system_instruction: str | None = None
    fewshot_as_multiturn: bool | None = None


class ResultsFile:
    def __init__(self, path: Path) -> None:
        self.path, self.time = path, time_in(path, RESULTS_NAME)
        self.content = checked(_Content, _json(read_bytes(path, RESULTS_LIMIT_MIB), path), path)

    def row(self, task: str) -> dict[str, Any]:
        if task not in self.content.results or task not in self.content.counts:
            raise NotMeasuredError(
                f"{self.path} lists the task {task} without its results. {RESTORE}"
            )
        return self.content.results[task]

    def count(self, task: str) -> int:
        self.row(task)
        return self.content.counts[task].effective

    def figures(self, name: str, filter: str, suffix: str = "") -> dict[str, Any]:
        """A task's or a group's metrics that end in `suffix`, without it."""
        end, row = f"{suffix},{filter}", self.content.results.get(name, {})
        return {key.removesuffix(end): value for key, value in row.items() if key.endswith(end)}

    def filters(self, task: str) -> list[str]:
        return list(dict.fromkeys(key.partition(",")[2] for key in self.row(task) if "," in key))

    def record(self, task: str, key: str, schema: type[Schema]) -> Schema | None:
        metadata = self.content.configs[task].metadata or {}
        if key not in metadata:
            return None
        raw, where = metadata[key], f"The record of {task} in {self.path}"
        version = raw.get("format_version") if isinstance(raw, dict) else None
        if isinstance(version, int) and version > NEWEST_FORMATS[key]:
            raise InputError(
                f"{where} has format_version {version}, and this version reads up to "
                f"{NEWEST_FORMATS[key]}. Upgrade lm-eval-kecal."
            )
        record = checked(schema, raw, where)
        if (bins := vars(record)["bins"]) > MAX_BINS:
            raise InputError(
                f"{where} has {bins:,} bins, over a report's limit of {MAX_BINS:,}. Run with fewer."
            )
        return record

    def prompting(self, task: str, **more: Any) -> dict[str, Any]:
        examples = self.content.configs[task].num_fewshot
        prompting = {
            "num_fewshot": examples,
            **more,
            "chat_template": self.content.chat_template is not None,
            "system_instruction": self.content.system_instruction,
            "fewshot_as_multiturn": examples and self.content.fewshot_as_multiturn,
        }
        return {key: value for key, value in prompting.items() if value}

    def samples_path(self, task: str) -> Path:
        return self.path.parent / f"samples_{task}_{self.time}.jsonl"

    def samples(self, task: str, schema: type[Schema]) -> Iterator[Schema]:
        path = self.samples_path(task)
        if not path.exists():
            raise InputError(
                f"{path} is missing, and a report needs each answer. "
                "Run lm_eval with --log_samples, or move that run's results file away."
            )
        for number, line in enumerate(read_bytes(path, SAMPLES_LIMIT_MIB).splitlines(), 1):
            if line.strip():
                where = f"Line {number} of {path}"
                yield checked(schema, _json(line, where), where)

    def cut_off(self, task: str, found: str) -> InputError:
        return InputError(
            f"{self.samples_path(task)} has {found}, but the run scored {self.count(task)}, "
            f"so it is cut off or from another run. {RESTORE}"
        )


def _json(content: bytes, where: Path | str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is cut off or is not JSON ({error}). {RESTORE}") from None


def checked(schema: type[Schema], raw: Any, where: Path | str) -> Schema:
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
        kind = NotMeasuredError if first["type"] == "finite_number" else InputError
        raise kind(f"{where} cannot be used: {field} {problem}. {RESTORE}") from None
