"""How often the gate's defaults raise a false alarm, and how often they catch a regression.

    python benchmarks/gate_rates.py ARC_EASY_FOLDER

Every run is a real evaluation, of GPT-2 unless told otherwise. Baselines are in float32.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from common import GPT2
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_kecal import gate
from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.editors import EDITORS
from lm_eval_kecal.facts.sources import DEMO_FOLDER
from lm_eval_kecal.testing.evaluating import Evaluator


def arc_easy(data):
    return {
        "task": "arc_easy_validation",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data / "ARC-Easy-validation.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_target": "{{choices.label.index(answerKey)}}",
        "doc_to_choice": "{{choices.text}}",
    }


def demo_facts(folder, seed=None):
    records = json.loads((DEMO_FOLDER / "test.json").read_bytes())[:16]
    if seed is not None:
        random.Random(seed).shuffle(records)
    (path := folder / f"facts{seed}.json").write_text(json.dumps(records))
    return str(path)


def with_logits_scaled(factor):
    model = AutoModelForCausalLM.from_pretrained(GPT2)
    for parameter in model.transformer.ln_f.parameters():
        parameter.data *= factor
    return {"pretrained": model, "tokenizer": AutoTokenizer.from_pretrained(GPT2)}


def losing(editor, places):
    fit = EDITORS[editor].fit

    def fit_and_lose(*arguments):
        return [NO_EDIT if place in places else e for place, e in enumerate(fit(*arguments))]

    return patch.object(EDITORS[editor], "fit", fit_and_lose)


def main(data, folder, half_model):
    suites = {
        "rome": {"editor": "rome", "facts": demo_facts(folder)},
        "ike": {"editor": "ike", "facts": demo_facts(folder), "train_facts": "demo"},
        "arc": {"model": "hf", "tasks": arc_easy(data), "limit": 50},
        "200": {"editor": "ike", "tasks": "counterfact_original", "limit": 200},
    }
    runs, alarms, most_threads = Counter(), Counter(), torch.get_num_threads()

    def trial(kind, suite, label="", threads=most_threads, **changes):
        torch.set_num_threads(threads)
        # A new evaluator, which has no result to reuse.
        evaluator = Evaluator(folder / str(runs.total()))
        run = evaluator.evaluate(
            **{"pretrained": half_model or GPT2, "dtype": "float32"} | suites[suite] | changes
        )
        verdict = gate.check(run, folder / f"{suite}.json", gate.Rules(), kind == "baseline", "")
        runs[kind] += 1
        alarms[kind] += not verdict.passed
        failed = sorted({finding.metric for finding in verdict.having("failed")})
        print(
            f"{kind}: {suite} {label}: {', '.join(failed + verdict.missing) or 'passed'}",
            flush=True,
        )
        return run

    if half_model:
        for suite in ("rome", "ike", "arc"):
            trial("baseline", suite)
            for batch in (2, 16):
                trial("bfloat16", suite, f"batch {batch}", dtype="bfloat16", batch_size=batch)
        print(f"bfloat16: the gate failed {alarms['bfloat16']} of {runs['bfloat16']}")
        return

    baselines = {suite: trial("baseline", suite) for suite in suites}
    for suite, count in (("rome", 10), ("ike", 6), ("arc", 4)):
        for seed in range(count):
            batch, threads = (1, 2, 3, 5, 8)[seed % 5], (1, most_threads)[seed % 2]
            order = {} if suite == "arc" else {"facts": demo_facts(folder, seed)}
            label = f"batch {batch}, {threads} threads"
            trial("harmless", suite, label, threads, batch_size=batch, **order)

    for place in (0, 7):
        with losing("rome", {place}):
            trial("regression", "rome", f"edit {place} lost")
    for steps in (2, 5):
        trial("regression", "rome", f"{steps} steps", settings={"steps": steps})
    for suite, factor in (("rome", 1.5), ("rome", 0.67), ("ike", 1.5), ("ike", 0.67), ("arc", 1.5)):
        trial("regression", suite, f"logits x {factor}", **with_logits_scaled(factor))
    right = baselines["200"].tasks["counterfact_original"].after.correct.nonzero()[0].tolist()
    with losing("ike", set(random.Random(0).sample(right, 10))):
        trial("regression", "200", "ten edits lost")
    for kind in ("harmless", "regression"):
        print(f"{kind}: the gate failed {alarms[kind]} of {runs[kind]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of ARC-Easy-validation.jsonl")
    parser.add_argument("--bfloat16", metavar="MODEL", help="instead, rerun this model in bfloat16")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        main(given.data, Path(temporary), given.bfloat16)
