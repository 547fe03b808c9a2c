"""The report as JSON and CSV, for programs to read."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report import names
from lm_eval_kecal.report.comparison import TaskComparison
from lm_eval_kecal.report.content import Entry, Report
from lm_eval_kecal.report.findings import finding
from lm_eval_kecal.report.measures import Measures, Side
from lm_eval_kecal.report.text import visible

FORMAT_VERSION = 1
CSV_COLUMNS = (
    *("run", "model", "editor", "task", "facts", "confidence", "bins"),
    *("metric", "value", "low", "high", "n", "minus_run"),
)
FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(report: Report) -> str:
    content = {
        "format_version": FORMAT_VERSION,
        "problems": report.problems,
        "runs": [_run(entry) for entry in report.entries],
        "comparisons": [
            {
                "first": pair.first.name,
                "second": pair.second.name,
                "tasks": {name: _comparison(task) for name, task in pair.tasks.items()},
            }
            for pair in report.comparisons
        ],
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for row in _csv_rows(report):
        writer.writerow({k: _inert(v) if isinstance(v, str) else v for k, v in row.items()})
    return text.getvalue()


def _figures(measures: Measures) -> dict[str, dict[str, float]]:
    """Each metric's value and n, with low and high if it has an interval."""
    figures: dict[str, dict[str, float]] = {}
    for prefix, side in (("", measures.after), ("pre_", measures.before)):
        if side:
            figures |= {prefix + name: asdict(value) for name, value in side.estimates.items()}
            floor = {"value": side.ece_if_calibrated, "n": len(side.outcomes)}
            figures[f"{prefix}ece_if_calibrated"] = floor
    if measures.before:
        # The harness gives editor=none a shift too: 0 by construction, so it gets no interval.
        shift = measures.task.metrics["mcs_shift"]
        figures["mcs_shift"] = {"value": shift, "n": len(measures.before.outcomes)}
    return figures | {f"{name}_shift": asdict(shift) for name, shift in measures.shifts.items()}


def _run(entry: Entry) -> dict[str, Any]:
    figures = {name: _figures(measures) for name, measures in entry.tasks.items()}
    return {
        "name": entry.name,
        "model": entry.run.model,
        "model_sha": entry.run.config.get("model_sha") or None,
        "model_options": names.model_options(entry.run),
        "editor": entry.run.editor,
        "file": str(entry.run.path),
        "tasks": {
            task: {metric: figure["value"] for metric, figure in own.items()}
            for task, own in figures.items()
        },
        "intervals": {
            task: {metric: [f["low"], f["high"]] for metric, f in own.items() if "low" in f}
            for task, own in figures.items()
        },
        "bins": {
            task: {"before": _bins(measures.before), "after": _bins(measures.after)}
            for task, measures in entry.tasks.items()
        },
        "details": {task: _details(measures) for task, measures in entry.tasks.items()},
    }


def _details(measures: Measures) -> dict[str, Any]:
    task = measures.task
    return {
        "query": task.query,
        "confidence": task.confidence,
        "n": len(task.after),
        "pre_n": len(task.before or ()),
        "prompting": task.prompting,
        # pydantic writes a setting that is not finite as null, which JSON can hold.
        "record": json.loads(task.record.model_dump_json()),
        "finding": finding(measures),
        "confident_mistakes": [asdict(mistake) for mistake in measures.mistakes],
    }


def _bins(side: Side | None) -> list[dict[str, Any]] | None:
    if side is None:
        return None
    return [
        {
            "edges": [bin.low, bin.high],
            "count": bin.acc.n,
            "conf": bin.conf,
            "acc": bin.acc.value,
            "interval": _ends(bin.acc),
        }
        for bin in side.bins
    ]


def _comparison(task: TaskComparison) -> dict[str, Any]:
    return {
        "n": task.differences["acc"].change.n if task.differences else 0,
        "notes": task.notes,
        "metrics": {
            name: {
                "first": difference.first,
                "second": difference.second,
                "difference": difference.change.value,
                "interval": _ends(difference.change),
            }
            for name, difference in task.differences.items()
        },
        "gained": [asdict(flip) for flip in task.gained],
        "lost": [asdict(flip) for flip in task.lost],
    }


def _ends(estimate: Estimate) -> list[float]:
    return [estimate.low, estimate.high]


def _csv_rows(report: Report) -> Iterator[dict[str, Any]]:
    def about(entry: Entry, name: str) -> dict[str, Any]:
        task = entry.run.tasks[name]
        return {
            "run": entry.name,
            "model": entry.run.model,
            "editor": entry.run.editor,
            "task": name,
            "facts": task.record.facts.name,
            "confidence": task.confidence,
            "bins": task.record.bins,
        }

    for entry in report.entries:
        for name, measures in entry.tasks.items():
            for metric, figure in _figures(measures).items():
                yield about(entry, name) | {"metric": metric} | figure
    for pair in report.comparisons:
        for name, task in pair.tasks.items():
            for metric, difference in task.differences.items():
                versus = {"metric": f"{metric}_difference", "minus_run": pair.first.name}
                yield about(pair.second, name) | versus | asdict(difference.change)


def _inert(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    text = visible(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
