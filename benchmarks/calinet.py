"""CaliNet's training beside whole forward passes through transformers with the same adapter.

python benchmarks/calinet.py PARAREL
"""

import argparse
import random
import time

import torch
from common import hardware
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.calinet.training import Trainer
from lm_eval_kecal.engine.blanks import decoder_for
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.temporary import overridden


def plain_rate(model, tokenizer, facts, slots, size, steps):
    """Examples a second. The model is frozen, so only the adapter and the head go backward."""
    width, chance = model.config.d_model, random.Random(0)
    adapter = torch.nn.Sequential(
        torch.nn.Linear(width, slots), torch.nn.ReLU(), torch.nn.Linear(slots, width, bias=False)
    )
    optimiser = torch.optim.AdamW(adapter.parameters(), fused=True)
    pairs = [
        (f"{prompt} <extra_id_0>.", f"<extra_id_0> {fact.target_new} <extra_id_1>")
        for fact in facts
        for prompt in fact.training_prompts
    ]
    # Batches of like lengths, so that padding does not count against it.
    pairs.sort(key=lambda pair: [len(tokenizer.encode(text)) for text in pair[::-1]])
    batches = [pairs[start : start + size] for start in range(0, len(pairs) - size + 1, size)]
    mlp, seconds = model.decoder.block[-1].layer[-1].DenseReluDense, []
    with mlp.register_forward_hook(lambda _, x, y: y + adapter(x[0])):
        for batch in [batches[0], *chance.sample(batches, min(steps, len(batches)))]:
            sources, targets = map(list, zip(*batch, strict=True))
            inputs = tokenizer(sources, padding=True, return_tensors="pt")
            labels = tokenizer(targets, padding=True, add_special_tokens=False, return_tensors="pt")
            labels = labels.input_ids.masked_fill(labels.attention_mask == 0, -100)
            start = time.perf_counter()
            model(**inputs, labels=labels, use_cache=False).loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            seconds.append(time.perf_counter() - start)
    return size * len(seconds[1:]) / sum(seconds[1:])


def our_rates(model, tokenizer, facts):
    """Examples a second in the training loop, and in the whole edit with all that it reads."""
    seen, seconds = [], []

    def backward(trainer, batch, stock=Trainer._backward):
        seen.append(len(batch))
        stock(trainer, batch)

    def train(trainer, steps, stock=Trainer.train):
        start = time.perf_counter()
        with overridden(trainer, _backward=lambda batch: backward(trainer, batch)):
            slots = stock(trainer, steps)
        seconds.append(time.perf_counter() - start)
        return slots

    Trainer.train = train
    start = time.perf_counter()
    with decoder_for(model, Tokenizer(tokenizer)) as decoder:
        editor = make_editor("calinet", decoder.architecture)
        editor.fit_together(decoder, facts)
    return sum(seen) / sum(seconds), sum(seen) / (time.perf_counter() - start), editor.settings


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pararel")
    parser.add_argument("--model", default="google-t5/t5-base")
    parser.add_argument("--facts", type=int, default=100)
    args = parser.parse_args()
    model = AutoModelForSeq2SeqLM.from_pretrained(args.model).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    facts = load_facts(args.pararel).facts[: args.facts]
    loop, whole, settings = our_rates(model, tokenizer, facts)
    slots = settings.slots_for(len(facts))
    plain = plain_rate(model, tokenizer, facts, slots, settings.examples, steps=7)
    print(hardware())
    print(f"transformers     {plain:8.0f} examples/s")
    print(f"ours, the loop   {loop:8.0f} examples/s  {loop / plain:.1f}x")
    print(f"ours, whole edit {whole:8.0f} examples/s  {whole / plain:.1f}x")


if __name__ == "__main__":
    main()
