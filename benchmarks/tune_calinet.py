"""Tries settings of CaliNet or ft away from all that is reported.

Triples are the last of the shuffled order, asked under their validation templates. Other facts are
WikiData_counterfact's training facts, asked under an alias. The text is not lm_ppl's passages.

    python benchmarks/tune_calinet.py MODEL PARAREL TEXT 100 batch silence=30 silence=100,lr=0.003
"""

import argparse
import math
import time
from pathlib import Path
from statistics import fmean

from lm_eval_kecal.cka import cka
from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.facts.prose import PASSAGE_WORDS, Cloze, Prose
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.runs import parse_model_args
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.matching import exact_match
from lm_eval_kecal.progress import without_progress_bars
from lm_eval_kecal.scoring import Probe, score


def answered(decoder, facts, edits, prompts_of, decoding="forced"):
    probes = [
        [
            Probe(prompt, f" {fact.target_new}", edit, decoding=decoding)
            for prompt in prompts_of(fact)
        ]
        for fact, edit in zip(facts, edits, strict=True)
    ]
    scores = iter(score(decoder, [probe for own in probes for probe in own], decode=False))
    return [[next(scores) for _ in own] for own in probes]


def text_loss(decoder, passages, edits):
    probes = [
        Probe(query, answer, edits[index % len(edits)], after=after)
        for index, (query, answer, after) in enumerate(passages)
    ]
    scores = score(decoder, probes, decode=False)
    return -sum(s.loglikelihood for s in scores) / sum(len(s.hits) for s in scores)


def figures(decoder, facts, edits, strangers):
    own = answered(decoder, facts, edits, lambda fact: [fact.prompt])
    new = answered(
        decoder, facts, edits, lambda f: f.validation_prompts or f.alias_prompts[:1], "free"
    )
    pairs = [(s.generated, f.target_new) for f, row in zip(facts, new, strict=True) for s in row]
    found = {"acc": fmean(row[0].is_greedy for row in own)}
    found["em"] = fmean(exact_match(*pair) for pair in pairs)
    # The same prompt about another subject is to keep its answer.
    swapped = {
        f: [f.prompt.replace(f.subject, s.subject)] for f, s in zip(facts, strangers, strict=True)
    }
    after, before = (
        answered(decoder, facts, own, swapped.get) for own in (edits, [NO_EDIT] * len(facts))
    )
    found["spill"] = fmean(a.hits[0] > b.hits[0] for (a,), (b,) in zip(after, before, strict=True))
    if facts[0].relation:
        false = answered(decoder, facts, edits, lambda fact: fact.false_prompts)
        found["false_rate"] = fmean(cka(*pair) < 1 for pair in zip(new, false, strict=True))
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "facts", "text", "count", "mode"):
        parser.add_argument(name)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--editor", default="calinet")
    parser.add_argument("--passages", type=int, default=200)
    args = parser.parse_args()
    fact_set = load_facts(args.facts)
    if not fact_set.facts[0].relation:
        fact_set = load_train_facts(None, fact_set)
    facts = [fact for fact in fact_set.facts if fact.relation or fact.alias_prompts]
    others, facts = facts[: -int(args.count)], facts[-int(args.count) :]
    strangers = [
        next(o for o in others[::-1][i:] if o.relation is f.relation and o.subject != f.subject)
        for i, f in enumerate(facts)
    ]
    words = Path(args.text).read_text(encoding="utf-8").split()
    # The same spacing as lm_ppl's, a few passages further on.
    shifted = Prose.of(args.text, " ".join(words[4 * PASSAGE_WORDS :] + words[: 4 * PASSAGE_WORDS]))
    lm = EditedLM(args.model, editor="none")
    with lm.decoder() as decoder, without_progress_bars():
        chosen = shifted.passages[:: len(shifted.passages) // args.passages]
        passages = [Cloze.scored(own, decoder.architecture.fills_blanks) for own in chosen]
        before = text_loss(decoder, passages, [NO_EDIT])
        for text in args.settings:
            editor = make_editor(args.editor, decoder.architecture, parse_model_args([text]))
            start = time.perf_counter()
            if args.mode == "single":
                edits = editor.fit(decoder, facts)
            else:
                edits = [joint_edit(editor, decoder, facts, (), args.mode)] * len(facts)
            found = {"seconds": time.perf_counter() - start} | figures(
                decoder, facts, edits, strangers
            )
            found["lm_ppl ratio"] = math.exp(text_loss(decoder, passages, edits) - before)
            print(
                text,
                *(f"{name} {value:.3f}" for name, value in found.items()),
                sep="  ",
                flush=True,
            )


if __name__ == "__main__":
    main()
