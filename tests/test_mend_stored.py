"""A trained editor's life: the cache, its file, `kecal train`, and EasyEdit's settings."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.mend.training import Trainer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.fingerprint import fingerprint

FACTS, TRAINING = tiny.DEMO.facts[:2], tiny.DEMO_TRAINING.facts
DATA = Path(__file__).with_name("data")
MODEL_ARGS = {"editor": "mend"} | {f"editor.{name}": value for name, value in tiny.MEND.items()}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def steps(monkeypatch):
    """The training steps taken. Training is interrupted at those in `steps.stop_at`."""

    class Steps(list):
        stop_at = ()

    taken, step = Steps(), Trainer.step

    def counted(self):
        taken.append(self.steps_done)
        if len(taken) in taken.stop_at:
            raise KeyboardInterrupt
        step(self)

    monkeypatch.setattr(Trainer, "step", counted)
    return taken


def trained(model=None, training=TRAINING, style="bytes", **settings):
    with tiny.decoder(model, style) as decoder:
        editor = make_editor("mend", decoder.architecture, tiny.MEND | settings)
        return editor.trained(decoder, training)


def fit_with(path, model=None, facts=FACTS, **settings):
    with tiny.decoder(model) as decoder:
        editor = make_editor("mend", decoder.architecture, {"path": str(path)} | settings)
        return editor.fit(decoder, facts)


def tuned():
    model = tiny.model()
    model.model.layers[0].self_attn.q_proj.weight.data[3, 5] += 0.05
    return model


def test_it_trains_once_for_each_model_setting_and_set_of_facts(steps):
    first = trained()
    assert trained().sha256 == first.sha256 and len(steps) == tiny.MEND["steps"]
    others = [
        trained(tuned()),
        trained(tiny.model().bfloat16()),
        trained(style="pieces"),
        trained(tiny.model(rms_norm_eps=0.1)),
        trained(seed=1),
        trained(training=TRAINING[1:]),
    ]
    assert len({editor.path for editor in (first, *others)}) == 7


def test_interrupted_training_resumes_to_the_same_bytes(steps, cache):
    settings = {"steps": 7, "validate_every": 2}
    whole = trained(**settings).sha256
    shutil.rmtree(cache)
    steps.clear()
    steps.stop_at = (4, 8)
    for _ in steps.stop_at:
        with pytest.raises(KeyboardInterrupt):
            trained(**settings)
    assert trained(**settings).sha256 == whole
    assert steps == [0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6]
    assert not list(cache.rglob("*.checkpoint"))


def test_the_fingerprint_sees_one_weight_but_not_bfloat16():
    assert fingerprint(tiny.model()) == fingerprint(tiny.model().bfloat16()) != fingerprint(tuned())


def test_weights_that_change_between_two_uses_of_a_decoder_are_seen():
    decoder = tiny.decoder()
    with decoder:
        before = decoder.fingerprint
    decoder.model.load_state_dict(tuned().state_dict())
    with decoder:
        assert decoder.fingerprint != before


def test_an_editor_for_another_model_is_refused_by_name():
    model = tiny.model()
    model.name_or_path = "acme/base"
    path = trained(model).path
    for other in (tuned(), tiny.model("gpt2")):
        with pytest.raises(InputError, match=r"trained for acme/base \(fingerprint \w{12}\), not"):
            fit_with(path, other)


def test_an_editor_for_another_tokenizer_is_refused():
    with pytest.raises(InputError, match="not for a model with this tokenizer"):
        fit_with(trained(style="pieces").path)


def test_adapters_of_other_strengths_have_other_fingerprints():
    def adapted(alpha):
        config = LoraConfig(lora_alpha=alpha, target_modules=["q_proj"], init_lora_weights=False)
        return fingerprint(get_peft_model(tiny.model(), config).get_base_model())

    assert adapted(8) == adapted(8) != adapted(64)


def test_training_needs_no_progress_bar(monkeypatch):
    monkeypatch.setattr("lm_eval_kecal.progress.tqdm", lambda **_: tqdm(disable=True))
    assert trained().header.figures["steps"] == tiny.MEND["steps"]


def test_an_editor_that_saw_a_fact_under_test_is_refused():
    with pytest.raises(InputError, match=r"trained on 1 of the facts under test.*Romania"):
        fit_with(trained().path, facts=[*FACTS, TRAINING[0]])


def test_a_fact_under_test_in_the_training_file_is_not_trained_on(evaluate, facts_file):
    overlap = facts_file({"subject": "Romania", "prompt": TRAINING[0].prompt, "ground_truth": "x"})
    arguments = MODEL_ARGS | {"facts": overlap, "train_facts": "demo"}
    results = evaluate(arguments, tasks=["counterfact_original"])
    record = results["configs"]["counterfact_original"]["metadata"]["kecal"]["trained"]
    assert record["training_facts"] + record["validation_facts"] == len(TRAINING) - 1


def test_a_setting_that_the_file_was_not_trained_with_is_refused():
    with pytest.raises(InputError, match=r"trained with rank=4\. Leave editor\.rank out"):
        fit_with(trained().path, rank=5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"format": "other"}, "is no MEND editor"),
        ({"settings": None}, "damaged: its settings"),
        ({"shapes": {"model.layers.3.mlp.up_proj": [3, 4]}}, "damaged: its tensors"),
    ],
)
def test_a_changed_header_is_refused(tmp_path, change, message):
    path = trained().path
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["kecal"])
    save_file(load_file(path), tmp_path / "changed", {"kecal": json.dumps(header | change)})
    with pytest.raises(InputError, match=message):
        fit_with(tmp_path / "changed")


def test_a_missing_cut_off_or_pickled_file_is_refused(tmp_path):
    (tmp_path / "cut").write_bytes(trained().path.read_bytes()[:-100])
    torch.save({"model": {}}, tmp_path / "pickle")
    for name in ("missing", "cut", "pickle", "cache"):
        with pytest.raises(InputError, match=f"Cannot read the MEND editor .*{name}"):
            fit_with(tmp_path / name)


def test_a_cache_that_cannot_be_written_shows_before_training(cache, steps):
    cache.write_text("")
    with pytest.raises(InputError, match="Set KECAL_CACHE"):
        trained()
    assert not steps


def test_an_editor_stored_in_format_1_makes_the_edit_that_it_made_then():
    expected = json.loads((DATA / "mend_format_1.json").read_text())
    model = tiny.model(**expected["model"])
    # Not random, which a new torch or transformers could draw otherwise.
    for index, (_, weights) in enumerate(sorted(model.named_parameters())):
        weights.data = (torch.arange(weights.numel()) * (index + 7) % 31 - 15).view_as(weights) / 64
    (edit,) = fit_with(DATA / "mend_format_1.safetensors", model, FACTS[:1])
    norms = {name: (d.keys.T @ d.values).norm().item() for name, d in edit.deltas.items()}
    assert norms == pytest.approx(expected["norms"], rel=1e-3)


def test_kecal_train_makes_the_editor_that_lm_eval_then_uses(
    command, evaluate, tiny_folder, steps, tmp_path
):
    arguments = MODEL_ARGS | {"pretrained": tiny_folder, "facts": "demo"}
    typed = ",".join(f"{name}={value}" for name, value in arguments.items())
    typed_in = ["train", "mend", "--model_args", typed, "--device", "cpu", "-o", tmp_path / "own"]
    status, out, err = command(*typed_in)
    assert (status, out.strip()) == (0, str(tmp_path / "own")) and "locality KL" in err
    cached = evaluate(MODEL_ARGS)
    by_path = evaluate({"editor": "mend", "editor.path": str(tmp_path / "own")})
    assert len(steps) == tiny.MEND["steps"]
    assert cached["results"] == by_path["results"]
    records = [r["configs"]["counterfact_original"]["metadata"]["kecal"] for r in (cached, by_path)]
    assert records[0]["trained"] == records[1]["trained"]
    assert records[1]["settings"] == records[0]["settings"] | {"path": str(tmp_path / "own")}
    assert command(*typed_in)[::2] == (
        2,
        f"Error: {tmp_path / 'own'} exists. Give -o a new name.\n",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["rome"], "Valid: mend"), (["mend", "--model_args", "editor=ike"], "Take editor=")],
)
def test_kecal_train_refuses_other_editors(command, arguments, message):
    status, _, err = command("train", *arguments)
    assert status == 2 and message in err


def from_easyedit(tmp_path, **changes):
    matrices = [f"transformer.h.{n}.mlp.{m}.weight" for n in (10, 11) for m in ("c_proj", "c_fc")]
    hparams = {"alg": "MEND", "archive": None, "inner_params": matrices, "lr": "1e-6", "rank": 64}
    hparams |= {"edit_lr": "1e-4", "cedit": 0.2, "max_iters": 1000, "accumulate_bs": 5}
    (tmp_path / "mend.yaml").write_text(yaml.safe_dump(hparams | changes))
    return make_editor("mend", Architecture("gpt2", 12, 768), hparams=tmp_path / "mend.yaml")


def test_an_easyedit_file_gives_its_sizes_and_rates(tmp_path):
    expected = {"blocks": 2, "lr": 1e-6, "rank": 64, "rate": 1e-4, "edit_weight": 0.2}
    expected |= {"steps": 200, "examples": 5}
    assert from_easyedit(tmp_path).settings.model_dump(exclude_defaults=True) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"archive": "results/gpt2"}, "is a pickle"),
        ({"n_hidden": 2}, "takes only 1"),
        ({"accumulate_bs": 0}, "whole number"),
        ({"inner_params": ["transformer.h.11.mlp.c_fc.weight"]}, "all MLP matrices"),
    ],
)
def test_an_easyedit_file_for_another_network_is_refused(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        from_easyedit(tmp_path, **change)
