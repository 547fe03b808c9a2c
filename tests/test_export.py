"""`kecal export`, held to stock transformers and PEFT."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config, T5ForConditionalGeneration

from lm_eval_kecal.edit import Edit, LowRank, applied
from lm_eval_kecal.editors.ft import FineTuning
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.export import agreement, lora, merged, record, refusals
from lm_eval_kecal.export.target import replacing_export
from lm_eval_kecal.fingerprint import fingerprint
from lm_eval_kecal.harness.model import EditedLM

TOKENS = torch.arange(3, 35).view(2, 16)
FACTS = tiny.DEMO.facts[:2]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(command, tiny_folder, out):
    def run(*options, to=out, **changes):
        given = {"pretrained": tiny_folder, "facts": "demo", "edits": 2} | changes
        if given.get("editor", "rome") == "rome":
            # The default's key statistics are slow to gather.
            given = {"editor.steps": 3, "editor.variant": "r-rome"} | given
        text = ",".join(f"{key}={value}" for key, value in given.items() if value is not None)
        return command("export", "-a", text, "--device", "cpu", "-o", to, *options)

    return run


@pytest.fixture
def fitted(monkeypatch):
    """The loaded model and the joint edit of each export."""
    seen, fit = [], Experiment.joint_edit

    def watched(experiment, decoder):
        seen.append((decoder.model, fit(experiment, decoder)))
        return seen[-1][1]

    monkeypatch.setattr(Experiment, "joint_edit", watched)
    return seen


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(EditedLM, "__init__", lambda *_, **__: pytest.fail("It loaded the model."))


@torch.no_grad()
def assert_same_logits(loaded, model, edit, **inputs):
    with applied(model, [edit]):
        expected = model(TOKENS, **inputs).logits
    assert (expected - model(TOKENS, **inputs).logits).abs().max() > 0.01
    torch.testing.assert_close(loaded(TOKENS, **inputs).logits, expected, atol=2e-4, rtol=0)


def random_edit(decoder, size=0.1):
    """Of another rank in each module."""
    torch.manual_seed(1)
    names = [decoder.parts.mlp_input(0), decoder.architecture.mlp_output(1)]
    narrow = decoder.architecture.width
    wide = decoder.model.get_submodule(names[1]).weight.numel() // narrow
    shapes = zip(names, [(1, narrow, wide), (3, wide, narrow)], strict=True)
    return Edit(
        {n: LowRank(torch.randn(r, i), size * torch.randn(r, o)) for n, (r, i, o) in shapes}
    )


def recorded(folder):
    return json.loads((folder / record.NAME).read_text())


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_both_forms_give_the_overlays_logits(kind, tmp_path, out, recwarn):
    model = tiny.model(kind, num_hidden_layers=2)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with tiny.decoder(model) as decoder:
        edit = random_edit(decoder)
        whole = merged.merged(decoder, edit)
    merged.write_model(out, decoder, whole)
    lora.write_adapter(tmp_path, decoder, lora.as_adapter(edit), {"name": kind, "revision": None})
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())
    assert_same_logits(AutoModelForCausalLM.from_pretrained(out), model, edit)
    adapted = PeftModel.from_pretrained(tiny.model(kind, num_hidden_layers=2), tmp_path)
    assert_same_logits(adapted, model, edit)
    assert not [w for w in recwarn if "peft" in w.filename]


def test_the_command_writes_a_model_and_its_record(export, out, fitted, tiny_folder, facts_file):
    facts = facts_file({}, {"subject": "Chad", "prompt": "Chad lies in"}, {"target_new": "Rome"})
    status, printed, said = export(facts=facts, mode="sequential", token="hf_secret")
    assert (status, printed) == (0, f"{out}\n")
    loaded, content = AutoModelForCausalLM.from_pretrained(out), recorded(out)
    assert_same_logits(loaded, *fitted[0])
    assert loaded.config._attn_implementation == "sdpa"
    assert AutoTokenizer.from_pretrained(out).encode("Peru") == tiny.tokenizer("pieces").encode(
        "Peru"
    )
    assert content["base"]["fingerprint"] == fingerprint(tiny.model()) == fingerprint(fitted[0][0])
    assert content["base"]["name"] == Path(tiny_folder).name
    expected = {"format_version": 1, "editor": "rome", "mode": "sequential", "collapsed": False}
    assert expected.items() <= content.items()
    assert content["settings"]["steps"] == 3
    assert [fact["subject"] for fact in content["edited"]] == ["Peru", "Chad"]
    assert f"{content['held']} of 2 edits hold" in said
    assert {"generation_config.json", "model.safetensors"} <= set(content["files"])
    for path in out.iterdir():
        assert path.stat().st_mode == (out / record.NAME).stat().st_mode
        for private in (str(out.parents[1]), "hf_secret"):
            assert private.encode() not in path.read_bytes()


def test_the_command_writes_an_adapter(export, out, fitted):
    status, _, said = export("--lora")
    assert status == 0 and "rank 2, so vLLM needs --max-lora-rank 8" in said
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(out), *fitted[0])
    assert (recorded(out)["mode"], recorded(out)["rank"]) == ("batch", 2)
    assert "without --lora" in lora.serving_advice(513)


def test_mends_edits_as_an_adapter(export, out, fitted):
    settings = {f"editor.{key}": value for key, value in tiny.MEND.items()}
    assert export("--lora", editor="mend", **settings)[0] == 0
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(out), *fitted[0])
    assert str(out.parents[1]) not in (out / record.NAME).read_text()


def test_one_fact_in_single_mode_is_the_edit_that_a_run_scores(export, out):
    assert export(mode="single", edits=1, **{"editor.variant": "guarded"})[0] == 0
    assert (recorded(out)["edits"], recorded(out)["collapsed"]) == (1, False)
    with tiny.decoder(style="pieces") as decoder:
        editor = Rome(Rome.settings_type(**recorded(out)["settings"]), decoder.architecture)
        (edit,) = editor.fit(decoder, FACTS[:1])
    assert_same_logits(AutoModelForCausalLM.from_pretrained(out), tiny.model(), edit)


def test_fine_tuning_keeps_ties_and_generation_settings(export, out, fitted, tmp_path):
    base = tmp_path / "base"
    tiny.model("gpt2", num_hidden_layers=1).save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    (base / "generation_config.json").write_text('{"temperature": 0.6}')
    settings = {"editor.weights": "all", "editor.lr": 0.05}
    assert "2 of 2 edits hold" in export(pretrained=base, editor="ft", **settings)[2]
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert_same_logits(loaded, *fitted[0])
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert (
        load_file(out / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    )
    assert loaded.generation_config.temperature == 0.6


def test_fine_tuning_makes_an_adapter_of_one_matrix_only(export, out, fitted):
    status, _, said = export("--lora", editor="ft", **{"editor.weights": "all"})
    assert status == 2 and "whole weights" in said and not fitted
    assert export("--lora", editor="ft")[0] == 0
    assert_same_logits(PeftModel.from_pretrained(tiny.model(), out), *fitted[0])


@pytest.mark.parametrize("tied", [True, False])
def test_t5(export, out, fitted, tmp_path, tiny_folder, tied):
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=602, decoder_start_token_id=0, tie_word_embeddings=tied, **sizes)
    torch.manual_seed(0)
    model = T5ForConditionalGeneration(config)
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(602, 16) / 4)
    model.save_pretrained(tmp_path / "t5")
    tokenizer = AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.add_tokens(["<extra_id_0>", "<extra_id_1>"])
    tokenizer.save_pretrained(tmp_path / "t5")
    settings = {"editor.weights": "all", "editor.epochs": 2}
    assert export(pretrained=tmp_path / "t5", editor="ft", **settings)[0] == 0
    loaded = T5ForConditionalGeneration.from_pretrained(out)
    assert_same_logits(loaded, *fitted[0], decoder_input_ids=TOKENS)


def test_half_precision_stays_or_is_refused(export, out, monkeypatch):
    assert export(dtype="bfloat16")[0] == 0
    assert AutoModelForCausalLM.from_pretrained(out).dtype == torch.bfloat16
    earlier = recorded(out)
    monkeypatch.setattr(Rome, "fit_together", lambda _, decoder, *__: random_edit(decoder, 1e-5))
    status, _, said = export("--overwrite", dtype="bfloat16")
    assert status == 1 and "of the edit away" in said and "dtype=float32" in said
    assert recorded(out) == earlier and list(out.parent.iterdir()) == [out]


def test_an_export_that_answers_otherwise_is_refused():
    with tiny.decoder() as decoder:
        with pytest.raises(agreement.DisagreementError, match="mean log-probability by"):
            agreement.verified(decoder, FACTS, random_edit(decoder), Edit())
        settings = FineTuning.settings_type(weights="all", lr=0.05)
        editor = FineTuning(settings, decoder.architecture)
        (edit,) = editor.fit(decoder, FACTS[:1])
        assert agreement.verified(decoder, FACTS, edit, edit).holds == [True, False]
        with pytest.raises(agreement.DisagreementError, match="loses 1 of the edits"):
            agreement.verified(decoder, FACTS, edit, Edit())


def test_an_adapters_factors_fit_half_precision():
    delta = LowRank(torch.tensor([[1e-9, 3e-9], [0, 0]]), torch.tensor([[2e7, 1e7], [1, 1]]))
    own = lora.as_adapter(Edit({"m": delta})).deltas["m"]
    product = own.values.half().float().T @ own.keys.half().float()
    torch.testing.assert_close(product, delta.values.T @ delta.keys, rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("options", "changes", "reason"),
    [
        ((), {"editor": "ike"}, "text for the prompt"),
        ((), {"editor": "calinet"}, "extra slots"),
        ((), {"editor": "none"}, "changes no weights"),
        (("--peft",), {"delta": "other"}, "without delta="),
        (("--lora",), {"subfolder": "other"}, "without subfolder="),
        ((), {"facts": None}, "facts="),
        ((), {"mode": "single"}, "each of the 2 facts"),
        ((), {"peft": "adapter"}, "merge_and_unload"),
        ((), {"load_in_4bit": True}, "quantised"),
    ],
)
def test_refused_before_loading(export, out, no_loading, options, changes, reason):
    status, _, said = export(*options, **changes)
    assert status == 2 and reason in said
    assert not list(out.parent.iterdir())


def test_refused_bases(export, tmp_path, no_loading):
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "gptq"}}')
    assert "quantised" in export(pretrained=tmp_path)[2]
    with pytest.raises(InputError, match="offloaded"):
        refusals.check_loaded(tiny.model().to("meta"))


@pytest.mark.parametrize(
    ("edit", "reason"), [(Edit(prefix="So: "), "text for the prompt"), (Edit(), "changed nothing")]
)
def test_an_edit_is_checked_whatever_its_editor_declares(export, out, monkeypatch, edit, reason):
    monkeypatch.setattr(Rome, "fit_together", lambda *_: edit)
    status, _, said = export()
    assert status == 2 and reason in said and not out.exists()


def test_a_delta_is_not_merged_into_a_tied_weight():
    edit = Edit({"lm_head": LowRank(torch.ones(1, 32), torch.ones(1, tiny.VOCABULARY))})
    with pytest.raises(InputError, match="tied"):
        merged.merged(tiny.decoder(tiny.model("gpt2")), edit)


def write(folder, name, overwrite=False):
    with replacing_export(folder, overwrite, []) as partial:
        (partial / name).touch()
        record.write(partial, {})


def test_only_an_earlier_export_is_overwritten(export, out, tmp_path, tiny_folder, no_loading):
    out.mkdir()
    write(out, "first")
    assert "Give --overwrite" in export()[2]
    assert "base model" in export("--overwrite", pretrained=out)[2]
    (link := tmp_path / "link").symlink_to(out)
    write(link, "second", overwrite=True)
    assert record.files_in(out) == {"second", record.NAME}
    assert sorted(tmp_path.iterdir()) == [link, out] and link.is_symlink()
    (out / "README.md").touch()
    assert "did not write: README.md" in export("--overwrite")[2]
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    assert "no earlier export" in export("--overwrite", to=other)[2]
    assert "is a file" in export("--overwrite", to=out / "second")[2]
    assert "Cannot write" in export(to=out / "second" / "below")[2]


def test_a_failed_write_leaves_the_earlier_export(export, out, monkeypatch):
    def full(*_):
        raise SafetensorError("No space left on device")

    def busy(*_):
        raise OSError(16, "Device or resource busy")

    write(out, "first")
    monkeypatch.setattr(lora, "save_file", full)
    assert "No space left" in export("--overwrite", "--lora")[2]
    monkeypatch.setattr(Path, "replace", busy)
    with pytest.raises(InputError, match="busy"):
        write(out, "second", overwrite=True)
    assert record.files_in(out.parent) == {"out/first", f"out/{record.NAME}"}
