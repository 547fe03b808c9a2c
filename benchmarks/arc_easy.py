"""Live, pooled and after-the-fact calibration on ARC-Easy, against an independent computation.

The model answers each question once; the later runs get its answers from lm-eval's cache.
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import lm_eval
import numpy as np
import torch
from common import hardware, stopwatch
from completions_server import serving
from lm_eval.api.model import CacheHook, CachingLM
from lm_eval.loggers import EvaluationTracker
from lm_eval.models.dummy import DummyLM
from lm_eval.tasks import TaskManager
from scipy.special import softmax
from torchmetrics.functional.classification import binary_calibration_error

TOLERANCE, BINS, REPEATS = 1e-6, 10, 5
FLAG = {"calibration": True}
PROGRAMS = Path(sys.executable).parent
STOCK = Path(lm_eval.__file__).parent / "tasks/arc/arc_easy.yaml"
TEST_FILE = "ARC-Easy-test.jsonl"


def read_lines(path):
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def independent(rows, loglikelihoods):
    """Uses none of the package's code."""
    figures = {}
    for suffix in ("", "_norm"):
        confidence, correct = np.zeros((2, len(rows)))
        for index, row in enumerate(rows):
            lengths = [len(text) if suffix else 1 for text in row["choices"]["text"]]
            shares = softmax(np.divide(loglikelihoods[row["id"]], lengths))
            confidence[index] = shares.max()
            correct[index] = row["choices"]["label"][shares.argmax()] == row["answerKey"]
        gaps = confidence - [correct[confidence == level].mean() for level in confidence]
        ranges = np.array_split(gaps[confidence.argsort()], min(BINS, len(rows)))
        # torchmetrics' bins are [low, high); one float lower, they are (low, high].
        lowered = torch.tensor(np.nextafter(confidence, 0))
        figures |= {
            f"acc{suffix}": correct.mean(),
            f"conf{suffix}": confidence.mean(),
            f"ece{suffix}": binary_calibration_error(
                lowered, torch.tensor(correct).long(), BINS
            ).item(),
            f"ace{suffix}": np.mean([abs(one.mean()) for one in ranges]),
            f"mcs{suffix}": confidence.mean() - correct.mean(),
        }
    return figures


def define_tasks(folder, data, rows):
    """Gives the rows of each task and group in the nested group `whole`."""
    first, second = len(rows) // 10 + 1, len(rows) // 3 + 1
    parts = {"small": rows[:first], "medium": rows[first:second], "large": rows[second:]}
    files = {split: str(data / f"ARC-Easy-{split}.jsonl") for split in ("train", "validation")}
    folder.mkdir()
    for name, part in (parts | {"arc_easy": rows}).items():
        test = folder / f"{name}.jsonl"
        test.write_text("".join(json.dumps(row) + "\n" for row in part))
        source = {"dataset_path": "json", "dataset_name": None}
        source["dataset_kwargs"] = {"data_files": files | {"test": str(test)}}
        task = {"include": str(STOCK), "task": name} | source
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    for name, members in {"inner": ["small", "medium"], "whole": ["inner", "large"]}.items():
        accuracies = [{"metric": one, "weight_by_size": True} for one in ("acc", "acc_norm")]
        group = {"group": name, "task": members, "aggregate_metric_list": accuracies}
        (folder / f"{name}.yaml").write_text(json.dumps(group))
    return parts | {"inner": rows[:second], "whole": rows}


def harness(folder, name, task, *arguments):
    """Runs the stock command, and gives its figures by task."""
    where = ["--include_path", folder / "tasks", "--output_path", folder / name, "--log_samples"]
    subprocess.run([PROGRAMS / "lm_eval", "--tasks", task, *where, *arguments], check=True)
    (path,) = (folder / name).rglob("results_*.json")
    results = json.loads(path.read_text())["results"]
    return {
        task: {key.removesuffix(",none"): value for key, value in row.items()}
        for task, row in results.items()
    }


def fill_cache(database, samples):
    """Not by --use_cache in the first run, which would slow it and so flatter the flag's share."""
    lm = CachingLM(DummyLM(), database)
    for sample in samples:
        requests, responses = sample["arguments"].values(), sample["filtered_resps"]
        for request, (loglikelihood, greedy) in zip(requests, responses, strict=True):
            response = float(loglikelihood), greedy == "True"
            CacheHook(lm).add_partial("loglikelihood", tuple(request.values()), response)
    lm.dbdict.commit()
    lm.dbdict.close()


def agrees(label, found, expected):
    differences = {name: abs(found.get(name, np.inf) - value) for name, value in expected.items()}
    worst = max(differences, key=lambda name: np.nan_to_num(differences[name], nan=np.inf))
    print(f"{label}: largest difference {differences[worst]:.1e} ({worst})", flush=True)
    return differences[worst] <= TOLERANCE


def added_seconds(folder):
    """In this process, since start-up varies by more than the flag costs."""
    manager = TaskManager(include_path=folder / "tasks", include_defaults=False)

    def seconds(metadata):
        with TemporaryDirectory() as output, stopwatch() as watch:
            tracker = EvaluationTracker(output_path=output)
            options = {"task_manager": manager, "evaluation_tracker": tracker, "metadata": metadata}
            results = lm_eval.simple_evaluate(
                DummyLM(), tasks=["arc_easy"], use_cache=str(folder / "cache"), **options
            )
            samples = results.pop("samples")
            tracker.save_results_aggregated(results, samples)
            tracker.save_results_samples("arc_easy", samples["arc_easy"])
        return watch.seconds

    seconds(FLAG)
    return [seconds(FLAG) - seconds(None) for _ in range(REPEATS)]


def check(folder, data, rows, model):
    parts = define_tasks(folder / "tasks", data, rows)
    flag = ["--metadata", json.dumps(FLAG)]
    with stopwatch() as whole_run:
        live = harness(folder, "live", "arc_easy", *model, *flag)["arc_easy"]
    (samples,) = map(read_lines, (folder / "live").rglob("samples_*.jsonl"))
    logged = {one["doc"]["id"]: [float(r[0]) for r in one["filtered_resps"]] for one in samples}
    expected = independent(rows, logged)
    fill_cache(str(folder / "cache_rank0.db"), samples)
    # The dummy back end's own answers are random, so any miss of the cache would show.
    cached = ["--model", "dummy", "--use_cache", folder / "cache"]
    pooled = harness(folder, "pooled", "whole", *cached, *flag)
    harness(folder, "without_flag", "arc_easy", *cached)
    report = folder / "report.json"
    failed = subprocess.run([PROGRAMS / "kecal", "report", folder / "without_flag", "-o", report])
    later = {} if failed.returncode else json.loads(report.read_text())["runs"][0]["tasks"]

    print(f"\n{len(rows)} questions; {hardware()}")
    for name in expected:
        print(f"{name:10} {live[name]:8.4f} ± {live[f'{name}_stderr']:.4f}")
    verdicts = [agrees("live", live, expected)]
    for name, part in parts.items():
        verdicts.append(agrees(f"{name} ({len(part)})", pooled[name], independent(part, logged)))
    verdicts.append(agrees("after the fact", later.get("arc_easy", {}), expected))
    added = added_seconds(folder)
    print(
        f"The flag adds {median(added):.2f} s (from {min(added):.2f} to {max(added):.2f}), "
        f"{median(added) / whole_run.seconds:.2%} of the uncached run's {whole_run.seconds:.0f} s."
    )
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"the folder of {TEST_FILE} and its other splits")
    parser.add_argument("model")
    parser.add_argument("--backend", choices=["hf", "local-completions"], default="hf")
    parser.add_argument("--limit", type=int, help="the first so many questions, at least 6")
    parser.add_argument("-o", "--output", type=Path, help="a new folder to keep the runs in")
    given = parser.parse_args()
    rows = read_lines(given.data / TEST_FILE)[: given.limit]
    with ExitStack() as stack:
        folder = (given.output or Path(stack.enter_context(TemporaryDirectory()))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        if given.backend == "hf":
            arguments = f"pretrained={given.model},dtype=float32"
            options = ["--batch_size", "16", "--device", "cpu"]
        else:
            url = stack.enter_context(serving(given.model))
            arguments = f"model={given.model},base_url={url},tokenizer_backend=huggingface"
            # One request, so that the server computes each question once for all its choices.
            arguments, options = f"{arguments},timeout=36000", ["--batch_size", "100000"]
        model = ["--model", given.backend, "--model_args", arguments, *options]
        return 0 if check(folder, given.data.resolve(), rows, model) else 1


if __name__ == "__main__":
    sys.exit(main())
