"""How far an editor's weight edits move the model on what they should leave alone.

    python benchmarks/locality.py openai-community/gpt2 mend

On WikiData_counterfact's test split, each edit is held against one of its own locality probes (the
same subject, another relation) and one other fact. KL is from the base model, in nats a token.
"""

import argparse
import random

import torch
from common import load_decoder

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.facts import load_facts


def movement(decoder, pairs):
    """By (edit, text): KL on all tokens, KL on the answer's, and its unchanged share."""
    for batch in decoder.budget("score").batches(pairs, lambda pair: len(pair[1].tokens)):
        edits, texts = zip(*batch, strict=True)
        pack = Pack([Span(text.tokens) for text in texts], decoder.device)
        states = (decoder.hidden(pack, own).split(pack.lengths) for own in ((), edits))
        for text, *both in zip(texts, *states, strict=True):
            base, edited = decoder.logits(torch.cat(both)).log_softmax(-1).chunk(2)
            kl = (base.exp() * (base - edited)).sum(-1)
            same = base.argmax(-1) == edited.argmax(-1)
            yield [
                x.float().mean() for x in (kl, kl[-len(text.answer) :], same[-len(text.answer) :])
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("editor")
    parser.add_argument("--facts", type=int, help="how many test facts to draw; all by default")
    args = parser.parse_args()
    fact_set, chance = load_facts("counterfact"), random.Random(0)
    facts = chance.sample(fact_set.facts, args.facts or len(fact_set.facts))
    others = [chance.choice([o for o in fact_set.facts if o.subject != f.subject]) for f in facts]
    probes = {
        "own probe": [chance.choice(f.unrelated) if f.unrelated else None for f in facts],
        "another fact": [(other.prompt, other.ground_truth) for other in others],
    }
    with load_decoder(args.model) as decoder:
        editor = make_editor(args.editor, decoder.architecture)
        edits = editor.fit(decoder, facts, Experiment(editor).training(fact_set))
        for name, own in probes.items():
            pairs = [(e, decoder.text(*p)) for e, p in zip(edits, own, strict=True) if p]
            kl, answer_kl, same = torch.tensor(list(movement(decoder, pairs))).mean(0)
            print(
                f"{args.model} {args.editor}, {name} ({len(pairs)}): KL {kl:.3f}, "
                f"on the answer {answer_kl:.3f}, top tokens of the answer unchanged {same:.3f}"
            )


if __name__ == "__main__":
    main()
