"""Writes made-up runs in the harness's format, so that report tests need no model."""

import json
from pathlib import Path

import numpy as np

from lm_eval_kecal import ace, ece

RELEASED = Path(__file__).parent / "data" / "run_of_0.1.0"
TASKS = {"counterfact_original": "prompt", "counterfact_paraphrase": "paraphrase"}
TASK = "counterfact_paraphrase"
TIME = "2026-03-04T05-06-07.000008"


def drawn(count, seed, power=1.0):
    """{index: (confidence, correct)}; a power above 1 is overconfident."""
    random = np.random.default_rng(seed)
    confidence = random.random(count)
    correct = random.random(count) < confidence**power
    return dict(enumerate(zip(confidence.tolist(), correct.astype(float).tolist(), strict=True)))


BEFORE, AFTER = drawn(40, 0, 2), drawn(40, 1, 0.5)


def store(
    folder,
    after=AFTER,
    before=BEFORE,
    *,
    model="base",
    time=TIME,
    tasks=TASKS,
    text="",
    model_args=(),
    **record,
):
    """`record` changes the `kecal` record. Returns the results file."""
    record = {
        "format_version": 1,
        "version": "0.1.0",
        "editor": "rome",
        "settings": {"layer": 3, "steps": 20},
        "mode": "single",
        "confidence": "answer",
        "bins": 10,
        "facts": {"name": "demo", "sha256": "a" * 64, "count": 1000},
        "train_facts": None,
    } | record
    if record["editor"] == "none":
        after = before
    lines = [_line(index, after[index], before.get(index), text) for index in after]
    row = {
        f"{name},none": float(np.mean([line[name] for line in lines if name in line]))
        for name in {name for line in lines for name in line if name != "doc"}
    }
    for prefix, outcomes in (("", after), ("pre_", {i: before[i] for i in after if i in before})):
        for metric in (ece, ace) if outcomes else ():
            columns = zip(*outcomes.values(), strict=True)
            row[f"{prefix}{metric.__name__},none"] = metric(*columns, record["bins"])
    folder.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        (folder / f"samples_{task}_{time}.jsonl").write_text(
            "".join(
                json.dumps({"doc_id": number} | line, ensure_ascii=False) + "\n"
                for number, line in enumerate(lines)
            ),
            encoding="utf-8",
        )
    results = {
        "results": dict.fromkeys(tasks, row),
        "configs": {
            task: {"doc_to_text": query, "metadata": {"kecal": record}}
            for task, query in tasks.items()
        },
        "n-samples": {task: {"effective": len(lines)} for task in tasks},
        "config": {"pretrained": model, "model_args": model_args or {}},
    }
    path = folder / f"results_{time}.json"
    path.write_text(json.dumps(results))
    return path


def _line(index, after, before, text):
    doc = {
        "index": index,
        "prompt": f"{text}Prompt {index}",
        "paraphrase": f"{text}Paraphrase {index}",
        "target": f"right {index}",
        "said": f" right {index}" if after[1] else f" {text}wrong {index}",
    }
    line = {"doc": doc, "token_acc": (1 + after[1]) / 2}
    for prefix, outcome in (("", after), ("pre_", before)):
        if outcome:
            confidence, correct = outcome
            doc[f"{prefix}outcomes"] = {
                "answer": [confidence, bool(correct)],
                "token_mean": [confidence**0.5, bool(correct)],
            }
            figures = {"conf": confidence, "acc": correct, "mcs": confidence - correct}
            line |= {prefix + name: value for name, value in figures.items()}
    if before:
        line["mcs_shift"] = line["mcs"] - line["pre_mcs"]
    return line
