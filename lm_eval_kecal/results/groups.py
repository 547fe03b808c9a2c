"""Groups get calibration from their tasks' samples, since ECE is no average of ECEs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from lm_eval_kecal.results.choice_tasks import filtered_name
from lm_eval_kecal.results.confirming import is_figure
from lm_eval_kecal.results.omissions import Omissions
from lm_eval_kecal.results.runs import Outcomes, Task
from lm_eval_kecal.results.stored import ResultsFile


def pooled_groups(
    file: ResultsFile, tasks: dict[str, list[Task]], omissions: Omissions
) -> Iterator[Task]:
    """`tasks` are the multiple-choice ones, by the harness's names."""
    tree = {group: members for group, members in file.content.group_subtasks.items() if members}
    for group in tree:
        leaves = _leaves(group, tree)
        kinds: dict[tuple[str, str], dict[str, Task]] = {}
        for leaf in leaves:
            for task in tasks.get(leaf, ()):
                kinds.setdefault((task.filter, task.suffix), {})[leaf] = task
        for (filter, suffix), members in kinds.items():
            name = filtered_name(group, filter, len({filter for filter, _ in kinds}))
            if missing := [leaf for leaf in leaves if leaf not in members]:
                omissions.add(f"the group {name}", f"its task {missing[0]} has none", suffix)
            elif len({task.bins for task in members.values()}) > 1:
                omissions.add(f"the group {name}", "its tasks' bins differ; give --bins", suffix)
            else:
                recorded = file.figures(group, filter, suffix)
                own = {k: recorded[k] for k in ("acc", "pre_acc") if is_figure(recorded.get(k))}
                yield replace(_pooled([*members.values()]), name=name, harness_accuracy=own)


def _leaves(group: str, tree: dict[str, list[str]]) -> list[str]:
    """Each once, even if two subgroups hold it."""
    names = [group]
    for name in names:
        names += [member for member in dict.fromkeys(tree.get(name, ())) if member not in names]
    return [name for name in names if name not in tree]


def _pooled(tasks: list[Task]) -> Task:
    def joined(parts: list[Outcomes]) -> Outcomes:
        return Outcomes.of(chain.from_iterable(part.rows() for part in parts))

    before = [task.before for task in tasks if task.before]
    prompting = {
        key: value if all(other.prompting.get(key) == value for other in tasks) else "varies"
        for task in tasks
        for key, value in task.prompting.items()
    }
    return replace(
        tasks[0],
        prompting=prompting,
        questions={index: one for task in tasks for index, one in task.questions.items()},
        after=joined([task.after for task in tasks]),
        before=joined(before) if len(before) == len(tasks) else None,
        members=tuple(task.name for task in tasks),
    ).computed()
