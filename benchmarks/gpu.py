"""Speed and peak memory on a GPU, with random weights in Llama-2-7B's shape. Needs no network.

Random weights learn no fact, so ROME takes all of its steps on each: the slowest case.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from common import both_tasks, hardware, stopwatch
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.rome.settings import RomeSettings
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.scoring import Probe, score

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny

# ROME edits a second, on an H100.
TARGET = 10


def edit(name, settings, decoder):
    editor = make_editor(name, decoder.architecture, settings)
    Experiment(editor).answer(decoder, both_tasks(tiny.DEMO, tiny.DEMO.facts))


def in_context(decoder):
    """IKE's scoring, behind 16 demonstrations. Its retriever would need a download."""
    shown = [f"New Fact: {f.prompt} {f.target_new}\n\n" * 2 for f in tiny.DEMO_TRAINING.facts[:16]]
    edits = {fact: Edit(demonstrations=tuple(shown), prefix="Prompt: ") for fact in tiny.DEMO.facts}
    questions = both_tasks(tiny.DEMO, tiny.DEMO.facts)
    score(decoder, [Probe(q.query, q.answer, edits[q.fact]) for q in questions if q.edited])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtypes", nargs="*", default=["bfloat16", "float16", "float32"])
    parser.add_argument("--trial", action="store_true", help="a tiny shape on the CPU")
    arguments = parser.parse_args()
    if (gpu := not arguments.trial) and not torch.cuda.is_available():
        parser.error("there is no GPU. Give --trial to check that the script runs.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}" if gpu else hardware())
    three = {"context_templates": RomeSettings.model_fields["context_templates"].default}
    jobs = {
        "ROME, default": partial(edit, "rome", {}),
        "ROME, 3 contexts": partial(edit, "rome", three),
        "MEMIT, with gathering its statistics": partial(edit, "memit", {}),
        "MEMIT, from stored statistics": partial(edit, "memit", {}),
        "fine-tuning": partial(edit, "ft", {}),
        "Knowledge Neurons": partial(edit, "kn", {}),
        "IKE's scoring": in_context,
    }
    print(f"The target on an H100 is {TARGET} ROME edits a second.")
    for dtype in arguments.dtypes:
        with torch.device("cuda" if gpu else "cpu"):
            config = LlamaConfig(max_position_embeddings=4096) if gpu else tiny.model().config
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        with TemporaryDirectory() as os.environ["KECAL_CACHE"]:
            for name, job in jobs.items():
                print(f"{dtype}, {name}: {measured(job, model)}", flush=True)
        del model


def measured(job, model):
    if gpu := model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    # Each job ends by reading its scores, so the GPU has finished when the watch stops.
    with stopwatch() as watch, tiny.decoder(model, "pieces") as decoder:
        job(decoder)
    peak = f", peak {torch.cuda.max_memory_allocated() / 2**30:.0f} GiB" if gpu else ""
    return f"{len(tiny.DEMO.facts) / watch.seconds:.1f} facts/s{peak}"


if __name__ == "__main__":
    main()
