"""Many edits in one model, on WikiData_counterfact's training split.

python benchmarks/tune_joint.py openai-community/gpt2 rome sequential 10 100
"""

import argparse
import random
from statistics import mean

from common import load_decoder, stopwatch

from lm_eval_kecal.collapse import perplexity_ratios
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("editor")
    parser.add_argument("mode", choices=["batch", "sequential"])
    parser.add_argument("counts", type=int, nargs="+")
    args = parser.parse_args()
    by_subject = {f.subject: f for f in load_train_facts(None, load_facts("counterfact")).facts}
    pool = random.Random(0).sample(list(by_subject.values()), len(by_subject))
    with load_decoder(args.model) as decoder:
        for count in args.counts:
            editor, facts = make_editor(args.editor, decoder.architecture), pool[:count]
            with stopwatch() as watch:
                edit = joint_edit(editor, decoder, facts, pool[count:], args.mode)
            probes = [Probe(fact.prompt, f" {fact.target_new}", edit) for fact in facts]
            held = mean(one.is_greedy for one in score(decoder, probes, decode=False))
            (ratio,) = perplexity_ratios(decoder, [edit])
            print(f"{count} edits: acc {held:.2f}, perplexity x {ratio:.3g}, {watch.seconds:.0f} s")


if __name__ == "__main__":
    main()
