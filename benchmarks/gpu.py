"""Speed and peak memory on a GPU, with random weights in Llama-2-7B's shape. Needs no network.

Random weights learn no fact, so ROME takes all of its steps on each: the slowest case.
"""

import argparse
import sys
from pathlib import Path

import torch
from common import both_tasks, stopwatch
from transformers import AutoModelForCausalLM, LlamaConfig

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.rome.settings import RomeSettings
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.scoring import Probe, score

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import tiny


def rome(decoder, settings):
    editor = make_editor("rome", decoder.architecture, settings)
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
    three = {"context_templates": RomeSettings.model_fields["context_templates"].default}
    jobs = {
        "ROME, published settings (21 contexts)": lambda decoder: rome(decoder, {}),
        "ROME, 3 contexts": lambda decoder: rome(decoder, three),
        "IKE's scoring": in_context,
    }
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for dtype in parser.parse_args().dtypes:
        with torch.device("cuda"):
            config = LlamaConfig(max_position_embeddings=4096)
            model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
        for name, job in jobs.items():
            torch.cuda.reset_peak_memory_stats()
            with stopwatch() as watch, tiny.decoder(model, "pieces") as decoder:
                job(decoder)
            rate, peak = len(tiny.DEMO.facts) / watch.seconds, torch.cuda.max_memory_allocated()
            print(f"{dtype}, {name}: {rate:.1f} facts/s, peak {peak / 2**30:.0f} GiB", flush=True)
        del model, decoder


if __name__ == "__main__":
    main()
