"""The start-up that this package adds to Python, to lm_eval with `hf`, and with `edited-hf`."""

import subprocess
import sys
from statistics import median

from common import hardware, stopwatch

REPEATS = 5
WITHOUT_US = (
    "import sys; sys.meta_path[:] = "
    "[f for f in sys.meta_path if type(f).__name__ != 'PatchingFinder']\n"
)
# All that the command does up to a loaded model.
START = (
    "from lm_eval import simple_evaluate; from lm_eval.api.registry import get_model; "
    "from lm_eval.config.evaluate_config import EvaluatorConfig; "
    "EvaluatorConfig(model={0!r}, tasks=['arc_easy']).process_tasks(); "
    "get_model({0!r})(pretrained='openai-community/gpt2', device='cpu')\n"
)
BINDING = "import lm_eval_kecal.harness.binding"


def seconds(code):
    with stopwatch() as watch:
        subprocess.run([sys.executable, "-c", code], check=True)
    return watch.seconds


def main():
    programs = {
        "stock, hf": WITHOUT_US + START.format("hf"),
        "installed, hf": START.format("hf") + BINDING,
        "installed, edited-hf": START.format("edited-hf") + BINDING,
    }
    # The first run of edited-hf fills the cache of task files.
    seconds(programs["installed, edited-hf"])
    rounds = [[seconds(code) for code in programs.values()] for _ in range(REPEATS)]
    medians = [median(times) for times in zip(*rounds, strict=True)]
    print(hardware())
    for name, time in zip(programs, medians, strict=True):
        print(f"{name}: {time:.2f} s ({time - medians[0]:+.2f} s)")


if __name__ == "__main__":
    main()
