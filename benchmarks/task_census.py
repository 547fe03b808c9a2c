"""Which of lm-eval's own tasks and groups get calibration, and why the rest do not.

It reads the definitions alone: it downloads nothing and runs none of their code.
"""

from collections import Counter, defaultdict
from importlib.metadata import version
from pathlib import Path

import lm_eval
from lm_eval.api.registry import DEFAULT_METRIC_REGISTRY
from lm_eval.api.task import ConfigurableTask
from lm_eval.config.task import TaskConfig
from lm_eval.tasks._index import Kind, TaskIndex

from lm_eval_kecal import choices
from lm_eval_kecal.harness.choice_tasks import reason_left_out

ROOT = Path(lm_eval.__file__).parent / "tasks"
UNKNOWN = """Not known without the data: a target that a function, template or column gives may be a
list (webqs' is), which leaves its task out; so does a score that is not finite."""


def without_data(definition):
    """A task with just what our rules read."""
    task = ConfigurableTask.__new__(ConfigurableTask)
    task.OUTPUT_TYPE = definition.get("output_type", TaskConfig.output_type)
    scoring = (lambda *_: {}) if definition.get("process_results") else None
    task._config = TaskConfig(output_type="multiple_choice", process_results=scoring)
    names = [entry["metric"] for entry in definition.get("metric_list") or ()]
    task._metric_fn_list = dict.fromkeys(names or DEFAULT_METRIC_REGISTRY.get(task.OUTPUT_TYPE, ()))
    task.multiple_target = isinstance(definition.get("doc_to_target"), list)
    return task


def leaves(index, member):
    """The definitions of all tasks under a name, or under an entry in a group's list."""
    own = member if isinstance(member, dict) else {"task": member}
    entry = index.get(own.get("group") or own.get("task"))
    definition = own if entry is None else entry.cfg
    if entry and entry.kind is Kind.TAG:
        members = entry.tags
    elif "group" in own or (entry and entry.kind is Kind.GROUP):
        members = definition["task"] if isinstance(definition.get("task"), list) else ()
    else:
        return [definition | own]
    return [leaf for one in members for leaf in leaves(index, one)]


def by_family(entries):
    counts = Counter(entry.yaml_path.relative_to(ROOT).parts[0] for entry in entries)
    return ", ".join(f"{family} {count}" for family, count in counts.most_common())


def main():
    index = TaskIndex.build([ROOT])
    kinds, reasons = defaultdict(list), defaultdict(list)
    for entry in index.values():
        kinds[entry.kind].append(entry)
    for entry in kinds[Kind.TASK]:
        reasons[reason_left_out(without_data(entry.cfg))].append(entry)
    classes, covered = kinds[Kind.PY_TASK], reasons.pop(None)
    choosing = len(kinds[Kind.TASK]) - len(reasons.pop(choices.NOT_CHOICES))
    normalised = sum("acc_norm" in without_data(entry.cfg)._metric_fn_list for entry in covered)

    print(f"lm-eval {version('lm_eval')}: {len(kinds[Kind.TASK]) + len(classes):,} tasks")
    print(f"{choosing:,} are multiple-choice")
    print(f"{len(covered):,} covered ({len(covered) / choosing:.1%}), {normalised:,} with _norm")
    for reason, entries in reasons.items():
        print(f"{len(entries):,} left out, as {reason}:\n  {by_family(entries)}")
    print(f"{len(classes)} Python classes, not counted above:\n  {by_family(classes)}")

    groups = defaultdict(list)
    for entry in kinds[Kind.GROUP]:
        found = {reason_left_out(without_data(leaf)) for leaf in leaves(index, entry.name)}
        groups["all" if found == {None} else "some" if None in found else "none"].append(entry)
    print(f"{len(kinds[Kind.GROUP])} groups: {len(groups['all'])} pooled")
    print(f"{len(groups['none'])} have no covered task")
    print(f"{len(groups['some'])} mix covered tasks with others:\n  {by_family(groups['some'])}")
    print(UNKNOWN)


if __name__ == "__main__":
    main()
