"""Offloaded, adapted and quantised bases give a plain model's results, or are refused."""

import pytest
import tiny
import torch
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, get_peft_model
from rank_runs import editor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.editors.easyedit import EasyEdit
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness import bases
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.plugins import Origin
from lm_eval_kecal.testing.evaluating import Evaluator

ALL_WEIGHTS = editor("ft", {"weights": "all"})
EDITORS = {
    "rome": editor("rome", {"steps": 3}) | {"mode": "sequential"},
    "memit": editor("memit", {"steps": 3, "spread": 1}),
    "mend": editor("mend", tiny.MEND),
    "calinet": editor("calinet", tiny.CALINET),
    "ike": editor("ike", {"demonstrations": 0}),
}


@pytest.fixture
def scores(evaluate):
    def run(name, **base):
        options = {"tasks": ["counterfact_original"], "limit": 2, "bootstrap_iters": 0}
        samples = evaluate(EDITORS[name] | base, **options)["samples"]["counterfact_original"]
        return [response[0] for sample in samples for response in sample["filtered_resps"]]

    return run


def loaded(model):
    return {"pretrained": model, "tokenizer": tiny.tokenizer("pieces")}


def test_weights_on_disk(scores, evaluate, tiny_folder, tmp_path):
    small = {"parallelize": True, "max_cpu_memory": "200KB", "offload_folder": str(tmp_path)}
    assert {*EditedLM(tiny_folder, **small).model.hf_device_map.values()} == {"cpu", "disk"}
    assert scores("rome", **small) == pytest.approx(scores("rome"), abs=1e-3)
    for refused in (EDITORS["mend"], ALL_WEIGHTS):
        with pytest.raises(InputError, match="offloaded"):
            evaluate(small | refused)


def test_an_adapter_on_the_edited_matrices(scores, tmp_path):
    lora = LoraConfig(target_modules=["down_proj", "up_proj"], init_lora_weights=False)
    adapted = get_peft_model(tiny.model(), lora)
    adapted.save_pretrained(tmp_path)
    easyedit = EasyEdit.__new__(EasyEdit)
    easyedit.architecture = Architecture.of(adapted.config)
    with pytest.raises(InputError, match="peft="):
        bases.check_adapter(easyedit, adapted)
    merged = adapted.merge_and_unload()
    bases.check_adapter(easyedit, merged)
    for name in ("rome", "mend"):
        expected = scores(name, **loaded(merged))
        assert scores(name, peft=str(tmp_path)) == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize("name", EDITORS)
def test_four_bits_give_what_their_weights_do_in_float32(scores, tiny_folder, name):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    four_bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    model, plain = EditedLM(tiny_folder, device="cpu", **four_bits).model, tiny.model()
    for place, weight in model.named_parameters():
        if weight.dtype == torch.uint8:
            whole = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            plain.get_parameter(place).data.copy_(whole)
    assert not plain.model.layers[0].mlp.up_proj.weight.equal(
        tiny.model().model.layers[0].mlp.up_proj.weight
    )
    assert scores(name, **four_bits) == pytest.approx(scores(name, **loaded(plain)), abs=1e-2)


def test_eight_bits_come_close(scores):
    pytest.importorskip("bitsandbytes")
    rounded, exact = scores("mend", load_in_8bit=True), scores("mend")
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.5)


def test_the_fixture_refuses_an_editor_that_the_loaded_base_does_not_take(tmp_path):
    model = tiny.model()
    model.config.quantization_config = {"quant_method": "awq"}
    with pytest.raises(InputError, match=r"editor=rome needs gradients.* awq"):
        Evaluator(tmp_path).evaluate(facts="demo", limit=1, **loaded(model))


def test_a_plugins_editor_needs_gradients_unless_it_says_otherwise():
    class Prompter(Editor):
        name, fit, origin = "prompter", None, Origin("theirs", "1")

    config = tiny.model().config
    architecture = Architecture.of(config)
    theirs = Prompter(Settings(), architecture)
    for stored in (None, {"quant_method": "bitsandbytes"}):
        config.quantization_config = stored
        bases.check_base(theirs, config, None, {})
    config.quantization_config = {"quant_method": "gptq"}
    with pytest.raises(InputError, match=r"editor=prompter .* gptq.* needs_gradients = False"):
        bases.check_base(theirs, config, None, {})
    Prompter.needs_gradients = False
    for taken in (theirs, make_editor("none", architecture), make_editor("ike", architecture)):
        bases.check_base(taken, config, None, {})


def test_the_switches_become_the_config_that_transformers_takes(tiny_folder, monkeypatch):
    with pytest.raises(TypeError, match="load_in_4bit"):
        HFLM(tiny_folder, device="cpu", load_in_4bit=True)
    asked = {}
    monkeypatch.setattr(bases, "find_spec", lambda name: True)
    monkeypatch.setattr(
        "transformers.AutoModelForCausalLM.from_pretrained",
        lambda *_, **options: asked.update(options) or tiny.model(),
    )
    EditedLM(tiny_folder, load_in_4bit=True, bnb_4bit_compute_dtype="bfloat16")
    config = asked["quantization_config"]
    assert config.load_in_4bit and config.bnb_4bit_compute_dtype == torch.bfloat16
    assert "load_in_4bit" not in asked


@pytest.mark.parametrize(
    ("arguments", "stored", "cause"),
    [
        (ALL_WEIGHTS | {"load_in_4bit": True}, None, "editor=ft .* load_in_4bit"),
        (ALL_WEIGHTS, "bitsandbytes", "editor=ft .* bitsandbytes"),
        ({"editor": "rome"}, "awq", "editor=rome needs gradients.* awq"),
        ({"editor": "serac"}, "awq", "editor=serac needs gradients"),
        ({"editor": "mend", "gptqmodel": True}, None, "editor=mend .* gptqmodel"),
        ({"load_in_8bit": True}, "bitsandbytes", "quantised already"),
        ({"load_in_8bit": True}, None, "pip install bitsandbytes"),
        ({"load_in_8bit": True, "load_in_4bit": True}, None, "Cannot quantise"),
        ({"load_in_4bit": True, "bnb_4bit_type": "nf4"}, None, "bnb_4bit_quant_type"),
        ({"bnb_4bit_quant_type": "nf4"}, None, "needs load_in_4bit"),
    ],
)
def test_refused_before_the_weights_load(tmp_path, monkeypatch, arguments, stored, cause):
    monkeypatch.setattr(bases, "find_spec", lambda name: None)
    config = tiny.model().config
    if stored:
        config.quantization_config = {"quant_method": stored}
    config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match=cause):
        EditedLM(str(tmp_path), **arguments)
