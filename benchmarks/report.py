"""Times `kecal report` from a cold process, for each kind of output: report.py FOLDER."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from common import hardware, stopwatch

REPEATS = 3
SUFFIXES = (None, "md", "csv", "png", "svg", "pdf", "html", "json")
KECAL = Path(sys.executable).with_name("kecal")


def seconds(arguments):
    """On the clock, and of CPU."""
    before = os.times()
    with stopwatch() as watch:
        subprocess.run([KECAL, "report", *arguments], check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    user = after.children_user - before.children_user
    return watch.seconds, user + after.children_system - before.children_system


def main(study):
    print(hardware())
    with TemporaryDirectory() as folder:
        for suffix in SUFFIXES:
            arguments = [study, *(["-o", f"{folder}/report.{suffix}"] if suffix else [])]
            clock, cpu = map(
                median, zip(*(seconds(arguments) for _ in range(REPEATS)), strict=True)
            )
            print(f"{suffix or 'terminal'}: {clock:.2f} s ({cpu:.2f} s of CPU)")
        runs = json.loads(Path(folder, "report.json").read_text())["runs"]
    samples = sum(t["n"] for run in runs for t in run["details"].values() if not t["pools"])
    print(f"{len(runs)} runs, {samples:,} samples")


if __name__ == "__main__":
    main(*sys.argv[1:])
