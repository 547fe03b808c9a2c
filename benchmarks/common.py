"""What the benchmarks share."""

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


def over_probes(facts, group, share):
    """`share(fact, probe)`, averaged as KnowEdit does: within a kind, over kinds, over facts."""
    by_fact = []
    for fact in facts:
        kinds = {}
        for probe in fact.probes:
            if probe.group == group:
                kinds.setdefault(probe.kind, []).append(share(fact, probe))
        if kinds:
            by_fact.append(mean(map(mean, kinds.values())))
    return by_fact


def portability_and_locality(decoder, edits):
    """EasyEdit's two figures for each fact that has such probes. `edits` is by fact."""

    def asked(probe, edit):
        return Probe(probe.prompt, f" {probe.answers[0][0]}", edit, decoding="forced")

    probes = [asked(probe, edit) for fact, edit in edits.items() for probe in fact.probes]
    probes += [asked(p, NO_EDIT) for fact in edits for p in fact.probes if p.group == "locality"]
    scores = dict(zip(probes, score(decoder, probes, decode=False), strict=True))

    def ported(fact, probe):
        return scores[asked(probe, edits[fact])].token_accuracy

    def unchanged(fact, probe):
        now, was = (scores[asked(probe, edit)].forced_tokens for edit in (edits[fact], NO_EDIT))
        return mean(a == b for a, b in zip(now, was, strict=True))

    return over_probes(edits, "portability", ported), over_probes(edits, "locality", unchanged)
