"""SERAC on facts set aside from WikiData_counterfact's training split.

python benchmarks/serac.py openai-community/gpt2
"""

import argparse
import random
from statistics import fmean
from unittest.mock import patch

import yaml
from common import load_decoder
from training_paraphrases import PARAPHRASES, with_paraphrases

from lm_eval_kecal.edit import NO_EDIT, routed
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.serac.wordings import wordings
from lm_eval_kecal.facts import FactSet, held_apart, load_facts, load_train_facts
from lm_eval_kecal.facts.words import wording
from lm_eval_kecal.scoring import Probe, score


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--facts", type=int, default=200, help="how many are edited")
    parser.add_argument("--settings", default="", help="such as steps=40,rank=4")
    args = parser.parse_args()
    split = load_train_facts("counterfact", load_facts("demo"))
    by_subject = {fact.subject: fact for fact in with_paraphrases(split.facts)}
    chosen = random.Random(1).sample(list(by_subject.values()), 2 * args.facts)
    facts, others = chosen[: args.facts], chosen[args.facts :]
    training = held_apart(split, FactSet("set aside", "", tuple(chosen)))
    # The wordings that it is asked in are taken out of those that it learns from.
    asked = {wording(template) for own in PARAPHRASES.values() for template in own}
    unseen = [[t for t in own if wording(t) not in asked] for own in wordings()]
    settings = yaml.safe_load(f"{{{args.settings.replace('=', ': ')}}}")
    with (
        load_decoder(args.model) as decoder,
        patch("lm_eval_kecal.editors.serac.wordings", lambda: unseen),
    ):
        editor = make_editor("serac", decoder.architecture, settings)
        joint = editor.fit_together(decoder, facts, training)
        modes = {"single": editor.fit(decoder, facts, training), "batch": [joint] * len(facts)}
        for mode, edits in modes.items():
            print(f"{mode}, trained on {len(training)} facts")
            report(decoder, facts, others, edits)


def report(decoder, facts, others, edits):
    def probes(kind):
        return [[p.prompt for p in fact.probes if p.kind == kind] for fact in facts]

    inside = {
        "prompt": [[fact.prompt] for fact in facts],
        "paraphrase": [fact.paraphrases for fact in facts],
        "alias": [fact.alias_prompts for fact in facts],
    }
    outside = {
        "other relation": probes("relation_specificity"),
        "other answer": probes("forgetfulness"),
        "other subject": [[fact.prompt] for fact in others],
    }
    for name, queries in (inside | outside).items():
        asked = [
            Probe(query, f" {fact.target_new}", edit)
            for fact, edit, own in zip(facts, edits, queries, strict=True)
            for query in own
        ]
        answering = routed([probe.edit for probe in asked], [probe.query for probe in asked])
        line = f"  {name}: {len(asked)}, in scope {fmean(e is not NO_EDIT for e in answering):.3f}"
        if name in inside:
            scores = score(decoder, asked, decode=False)
            line += f", acc {fmean(one.is_greedy for one in scores):.3f}"
            line += f", token_acc {fmean(one.token_accuracy for one in scores):.3f}"
        print(line, flush=True)


if __name__ == "__main__":
    main()
