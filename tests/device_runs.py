"""Runs checks on pretended devices, and prints those that fail.

Each argument is one check, as `every_check` words them. With none, all are run.
"""

import sys
import traceback
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

import pytest
import tiny
import torch
from device_cases import EDITORS, T5_EDITORS, caching_in, experiment_for, exported, scores
from pretend_devices import FIRST, SECOND, placed, pretending
from torch.nn.attention import SDPBackend

from lm_eval_kecal.editors.base import MODES
from lm_eval_kecal.engine import batching
from lm_eval_kecal.progress import without_progress_bars
from lm_eval_kecal.scoring import Probe, score

TOLERANCES = {"float32": 1e-4, "bfloat16": 1e-2}
# What a run does once for each weight or stored tensor.
ONCE_A_RUN = ("lm_eval_kecal/fingerprint.", "lm_eval_kecal/tensor_files.")
# By editor: the setting that counts its steps, and how many read-backs one more may cost.
STEPS = {
    "rome": ("steps", 1),
    "memit": ("steps", 2),  # It searches twice.
    "ft": ("epochs", 1),
    "ft-all": ("epochs", 1),
    "kn": ("steps", 0),
    "mend": ("steps", 0),
    "calinet": ("steps", 0),
    "serac": ("steps", 0),
}


def on_devices(kind, dtype, devices):
    blocks = {"one": None, "two": 1 if kind in tiny.BLANK_FILLERS else 2}[devices]
    return placed(tiny.model(kind).to(getattr(torch, dtype)), blocks)


@cache
def on_cpu(kind, dtype, name, mode):
    model = tiny.model(kind).to(getattr(torch, dtype))
    return scores(model, name, mode, ROOT / f"{kind} {dtype}")


def agrees(kind, dtype, devices, name, mode, cached=False):
    expected, texts = on_cpu(kind, dtype, name, mode)
    with pretending():
        model, folder = on_devices(kind, dtype, devices), ROOT / f"{kind} {dtype} {devices}"
        for state in ("cold", "warm") if cached else (None,):
            found, generated = scores(model, name, mode, folder, state)
            # The right answers' loglikelihoods. In bfloat16, a near tie may change the model's own.
            assert found[::2] == pytest.approx(expected[::2], rel=TOLERANCES[dtype]), found
            if dtype == "float32":
                assert found == pytest.approx(expected, rel=TOLERANCES[dtype]), found
                assert generated == texts


def exports(kind, devices, name, form):
    expected = exported(tiny.model(kind), name, form == "lora", Path(mkdtemp(dir=ROOT)))
    with pretending():
        model = on_devices(kind, "float32", devices)
        found = exported(model, name, form == "lora", Path(mkdtemp(dir=ROOT)))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def fitting_read_backs(name, facts, depth, steps):
    changes = {STEPS[name][0]: steps} | {
        "memit": {"spread": depth - 1, "layer": depth - 2},
        "mend": {"blocks": depth - 1},
        "serac": {"blocks": depth - 1},
        "kn": {"first_layer": 0},
    }.get(name, {})
    with (
        pretending() as counts,
        caching_in(mkdtemp(dir=ROOT)),
        tiny.decoder(placed(tiny.model(num_hidden_layers=depth))) as decoder,
    ):
        editor = experiment_for(decoder, name, "single", **changes).editor
        if name == "memit":
            # It factorises its statistics once for each layer, and keeps them.
            editor.fit(decoder, [tiny.DEMO.facts[0]])
            counts.clear()
        # Slots and whole weights are the only edits that share no batch.
        fit = editor.fit_together if editor.edits_hold in ("slots", "weights") else editor.fit
        fit(decoder, tiny.DEMO.facts[:facts], tiny.DEMO_TRAINING.facts)
        return {place: n for place, n in counts.items() if not place.startswith(ONCE_A_RUN)}


def fits_without_waiting(name):
    """With twice the facts, one more layer and one more step."""
    # CaliNet looks for rivals at every step of a training that is shorter than this.
    steps = 4 if name == "calinet" else 2
    with patch("lm_eval_kecal.editors.calinet.training.SEARCHES", 1):
        few, many = (fitting_read_backs(name, 1 + n, 2 + n, steps + n) for n in (0, 1))
    assert few and sum(many.values()) - sum(few.values()) <= STEPS[name][1], (few, many)


def decodes_with_one_read_back_a_step(kind):
    probes = [Probe(f.prompt, f" {f.target_new}", decoding="free") for f in tiny.DEMO.facts[:3]]
    with pretending() as counts, tiny.decoder(placed(tiny.model(kind))) as decoder:
        decoder.head_rows = 2
        with patch.object(decoder, "read", wraps=decoder.read) as read:
            score(decoder, probes)
        # transformers looks at the padding that T5's encoder is given.
        counts.pop("engine/blanks.encode", None)
        assert counts.total() == read.call_count > 1, (counts, read.call_count)


def is_strict():
    with pretending() as counts:
        x, y = (torch.eye(2).to(device) for device in (FIRST, SECOND))
        for refused in (
            lambda: x + y,
            lambda: x + torch.eye(2),
            lambda: torch.stack([x.sum(), torch.zeros(())]),
            lambda: torch.eye(2)[x.long()],
            lambda: x.multinomial(1, generator=torch.Generator()),
            lambda: x.numpy(),
            lambda: x.long() @ x.long(),
            lambda: torch.linalg.qr(x.bfloat16()),
        ):
            with pytest.raises((RuntimeError, TypeError), match=r"mixes|CUDA|generator|numpy"):
                refused()
        torch.linalg.solve_ex(x, x[[1, 0]] * torch.tensor(2.0)).result.to(SECOND)
        assert not counts, counts
        read = x.sum().item(), x.tolist(), bool(x.any()), x.cpu(), x.nonzero(), x[x > 0]
        torch.linalg.solve(x, x), torch.empty(2, 2).copy_(x)
        assert counts.total() == len(read) + 2, counts


def every_check():
    yield "is_strict"
    yield from (f"decodes_with_one_read_back_a_step,{kind}" for kind in ("llama", "t5"))
    yield from (f"fits_without_waiting,{name}" for name in STEPS)
    for kind, names in (("llama", EDITORS), ("t5", T5_EDITORS)):
        for case in product([kind], TOLERANCES, ("one", "two"), names, MODES):
            # SERAC's edits hold a router, which no cache keeps.
            yield ",".join(["agrees", *case, *["cached"] * ("serac" not in case)])
    for kind, name in product(("gpt2", "opt/350m"), EDITORS):
        yield f"agrees,{kind},float32,two,{name},sequential"
    for devices in ("one", "two"):
        for name, form in product(("rome", "memit", "mend", "ft", "kn"), ("model", "lora")):
            yield f"exports,llama,{devices},{name},{form}"
        yield from (f"exports,t5,{devices},{own}" for own in ("ft,lora", "ft-all,model"))


if __name__ == "__main__":
    failed = False
    with (
        TemporaryDirectory() as root,
        without_progress_bars(),
        # A GPU's batches, and on both sides the same kernels, so that bfloat16 rounds alike.
        patch.dict(batching.CPU_TOKENS, dict.fromkeys(batching.CPU_TOKENS, batching.GPU_TOKENS)),
        patch("lm_eval_kecal.engine.decoder.SDPA_KERNELS", [SDPBackend.MATH]),
        patch("lm_eval_kecal.engine.decoder.faster_forwards", lambda model: {}),
        patch("lm_eval_kecal.editors.own_text.TEXT_LENGTH", 6),
    ):
        ROOT = Path(root)
        for case in sys.argv[1:] or every_check():
            check, *arguments = case.split(",")
            try:
                globals()[check](*arguments)
            except Exception:
                failed = True
                print(f"FAILED {case}\n{traceback.format_exc()}", flush=True)
    sys.exit(failed)
