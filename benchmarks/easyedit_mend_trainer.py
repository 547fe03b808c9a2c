"""Time EasyEdit's MEND trainer: `python easyedit_mend_trainer.py JOB.json OUT.json`.

`versus_easyedit_mend.py` starts this under EasyEdit's own Python, so it imports nothing of ours.
"""

import json
import sys
import time
from pathlib import Path

import torch
from easyedit_worker import import_easyedit
from safetensors.torch import save_file


def main(job):
    easyeditor = import_easyedit(job["clone"])
    Path("train.json").write_text(json.dumps(job["records"]))
    names = {"model_name": job["model"], "tokenizer_name": job["model"]}
    config = easyeditor.MENDTrainingHparams(**job["hparams"] | names)
    data = easyeditor.ZsreDataset("train.json", config=config)
    # The data set's reader wants this mark of Natural Questions, which our probes are not from.
    for record in data:
        record["locality_prompt"] = record["locality_prompt"].removeprefix("nq question: ")
    torch.manual_seed(0)
    trainer = easyeditor.EditTrainer(config, data, data)
    times = []
    for count, batch in enumerate(trainer.train_loader, 1):
        trainer.global_iter = count
        trainer.train_step(batch)
        times.append(time.perf_counter())
    trainer.save_state({})
    state = trainer.model.state_dict()
    save_file(
        {k: x.contiguous() for k, x in state.items() if torch.is_tensor(x)}, "state.safetensors"
    )
    # The first step warms up.
    timed = times[config.accumulate_bs - 1 :]
    return {"rate": (len(timed) - 1) / (timed[-1] - timed[0]), "archive": trainer.save_path}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(main(json.loads(Path(sys.argv[1]).read_text()))))
