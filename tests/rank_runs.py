"""Evaluations that test_ranks.py makes in one process and, by running this file, in two."""

import json
import os
import signal
import sys
from contextlib import nullcontext
from dataclasses import is_dataclass
from pathlib import Path
from unittest.mock import patch

import stock_tasks
import tiny
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors import EDITORS
from lm_eval_kecal.editors.mend import Mend
from lm_eval_kecal.harness import messages
from lm_eval_kecal.harness.patches import TASK_FOLDER

ROME = {"editor": "rome", "editor.steps": 3}
FACT_TASKS = ["counterfact", "counterfact_original_gen"]
PROBE_TASKS = ["counterfact_portability", "counterfact_locality", "counterfact_original"]


def editor(name, settings):
    return {"editor": name} | {f"editor.{key}": value for key, value in settings.items()}


def standard_tasks():
    choices = stock_tasks.task(num_fewshot=2, fewshot_split="test")
    return [choices, stock_tasks.generation(), stock_tasks.perplexity("It is the sea. " * 9)]


def write_probed_facts(path):
    """Only the second and the fifth have probes."""
    records = [
        {"subject": f.subject, "prompt": f.prompt, "target_new": f.target_new, "ground_truth": "a"}
        for f in tiny.DEMO.facts[:5]
    ]
    for count, record in enumerate(records[1::3], 1):
        probes = [
            {"prompt": f"{record['prompt']} {n}", "ground_truth": "sea"} for n in range(count)
        ]
        record |= {"portability": {"Reasoning": probes}, "locality": {"Forgetfulness": probes}}
    path.write_text(json.dumps(records))


def runs(folder):
    """By name: the model's arguments, and `simple_evaluate`'s."""
    mend, calinet = editor("mend", tiny.MEND), editor("calinet", tiny.CALINET)
    memit = editor("memit", {"steps": 3})
    triples = {"tasks": ["trex_cka"]}
    mixed = {"tasks": ["counterfact", *standard_tasks()]}
    return {
        "uneven": (ROME, {"tasks": FACT_TASKS, "limit": 5, "num_fewshot": 2}),
        "one fact": (ROME, {"limit": 1}),
        "samples": (
            ROME,
            {
                "limit": None,
                "samples": {"counterfact_original": [7, 2, 4], "counterfact_paraphrase": [4, 9]},
            },
        ),
        "probes": (
            ROME | {"facts": str(folder / "probed.json")},
            {"tasks": PROBE_TASKS, "limit": None},
        ),
        "memit": (memit, {}),
        "mend": (mend, {}),
        "mend again": (mend, {"limit": 2}),
        "calinet": (calinet | {"editor.train_on": "wrong"}, triples),
        "ft": (editor("ft", tiny.FT), {}),
        "batch": (ROME | {"mode": "batch"}, mixed),
        "sequential": (mend | {"mode": "sequential"}, {}),
        "batch of slots": (calinet | {"mode": "batch"}, triples),
        "batch of weights": (
            editor("ft", tiny.FT | {"weights": "all"}) | {"mode": "batch", "dtype": "bfloat16"},
            {},
        ),
        "batch of text": (
            editor("ike", {"demonstrations": 0}) | {"mode": "batch", "edits": 3},
            {"tasks": standard_tasks()},
        ),
        "stored facts": ({"editor": "ike", "editor.demonstrations": 0, "mode": "sequential"}, {}),
        "unedited": ({"editor": "none"}, {"tasks": standard_tasks()}),
    }


def evaluated(model, model_args, options):
    """What is to be the same on any number of ranks, and the facts that this rank fitted."""
    fitted, kind = [], EDITORS[model_args["editor"]]
    method = "fit_together" if "mode" in model_args else "fit"
    stock = getattr(kind, method)

    def fit(self, decoder, facts, *rest):
        fitted.extend(fact.prompt for fact in facts)
        return stock(self, decoder, facts, *rest)

    defaults = {"tasks": ["counterfact"], "limit": 3, "bootstrap_iters": 20}
    with (
        patch.object(kind, method, fit),
        # They start processes of their own.
        patch("lm_eval.evaluator.add_env_info"),
        patch("lm_eval.evaluator.get_git_commit_hash"),
    ):
        results = simple_evaluate(
            "edited-hf",
            {"pretrained": model, "facts": "demo", "device": "cpu"} | model_args,
            task_manager=TaskManager(include_path=TASK_FOLDER, include_defaults=False),
            **defaults | options,
        )
    return {"results": results and comparable(results), "fitted": fitted}


def comparable(results):
    kept = {key: results[key] for key in ("results", "samples", "n-samples", "higher_is_better")}
    kept["records"] = {name: own["metadata"] for name, own in results["configs"].items()}
    return json.loads(json.dumps(kept, default=str))


def mishaps(rank, model, folder):
    """Runs that go wrong on one rank. The process lives on, as a program's would."""

    def on(which, model_args=(), fit=None):
        stock = EDITORS["rome"].fit

        def changed(*arguments):
            if rank == which and fit:
                fit()
            return stock(*arguments)

        try:
            with patch.object(EDITORS["rome"], "fit", changed):
                evaluated(model, ROME | dict(model_args if rank == which else ()), {})
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    yield "bad facts", on(1, {"facts": "nil"})
    yield "other weights", on(1, {"pretrained": str(folder / "other")})
    yield "other settings", on(1, {"editor.steps": 2, "confidence": "token_mean"})
    yield "rank 0 raises", on(0, fit=lambda: 1 / 0)
    yield "rank 1 raises", on(1, fit=lambda: 1 / 0)
    yield "killed", on(1, fit=lambda: os.kill(os.getpid(), signal.SIGKILL))


def unsendable_edits():
    """As an edit that holds a function is."""
    return patch.object(messages, "_is_ours", lambda kind: kind is not Edit and is_dataclass(kind))


def run_rank(rank, model, folder):
    cache = folder / f"cache{rank}"
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), KECAL_CACHE=str(cache))
    seen = {}

    def note(name, value):
        seen[name] = value
        (folder / f"rank{rank}.json").write_text(json.dumps(seen))

    if rank:
        Mend._train = lambda *_: sys.exit("Only rank 0 is to train.")
    for name, run in runs(folder).items():
        if name == "mend again" and rank:
            (own,) = (cache / "editors").glob("*.safetensors")
            own.write_text("trained here")
        with unsendable_edits() if name == "stored facts" else nullcontext():
            note(name, evaluated(model, *run))
    for name, outcome in mishaps(rank, model, folder):
        note(name, outcome)


if __name__ == "__main__":
    # Both ranks share these imports, which cost more than the runs.
    import lm_eval_kecal.harness.binding
    import lm_eval_kecal.harness.model  # noqa: F401

    tiny.model()
    run_rank(0 if os.fork() else 1, sys.argv[1], Path(sys.argv[2]))
