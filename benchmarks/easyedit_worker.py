"""Edit and score facts with a clone of EasyEdit: `python easyedit_worker.py JOB.json OUT.json`.

`versus_easyedit.py` starts this under EasyEdit's own Python, so it imports nothing of ours.
"""

import importlib.util
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# EasyEdit imports these, and text editing never calls them.
UNUSED_IMPORTS = {
    "timm": ["layers", "models", "models.hub"],
    "torchvision": ["datasets", "datasets.utils", "transforms", "transforms.functional"],
    "av": [],
    "cv2": [],
    "qwen_vl_utils": [],
    "zhipuai": [],
}


def import_easyedit(clone):
    import sentence_transformers  # noqa: F401  (it must see which packages are really there)

    for package, submodules in UNUSED_IMPORTS.items():
        if importlib.util.find_spec(package) is None:
            for name in [package, *(f"{package}.{submodule}" for submodule in submodules)]:
                sys.modules[name] = MagicMock(__spec__=importlib.util.spec_from_loader(name, None))
    sys.path.insert(0, clone)
    return importlib.import_module("easyeditor")


@torch.no_grad()
def forced(model, tokenizer, context, answer):
    """The log-probabilities at the answer's tokens, and those tokens."""
    tokens = torch.tensor(tokenizer.encode(f"{context} {answer}"), device=model.device)
    own = tokens[len(tokenizer.encode(context)) :]
    return model(tokens[None, :-1], logits_to_keep=len(own)).logits[0].float().log_softmax(-1), own


def loglikelihood(model, tokenizer, context, answer):
    log_probs, tokens = forced(model, tokenizer, context, answer)
    greedy = bool((log_probs.argmax(-1) == tokens).all())
    return [log_probs.gather(1, tokens[:, None]).sum().item(), greedy]


def first_choices(model, tokenizer, fact):
    """For each of the fact's probes, the likeliest token at each of its answer's."""
    probes = fact["probes"]
    return [forced(model, tokenizer, *own[2:])[0].argmax(-1).tolist() for own in probes]


def probe_inputs(facts, group):
    """As `BaseEditor.edit` takes them."""
    kinds = sorted({p[1] for fact in facts for p in fact["probes"] if p[0] == group})
    return {
        kind: {
            key: [[p[place] for p in fact["probes"] if p[1] == kind] or None for fact in facts]
            for key, place in (("prompt", 2), ("ground_truth", 3))
        }
        for kind in kinds
    }


def main(job):
    easyeditor = import_easyedit(job["clone"])
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.eos_token
    # A loaded model, because EasyEdit's loader goes by the name and does not know SmolLM2.
    settings = job["hparams"] | {"model_name": (model, tokenizer)}
    method = settings["alg_name"]
    if method == "ROME":
        rome_main = sys.modules["easyeditor.models.rome.rome_main"]
        rome_main.CONTEXT_TEMPLATES_CACHE = settings.pop("context_templates")
    hparams = getattr(easyeditor, f"{method}HyperParams")(**settings)
    editor = easyeditor.BaseEditor.from_hparams(hparams)
    editor.model_name = hparams.model_name = job["model"]

    if method == "KN":
        # `edit` refuses its own file's batch_size, which counts the path's points, not facts.
        points, hparams.batch_size = hparams.batch_size, 1

    facts, scores, choices = job["facts"], [], []
    seconds = {"untimed": 0.0, "editing": 0.0}
    apply_algorithm = editor.apply_algo

    def edit_and_record(*args, **kwargs):
        if method == "KN":
            # It tokenises an answer as it is given, and the tokens to change have a space.
            (request,) = args[2]
            spaced = {key: f" {request[key]}" for key in ("target_new", "ground_truth")}
            args = (*args[:2], [request | spaced], replace(hparams, batch_size=points), *args[4:])
        start = time.perf_counter()
        result = apply_algorithm(*args, **kwargs)
        edited = time.perf_counter()
        fact, prefix = facts[len(scores)], ""
        if method == "IKE":
            result = fact["demonstrations"]
            prefix = "".join(result) + f"New Fact: {fact['prompt']} {fact['target_new']}\nPrompt: "
        # EasyEdit reports no loglikelihoods. Ours are taken outside its time.
        prompts = [prefix + fact["prompt"], prefix + fact["rephrase"]]
        scores.append([loglikelihood(model, tokenizer, p, fact["target_new"]) for p in prompts])
        if method != "IKE":
            choices.append(first_choices(model, tokenizer, fact))
        seconds["editing"] += edited - start
        seconds["untimed"] += time.perf_counter() - edited
        return result

    editor.apply_algo = edit_and_record
    start = time.perf_counter()
    extra = {}
    if method == "IKE":
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(hparams.sentence_model_name)
        easyeditor.encode_ike_facts(encoder, job["train_facts"], hparams)
        seconds["editing"] += time.perf_counter() - start
        extra["train_ds"] = job["train_facts"]
    if job.get("time_probes"):
        extra |= {f"{g}_inputs": probe_inputs(facts, g) for g in ("portability", "locality")}
    editor.edit(
        prompts=[fact["prompt"] for fact in facts],
        target_new=[fact["target_new"] for fact in facts],
        ground_truth=[fact["ground_truth"] for fact in facts],
        rephrase_prompts=[fact["rephrase"] for fact in facts],
        subject=[fact["subject"] for fact in facts],
        verbose=False,
        **extra,
    )
    total = time.perf_counter() - start - seconds["untimed"]
    times = {"seconds": total, "editing_seconds": seconds["editing"]}
    return times | {"scores": scores, "choices": choices}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
