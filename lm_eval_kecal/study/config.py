"""A study's YAML file, and the cells that it stands for."""

from dataclasses import dataclass
from itertools import product
from math import prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.yaml_files import read_mapping

MAX_CELLS = 10_000
MISPLACED = {"pretrained": "models", "editor": "editors", "sweep": "one of the models or editors"}


@dataclass(frozen=True)
class Cell:
    """One run of the harness."""

    model_args: dict[str, Any]
    # lm-eval's, by the names that `simple_evaluate` gives them.
    options: dict[str, Any]
    # What sets it apart in the grid.
    model: str
    editor: str

    def __str__(self) -> str:
        return f"{self.model}, {self.editor}"


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _named(key: str) -> BeforeValidator:
    def as_entry(entry: Any) -> Any:
        entry = entry if isinstance(entry, dict) else {key: entry}
        if not isinstance(entry.get(key), str):
            raise ValueError(
                f"give each entry one name, as text or as `{key}: NAME`, outside sweep"
            )
        return entry

    return BeforeValidator(as_entry)


class _Entry(BaseModel):
    """Model arguments, and lists of them to try in every combination."""

    model_config = ConfigDict(extra="allow", strict=True)
    __pydantic_extra__: dict[str, JsonValue]
    sweep: dict[str, Annotated[list[JsonValue], Field(min_length=1)]] = {}

    def count(self) -> int:
        return prod(map(len, self.sweep.values()))

    def variants(self) -> list[dict[str, Any]]:
        fixed = self.model_dump(exclude={"sweep"}, exclude_unset=True)
        if both := sorted(fixed.keys() & self.sweep.keys()):
            raise InputError(f"{both[0]} has a value and is also in sweep. Keep one.")
        combinations = product(*self.sweep.values())
        return [fixed | dict(zip(self.sweep, values, strict=True)) for values in combinations]


class _Model(_Entry):
    pretrained: str = Field(min_length=1)
    apply_chat_template: bool = False


class _Editor(_Entry):
    editor: str


class Study(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    models: Annotated[
        list[Annotated[_Model, _named("pretrained")]], BeforeValidator(_listed), Field(min_length=1)
    ]
    editors: Annotated[
        list[Annotated[_Editor, _named("editor")]], BeforeValidator(_listed), Field(min_length=1)
    ]
    tasks: Annotated[list[str], BeforeValidator(_listed), Field(min_length=1)] = ["counterfact"]
    model_args: dict[str, JsonValue] = {}
    limit: int | None = Field(None, ge=1)
    num_fewshot: int | None = Field(None, ge=0)
    include_path: str | None = None

    def cells(self) -> list[Cell]:
        for key, place in MISPLACED.items():
            if key in self.model_args:
                raise InputError(f"{key} does not go under model_args. Put it under {place}.")
        count = sum(m.count() for m in self.models) * sum(e.count() for e in self.editors)
        if count > MAX_CELLS:
            raise InputError(f"The grid has {count:,} cells; the limit is {MAX_CELLS:,}. Split it.")
        models = [variant for entry in self.models for variant in entry.variants()]
        editors = [variant for entry in self.editors for variant in entry.variants()]
        return [self._cell(model, editor) for model, editor in product(models, editors)]

    def _cell(self, model: dict[str, Any], editor: dict[str, Any]) -> Cell:
        if both := sorted(model.keys() & editor.keys()):
            raise InputError(f"{both[0]} is set under both models and editors. Keep one.")
        model_args = {k: _as_typed(v) for k, v in (self.model_args | model | editor).items()}
        model_args["editor"] = editor["editor"]
        chat = model_args.pop("apply_chat_template", False)
        if not isinstance(chat, bool):
            raise InputError(f"apply_chat_template must be true or false, not {chat!r}.")
        options = self.model_dump(include={"tasks", "limit", "num_fewshot"})
        options["apply_chat_template"] = chat
        return Cell(model_args, options, _label(model, "pretrained"), _label(editor, "editor"))


def _as_typed(value: Any) -> Any:
    """As lm_eval reads these words in --model_args. Quoted, "false" would count as true."""
    words = {"true": True, "false": False, "none": None}
    return words.get(value.lower(), value) if isinstance(value, str) else value


def _label(arguments: dict[str, Any], name: str) -> str:
    others = (f"{key}={value}" for key, value in arguments.items() if key != name)
    return " ".join([arguments[name], *others])


def read_study(path: Path) -> Study:
    mapping = read_mapping(path)
    try:
        for key in mapping:
            if key not in Study.model_fields:
                raise unknown("key of a study", key, Study.model_fields)
        study = Study.model_validate(mapping)
        study.cells()
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:5])
        raise InputError(f"{path}: {'. '.join(problems)}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return study
