"""Wall time and peak memory of the stock command on a spreadsheet, and on one ten times as long.

Each run starts with an empty cache, and stores its edits there.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from common import hardware, stopwatch
from many_facts import write_facts

from lm_eval_kecal.facts import load_facts


def run(model_args, count, folder):
    facts = write_facts(folder / "facts.xlsx", load_facts("counterfact"), count)
    command = [sys.executable, "-m", "lm_eval", "--model", "edited-hf", "--tasks", "counterfact"]
    command += ["--model_args", f"{model_args},facts={facts}", "--log_samples"]
    environment = os.environ | {"KECAL_CACHE": str(folder / "cache"), "KECAL_EDIT_CACHE_GB": "10"}
    with stopwatch() as watch:
        process = subprocess.Popen([*command, "--output_path", folder], env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return watch.seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_args", help="such as editor=ft")
    parser.add_argument("--facts", type=int, default=839, help="in the shorter file")
    args = parser.parse_args()
    costs = {}
    for count in (args.facts, 10 * args.facts):
        with TemporaryDirectory() as folder:
            costs[count] = run(args.model_args, count, Path(folder))
    print(hardware())
    for count, (seconds, mebibytes) in costs.items():
        print(f"{count:,} facts: {seconds:.0f} s, peak {mebibytes:.0f} MiB")
    time, memory = (many / few for few, many in zip(*costs.values(), strict=True))
    print(f"{time:.2f} times the time, and {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
