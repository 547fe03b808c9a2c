"""What sets a run apart from the others, and the shortest name that says so."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results import FactsFile, Record, Run, Task
from lm_eval_kecal.results.reading import SECRET_IN_URL

Options = dict[str, str]

LONGEST_VALUE = 32
HASH_DIGITS = 8
MOST_NAMED_TASKS = 3
# The record says what came of these model arguments.
RECORDED = {"editor", "hparams", "facts", "train_facts", "mode", "edits", "confidence", "bins"}
# Reports are shared, so they hold no argument that may be a credential, nor that part of a URL.
SECRET = re.compile(
    r"key|secret|passw|auth|header|cookie|credential|(?<!bos_)(?<!eos_)(?<!end_)token$", re.I
)
# These change a score only by rounding.
INCIDENTAL = ("batch_size", "device")


def variants(runs: Sequence[Run]) -> list[str]:
    """For each run, what it differs in from others of its model and editor; often nothing."""
    parts: list[list[str]] = [[] for _ in runs]
    tiers: list[Callable[[Run], Options]] = [
        loaded_as,
        _joint,
        _choices,
        _contents,
        lambda run: {"time": run.time},
        lambda run: {"file": str(run.path)},
    ]
    for tier in tiers:
        namesakes = defaultdict(list)
        for run, own in zip(runs, parts, strict=True):
            namesakes[run.model, "" if tier is loaded_as else run.editor, *own].append(
                (tier(run), own)
            )
        for group in namesakes.values():
            for options, own in group:
                own += [
                    f"{key}={value}"
                    for key, value in options.items()
                    if tier is _joint or any(other.get(key) != value for other, _ in group)
                ]
    return [", ".join(own) for own in parts]


def choose(names: Sequence[str], wanted: str) -> int:
    """The position of the run with this number, this name, or this part of a name."""
    for matches in (
        [place for place, name in enumerate(names) if wanted in (name, str(place + 1))],
        [place for place, name in enumerate(names) if wanted in name and not wanted.isdigit()],
    ):
        if len(matches) == 1:
            return matches[0]
    known = "; ".join(f"{number}: {name!r}" for number, name in enumerate(names, 1))
    raise InputError(f"{wanted!r} does not pick out one run. Give a number or a name of {known}.")


def model_options(run: Run) -> Options:
    """How the model was loaded."""
    given = run.config.get("model_args")
    if isinstance(given, str):
        given = dict(pair.partition("=")[::2] for pair in given.split(",") if "=" in pair)
    options = {
        name: value
        for name, value in (_public(given) if isinstance(given, dict) else {}).items()
        if name not in RECORDED | {*INCIDENTAL}
        and not name.startswith("editor.")
        and value != run.model
    }
    if dtype := run.config.get("model_dtype"):
        options["dtype"] = str(dtype).removeprefix("torch.")
    return spelled(options)


def _public(value: Any) -> Any:
    if isinstance(value, dict):
        # A comma inside a value leaves a piece of that value where a name should be.
        return {
            name: _public(inner)
            for key, inner in value.items()
            if re.fullmatch(r"[\w.-]+", name := key.strip()) and not SECRET.search(name)
        }
    if isinstance(value, list):
        return [*map(_public, value)]
    return SECRET_IN_URL.sub("", value) if isinstance(value, str) else value


def loaded_as(run: Run) -> Options:
    """What makes one `pretrained` another model. It is compared across editors."""
    options = model_options(run)
    if commit := run.config.get("model_sha"):
        options["model_sha"] = str(commit)[:HASH_DIGITS]
    return {key: _shortened(value) for key, value in options.items()}


def spelled(options: dict[str, Any], prefix: str = "") -> Options:
    return {
        prefix + key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in options.items()
        if value is not None
    }


def listed(options: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value}" for key, value in spelled(options).items())


def file(own: FactsFile) -> str:
    return f"{own.name} ({own.sha256:.{HASH_DIGITS}})"


def digest(value: str) -> str:
    return sha256(value.encode(errors="backslashreplace")).hexdigest()[:4]


def _joint(run: Run) -> Options:
    """Every name says these, since many edits at once are another experiment than one."""
    record = run.record
    if record is None or record.editor == "none" or record.mode == "single":
        return {}
    return spelled(
        {"mode": record.mode, "edits": record.edits, "collapsed": record.collapsed or None}
    )


def _choices(run: Run) -> Options:
    def of_task(task: Task) -> Options:
        options = {}
        if record := task.record:
            options = record.settings | {
                "mode": record.mode,
                "edits": record.edits,
                "facts": record.facts and record.facts.name,
                "train_facts": record.train_facts and record.train_facts.name,
                "text": record.text and record.text.name,
            }
        if task.has_facts:
            options |= {"confidence": task.confidence, "n": task.after.fact_count}
        return spelled(options | {"bins": task.bins} | task.prompting)

    options = _joined(map(of_task, run.tasks.values()))
    questions = {i for task in run.tasks.values() if not task.has_facts for i in task.questions}
    backend = None if run.record else run.config.get("model")
    options |= spelled({"backend": backend, "questions": len(questions) or None})
    return {key: _shortened(value) for key, value in options.items()}


def _contents(run: Run) -> Options:
    """What can differ between runs that were asked for in the same words."""

    def of_record(record: Record) -> Options:
        hashes = {
            "facts_sha": record.facts and record.facts.sha256,
            "train_facts_sha": record.train_facts and record.train_facts.sha256,
            "text_sha": record.text and record.text.sha256,
            "statistics_sha": record.statistics and record.statistics.sha256,
            "trained_sha": (record.trained or {}).get("sha256"),
        }
        short = {key: value[:HASH_DIGITS] for key, value in spelled(hashes).items()}
        origin = spelled({"editor_from": record.editor_from and str(record.editor_from)})
        return {"version": record.version} | origin | short

    tasks = run.tasks.values()
    outermost = {task.name for task in tasks} - {name for task in tasks for name in task.members}
    listing = "+".join(sorted(outermost))
    seed = ["fewshot_seed"] * any("num_fewshot" in task.prompting for task in tasks)
    return (
        {"tasks": _shortened(listing) if len(outermost) > MOST_NAMED_TASKS else listing}
        | _joined(of_record(task.record) for task in tasks if task.record)
        | spelled({key: run.config.get(key) for key in (*INCIDENTAL, *seed)})
    )


def _joined(by_task: Iterable[Options]) -> Options:
    values = defaultdict(set)
    for options in by_task:
        for key, value in options.items():
            values[key].add(value)
    return {key: "+".join(sorted(distinct)) for key, distinct in values.items()}


def _shortened(value: str) -> str:
    if len(value) <= LONGEST_VALUE:
        return value
    # The end of a path says the most; the hash keeps apart values that end alike.
    end = "[...]" if value.startswith("[") else f"...{value[-20:]}"
    return f"{end}#{digest(value)}"
