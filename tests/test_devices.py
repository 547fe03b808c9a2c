"""The GPU's code path, as far as it can be checked without one."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import tiny
import torch

from lm_eval_kecal.editors.ft.adafactor import Adafactor
from lm_eval_kecal.engine.batching import Budget

# Each editor, mode, dtype and placement at least once. The program alone runs every combination.
CHECKS = [
    "is_strict",
    "decodes_with_one_read_back_a_step,llama",
    "decodes_with_one_read_back_a_step,t5",
    *(
        f"fits_without_waiting,{name}"
        for name in ("rome", "memit", "ft", "ft-all", "kn", "mend", "calinet", "serac")
    ),
    "agrees,llama,bfloat16,two,rome-text,sequential",
    "agrees,llama,bfloat16,two,memit,batch,cached",
    "agrees,llama,bfloat16,two,kn,single",
    "agrees,llama,float32,one,ike,single",
    "agrees,llama,float32,two,serac,batch",
    "agrees,gpt2,float32,two,instructedit,single,cached",
    "agrees,t5,float32,two,calinet,batch",
    "agrees,t5,bfloat16,two,ft-all,batch,cached",
    "exports,llama,two,ft,model",
]


def test_pretended_devices_agree_with_the_cpu_and_are_seldom_waited_for(tiny_retriever):
    program = Path(__file__).with_name("device_runs.py")
    environment = os.environ | {"TINY_RETRIEVER": tiny_retriever}
    subprocess.run([sys.executable, program, *CHECKS], check=True, env=environment)


def test_the_fullest_gpu_sizes_the_batch(monkeypatch):
    free = {torch.device("cuda", 0): 2**24, torch.device("cuda", 1): 2**20}
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda gpu: (free[gpu], 2**30))
    # torch holds this much in reserve, and can use it again.
    monkeypatch.setattr("torch.cuda.memory_reserved", lambda gpu: 3 * 2**20)
    monkeypatch.setattr("torch.cuda.memory_allocated", lambda gpu: 2 * 2**20)
    config = tiny.model().config

    def tokens(*devices):
        weights = [SimpleNamespace(device=device) for device in devices]
        model = SimpleNamespace(
            device=devices[0], config=config, dtype=torch.float32, parameters=lambda: weights
        )
        return Budget.fitting(model, "score", None).tokens

    roomy, full = free
    assert tokens(roomy, full, torch.device("meta")) == tokens(full)
    assert tokens(roomy) // tokens(full) == (16 + 1) // (1 + 1)


def test_our_adafactor_takes_torch_s_steps():
    torch.manual_seed(0)
    ours = [torch.randn(5, 3), torch.zeros(4), torch.randn(2, 3, 4), torch.randn(3)]
    theirs = [weight.clone() for weight in ours]
    # From the fifth step on, the rate is capped by the step's number.
    optimisers = Adafactor(ours, 0.45), torch.optim.Adafactor(theirs, 0.45)
    for step in range(8):
        # The last weight has a gradient at every other step.
        for own, other in zip(ours[: 3 + step % 2], theirs, strict=False):
            own.grad = torch.randn_like(own) * 10.0 ** (step % 3 - 2)
            other.grad = own.grad.clone()
        for optimiser in optimisers:
            optimiser.step()
        optimisers[1].zero_grad()
        torch.testing.assert_close(ours, theirs, atol=1e-7, rtol=1e-4)
