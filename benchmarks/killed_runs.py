"""Runs that are killed at random moments and resumed, and a warm rerun.

Each run is a fork of this process, so none pays for the imports. Times are CPU seconds.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import hardware, stopwatch
from lm_eval import simple_evaluate
from many_facts import write_facts

import lm_eval_kecal.harness.binding
import lm_eval_kecal.harness.model  # noqa: F401
from lm_eval_kecal import resuming
from lm_eval_kecal.edit_cache import checkpoints
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.harness.runs import Tasks, parse_model_args
from lm_eval_kecal.testing import tiny

FORK = multiprocessing.get_context("fork")
TASKS = Tasks(["counterfact_original", "counterfact_paraphrase"])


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
    records = [config["metadata"]["kecal"] for config in run["configs"].values()]
    result = json.dumps([run["results"], run["samples"], records], default=str)
    cache.with_suffix(".out").write_text(json.dumps([result, sum(seconds)]))


def started(*arguments):
    process = FORK.Process(target=evaluate, args=arguments)
    process.start()
    return process


def finished(model_args, limit, cache):
    """Every metric, sample and record, and the time spent on fitting."""
    process = started(model_args, limit, cache)
    process.join()
    if process.exitcode:
        sys.exit(cache.with_suffix(".log").read_text())
    return json.loads(cache.with_suffix(".out").read_text())


def kept(cache):
    return {path.relative_to(cache) for path in cache.glob("edits/*/*.safetensors")}


def kill_and_resume(model_args, limit, kills, folder, while_fitting):
    with stopwatch() as watch:
        expected, cold = finished(model_args, limit, folder / "whole")
    again, warm = finished(model_args, limit, folder / "whole")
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
                result, seconds = finished(model_args, limit, Path(own, "cache"))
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
    args = parser.parse_args()
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    # These runs are over in seconds.
    checkpoints.SECONDS, resuming.CPU_PART = 0.2, args.part
    tiny.model().save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    facts = write_facts(folder / "facts.csv", tiny.DEMO, args.facts)
    defaults = {"pretrained": str(folder / "model"), "facts": facts, "device": "cpu"}
    model_args = defaults | parse_model_args(args.model_args)
    print(hardware())
    if not kill_and_resume(model_args, args.facts, args.kills, folder, args.while_fitting):
        sys.exit(1)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
