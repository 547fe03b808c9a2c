"""What the benchmarks share."""

import platform
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.experiment import Question

GPT2 = "openai-community/gpt2"


def load_decoder(name, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return Decoder(model, Tokenizer(AutoTokenizer.from_pretrained(name)))


def both_tasks(fact_set, facts):
    """Four questions a fact: prompt and paraphrase after the edit, then both before it."""
    return [
        Question(fact_set, fact, query, f" {answer}", edited)
        for fact in facts
        for answer, edited in ((fact.target_new, True), (fact.ground_truth, False))
        for query in (fact.prompt, fact.paraphrases[0])
    ]


@contextmanager
def stopwatch():
    watch = SimpleNamespace(seconds=None)
    start = time.perf_counter()
    yield watch
    watch.seconds = time.perf_counter() - start


def hardware():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    cpu = next(names, platform.processor())
    return f"{cpu}, {torch.get_num_threads()} threads, torch {torch.__version__}"
