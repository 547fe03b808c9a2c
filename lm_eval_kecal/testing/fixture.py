"""The `kecal` fixture."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from lm_eval_kecal import gate
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.gate import outputs
from lm_eval_kecal.gate.rules import KINDS
from lm_eval_kecal.results import Run
from lm_eval_kecal.testing.evaluating import Evaluator

LONGEST_NAME = 120


class Evaluation(Mapping[str, SimpleNamespace]):
    """By task or group, its metrics as attributes: `results["arc_easy"].ece`."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._metrics: dict[str, dict[str, float]] = {}
        for task in run.tasks.values():
            own = self._metrics.setdefault(task.name, {})
            own |= {name + task.suffix: value for name, value in task.metrics.items()}

    def __getitem__(self, task: str) -> SimpleNamespace:
        if task not in self._metrics:
            raise KeyError(f"{task!r} was not measured. These were: {', '.join(self._metrics)}.")
        return SimpleNamespace(**self._metrics[task])

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


class Kecal:
    def __init__(self, item: pytest.Item, evaluator: Evaluator, records: list[Any]) -> None:
        self._item, self._evaluator, self._records = item, evaluator, records
        # The nearest marker last, so that it wins.
        self._markers = [marker.kwargs for marker in item.iter_markers("kecal")][::-1]
        if any(marker.args for marker in item.iter_markers("kecal")):
            pytest.fail('Name the marker\'s arguments: kecal(limits={"acc": 0.9}).', pytrace=False)
        self._checked: set[Path] = set()

    def evaluate(self, tasks: Any = None, **arguments: Any) -> Evaluation:
        """Takes `tasks`, `limit`, `model`, the harness's few options and any model argument."""
        __tracebackhide__ = True
        marked = {k: v for marker in self._markers for k, v in marker.items() if k not in KINDS}
        given = marked | arguments | ({} if tasks is None else {"tasks": tasks})
        try:
            run = self._evaluator.evaluate(**given)
        except InputError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        self._records.append({"results": str(run.path)})
        return Evaluation(run)

    def check(
        self,
        results: Evaluation,
        *,
        name: str | None = None,
        tolerance: Mapping[str, float] | None = None,
        limits: Mapping[str, float] | None = None,
    ) -> None:
        """Fails if `results` are worse than this test's baseline. `name` tells several apart."""
        __tracebackhide__ = True
        item, path = self._item, self._baseline(name)
        try:
            if not isinstance(results, Evaluation):
                raise InputError("kecal.check takes the whole of what kecal.evaluate returns.")
            if path in self._checked:
                raise InputError("This test has two checks of one baseline. Give each a name=.")
            self._checked.add(path)
            rules = gate.Rules.of_project(item.path.parent)
            for marker in self._markers:
                rules = rules.plus(*map(marker.get, KINDS))
            update = item.config.getoption("kecal_update")
            how = "run pytest --kecal-update"
            verdict = gate.check(results.run, path, rules.plus(tolerance, limits), update, how)
        except InputError as error:
            verdict = gate.Verdict(str(path), [str(error)])
        if path.is_relative_to(item.config.rootpath):
            verdict.baseline = path.relative_to(item.config.rootpath).as_posix()
        text = outputs.as_text(verdict)
        self._records.append(
            {"passed": verdict.passed, "text": text, "markdown": outputs.as_markdown(verdict)}
        )
        if not verdict.passed:
            pytest.fail(text, pytrace=False)

    def _baseline(self, name: str | None) -> Path:
        """In a folder named after the test's file, beside it."""
        item = self._item
        classes = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
        whole = ".".join([*classes, item.name, *([] if name is None else [str(name)])])
        safe = re.sub(r"[^\w.\[\]=,-]", "_", whole, flags=re.ASCII)[:LONGEST_NAME]
        # Some file systems take [A] and [a] for one name.
        if safe != whole or re.search(r"\[.*[A-Z]", whole):
            safe += "-" + hashlib.sha256(whole.encode()).hexdigest()[:8]
        return item.path.with_suffix("") / f"{safe}.json"
