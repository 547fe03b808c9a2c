"""Whole runs through lm-eval: what they report, and what they refuse."""

import json
import math
import shutil

import numpy as np
import plain
import pytest
import tiny
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from peft import LoraConfig, get_peft_model

from lm_eval_kecal import ace, ece, mcs
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.task import FactTask

ORIGINAL, PARAPHRASE = "counterfact_original", "counterfact_paraphrase"
CORE = ["acc", "conf", "ece", "ace", "mcs"]
SMOLLM = "HuggingFaceTB/SmolLM2-135M"


def responses(results, index=0):
    samples = [sample for task in results["samples"].values() for sample in task]
    return [(sample["arguments"][index], sample["filtered_resps"][index]) for sample in samples]


def assert_equal_to_stock(logged, stock):
    requests = [Instance("loglikelihood", {}, arguments, 0) for arguments, _ in logged]
    for (_, ours), theirs in zip(logged, stock.loglikelihood(requests), strict=True):
        assert ours == (pytest.approx(theirs[0], abs=2e-4), theirs[1])


@pytest.mark.parametrize("name", ["openai-community/gpt2", SMOLLM])
def test_without_an_editor_loglikelihoods_equal_stock_hf(evaluate, name):
    results = evaluate({"pretrained": name, "editor": None}, limit=16)
    assert [answer for (_, answer), _ in responses(results)[:16]] == [
        f" {fact.ground_truth}" for fact in tiny.DEMO.facts[:16]
    ]
    assert_equal_to_stock(responses(results), HFLM(name, device="cpu", dtype="float32"))
    assert results["results"][ORIGINAL]["mcs_shift,none"] == 0
    assert results["results"][ORIGINAL]["acc,none"] > 0
    assert len(results["config"]["model_sha"]) == 40


@pytest.mark.parametrize("editor", ["rome", "ike"])
def test_before_is_the_base_model_and_after_is_not(evaluate, tiny_folder, editor):
    results = evaluate({"editor": editor})
    assert_equal_to_stock(responses(results, 1), HFLM(tiny_folder, device="cpu"))
    for (context, answer), (edited, _) in responses(results):
        base = plain.loglikelihood(tiny.model(), tiny.tokenizer("pieces"), context, answer)
        assert abs(edited - base) > 1e-3


@pytest.mark.parametrize("confidence", ["answer", "token_mean", "first_token"])
def test_the_table_follows_from_the_samples(evaluate, confidence, monkeypatch):
    # The three cases share their edits.
    monkeypatch.setenv("KECAL_EDIT_CACHE_GB", "1")
    arguments = {"pretrained": "openai-community/gpt2", "confidence": confidence, "bins": 4}
    results = evaluate(arguments | {"editor.steps": 6}, limit=12, tasks=[PARAPHRASE])
    table, samples = results["results"][PARAPHRASE], results["samples"][PARAPHRASE]
    gaps = {}
    for when in ("", "pre_"):
        conf, acc = (
            np.array([sample[when + name] for sample in samples]) for name in ("conf", "acc")
        )
        expected = [acc.mean(), conf.mean(), ece(conf, acc, 4), ace(conf, acc, 4), mcs(conf, acc)]
        assert [table[f"{when}{name},none"] for name in CORE] == pytest.approx(expected)
        gaps[when] = conf - acc
    shifts = gaps[""] - gaps["pre_"]
    assert table["mcs_shift,none"] == pytest.approx(table["mcs,none"] - table["pre_mcs,none"])
    assert table["mcs_shift_stderr,none"] == pytest.approx(shifts.std(ddof=1) / 12**0.5)
    for name in (*CORE, *(f"pre_{name}" for name in CORE), "token_acc"):
        assert table[f"{name}_stderr,none"] > 0
    for sample in samples:
        loglikelihood, greedy = sample["filtered_resps"][0]
        if confidence == "answer":
            assert sample["acc"] == greedy == (sample["doc"]["said"] == f" {sample['target']}")
            assert (sample["conf"] == pytest.approx(math.exp(loglikelihood))) == greedy


def test_results_record_what_was_measured(evaluate):
    results = evaluate({"editor.layer": 2, "bins": 5})
    record = results["configs"][ORIGINAL]["metadata"]["kecal"]
    assert (record["format_version"], record["editor"], record["bins"]) == (1, "rome", 5)
    assert (record["settings"]["layer"], record["settings"]["kl_weight"]) == (2, 0.0625)
    assert record["facts"] == {"name": "demo", "sha256": tiny.DEMO.sha256, "count": 64}
    assert results["results"][ORIGINAL]["alias"] == f"{ORIGINAL} (facts=demo)"
    generated = evaluate({"editor.context_templates": None}, limit=1)["configs"][ORIGINAL]
    assert len(generated["metadata"]["kecal"]["settings"]["context_templates"]) == 21
    record = evaluate({"editor": "ike"})["configs"][ORIGINAL]["metadata"]["kecal"]
    assert record["train_facts"]["sha256"] == tiny.DEMO_TRAINING.sha256


def test_two_tasks_fit_each_edit_once(evaluate, monkeypatch, capsys):
    fitted, fit = [], Rome.fit

    def counting(self, decoder, facts, training):
        fitted.extend(facts)
        return fit(self, decoder, facts, training)

    monkeypatch.setattr(Rome, "fit", counting)
    assert set(evaluate()["results"]) == {ORIGINAL, PARAPHRASE}
    assert fitted == list(tiny.DEMO.facts[:4])
    assert "4/4 [00:00<00:00" in capsys.readouterr().err.split("Editing with ROME")[-1]


def test_facts_without_old_answers_have_no_pre_metrics(evaluate, facts_file):
    path = facts_file({}, {"target_new": "[1]"})
    results = evaluate({"facts": path}, tasks=[ORIGINAL])
    assert not [name for name in results["results"][ORIGINAL] if "pre_" in name or "shift" in name]
    assert responses(results)[1][0] == ("The capital of Peru is", " [1]")
    with pytest.raises(InputError, match=r"'Oslo'.* no old answer"):
        evaluate({"facts": path, "editor": "none"}, tasks=[ORIGINAL])
    with pytest.raises(InputError, match=r"'Oslo'.* no paraphrase"):
        evaluate({"facts": path})


def test_a_collapse_is_reported_by_fact(evaluate, facts_file, caplog):
    path = facts_file({}, {"subject": "Europe", "prompt": "Europe is a part of"})
    arguments = {
        "pretrained": "openai-community/gpt2",
        "facts": path,
        "editor.steps": 20,
        "editor.context_templates": None,
    }
    results = evaluate(arguments | {"editor.variant": "easyedit"}, tasks=[ORIGINAL])
    assert [sample["collapsed"] for sample in results["samples"][ORIGINAL]] == [0, 1]
    assert results["results"][ORIGINAL]["collapsed,none"] == 0.5
    assert "'Europe is a part of' -> 'Oslo' collapsed" in caplog.text


@pytest.fixture
def without_weights(tiny_folder, tmp_path):
    ignore = shutil.ignore_patterns("*.safetensors")
    return str(shutil.copytree(tiny_folder, tmp_path / "model", ignore=ignore))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"editor": "mind"}, "Did you mean 'mend'\\? Valid: none, rome, ike, mend, calinet, ft"),
        ({"editor.stepz": 1}, "Did you mean 'steps'"),
        ({"editor.layer": 9}, "below 3"),
        ({"layer": 1}, r"write editor\.layer"),
        ({"confidence": "max"}, "answer, token_mean, first_token"),
        ({"mode": "all"}, "Valid: single"),
        ({"bins": 0}, "bins must be"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"facts": ""}, "facts= is empty"),
        ({"hparams": "missing.yaml"}, "Cannot read missing.yaml"),
        ({"editor": "ike", "facts": "demo", "train_facts": "nowhere"}, "No facts named"),
        ({"tp_plan": "auto"}, "tensor-parallel"),
    ],
)
def test_bad_arguments_are_refused_before_the_weights_load(without_weights, arguments, message):
    with pytest.raises(InputError, match=message):
        EditedLM(without_weights, **arguments)


def test_a_bad_fact_is_named_before_the_model_loads(evaluate, facts_file, monkeypatch, tmp_path):
    path = facts_file({}, {"subject": "Chile"})
    (tmp_path / "wiki_counterfact").mkdir()
    shutil.copy(path, tmp_path / "wiki_counterfact/test_cf.json")
    monkeypatch.setenv("KECAL_DATA", str(tmp_path))
    own = {"task": "own", "class": FactTask, "dataset_path": path, "doc_to_text": "prompt"}
    for facts, task in ((path, ORIGINAL), (None, ORIGINAL), (None, "counterfact"), (None, own)):
        with pytest.raises(InputError, match=r"record 1 .*subject 'Chile'"):
            evaluate({"pretrained": str(tmp_path / "no model"), "facts": facts}, tasks=[task])


def test_a_task_of_ones_own_brings_its_facts_and_hides_no_key(evaluate, facts_file):
    own = {"task": "own", "task_alias": "Mine", "class": FactTask, "doc_to_text": "prompt"}
    own["dataset_path"] = facts_file({})
    table = evaluate({"facts": None}, tasks=[own])["results"]["own"]
    assert (table["alias"], table["sample_len"]) == ("Mine", 1)
    with pytest.raises(InputError, match="'test_split'"):
        evaluate(tasks=[own | {"test_split": "train"}])


def test_a_misspelt_model_argument_is_refused(tiny_folder):
    with pytest.raises(InputError, match=r"'editer'\. Did you mean 'editor'"):
        EditedLM(tiny_folder, editer="ike")


def test_a_model_in_memory_gives_the_same_results(evaluate, task_manager):
    lm = EditedLM(
        tiny.model(), tokenizer=tiny.tokenizer("pieces"), facts="demo", **{"editor.steps": 4}
    )
    results = simple_evaluate(lm, tasks=["counterfact"], limit=4, task_manager=task_manager)
    assert json.dumps(results["results"]) == json.dumps(evaluate()["results"])


def test_hf_arguments_reach_the_edited_model(evaluate, tiny_folder, tmp_path):
    lora = LoraConfig(target_modules=["down_proj", "q_proj"], init_lora_weights=False)
    get_peft_model(tiny.model(), lora).save_pretrained(tmp_path)
    for hf_args in ({"peft": str(tmp_path)}, {"add_bos_token": False}):
        stock = HFLM(tiny_folder, device="cpu", **hf_args)
        assert_equal_to_stock(responses(evaluate(hf_args), 1), stock)
    exact = [r[0] for _, r in responses(evaluate(), 1)]
    for hf_args in ({"dtype": "bfloat16"}, {"mixed_precision_dtype": "bfloat16"}):
        rounded = [r[0] for _, r in responses(evaluate(hf_args), 1)]
        assert rounded != exact
        assert rounded == pytest.approx(exact, abs=0.3)


def test_a_model_with_offloaded_weights_gives_the_same_edits(evaluate, tmp_path):
    offloaded = evaluate({"parallelize": True, "offload_folder": str(tmp_path)})
    expected = [response[0] for _, response in responses(evaluate())]
    assert [response[0] for _, response in responses(offloaded)] == pytest.approx(
        expected, abs=1e-3
    )


def test_the_cpu_default_is_float32():
    assert EditedLM(SMOLLM, device="cpu").model.dtype == torch.float32
