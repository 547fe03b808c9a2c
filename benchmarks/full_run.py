"""Wall time and peak memory of the stock command on all facts, beside a tenth of them."""

import argparse
import os
import subprocess
import sys

from common import hardware, stopwatch


def run(model_args, *options):
    command = [sys.executable, "-m", "lm_eval", "--model", "edited-hf", "--tasks", "counterfact"]
    with stopwatch() as watch:
        process = subprocess.Popen([*command, "--model_args", model_args, *options])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    return watch.seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_args", help="such as editor=ike")
    args, options = parser.parse_known_args()
    tenth, whole = run(args.model_args, "--limit", "84"), run(args.model_args, *options)
    print(hardware())
    for name, (seconds, mebibytes) in (("84 facts", tenth), ("all facts", whole)):
        print(f"{name}: {seconds:.0f} s, peak {mebibytes:.0f} MiB")
    print(f"peak memory ratio: {whole[1] / tenth[1]:.2f}")


if __name__ == "__main__":
    main()
