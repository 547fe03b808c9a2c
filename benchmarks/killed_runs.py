"""Runs that are killed at random moments and resumed, a warm rerun, and growth with the facts.

Each run is a fork of this process, so none pays for the imports. Times are CPU seconds.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import hardware, stopwatch
from lm_eval import simple_evaluate

import lm_eval_kecal.harness.binding
import lm_eval_kecal.harness.model  # noqa: F401
from lm_eval_kecal import resuming
from lm_eval_kecal.edit_cache import checkpoints
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.harness.runs import Tasks, parse_model_args
from lm_eval_kecal.testing import tiny

FORK = multiprocessing.get_context("fork")
TASKS = Tasks(["counterfact_original", "counterfact_paraphrase"])


def write_facts(path, count):
    """The demo's facts, over and over with numbered subjects."""
    records = []
    for index in range(count):
        fact = tiny.DEMO.facts[index % len(tiny.DEMO.facts)]
        subject = f"{fact.subject} {index}"
        prompt, rephrase = (
            text.replace(fact.subject, subject) for text in (fact.prompt, fact.paraphrases[0])
        )
        answers = {"target_new": fact.target_new, "ground_truth": fact.ground_truth}
        records.append({"subject": subject, "prompt": prompt, "rephrase": rephrase} | answers)
    path.write_text(json.dumps(records))
    return str(path)


def evaluate(model_args, limit, cache):
    os.environ.update(KECAL_CACHE=str(cache), KECAL_EDIT_CACHE_GB="10")
    os.dup2(os.open(cache.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    seconds, stock = [], Experiment.fitted

    def timed(*arguments):
        cache.with_suffix(".fitting").touch()
        start = time.process_time()
        result = stock(*arguments)
        seconds.append(time.process_time() - start)
        return result

    Experiment.fitted = timed
    run = simple_evaluate(
        "edited-hf",
        model_args,
        TASKS.specs,
        limit=limit,
        bootstrap_iters=0,
        task_manager=TASKS.manager,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    records = [config["metadata"]["kecal"] for config in run["configs"].values()]
    result = json.dumps([run["results"], run["samples"], records], default=str)
    cache.with_suffix(".out").write_text(json.dumps([result, sum(seconds), peak]))


def started(*arguments):
    process = FORK.Process(target=evaluate, args=arguments)
    process.start()
    return process


def finished(model_args, limit, cache):
    """Every metric, sample and record; the time spent on fitting; and the peak memory."""
    process = started(model_args, limit, cache)
    process.join()
    if process.exitcode:
        sys.exit(cache.with_suffix(".log").read_text())
    return json.loads(cache.with_suffix(".out").read_text())


def kept(cache):
    return {path.relative_to(cache) for path in cache.glob("edits/*/*.safetensors")}


def kill_and_resume(model_args, limit, kills, folder, while_fitting):
    with stopwatch() as watch:
        expected, cold, _ = finished(model_args, limit, folder / "whole")
    again, warm, _ = finished(model_args, limit, folder / "whole")
    print(f"fitting: {cold:.2f} s cold, {warm:.3f} s warm ({warm / cold:.1%})")
    print(f"the warm result is {'the same' if again == expected else 'DIFFERENT'}")
    chance, same, shares = random.Random(0), 0, []
    while len(shares) < kills:
        with TemporaryDirectory(dir=folder) as own:
            process = started(model_args, limit, Path(own, "cache"))
            while while_fitting and process.is_alive() and not Path(own, "cache.fitting").exists():
                time.sleep(0.01)
            process.join(chance.uniform(0, cold if while_fitting else watch.seconds))
            process.kill()
            process.join()
            # One that ended before its moment does not count.
            if process.exitcode:
                result, seconds, _ = finished(model_args, limit, Path(own, "cache"))
                # Checkpoints must be gone too.
                same += result == expected and kept(Path(own, "cache")) == kept(folder / "whole")
                shares.append(f"{seconds / cold:.0%}")
    if kills:
        print(f"{same} of {kills} killed runs resumed to the same result, bit for bit")
        print(f"the fitting that was left to them: {' '.join(shares)}")
    return again == expected and same == kills


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_args", nargs="*", help="By default, ROME on a tiny random model.")
    parser.add_argument("--facts", type=int, default=144)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--while-fitting", action="store_true", help="Kill at no other time.")
    parser.add_argument("--part", type=int, default=resuming.CPU_PART, help="Of a batch's facts.")
    parser.add_argument("--growth", action="store_true", help="Compare 839 facts with 8,390.")
    args = parser.parse_args()
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    # These runs are over in seconds.
    checkpoints.SECONDS, resuming.CPU_PART = 0.2, args.part
    tiny.model().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")

    def model_args(count):
        facts = write_facts(folder / "facts.json", count)
        defaults = {"pretrained": str(folder / "model"), "facts": facts, "device": "cpu"}
        return defaults | parse_model_args(args.model_args)

    print(hardware())
    if args.growth:
        costs = []
        for count in (839, 8390):
            with stopwatch() as watch:
                peak = finished(model_args(count), count, folder / str(count))[2]
            costs.append((watch.seconds, peak))
        for name, few, many in zip(("wall time", "peak memory"), *costs, strict=True):
            print(f"{name} at 8,390 facts: {many / few:.2f} times that at 839 ({few:.0f})")
    elif not kill_and_resume(
        model_args(args.facts), args.facts, args.kills, folder, args.while_fitting
    ):
        sys.exit(1)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
