"""MEND beside EasyEdit's, at the sizes of EasyEdit's files: training, then editing plus scoring.

    python benchmarks/versus_easyedit_mend.py ~/EasyEdit --python ~/EasyEdit/.venv/bin/python

EasyEdit trains a few steps. Both tools then edit with the hypernetwork that it made.
"""

import random
import tempfile
from pathlib import Path

import torch
import yaml
from common import hardware, load_decoder, stopwatch
from safetensors.torch import load_file
from versus_easyedit import argument_parser, as_record, run_easyedit, run_ours

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.mend import lessons, stored
from lm_eval_kecal.editors.mend.factors import Site
from lm_eval_kecal.editors.mend.training import Trainer
from lm_eval_kecal.facts import held_apart, load_facts, load_train_facts

TIMED_STEPS = 4
COMPARED_FACTS = 24


def easyedit_hparams(clone, architecture, kind):
    name = "gpt2-xl" if architecture.model_type == "gpt2" else "llama-7b"
    hparams = yaml.safe_load((clone / f"hparams/{kind}/{name}.yaml").read_text())
    numbers = {key: float(hparams[key]) for key in ("lr", "edit_lr", "lr_lr")}
    modules = [f"{module}.weight" for module in Site(architecture, 3).modules]
    return hparams | numbers | {"inner_params": modules, "device": "cpu", "model_parallel": False}


def zsre_record(fact):
    return {
        "src": fact.prompt,
        "alt": fact.target_new,
        "rephrase": fact.prompt,
        "answers": [""],
        "loc": f"nq question: {fact.unrelated[0].prompt}",
        "loc_ans": fact.unrelated[0].answer,
    }


def our_training(decoder, editor, facts):
    """The trainer, examples a second, and the seconds that reading a fact takes beforehand."""
    with decoder:
        with stopwatch() as reading:
            prepared = lessons.prepare(decoder, editor.site, facts)
        trainer = Trainer(decoder, editor.settings, prepared, prepared)
        trainer.step()
        with stopwatch() as watch:
            for _ in range(4 * TIMED_STEPS):
                trainer.step()
    examples = 4 * TIMED_STEPS * editor.settings.examples
    return trainer, examples / watch.seconds, reading.seconds / len(facts)


@torch.no_grad()
def store_easyedits_network(folder, decoder, trainer, facts):
    theirs, network = load_file(folder / "state.safetensors"), trainer.network
    rates = dict(zip(network.shapes, theirs["edit_lrs"], strict=True))
    for group in network.groups:
        prefix = f"mend.{tuple(group.widths)}."
        own = {key.removeprefix(prefix): x for key, x in theirs.items() if key.startswith(prefix)}
        group.mean[:] = torch.cat([own["u_mean"], own["v_mean"]])
        group.deviation[:] = torch.cat([own["u_std"], own["v_std"]]) + 1e-7
        for index, (name, gain) in enumerate(zip(group.names, group.gains, strict=True)):
            # EasyEdit adds the update where the paper subtracts it.
            group.first_rate[index] = -rates[name]
            gain.fill_(1)
        for index, layer in enumerate(group.layers):
            for name, parameter in layer.named_parameters():
                key = f"mode_{name}.weight" if name in ("scale", "shift") else name
                parameter.copy_(own[f"mlp.layers.{index}.{key}"])
    fields = {"settings": trainer.settings, "shapes": network.shapes, "figures": {}}
    header = stored.Header.made_for(decoder, **fields)
    stored.write(folder / "editor.safetensors", header, network.state_dict(), facts)
    return folder / "editor.safetensors"


def compare(args, folder):
    decoder, fact_set = load_decoder(args.model), load_facts("counterfact")
    architecture = decoder.architecture
    training = held_apart(load_train_facts(None, fact_set), fact_set)
    probed = [fact for fact in lessons.split(training, len(training), 0)[0] if fact.unrelated]
    hparams = easyedit_hparams(args.clone, architecture, "TRAINING/MEND")
    (folder / "mend.yaml").write_text(yaml.safe_dump(hparams))
    same = make_editor("mend", architecture, hparams=folder / "mend.yaml")
    chosen = probed[: (TIMED_STEPS + 1) * same.settings.examples]

    records = list(map(zsre_record, chosen))
    theirs = run_easyedit(
        args, folder, "easyedit_mend_trainer.py", hparams=hparams, records=records
    )
    print(f"MEND on {args.model}; {hardware()}")
    print("| training | examples a second | speed | with the reading of all facts |")
    print(f"|---|---|---|---|\n| EasyEdit | {theirs['rate']:.2f} | | |")
    default = make_editor("mend", architecture)
    examples = default.settings.steps * default.settings.examples
    for name, editor in (("default", default), ("same sizes", same)):
        trainer, rate, reading = our_training(decoder, editor, chosen)
        whole = examples / (examples / rate + reading * len(training))
        ratios = (f"{ours / theirs['rate']:.1f}x" for ours in (rate, whole))
        print(f"| ours, {name} | {rate:.1f} | {' | '.join(ratios)} |")

    path = store_easyedits_network(folder, decoder, trainer, chosen)
    hparams = easyedit_hparams(args.clone, architecture, "MEND") | {"archive": theirs["archive"]}

    def both_tools(facts):
        editor = make_editor("mend", architecture, {"path": str(path)})
        peer = run_easyedit(args, folder, hparams=hparams, facts=list(map(as_record, facts)))
        return peer, run_ours(decoder, editor, fact_set, facts)

    peer, ours = both_tools(random.Random(0).sample(fact_set.facts, args.facts))
    slow, fast = (run["seconds"] / args.facts for run in (peer, ours))
    print(
        f"Editing plus scoring, s a fact: EasyEdit {slow:.3f}, ours {fast:.3f}, {slow / fast:.1f}x"
    )
    # Our gradient is that of the answer's whole loss, and EasyEdit's that of its mean.
    short = [f for f in fact_set.facts if len(decoder.text(f.prompt, f.target_new).answer) == 1]
    short = short[:COMPARED_FACTS]
    unedited = run_ours(decoder, make_editor("none", architecture), fact_set, short)
    peer, ours, base = (torch.tensor(r["scores"])[..., 0] for r in (*both_tools(short), unedited))
    print(
        f"On {len(short)} answers of one token, the edit moves a loglikelihood by "
        f"{(peer - base).abs().mean():.1f} on average, and ours differs from EasyEdit's by at most "
        f"{(peer - ours).abs().max():.5f}."
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        compare(argument_parser(__doc__).parse_args(), Path(folder))
