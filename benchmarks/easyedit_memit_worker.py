"""Edit a batch of facts with EasyEdit's MEMIT. `versus_easyedit.py` starts this."""

import json
import sys
import time
from pathlib import Path

import torch
from easyedit_worker import first_choices, import_easyedit, loglikelihood
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def main(job):
    easyeditor = import_easyedit(job["clone"])
    memit = sys.modules["easyeditor.models.memit.memit_main"]
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    tokenizer.pad_token = tokenizer.eos_token
    for name, moment in load_file("statistics.safetensors").items():
        memit.COV_CACHE[model.config._name_or_path.replace("/", "_"), name] = moment
    bare, *others = job["hparams"].pop("context_templates")
    memit.CONTEXT_TEMPLATES_CACHE = [[bare], others]
    hparams = easyeditor.MEMITHyperParams(**job["hparams"])
    start = time.perf_counter()
    memit.apply_memit_to_model(model, tokenizer, job["facts"], hparams)
    seconds = time.perf_counter() - start
    scores = [
        [loglikelihood(model, tokenizer, f[key], f["target_new"]) for key in ("prompt", "rephrase")]
        for f in job["facts"]
    ]
    choices = [first_choices(model, tokenizer, fact) for fact in job["facts"]]
    return {"seconds": seconds, "scores": scores, "choices": choices}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
