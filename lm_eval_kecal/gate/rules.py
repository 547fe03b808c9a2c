"""Which way each metric may move, and the tolerances and limits that users set."""

import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.files import read_bytes
from lm_eval_kecal.results import PERPLEXITIES
from lm_eval_kecal.results.runs import BY_FACT, BY_PROBE, Task

# 1 if a rise is worse, and -1 if a fall is. `mcs` stands for |MCS|.
_WORSE = {"acc": -1, "ece": 1, "ace": 1, "mcs": 1}
# Of triples. A false statement is to stay unlikely, so `adv_ppl` is to stay high.
_ASSESSED = {"false_rate": 1, "em": -1, "f1": -1, "ori_ppl": 1, "adv_ppl": -1, "lm_ppl": 1}
# Of these, a baseline keeps no samples.
UNSAMPLED = dict.fromkeys((*BY_FACT, *BY_PROBE), -1) | {"collapsed": 1} | _ASSESSED
WORSE = _WORSE | UNSAMPLED | {f"pre_{k}": v for k, v in (_WORSE | _ASSESSED).items()}
NORM = "_norm"
METRICS = [*WORSE, *(f"{when}{name}{NORM}" for when in ("", "pre_") for name in _WORSE)]
KINDS = ("tolerance", "limits")
MAX_FILE_MIB = 1


@dataclass(frozen=True)
class Rule:
    kind: str
    # None is every task.
    task: str | None
    metric: str
    value: float
    # A project's file serves many checks, so not every run need have what it names.
    from_file: bool = False

    def covers(self, task: Task) -> bool:
        """`counterfact` stands for its original prompts and paraphrases, as in --tasks."""
        tagged = task.has_facts and not (task.has_probes or task.generates)
        return self.task in (None, task.name, tagged and task.name.partition("_")[0])


@dataclass(frozen=True)
class Rules:
    # Later ones win.
    rules: list[Rule] = field(default_factory=list)

    @classmethod
    def of_project(cls, folder: Path) -> "Rules":
        """From the nearest pyproject.toml at or above `folder` that has any."""
        files = (own / "pyproject.toml" for own in (folder, *folder.parents))
        found = (cls.of_file(file) for file in files if file.is_file())
        return next((one for one in found if one.rules), cls())

    @classmethod
    def of_file(cls, path: Path) -> "Rules":
        raw = read_bytes(path, MAX_FILE_MIB)
        try:
            tools = _table(tomllib.loads(raw.decode("utf-8-sig")).get("tool", {}), "tool")
            own = _table(tools.get("kecal", {}), "tool.kecal", (*KINDS, "tasks"))
            scopes = {None: own} | {
                task: _table(table, f"tool.kecal.tasks.{task}", KINDS)
                for task, table in _table(own.get("tasks", {}), "tool.kecal.tasks").items()
            }
            return cls(
                [
                    _rule(kind, task, metric, value, from_file=True)
                    for task, table in scopes.items()
                    for kind in KINDS
                    for metric, value in _table(table.get(kind, {}), kind).items()
                ]
            )
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}. Save it as TOML, in UTF-8.") from None

    def plus(
        self, tolerance: Mapping[str, Any] | None = None, limits: Mapping[str, Any] | None = None
    ) -> "Rules":
        """Keys are METRIC or TASK:METRIC."""
        given = [
            _rule(kind, key.rpartition(":")[0] or None, key.rpartition(":")[2], value)
            for kind, table in zip(KINDS, (tolerance, limits), strict=True)
            for key, value in _table({} if table is None else table, kind).items()
        ]
        return Rules(self.rules + sorted(given, key=lambda rule: rule.task is not None))

    def find(self, kind: str, task: Task, metric: str) -> float | None:
        own = (r for r in self.rules[::-1] if (r.kind, r.metric) == (kind, metric + task.suffix))
        return next((rule.value for rule in own if rule.covers(task)), None)


def is_perplexity(metric: str) -> bool:
    return metric.removeprefix("pre_") in PERPLEXITIES


def _table(value: Any, name: str, keys: tuple[str, ...] | None = None) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} is {value!r:.80}. Write a table, such as {{acc = 0.02}}.")
    for key in value:
        if keys is not None and key not in keys:
            raise unknown(f"key of {name}:", key, keys)
    return value


def _rule(kind: str, task: str | None, metric: str, value: Any, from_file: bool = False) -> Rule:
    if metric not in METRICS:
        raise unknown(f"metric in {kind}:", metric, METRICS)
    number = isinstance(value, int | float) and not isinstance(value, bool)
    if kind == "limits" and is_perplexity(metric):
        if not number or not 1 <= value <= sys.float_info.max:
            raise InputError(
                f"{metric} in limits is {value!r:.80}. Write a perplexity, which is at least 1."
            )
    elif not number or not 0 <= value <= 1:
        raise InputError(
            f"{metric} in {kind} is {value!r:.80}. Write a share from 0 to 1: 0.02 is two points."
        )
    return Rule(kind, task, metric, float(value), from_file)
