"""Time editing plus scoring beside EasyEdit: one machine, one model in float32, the same facts.

    python benchmarks/versus_easyedit.py rome ~/EasyEdit --python ~/EasyEdit/.venv/bin/python

Both sides score the prompt and the paraphrase before and after each edit. Loading the edited model
is not timed; all else is, and nothing is cached. Portability and locality are measured outside that
time, with EasyEdit's definitions. For IKE, `--probes` has both tools score them inside it.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean, stdev

import yaml
from common import (
    GPT2,
    both_tasks,
    first_choices,
    hardware,
    load_decoder,
    portability_and_locality,
    stopwatch,
)
from safetensors.torch import save_file

from lm_eval_kecal.architectures import LAYOUTS
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.covariance import key_covariances
from lm_eval_kecal.editors.rome.prompts import generate_templates
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score


def as_record(fact):
    return {
        "subject": fact.subject,
        "prompt": fact.prompt,
        "target_new": fact.target_new,
        "ground_truth": fact.ground_truth,
        "rephrase": next(iter(fact.paraphrases), None),
        "probes": [[p.group, p.kind, p.prompt, p.answers[0][0]] for p in fact.probes],
    }


def run_easyedit(args, folder, script="easyedit_worker.py", **job):
    job |= {"clone": str(args.clone.resolve()), "model": args.model}
    (folder / "job.json").write_text(json.dumps(job))
    worker = Path(__file__).resolve().with_name(script)
    command = [os.path.abspath(args.python), worker, "job.json", "out.json"]  # noqa: PTH100  (a venv's link must stay a link)
    subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    return json.loads((folder / "out.json").read_text())


class Keeping(Experiment):
    """Keeps the edits, for what is measured outside the time."""

    def fitted(self, *args):
        edits, collapsed = super().fitted(*args)
        self.kept = getattr(self, "kept", {}) | edits
        return edits, collapsed


def probe_questions(fact_set, facts):
    """What the portability and locality tasks ask."""
    return [
        Question(
            fact_set, fact, p.prompt, f" {p.answers[0][0]}", edited, decoding=sum(p.answers, ())
        )
        for fact in facts
        for p in fact.probes
        for edited in (True, False)[: 1 + (p.group == "locality")]
    ]


def run_ours(decoder, editor, fact_set, facts, more=()):
    experiment, questions = Keeping(editor), both_tasks(fact_set, facts)
    with stopwatch() as watch, decoder:
        answers = experiment.answer(decoder, [*questions, *more])[: len(questions)]
    with decoder:
        edits = [experiment.kept[fact] for fact in facts]
        choices = first_choices(decoder, facts, edits) if editor.changes_weights else None
    pairs = zip(answers[0::4], answers[1::4], strict=True)
    scores = [[[a.score.loglikelihood, a.score.is_greedy] for a in pair] for pair in pairs]
    return {"seconds": watch.seconds, "scores": scores, "choices": choices}


def rome_hparams(args, decoder):
    """The given file, or else the clone's file for GPT-2 XL or Llama, set for this model."""
    architecture = decoder.architecture
    if args.hparams:
        hparams = yaml.safe_load(args.hparams.read_text())
    else:
        name = "gpt2-xl" if architecture.model_type == "gpt2" else "llama-7b"
        hparams = yaml.safe_load((args.clone / f"hparams/ROME/{name}.yaml").read_text())
        block = LAYOUTS[architecture.model_type].blocks + ".{}"
        hparams |= {"v_loss_layer": architecture.depth - 1, "layer_module_tmp": block}
        if hparams["layers"][0] >= architecture.depth // 2:
            hparams["layers"] = [architecture.depth // 4]
    if "context_templates" not in hparams:
        with decoder:
            lengths = hparams["context_template_length_params"]
            hparams["context_templates"] = generate_templates(decoder, lengths, seed=0)
    numbers = {key: float(hparams[key]) for key in ("v_lr", "v_weight_decay")}
    return hparams | numbers | {"device": "cpu"}


def compare_rome(args, folder, decoder, fact_set, facts):
    hparams = rome_hparams(args, decoder)
    (folder / "rome.yaml").write_text(yaml.safe_dump(hparams))
    same = make_editor("rome", decoder.architecture, hparams=folder / "rome.yaml")
    return {
        "EasyEdit": run_easyedit(args, folder, hparams=hparams, facts=list(map(as_record, facts))),
        "ours, same settings": run_ours(decoder, same, fact_set, facts),
        "ours, default": run_ours(
            decoder, make_editor("rome", decoder.architecture), fact_set, facts
        ),
    }


def compare_ike(args, folder, decoder, fact_set, facts):
    """EasyEdit retrieves 16 demonstrations, as its files say, and is then given ours to score."""
    ike = make_editor("ike", decoder.architecture, {"demonstrations": 16})
    more = probe_questions(fact_set, facts) if args.probes else ()
    ours = run_ours(decoder, ike, fact_set, facts, more)
    training = Experiment(ike).training(fact_set)
    records = [
        as_record(fact) | {"demonstrations": edit.demonstrations}
        for fact, edit in zip(facts, ike.fit(decoder, facts, training), strict=True)
    ]
    hparams = {"alg_name": "IKE", "device": "cpu", "k": 16, "results_dir": "results"}
    theirs = run_easyedit(
        args,
        folder,
        hparams=hparams | {"sentence_model_name": ike.settings.retriever},
        facts=records,
        train_facts=list(map(as_record, training)),
        time_probes=args.probes,
    )
    scoring = theirs | {"seconds": theirs["seconds"] - theirs["editing_seconds"]}
    return {"EasyEdit": theirs, "EasyEdit, its retrieval free": scoring, "ours": ours}


def compare_defaults(args, folder, decoder, fact_set, facts):
    """EasyEdit has its file for GPT-2 XL. For `ft` that is set to FT-M, its more accurate kind."""
    name = args.editor.upper()
    hparams = yaml.safe_load((args.clone / f"hparams/{name}/gpt2-xl.yaml").read_text())
    if name == "FT":
        hparams |= {"objective_optimization": "target_new", "norm_constraint": False}
        hparams |= {"batch_size": 1, "lr": float(hparams["lr"])}
    hparams |= {"device": "cpu"} | (
        yaml.safe_load(args.hparams.read_text()) if args.hparams else {}
    )
    default = make_editor(args.editor, decoder.architecture)
    return {
        "EasyEdit": run_easyedit(args, folder, hparams=hparams, facts=list(map(as_record, facts))),
        "ours, default": run_ours(decoder, default, fact_set, facts),
    }


def compare_memit(args, folder, decoder, fact_set, facts):
    """All facts at once. Only editing is timed, and both tools get our key statistics.

    EasyEdit has its file for GPT-2 XL with our blocks, limit and weight: with the file's own limit
    and weight, none of its edits holds on GPT-2.
    """
    default = make_editor("memit", decoder.architecture)
    hparams = yaml.safe_load((args.clone / "hparams/MEMIT/gpt2-xl.yaml").read_text())
    hparams |= {"layers": [*default.layers], "v_loss_layer": decoder.architecture.depth - 1}
    settings = default.settings
    hparams |= {"clamp_norm_factor": settings.clip, "mom2_update_weight": settings.weight}
    hparams |= {"device": "cpu", "v_lr": float(hparams["v_lr"])}
    if args.hparams:
        hparams |= yaml.safe_load(args.hparams.read_text())
    with decoder:
        hparams["context_templates"] = generate_templates(decoder, [(10, 5)], seed=0)
        moments = {
            decoder.architecture.mlp_output(own.layer): (own.inverse.inverse() / own.tokens).float()
            for own in key_covariances(decoder, hparams["layers"], 0, None)
        }
    save_file(
        {name: x.contiguous() for name, x in moments.items()}, folder / "statistics.safetensors"
    )
    records = list(map(as_record, facts))
    theirs = run_easyedit(args, folder, "easyedit_memit_worker.py", hparams=hparams, facts=records)
    with decoder:
        with stopwatch() as watch:
            edit = joint_edit(default, decoder, facts, (), "batch")
        asked = ((f.prompt, f.paraphrases[0], f" {f.target_new}") for f in facts)
        probes = [Probe(query, answer, edit) for *queries, answer in asked for query in queries]
        scores = [[s.loglikelihood, s.is_greedy] for s in score(decoder, probes, decode=False)]
        choices = first_choices(decoder, facts, [edit] * len(facts))
    pairs = list(zip(scores[::2], scores[1::2], strict=True))
    ours = {"seconds": watch.seconds, "scores": pairs, "choices": choices}
    return {"EasyEdit": theirs, "ours, default": ours}


def beside(ours, theirs):
    """With the paired standard error of the difference."""
    error = stdev(a - b for a, b in zip(ours, theirs, strict=True)) / len(ours) ** 0.5
    return f"{mean(ours):.3f}" + f" ({mean(ours) - mean(theirs):+.3f} ± {error:.3f})" * (error > 0)


def report(runs, decoder, facts):
    peer = runs["EasyEdit"]
    with decoder:
        before = score(decoder, [Probe(f.prompt, f" {f.target_new}") for f in facts], decode=False)
        shares = {
            name: portability_and_locality(decoder, facts, run["choices"])
            for name, run in runs.items()
            if run["choices"]
        }
    print(
        "| | s a fact | speed | acc, original | acc, paraphrase | both within 0.05 "
        "| log-probability gained a token | portability | locality |\n" + "|---" * 9 + "|"
    )
    for name, run in runs.items():
        scores = run["scores"]
        accuracy = [mean(fact[task][1] for fact in scores) for task in (0, 1)]
        close = sum(
            all(abs(a[0] - b[0]) <= 0.05 for a, b in zip(ours, theirs, strict=True))
            for ours, theirs in zip(scores, peer["scores"], strict=True)
        )
        pairs = zip(scores, before, strict=True)
        gain = mean((now[0][0] - was.loglikelihood) / len(was.hits) for now, was in pairs)
        probed = [beside(own, shares["EasyEdit"][g]) for g, own in shares.get(name, {}).items()]
        print(
            f"| {name} | {run['seconds'] / len(scores):.2f} "
            f"| {peer['seconds'] / run['seconds']:.1f}x | {accuracy[0]:.2f} | {accuracy[1]:.2f} "
            f"| {close} of {len(scores)} | {gain:.2f} | {' | '.join(probed or ['', ''])} |"
        )


def clone_folder(text):
    if not Path(text, "easyeditor").is_dir():
        raise argparse.ArgumentTypeError("no easyeditor folder. Clone github.com/zjunlp/EasyEdit.")
    return Path(text)


def argument_parser(description, editors=()):
    parser = argparse.ArgumentParser(description=description)
    if editors:
        parser.add_argument("editor", choices=editors)
    parser.add_argument("clone", type=clone_folder, help="your clone of zjunlp/EasyEdit")
    parser.add_argument("--python", default=sys.executable, help="one with EasyEdit's requirements")
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--facts", type=int, default=24, help="how many test facts to draw")
    return parser


def main():
    parser = argument_parser(__doc__, ["rome", "ike", "memit", "ft", "kn"])
    parser.add_argument("--probes", action="store_true", help="for ike: time all probes too")
    parser.add_argument("--hparams", type=Path, help="an EasyEdit hparams file")
    args = parser.parse_args()
    fact_set = load_facts("counterfact")
    facts = random.Random(0).sample(fact_set.facts, args.facts)
    own = {"rome": compare_rome, "ike": compare_ike, "memit": compare_memit}
    compare, decoder = own.get(args.editor, compare_defaults), load_decoder(args.model)
    with tempfile.TemporaryDirectory() as folder:
        runs = compare(args, Path(folder), decoder, fact_set, facts)
    print(f"{args.editor} on {args.model}, {len(facts)} facts; {hardware()}")
    report(runs, decoder, facts)


if __name__ == "__main__":
    main()
