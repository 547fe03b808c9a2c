"""Many edits in one model, on WikiData_counterfact's training split.

python benchmarks/tune_joint.py openai-community/gpt2 rome sequential 10 100
"""

import argparse
import random
from itertools import product
from statistics import mean

import yaml
from common import load_decoder, stopwatch

from lm_eval_kecal.collapse import perplexity_ratios
from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("editor")
    parser.add_argument("mode", choices=["single", "batch", "sequential"])
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--settings", nargs="+", default=[""], help="such as layer=3,clip=2")
    args = parser.parse_args()
    by_subject = {f.subject: f for f in load_train_facts(None, load_facts("counterfact")).facts}
    pool = random.Random(0).sample(list(by_subject.values()), len(by_subject))
    with load_decoder(args.model) as decoder:
        for count, text in product(args.counts, args.settings):
            settings = yaml.safe_load(f"{{{text.replace('=', ': ')}}}")
            editor, facts = make_editor(args.editor, decoder.architecture, settings), pool[:count]
            with stopwatch() as watch:
                if args.mode == "single":
                    edits = editor.fit(decoder, facts, pool[count:])
                else:
                    edits = [joint_edit(editor, decoder, facts, pool[count:], args.mode)] * count
            pairs = list(zip(facts, edits, strict=True))
            own = [Probe(f.prompt, f" {f.target_new}", edit) for f, edit in pairs]
            alias = [Probe(p, f" {f.target_new}", e) for f, e in pairs for p in f.alias_prompts[:1]]
            held, ported = (
                mean(s.is_greedy for s in score(decoder, x, False)) for x in (own, alias)
            )
            before, after = (
                score(decoder, [Probe(f.prompt, f" {f.ground_truth}", e) for f, e in x], False)
                for x in (
                    zip(pool[::-1], [NO_EDIT] * count, strict=False),
                    zip(pool[::-1], edits, strict=False),
                )
            )
            drift = mean(
                abs(a.loglikelihood - b.loglikelihood) for a, b in zip(after, before, strict=True)
            )
            ratio = mean(perplexity_ratios(decoder, edits[:8]))
            print(
                f"{count} edits {text}: acc {held:.2f}, alias {ported:.2f}, drift {drift:.2f}, "
                f"perplexity x {ratio:.3g}, {watch.seconds:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
