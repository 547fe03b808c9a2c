"""What the benchmarks share."""

import os
import platform
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.experiment import Question
from lm_eval_kecal.scoring import Probe, score

GPT2 = "openai-community/gpt2"
# No run that a benchmark starts is to be timed or scored on an earlier run's edits.
os.environ["KECAL_EDIT_CACHE_GB"] = "0"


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


def first_choices(decoder, facts, edits):
    """For each probe of each fact, the likeliest token at each of its answer's."""
    probes = [
        Probe(probe.prompt, f" {probe.answers[0][0]}", edit)
        for fact, edit in zip(facts, edits, strict=True)
        for probe in fact.probes
    ]
    scores = iter(score(decoder, probes, decode=False))
    return [[next(scores).forced_tokens for _ in fact.probes] for fact in facts]


def portability_and_locality(decoder, facts, choices):
    """EasyEdit's two figures, for each fact that has such probes, from an edit's `choices`."""
    by_fact = {"portability": [], "locality": []}
    before = first_choices(decoder, facts, [NO_EDIT] * len(facts))
    for fact, *both in zip(facts, choices, before, strict=True):
        kinds = {group: {} for group in by_fact}
        for probe, now, was in zip(fact.probes, *both, strict=True):
            right = decoder.text(probe.prompt, probe.answers[0][0]).answer
            wanted = was if probe.group == "locality" else right
            share = mean(a == b for a, b in zip(now, wanted, strict=True))
            kinds[probe.group].setdefault(probe.kind, []).append(share)
        for group, own in kinds.items():
            by_fact[group] += [mean(map(mean, own.values()))] if own else []
    return by_fact
