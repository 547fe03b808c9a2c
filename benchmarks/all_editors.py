"""The table of all editors: a study's figures, and each editor's time.

    kecal study harness_configs/study_editors.yaml -o results/editors
    python benchmarks/all_editors.py results/editors

The time is that of editing, and of scoring prompt and paraphrase before and after. What is made
once for a model, such as a trained editor, must be in the cache, where the study leaves it.
"""

import argparse
from pathlib import Path

from common import both_tasks, hardware, load_decoder, stopwatch

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.results import read_results

COLUMNS = {
    "accuracy": ("original", "acc"),
    "`token_acc`": ("original", "token_acc"),
    "free generation": ("original_gen", "acc"),
    "paraphrase": ("paraphrase", "acc"),
    "portability": ("portability", "token_acc"),
    "locality": ("locality", "token_unchanged"),
    "ECE": ("paraphrase", "ece"),
    "`mcs_shift`": ("paraphrase", "mcs_shift"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--facts", type=int, default=48, help="how many facts are timed")
    args = parser.parse_args()
    fact_set = load_facts("counterfact")
    questions = both_tasks(fact_set, fact_set.facts[: args.facts])
    print(f"{hardware()}\n| editor | {' | '.join(COLUMNS)} | s a fact |")
    for run in read_results([args.study]).runs:
        name = run.tasks["counterfact_original"].record.editor
        decoder = load_decoder(run.model)
        with stopwatch() as watch, decoder:
            Experiment(make_editor(name, decoder.architecture)).answer(decoder, questions)
        figures = (run.tasks[f"counterfact_{t}"].metrics.get(m) for t, m in COLUMNS.values())
        cells = " | ".join("" if figure is None else f"{figure:.2f}" for figure in figures)
        print(f"| `{name}` | {cells} | {watch.seconds / args.facts:.2f} |", flush=True)


if __name__ == "__main__":
    main()
