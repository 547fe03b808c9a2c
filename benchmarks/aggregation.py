"""Times a million samples through the harness's aggregation, and our ECE beside torchmetrics'."""

import sys
from collections import defaultdict
from timeit import repeat
from types import SimpleNamespace

import numpy as np
import torch
from common import hardware, stopwatch
from lm_eval.evaluator_utils import _compute_task_aggregations
from torchmetrics.functional.classification import binary_calibration_error

from lm_eval_kecal import ece
from lm_eval_kecal.harness import aggregation

SAMPLES, BINS, REPEATS = 1_000_000, 10, 7
MOST_SECONDS, LEAST_SPEED_UP = 10, 2
METRICS = ("conf", "ece", "ace", "mcs")


def aggregates_in_time(confidence, correct):
    values = defaultdict(list)
    for pair in zip(confidence.tolist(), correct.tolist(), strict=True):
        sample = aggregation.of_sample(*pair)
        for name in METRICS:
            values[name, "none"].append(sample[name])
    task = SimpleNamespace(aggregation=lambda: aggregation.aggregations(BINS, ""))
    with stopwatch() as watch:
        results, _ = _compute_task_aggregations(task, values)
    for name in METRICS:
        print(f"{name:5}{results[f'{name},none']:.5f} ± {results[f'{name}_stderr,none']:.5f}")
    print(f"{SAMPLES:,} samples: {watch.seconds:.2f} s (target: under {MOST_SECONDS})")
    return watch.seconds < MOST_SECONDS


def outruns_torchmetrics(confidence, correct):
    def theirs(dtype, validate):
        tensors = torch.tensor(confidence, dtype=dtype), torch.tensor(correct)
        return lambda: binary_calibration_error(*tensors, BINS, validate_args=validate).item()

    ways = {"ours": lambda: ece(confidence, correct, BINS)} | {
        f"torchmetrics, {dtype}, validate_args={validate}": theirs(dtype, validate)
        for dtype in (torch.float64, torch.float32)
        for validate in (True, False)
    }
    seconds = {name: min(repeat(way, number=1, repeat=REPEATS)) for name, way in ways.items()}
    for name, best in seconds.items():
        print(f"{name:50} ECE {ways[name]():.8f} {best * 1000:7.1f} ms")
    ours = seconds.pop("ours")
    speed_up = min(seconds.values()) / ours
    print(f"Ours is {speed_up:.2f} times as fast as their fastest (target: {LEAST_SPEED_UP})")
    return speed_up >= LEAST_SPEED_UP


def main():
    print(hardware())
    random = np.random.default_rng(0)
    confidence = random.beta(4, 2, SAMPLES)
    correct = (random.random(SAMPLES) < 0.15 + 0.7 * confidence).astype(np.int64)
    met = aggregates_in_time(confidence, correct), outruns_torchmetrics(confidence, correct)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
