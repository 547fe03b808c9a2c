"""What `simple_evaluate` does before the model loads, so that bad input is refused at once."""

from collections.abc import Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import Kind
from lm_eval.utils import simple_parse_args_string

from lm_eval_kecal.harness.launch import launched_processes
from lm_eval_kecal.harness.task import FactTask
from lm_eval_kecal.harness.task_index import quick_indexing


def read_facts_early(arguments: MutableMapping[str, Any]) -> None:
    """`arguments` are `simple_evaluate`'s. Raises what reading the tasks' own data would."""
    model_args = _model_args(arguments)
    if arguments.get("task_manager") is None:
        metadata = model_args | (arguments.get("metadata") or {})
        with quick_indexing():
            arguments["task_manager"] = TaskManager(metadata=metadata)
    manager = arguments["task_manager"]
    index, tasks = manager.task_index, arguments.get("tasks") or []
    specs = [*tasks] if isinstance(tasks, list) else [tasks]
    for spec in specs:
        entry = index.get(spec) if isinstance(spec, str) else None
        if entry and entry.kind is Kind.TAG:
            specs += sorted(entry.tags - {spec})
        config = entry.cfg if entry else spec
        # Building any other task may download its data.
        if isinstance(config, dict) and FactTask.__name__ in str(config.get("class")):
            for task in manager.load([spec])["tasks"].values():
                task.read_early({key.strip(): value for key, value in model_args.items()})


def _model_args(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = arguments.get("model_args") or {}
    return simple_parse_args_string(given) if isinstance(given, str) else given


def with_other_ranks(arguments: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Around `simple_evaluate`, so that they hear of bad facts, or a model that fails to load."""
    pretrained = _model_args(arguments).get("pretrained", "")
    if launched_processes() == 1 or not isinstance(pretrained, str | Path):
        return nullcontext()
    from lm_eval_kecal.harness.ranks import joined_ranks

    ranks = joined_ranks()
    return ranks.running() if ranks else nullcontext()
