"""How close ROME's fitting comes to this machine's plain matrix-product rate.

Only the products with the model's weights count as work; the time is that of the whole fit.
"""

import argparse
import random

import torch
from common import GPT2, hardware, load_decoder, stopwatch
from transformers.pytorch_utils import Conv1D

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.engine.cpu_kernels import faster_forwards
from lm_eval_kecal.facts import load_facts


def product_rates(width, rows=512, repeats=100):
    """GFLOP/s of one MLP-sized product, through torch's default and through our kernel."""
    linear = torch.nn.Linear(width, 4 * width, bias=False).requires_grad_(False)
    x, rates = torch.randn(rows, width), []
    for product in (linear, faster_forwards(linear).get(linear, linear)):
        product(x)
        with stopwatch() as watch:
            for _ in range(repeats):
                product(x)
        rates.append(2 * rows * linear.weight.numel() * repeats / watch.seconds / 1e9)
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--hparams")
    parser.add_argument("--facts", type=int, default=64)
    args = parser.parse_args()
    decoder, work = load_decoder(args.model), []

    def count(module, inputs, _):
        rows, passes = inputs[0].shape[:-1].numel(), 1 + inputs[0].requires_grad
        work.append(2 * rows * module.weight.numel() * passes)

    for module in decoder.model.modules():
        if isinstance(module, torch.nn.Linear | Conv1D):
            module.register_forward_hook(count)
    facts = random.Random(0).sample(load_facts("counterfact").facts, args.facts)
    with decoder, stopwatch() as watch:
        make_editor("rome", decoder.architecture, hparams=args.hparams).fit(decoder, facts)
    rate = sum(work) / watch.seconds / 1e9
    default, packed = product_rates(decoder.architecture.width)
    print(f"{args.model}; {hardware()}")
    print(f"fit: {watch.seconds / len(facts):.3f} s a fact, {rate:.0f} GFLOP/s")
    print(f"torch's default product: {default:.0f} GFLOP/s; the fit runs at {rate / default:.0%}")
    print(f"pre-packed product: {packed:.0f} GFLOP/s; the fit runs at {rate / packed:.0%}")


if __name__ == "__main__":
    main()
