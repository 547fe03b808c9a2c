"""The report as JSON and CSV, for programs to read."""

import csv
import io
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report import names
from lm_eval_kecal.report.content import Comparison, Entry, Report
from lm_eval_kecal.report.findings import finding
from lm_eval_kecal.report.measures import Measures, Side, named
from lm_eval_kecal.report.relations import Relation
from lm_eval_kecal.report.text import visible
from lm_eval_kecal.results import PERPLEXITIES, Task

FORMAT_VERSION = 1
CSV_COLUMNS = (
    *("run", "model", "editor", "task", "facts", "confidence", "bins"),
    *("metric", "value", "low", "high", "n", "minus_run", "mode", "edits"),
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
                "tasks": _compared_tasks(pair),
            }
            for pair in report.comparisons
        ],
    }
    return json.dumps(content, indent=2, allow_nan=False) + "\n"


def as_csv(report: Report) -> str:
    text = io.StringIO()
    # Only a report with lm_ppl has this column, so that others keep their shape.
    assessed = any(task.assessment for entry in report.entries for task in entry.run.tasks.values())
    writer = csv.DictWriter(text, CSV_COLUMNS + ("text",) * assessed, lineterminator="\n")
    writer.writeheader()
    for row in _csv_rows(report):
        writer.writerow({k: _inert(v) if isinstance(v, str) else v for k, v in row.items()})
    return text.getvalue()


def _figures(measures: Measures) -> dict[str, dict[str, float]]:
    """Each metric's value and n, with low and high if it has an interval."""
    task = measures.task
    figures: dict[str, dict[str, float]] = {
        name: {"value": value, "n": len(task.after)}
        for name, value in task.harness_accuracy.items()
    }
    for prefix, side in (("", measures.after), ("pre_", measures.before)):
        if side:
            figures |= {prefix + named(task, k): asdict(v) for k, v in side.estimates.items()}
            floor = {"value": side.ece_if_calibrated, "n": len(side.outcomes)}
            figures[f"{prefix}ece_if_calibrated"] = floor
    if measures.before:
        # The harness gives editor=none a shift too: 0 by construction, so it gets no interval.
        shift = task.metrics["mcs_shift"]
        figures["mcs_shift"] = {"value": shift, "n": len(measures.before.outcomes)}
    for name, change in measures.repair.items():
        figures[f"{name}_{'ratio' if name in PERPLEXITIES else 'shift'}"] = asdict(change)
    figures |= {f"{name}_shift": asdict(shift) for name, shift in measures.shifts.items()}
    for kind, own in measures.kinds.items():
        figures |= {f"{name}/{kind}": figure for name, figure in _figures(own).items()}
    return figures


def _suffixed(task: Task, values: dict[str, Any]) -> dict[str, Any]:
    return {key + task.suffix: value for key, value in values.items()}


def _run(entry: Entry) -> dict[str, Any]:
    parts: dict[str, dict[str, Any]] = {"tasks": {}, "intervals": {}, "bins": {}, "details": {}}
    for measures in entry.tasks.values():
        task, figures = measures.task, _figures(measures)
        own: dict[str, dict[str, Any]] = {
            "tasks": {metric: figure["value"] for metric, figure in figures.items()},
            "intervals": {m: [f["low"], f["high"]] for m, f in figures.items() if "low" in f},
            "bins": {"before": _bins(measures.before), "after": _bins(measures.after)},
            "details": {
                "confidence": task.confidence,
                "finding": finding(measures),
                "confident_mistakes": [asdict(mistake) for mistake in measures.mistakes],
            },
        }
        if measures.relations:
            own["details"]["relations"] = [*map(_relation, measures.relations)]
        parts["details"].setdefault(task.name, _setup(task))
        for part, values in own.items():
            parts[part].setdefault(task.name, {}).update(_suffixed(task, values))
    return {
        "name": entry.name,
        "model": entry.run.model,
        "model_sha": entry.run.config.get("model_sha") or None,
        "model_options": names.model_options(entry.run),
        "editor": entry.run.editor,
        "file": str(entry.run.path),
        **parts,
    }


def _setup(task: Task) -> dict[str, Any]:
    used = {"text": task.assessment, "generates": task.generates}
    used |= {key: getattr(task.record, key, None) for key in ("statistics", "editor_from")}
    unused = {key for key, value in used.items() if not value}
    kinds = {k: {"n": len(t.after), "facts": t.after.fact_count} for k, t in task.kinds.items()}
    return {
        **({"facts": task.after.fact_count, "kinds": kinds} if kinds else {}),
        "query": task.query,
        "n": len(task.after),
        "pre_n": len(task.before or ()),
        "bins": task.bins,
        "pools": task.members,
        "prompting": task.prompting,
        # pydantic writes a setting that is not finite as null, which JSON can hold.
        "record": task.record and json.loads(task.record.model_dump_json(exclude=unused)),
    }


def _relation(relation: Relation) -> dict[str, Any]:
    wrong = [
        {key: value for key, value in vars(triple).items() if not key.startswith("relation")}
        for triple in relation.wrong
    ]
    return {"relation": relation.name, "label": relation.label, **relation.counts, "wrong": wrong}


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


def _compared_tasks(pair: Comparison) -> dict[str, Any]:
    tasks: dict[str, Any] = {}
    for key, compared in pair.tasks.items():
        task = pair.task(key)
        metrics = {
            named(task, name): {
                "first": difference.first,
                "second": difference.second,
                "difference": difference.change.value,
                "interval": _ends(difference.change),
            }
            for name, difference in compared.differences.items()
        }
        own = {
            "n": compared.n,
            "notes": compared.notes,
            "gained": [asdict(flip) for flip in compared.gained],
            "lost": [asdict(flip) for flip in compared.lost],
        }
        tasks.setdefault(task.name, {"metrics": {}}).update(_suffixed(task, own))
        tasks[task.name]["metrics"] |= _suffixed(task, metrics)
    return tasks


def _ends(estimate: Estimate) -> list[float]:
    return [estimate.low, estimate.high]


def _csv_rows(report: Report) -> Iterator[dict[str, Any]]:
    def about(entry: Entry, name: str) -> dict[str, Any]:
        task = entry.run.tasks[name]
        record = task.record
        return {
            "run": entry.name,
            "model": entry.run.model,
            "editor": entry.run.editor,
            "task": task.name,
            "facts": record and record.facts and record.facts.name,
            "confidence": task.confidence,
            "bins": task.bins,
            "mode": record and record.mode,
            "edits": record and record.edits,
        } | ({"text": names.file(task.assessment.text)} if task.assessment else {})

    for entry in report.entries:
        for name, measures in entry.tasks.items():
            for metric, figure in _suffixed(measures.task, _figures(measures)).items():
                yield about(entry, name) | {"metric": metric} | figure
    for pair in report.comparisons:
        for name, task in pair.tasks.items():
            for metric, difference in task.differences.items():
                full = named(pair.task(name), metric) + pair.task(name).suffix
                versus = {"metric": f"{full}_difference", "minus_run": pair.first.name}
                yield about(pair.second, name) | versus | asdict(difference.change)


def _inert(text: str) -> str:
    """A leading apostrophe stops a spreadsheet from running the text as a formula."""
    text = visible(text)
    return f"'{text}" if text.lstrip().startswith(FORMULA_STARTS) else text
