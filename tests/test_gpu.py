"""CUDA against the CPU. These need no network and no lm_eval."""

import pytest
import tiny
import torch

from lm_eval_kecal import likelihoods
from lm_eval_kecal.edit import applied
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.likelihoods import Continuation
from lm_eval_kecal.scoring import Probe, score

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
FACTS = tiny.DEMO.facts[:6]


def loglikelihoods(model, name, settings, **options):
    with tiny.decoder(model, **options) as decoder:
        editor = make_editor(name, decoder.architecture, settings)
        edits = editor.fit(decoder, FACTS, tiny.DEMO_TRAINING.facts)
        probes = [
            Probe(query, f" {fact.target_new}", edit)
            for fact, edit in zip(FACTS, edits, strict=True)
            for query in (fact.prompt, *fact.paraphrases)
        ]
        return torch.tensor([result.loglikelihood for result in score(decoder, probes)])


@pytest.fixture(
    params=[
        "none",
        "rome",
        "rome with generated contexts",
        "ike",
        "mend",
        "memit",
        "kn",
        "calinet",
        "ft",
    ]
)
def editor(request, tiny_retriever):
    return {
        "none": ("none", {}),
        "rome": ("rome", {"steps": 4}),
        "rome with generated contexts": ("rome", {"steps": 3, "context_templates": None}),
        "ike": ("ike", {"demonstrations": 3, "retriever": tiny_retriever}),
        "mend": ("mend", tiny.MEND),
        "memit": ("memit", {"steps": 4}),
        "kn": ("kn", {"steps": 2}),
        "calinet": ("calinet", tiny.CALINET),
        "ft": ("ft", tiny.FT),
    }[request.param]


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_cuda_agrees_with_the_cpu_at_any_batch_size(kind, editor):
    expected = loglikelihoods(tiny.model(kind), *editor)
    for batch_size in (2, None):
        on_gpu = loglikelihoods(tiny.model(kind).cuda(), *editor, batch_size=batch_size)
        torch.testing.assert_close(on_gpu, expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("kind", tiny.BLANK_FILLERS)
@pytest.mark.parametrize("editor", ["none", "calinet", "ft"], indirect=True)
def test_t5_on_cuda_agrees_with_the_cpu(kind, editor):
    on_gpu, expected = (loglikelihoods(tiny.model(kind).to(d), *editor) for d in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, expected, atol=1e-2, rtol=0)


@pytest.mark.parametrize("mode", ["batch", "sequential"])
def test_a_joint_edit_on_cuda_scores_as_on_the_cpu(mode):
    def scores(model):
        with tiny.decoder(model) as decoder:
            editor = make_editor("mend", decoder.architecture, tiny.MEND)
            edit = joint_edit(editor, decoder, FACTS, tiny.DEMO_TRAINING.facts, mode)
            texts = [Continuation(tuple(decoder.tokenizer.encode(f.prompt)), 2) for f in FACTS]
            with applied(model, [edit]):
                return [value for value, _ in likelihoods.loglikelihoods(decoder, texts)]

    assert scores(tiny.model().cuda()) == pytest.approx(scores(tiny.model()), abs=1e-2)


@pytest.mark.parametrize("kind", tiny.DENSE)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
# Generated contexts are other texts in another dtype.
@pytest.mark.parametrize("editor", ["none", "rome", "ike", "mend"], indirect=True)
def test_half_precision_stays_near_float32(kind, dtype, editor):
    exact = loglikelihoods(tiny.model(kind).cuda(), *editor)
    rounded = loglikelihoods(tiny.model(kind).to("cuda", dtype), *editor)
    assert rounded.mean().item() == pytest.approx(exact.mean().item(), rel=0.03)
