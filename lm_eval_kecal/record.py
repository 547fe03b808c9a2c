"""What a results file keeps of an experiment, in `configs.TASK.metadata.kecal`."""

from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.facts.contradictions import contradictions

if TYPE_CHECKING:
    from lm_eval_kecal.experiment import Experiment

FORMAT_VERSION = 1


def record_of(
    experiment: "Experiment", under_test: FactSet | None, training: FactSet | None
) -> dict[str, Any]:
    editor, joint = experiment.editor, experiment.joint
    text = editor.text if editor.gathers_statistics(experiment.mode) else None
    return {
        "format_version": FORMAT_VERSION,
        "version": version("lm-eval-kecal"),
        "editor": editor.name,
        **({"editor_from": asdict(editor.origin)} if editor.origin else {}),
        "settings": editor.settings.model_dump(mode="json"),
        **({"statistics": text.describe_spare()} if text else {}),
        "mode": experiment.mode,
        "edits": joint and (editor.facts_held or len(joint.facts)),
        **({"contradictions": len(contradictions(joint.facts))} if joint else {}),
        "collapsed": joint and joint.collapsed,
        "confidence": experiment.confidence,
        "bins": experiment.bins,
        "facts": under_test and under_test.describe(),
        "train_facts": training and training.describe(),
        "trained": under_test and experiment.trained(under_test),
    }
