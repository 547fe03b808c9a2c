"""What sets a run apart from the others, and the shortest name that says so."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results import Run, Task

Options = dict[str, str]

LONGEST_VALUE = 32
HASH_DIGITS = 8
# The record says what came of these model arguments.
RECORDED = {"pretrained", "editor", "hparams", "facts", "train_facts", "mode", "confidence", "bins"}
# Reports are shared, and these are the hub's access tokens.
SECRET = {"token", "use_auth_token"}
# These change a score only by rounding.
INCIDENTAL = ("batch_size", "device")


def variants(runs: Sequence[Run]) -> list[str]:
    """For each run, what it differs in from others of its model and editor; often nothing."""
    parts: list[list[str]] = [[] for _ in runs]
    tiers: list[Callable[[Run], Options]] = [
        loaded_as,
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
                    if any(other.get(key) != value for other, _ in group)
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
        given = dict(pair.partition("=")[::2] for pair in given.split(",") if pair)
    options = {
        name: value
        for key, value in (given.items() if isinstance(given, dict) else ())
        if (name := key.strip()) not in RECORDED | SECRET | {*INCIDENTAL}
        and not name.startswith("editor.")
    }
    if dtype := run.config.get("model_dtype"):
        options["dtype"] = str(dtype).removeprefix("torch.")
    return spelled(options)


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


def _choices(run: Run) -> Options:
    def of_task(task: Task) -> Options:
        record = task.record
        return spelled(record.settings) | spelled(
            {
                "mode": record.mode,
                "confidence": task.confidence,
                "bins": record.bins,
                "facts": record.facts.name,
                "train_facts": record.train_facts and record.train_facts.name,
                "n": len(task.after),
                **task.prompting,
            }
        )

    options = _joined(map(of_task, run.tasks.values()))
    return {key: _shortened(value) for key, value in options.items()}


def _contents(run: Run) -> Options:
    """What can differ between runs that were asked for in the same words."""

    def of_task(task: Task) -> Options:
        record = task.record
        hashes = {
            "facts_sha": record.facts.sha256,
            "train_facts_sha": record.train_facts and record.train_facts.sha256,
            "trained_sha": (record.trained or {}).get("sha256"),
        }
        short = {key: value[:HASH_DIGITS] for key, value in spelled(hashes).items()}
        return {"tasks": task.name, "version": record.version} | short

    seed = ["fewshot_seed"] * any("num_fewshot" in task.prompting for task in run.tasks.values())
    incidental = spelled({key: run.config.get(key) for key in (*INCIDENTAL, *seed)})
    return _joined(map(of_task, run.tasks.values())) | incidental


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
    digest = sha256(value.encode(errors="backslashreplace")).hexdigest()[:4]
    return f"[...]#{digest}" if value.startswith("[") else f"...{value[-20:]}#{digest}"
