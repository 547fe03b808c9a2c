"""CUDA against the CPU. These need no network and no lm_eval."""

import os
from itertools import product

import pytest
import tiny
import torch
from device_cases import EDITORS, T5_EDITORS, exported, scores

from lm_eval_kecal.editors.base import MODES

# "cpu" tries these tests themselves, where there is no GPU.
DEVICE = os.environ.get("KECAL_TEST_DEVICE", "cuda")
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs a CUDA device"
)
CASES = [
    *product(["llama"], EDITORS, MODES),
    *product(tiny.BLANK_FILLERS, T5_EDITORS, MODES),
    *product([kind for kind in tiny.DENSE if kind != "llama"], EDITORS, ["single"]),
]


@pytest.fixture(autouse=True)
def _retriever(monkeypatch, tiny_retriever):
    monkeypatch.setenv("TINY_RETRIEVER", tiny_retriever)


@pytest.fixture
def _same_sampled_text(monkeypatch):
    """Rounding can change a drawn token, and with it the statistics and the edit."""

    def drawn(decoder, openings, length, top_k, random):
        tokens = torch.randint(3, tiny.VOCABULARY, (len(openings), length), generator=random)
        return tokens.tolist()

    for module in ("own_text", "rome.prompts"):
        monkeypatch.setattr(f"lm_eval_kecal.editors.{module}.sample_texts", drawn)


@pytest.mark.parametrize(("kind", "name", "mode"), CASES)
def test_cuda_agrees_with_the_cpu_at_any_batch_size(kind, name, mode, tmp_path):
    expected, _ = scores(tiny.model(kind), name, mode, tmp_path / "cpu")
    for size in (1, None):
        found, _ = scores(tiny.model(kind).to(DEVICE), name, mode, tmp_path, batch_size=size)
        assert found == pytest.approx(expected, abs=1e-2)


@pytest.mark.usefixtures("_same_sampled_text")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("kind", "name", "mode"), CASES)
def test_half_precision_stays_near_float32(kind, name, mode, dtype, tmp_path):
    exact, rounded = (
        scores(tiny.model(kind).to(DEVICE, own), name, mode, tmp_path / str(own))[0]
        for own in (torch.float32, dtype)
    )
    # The right answers' loglikelihoods. The model's own answers may be others in another dtype.
    assert sum(rounded[::2]) == pytest.approx(sum(exact[::2]), rel=0.1)


@pytest.mark.parametrize(("name", "mode"), [*product(sorted(EDITORS.keys() - {"serac"}), MODES)])
def test_a_warm_cache_gives_the_same_scores(name, mode, tmp_path):
    model = tiny.model().to(DEVICE)
    cold, warm = (scores(model, name, mode, tmp_path, state)[0] for state in ("cold", "warm"))
    assert warm == pytest.approx(cold, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["rome", "memit", "mend", "ft", "kn"])
def test_an_export_from_cuda_is_the_cpu_s(name, lora, tmp_path):
    found = exported(tiny.model().to(DEVICE), name, lora, tmp_path / "device")
    expected = exported(tiny.model(), name, lora, tmp_path / "cpu")
    if lora:
        # The same change has many factorings.
        found, expected = (
            {k: own[k.replace("lora_A", "lora_B")] @ own[k] for k in own if "lora_A" in k}
            for own in (found, expected)
        )
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)
