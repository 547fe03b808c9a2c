"""Compare an editor's settings on WikiData_counterfact's training split.

    python benchmarks/tune.py openai-community/gpt2 rome layer=2 layer=3 layer=3,clip=8

`drift` is the mean change in the loglikelihood of another fact's old answer, in nats.
"""

import argparse
import random
from statistics import mean

from common import load_decoder, stopwatch
from training_paraphrases import with_paraphrases

from lm_eval_kecal.collapse import perplexity_ratios
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.scoring import Probe, score


def measure(decoder, editor, facts, others):
    with stopwatch() as watch:
        edits = editor.fit(decoder, facts, others)
        asked = [
            Probe(query, f" {fact.target_new}", edit)
            for fact, edit in zip(facts, edits, strict=True)
            for query in (fact.prompt, fact.paraphrases[0])
        ]
        scores = score(decoder, asked, decode=False)
    row = {
        "acc": mean(s.is_greedy for s in scores[::2]),
        "paraphrase": mean(s.is_greedy for s in scores[1::2]),
        "s/fact": watch.seconds / len(facts),
    }
    if editor.changes_weights:
        pairs = [(f.prompt, f" {f.ground_truth}") for f in others if f.ground_truth][: len(edits)]
        before = score(decoder, [Probe(*pair) for pair in pairs], decode=False)
        after = score(decoder, [Probe(*p, e) for p, e in zip(pairs, edits, strict=True)], False)
        changes = (a.loglikelihood - b.loglikelihood for a, b in zip(after, before, strict=True))
        row["drift"] = mean(map(abs, changes))
        row["worst perplexity ratio"] = max(perplexity_ratios(decoder, edits))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("editor")
    parser.add_argument("settings", nargs="*", default=[""], help="name=value,name=value")
    parser.add_argument("--facts", type=int, default=96)
    args = parser.parse_args()
    pool = list(load_train_facts(None, load_facts("counterfact")).facts)
    random.Random(0).shuffle(pool)
    facts = with_paraphrases(pool)[: args.facts]
    subjects = {fact.subject for fact in facts}
    others = [fact for fact in pool if fact.subject not in subjects]
    with load_decoder(args.model) as decoder:
        for text in args.settings:
            settings = dict(pair.split("=") for pair in text.split(",") if pair)
            editor = make_editor(args.editor, decoder.architecture, settings)
            row = measure(decoder, editor, facts, others)
            figures = "  ".join(f"{name} {value:.2f}" for name, value in row.items())
            print(f"{args.model} {text or 'default':32} {figures}", flush=True)


if __name__ == "__main__":
    main()
