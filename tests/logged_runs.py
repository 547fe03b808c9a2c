"""Real output of the harness on small multiple-choice tasks, for report tests."""

import json
from unittest.mock import patch

import numpy as np
from lm_eval import simple_evaluate
from lm_eval.loggers import EvaluationTracker
from lm_eval.tasks import TaskManager
from test_choices import Seeded

from lm_eval_kecal.harness.runs import Run
from lm_eval_kecal.report import build_report
from lm_eval_kecal.report.exports import as_json


class Chatty(Seeded):
    """Like the harness's API back ends, it logs an empty chat template."""

    tokenizer_name = "none"

    def apply_chat_template(self, messages, add_generation_prompt=True):
        return "".join(f"<{message['role']}>{message['content']}" for message in messages)


class Other(Seeded):
    def score(self, context, continuation):
        return float(np.float32(super().score(continuation, context)))


def logged(folder, tasks, lm=None, model_args="model=seeded", **options):
    """Writes a run as `--log_samples` does, and returns its rows of results."""
    tracker = EvaluationTracker()
    with patch("lm_eval.evaluator.add_env_info"):
        results = simple_evaluate(
            lm or Chatty(),
            model_args,
            tasks=tasks,
            task_manager=TaskManager(include_defaults=False),
            evaluation_tracker=tracker,
            bootstrap_iters=0,
            **options,
        )
    Run(results, results.pop("samples"), tracker).save(folder)
    return results["results"]


def reported(*folders, **options):
    return json.loads(as_json(build_report(folders, **options)))


def recorded(row, filter="none"):
    pairs = ((key.partition(","), value) for key, value in row.items() if "_stderr" not in key)
    return {name: value for (name, _, own), value in pairs if own == filter}


def rewrite(folder, task, change):
    """`change` takes the task's samples and gives those to store."""
    (path,) = folder.glob(f"samples_{task}_*")
    lines = change([json.loads(line) for line in path.read_text().splitlines()])
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
