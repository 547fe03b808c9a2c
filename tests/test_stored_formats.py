"""Files that release 0.4.0 wrote. Never write them again: add new ones for a new version.

Those of MEND, CaliNet, SERAC and baselines are opened beside their own tests.
"""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch

from lm_eval_kecal.edit import NO_EDIT
from lm_eval_kecal.edit_cache.records import as_fitted
from lm_eval_kecal.edit_cache.shelves import Shelf, Store
from lm_eval_kecal.editors import covariance, make_editor
from lm_eval_kecal.export.record import files_written
from lm_eval_kecal.harness import task_index
from lm_eval_kecal.results import read_one_run

DATA = Path(__file__).with_name("data") / "stored_by_0.4.0"
TRAINING = {"steps": 4, "validate_every": 2, "rank": 1, "blocks": 1, "examples": 2, "max_facts": 24}


def fixed_decoder():
    model = tiny.model(hidden_size=8, intermediate_size=8, num_hidden_layers=3)
    # Not random, which a new torch or transformers could draw otherwise.
    for index, (_, weights) in enumerate(sorted(model.named_parameters())):
        weights.data = (torch.arange(weights.numel()) * (index + 7) % 31 - 15).view_as(weights) / 64
    return tiny.decoder(model)


def as_then(name):
    return pytest.approx(json.loads((DATA / "expected.json").read_text())[name], rel=1e-3)


def test_instructedits_editor_makes_the_edit_that_it_made_then():
    with fixed_decoder() as decoder:
        path = DATA / "instructedit.safetensors"
        editor = make_editor("instructedit", decoder.architecture, {"path": str(path)})
        (edit,) = editor.fit(decoder, tiny.DEMO.facts[:1])
    norms = {name: (d.keys.T @ d.values).norm().item() for name, d in edit.deltas.items()}
    assert norms == as_then("instructedit")
    assert editor.settings.model_dump(include={*TRAINING}) == TRAINING
    assert editor.settings.tasks["insert"].instruction == "Learn this new fact."


def test_mends_checkpoint_trains_on_to_the_editor_that_it_led_to_then(tmp_path):
    checkpoint = Path(shutil.copy(DATA / "mend.checkpoint", tmp_path))
    with fixed_decoder() as decoder:
        editor = make_editor("mend", decoder.architecture, TRAINING)
        trainer = editor._trainer(decoder, editor._courses(tiny.DEMO_TRAINING.facts))
        # So that all it learns from is in the file.
        for parameter in trainer.network.parameters():
            parameter.data.fill_(torch.nan)
        _, figures = trainer.train(checkpoint)
    assert figures == as_then("figures")
    assert [x.norm().item() for x in trainer.network.parameters()] == as_then("network")


def test_key_statistics_are_not_gathered_again(monkeypatch):
    monkeypatch.setattr(covariance, "_path", lambda *_: DATA / "statistics.safetensors")
    monkeypatch.setattr(covariance, "_store", None)
    with fixed_decoder() as decoder:
        (own,) = covariance.key_covariances(decoder, [1], 0, None)
    moment, tokens = covariance._load(DATA / "statistics.safetensors", 8)
    assert [own.tokens] == [tokens] == as_then("tokens")
    assert moment.sum(0).tolist() == as_then("moment")


def test_an_entry_of_the_cache_of_edits_gives_all_its_fields(tmp_path):
    # A copy, since the cache deletes what it cannot read.
    (shelf := tmp_path / "edits/key").mkdir(parents=True)
    shutil.copy(DATA / "edits.safetensors", shelf)
    records = Shelf(Store(shelf.parent, 10**6), shelf.name).read(["all", "none"])
    whole, none = (as_fitted(records[name], fixed_decoder(), False) for name in ("all", "none"))
    edit, x = whole.edit, torch.arange(6.0).view(2, 3)
    (slots,) = edit.slots.values()
    torch.testing.assert_close(
        [vars(edit.deltas["up"]), slots.keys, slots.biases, slots.values, dict(edit.weights)],
        [{"keys": x.T, "values": -x.T}, x + 1, x[:, 0] + 2, x + 3, {"lm_head.weight": x.half()}],
        rtol=0,
        atol=0,
        check_stride=True,
    )
    assert torch.equal(whole.state["inverse"], x.double()) and none.edit is NO_EDIT
    assert (slots.reads, edit.demonstrations, edit.prefix) == ("mlp", ("Né.", "So."), "Now: ")
    assert (whole.perplexity_ratio, whole.trained, whole.done) == (1.5, {"steps": 7}, 3)


def test_an_index_of_tasks_gives_their_files():
    key = json.loads((DATA / "tasks.json").read_text())["key"]
    expected = {"tasks/own.yaml": {"task": "own", "tag": ["small"], "num_fewshot": 2}}
    assert task_index._read(DATA / "tasks.json", key) == expected


def test_an_export_is_still_known_for_one():
    adapter = {"adapter_config.json", "adapter_model.safetensors"}
    assert files_written(DATA) == {"kecal_export.json", *adapter}


def test_results_of_choices_probes_and_triples_give_the_figures_that_they_recorded():
    tasks = {}
    for file in DATA.glob("run_*/results_*"):
        run, recorded = read_one_run(file), json.loads(file.read_text())["results"]
        assert not run.left_out
        for task in run.tasks.values():
            expected = {name: recorded[task.name][f"{name},none"] for name in task.metrics}
            assert task.metrics == pytest.approx(expected)
        tasks |= run.tasks
    assert tasks["capitals"].bins == 10 and "ece" in tasks["capitals"].metrics
    assert tasks["counterfact_locality"].has_probes and tasks["trex_cka"].assessment
