"""kecal study: its file, its grid, and runs that stop or fail."""

import json
import shutil
from pathlib import Path

import pytest
import stock_tasks
import tiny
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig, T5Config

from lm_eval_kecal import answering
from lm_eval_kecal.editors import EDITORS
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.arguments import Arguments
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.runs import Tasks
from lm_eval_kecal.study.config import Study, read_study
from lm_eval_kecal.study.plan import folder_of, jobs_of
from lm_eval_kecal.study.run import run_study

CONFIGS = Path(__file__).parents[1] / "harness_configs"
SHAPES = {
    "study_llama2.yaml": (2, 32, 4096),
    "study_smollm2.yaml": (2, 30, 576),
    "study_quick.yaml": (1, 30, 576),
}
CALINET = {
    f"study_calinet{sweep}.yaml": cells
    for sweep, cells in {"": 3, "_facts": 5, "_slots": 4, "_layers": 6}.items()
}
ROME = {"editor": "rome", "editor.steps": 3}


@pytest.fixture
def study_file(tmp_path, tiny_folder):
    def write(**changes):
        study = {"models": [tiny_folder], "editors": ["none", ROME], "limit": 3}
        study["model_args"] = {"facts": "demo", "device": "cpu"}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study | changes))
        return tmp_path / "study.yaml"

    return write


@pytest.fixture(autouse=True)
def _no_inventory(monkeypatch):
    """lm-eval takes seconds a run to list the machine's packages."""
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)


def calls(monkeypatch, owner, name):
    seen, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(a) or real(*a, **k))
    return seen


def results(folder):
    return json.loads(next(folder.glob("results_*.json")).read_text())


def test_every_shipped_study_is_tested():
    assert {path.name for path in CONFIGS.glob("study_*")} == {
        *SHAPES,
        *CALINET,
        "study_drift.yaml",
        "study_editors.yaml",
    }


def test_the_study_of_editors_has_all_that_need_no_other_package():
    study = read_study(CONFIGS / "study_editors.yaml")
    assert {cell.model_args["editor"] for cell in study.cells()} == {*EDITORS} - {"easyedit"}
    assert len(Tasks(study.tasks).loaded) == 5


@pytest.mark.parametrize("name", CALINET)
def test_a_shipped_calinet_study_fits_t5(name, pararel, wikitext, monkeypatch):
    cells, tasks = read_study(CONFIGS / name).cells(), Tasks(["trex_cka"])
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda _: T5Config())
    for cell in cells:
        cell.model_args.update(facts=str(pararel), text=str(wikitext))
    assert len({folder_of(job, tasks, Path("out")) for job in jobs_of(cells[-2:])}) == 2
    assert len(cells) == CALINET[name]


def test_the_shipped_drift_study_runs_on_a_stock_task_and_scores_it_unedited_once(
    command, study_file, tmp_path, monkeypatch
):
    drift = yaml.safe_load((CONFIGS / "study_drift.yaml").read_text())
    assert len(read_study(CONFIGS / "study_drift.yaml").cells()) == 9
    (tmp_path / "rows.json").write_text(json.dumps(stock_tasks.QUESTIONS))
    task = stock_tasks.task(task="arc_easy", custom_dataset=None, dataset_path="json")
    task["dataset_kwargs"] = {"data_files": {"test": str(tmp_path / "rows.json")}}
    (tmp_path / "tasks").mkdir()
    (tmp_path / "tasks/arc.yaml").write_text(yaml.safe_dump(task))
    editors = [drift["editors"][0] | ROME | {"sweep": {"edits": [1, 2]}}]
    path = study_file(tasks=drift["tasks"], editors=editors, include_path=str(tmp_path / "tasks"))
    passes = calls(monkeypatch, answering, "loglikelihoods")
    for _ in range(2):
        assert command("study", path, "-o", tmp_path / "out")[0] == 0
    assert [label.split()[2] for *_, label in passes] == ["edited", "unedited", "edited"]
    runs = json.loads((tmp_path / "out/report.json").read_text())["runs"]
    assert len({run["tasks"]["arc_easy"]["mcs_shift"] for run in runs}) == 2


@pytest.mark.parametrize("name", SHAPES)
def test_a_shipped_study_is_the_papers_grid_and_fits_its_models(name, knowedit, monkeypatch):
    study, (models, depth, width) = read_study(CONFIGS / name), SHAPES[name]
    config = LlamaConfig(num_hidden_layers=depth, hidden_size=width, num_attention_heads=1)
    tasks = Tasks(study.tasks)
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", lambda _: config)
    folders = [folder_of(job, tasks, Path("out")).name for job in jobs_of(study.cells())]
    assert [name.split("-")[-2] for name in folders] == ["none", "rome", "mend", "ike"] * models
    assert set(tasks.loaded) == {"counterfact_original", "counterfact_paraphrase"}


@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(1, 3)), min_size=1, max_size=3))
def test_a_sweep_gives_every_combination_once(entries):
    editors = [
        {"editor": f"e{index}", "sweep": {key: list(range(n)) for key, n in sizes.items()}}
        for index, sizes in enumerate(entries)
    ]
    cells = Study(models=["x", "y"], editors=editors).cells()
    expected = sum(s.get("a", 1) * s.get("b", 1) * s.get("c", 1) for s in entries)
    assert len({json.dumps(cell.model_args) for cell in cells}) == len(cells) == 2 * expected


def test_a_cell_equals_the_stock_run_and_the_report_has_it(command, study_file, evaluate, tmp_path):
    status, out, _ = command("study", study_file(), "-o", tmp_path / "out")
    assert status == 0 and "unedited" in out
    report = json.loads((tmp_path / "out/report.json").read_text())
    (ours,) = [run["tasks"] for run in report["runs"] if run["editor"] == "rome"]
    for task, stock in evaluate(ROME, limit=3)["results"].items():
        for metric in ("conf", "ece", "pre_conf", "mcs_shift"):
            assert ours[task][metric] == pytest.approx(stock[f"{metric},none"], abs=1e-6)
    assert (tmp_path / "out/report.html").exists() and (tmp_path / "out/shift.pdf").exists()


def test_a_model_loads_once_and_its_unedited_scores_are_shared_with_no_other(
    study_file, tiny_folder, tmp_path, monkeypatch
):
    tiny.model("qwen2").save_pretrained(shutil.copytree(tiny_folder, tmp_path / "second"))
    loads = calls(monkeypatch, EditedLM, "_create_model")
    splits = calls(monkeypatch, Arguments, "split")
    scored = calls(monkeypatch, answering, "score")
    editors = [ROME | {"sweep": {"editor.layer": [0, 1]}}, "none"]
    path = study_file(models=[tiny_folder, str(tmp_path / "second")], editors=editors)
    folders = run_study(read_study(path), tmp_path).folders
    assert len(loads) == 2
    # Once for each cell, and for each model.
    assert len(splits) == 6 + 2
    assert len({id(job.arguments.facts) for job in jobs_of(read_study(path).cells())}) == 1
    assert [len(set(probes)) for _, probes, _ in scored] == [12, 6, 12, 6]
    before = [results(f)["results"]["counterfact_original"]["pre_conf,none"] for f in folders]
    assert len(set(before[:3])) == len(set(before[3:])) == 1 and before[0] != before[3]


def test_it_resumes_and_runs_again_only_what_changed(study_file, facts_file, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    fact = {"ground_truth": "Lima", "rephrase": "Peru is run from"}
    study = read_study(study_file(model_args={"facts": facts_file(fact), "device": "cpu"}))
    runs = calls(monkeypatch, Tasks, "run")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Rome, "fit", interrupt)
        run_study(study, tmp_path)
    assert len([path for path in (tmp_path / "runs").iterdir() if path.is_dir()]) == 1
    first = run_study(study, tmp_path).folders
    assert run_study(study, tmp_path).folders == first
    assert [run[2]["editor"] for run in runs] == ["none", "rome", "rome"]
    facts_file(fact | {"target_new": "Bern"})
    second = run_study(study, tmp_path).folders
    assert len({*first, *second}) == 4 and all(folder.exists() for folder in first)


def test_a_cells_folder_follows_its_weights_and_training_facts_but_not_its_batch(
    study_file, tiny_folder, tmp_path, monkeypatch, facts_file
):
    weights = shutil.copytree(tiny_folder, tmp_path / "model/step2")
    training = tmp_path / "wiki_counterfact/train_cf.json"
    training.parent.mkdir()
    shutil.copy(facts_file({}), training)
    monkeypatch.setenv("KECAL_DATA", str(tmp_path))
    own = facts_file({"subject": "Chad", "prompt": "Chad is run from"})
    tasks = Tasks(["counterfact"])

    def folder(**model_args):
        model = {"pretrained": str(weights.parent), "subfolder": "step2"}
        path = study_file(models=model, editors="ike", model_args={"facts": own} | model_args)
        return folder_of(*jobs_of(read_study(path).cells()), tasks, tmp_path)

    seen = [folder()]
    assert folder(batch_size=2) == seen[0]
    tiny.model(initializer_range=0.1).save_pretrained(weights)
    seen.append(folder())
    training.write_text(training.read_text().replace("Oslo", "Bern"))
    assert len({*seen, folder()}) == 3


def test_a_group_makes_another_cell_than_its_tasks(study_file, tmp_path):
    job = jobs_of(read_study(study_file()).cells())[0]
    (tmp_path / "g.yaml").write_text("group: g\ntask: [counterfact]\n")
    plain, grouped = Tasks(["counterfact"]), Tasks(["g"], str(tmp_path))
    assert plain.loaded.keys() == grouped.loaded.keys()
    assert folder_of(job, plain, tmp_path) != folder_of(job, grouped, tmp_path)


def test_it_survives_a_failed_cell_and_a_missing_model(command, study_file, tiny_folder, tmp_path):
    editors = [ROME | {"editor.layer": 9}, ROME]
    path = study_file(models=[str(tmp_path / "absent"), tiny_folder], editors=editors)
    status, _, err = command("study", path, "-o", tmp_path / "out")
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (status, len(report["runs"]), len(report["problems"])) == (1, 1, 3)
    assert "editor.layer=9 leaves no block" in report["problems"][2]
    assert all(err.index(problem) < err.index("Loading") for problem in report["problems"])
    assert command("study", study_file(editors=editors[:1]), "-o", tmp_path / "out")[0] == 1
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["runs"]


def test_it_survives_a_crash_within_a_cell(study_file, tmp_path, monkeypatch):
    monkeypatch.setattr(Rome, "fit", lambda *_: 1 / 0)
    outcome = run_study(read_study(study_file(editors=[ROME, "none"])), tmp_path)
    assert len(outcome.folders) == 1 and "ZeroDivisionError" in outcome.problems[0]


def test_a_cell_whose_samples_were_not_written_is_not_done(study_file, tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval.loggers.EvaluationTracker.save_results_samples", lambda *_: None)
    outcome = run_study(read_study(study_file(editors="none")), tmp_path)
    assert (outcome.folders, len(outcome.problems)) == ([], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"editor": ["rome"]}, "Did you mean 'editors'"),
        ({"editors": ["none", "rom"]}, "Did you mean 'rome'"),
        ({"editors": [{"editor": "rome", "editor.stepz": 1}]}, "Did you mean 'steps'"),
        ({"editors": [{"editor": "rome", "layer": 1}]}, "write editor.layer"),
        (
            {"editors": [{"sweep": {"bins": [1]}}]},
            "editors.0: Value error, give each entry one name",
        ),
        ({"editors": [ROME | {"sweep": {"editor.steps": [4]}}]}, "also in sweep"),
        ({"editors": [ROME | {"sweep": {"bins": 4}}]}, "valid list"),
        ({"editors": [ROME | {"sweep": dict.fromkeys("abcde", [0] * 9)}]}, "limit is 10,000"),
        ({"model_args": {"editor": "ike"}}, "Put it under editors"),
        ({"editors": [ROME | {"mode": "single", "edits": 2}]}, "goes with mode=batch"),
        ({"editors": [{"editor": "rome", "edits": 2}]}, "goes with mode=batch"),
        ({"models": []}, "models: "),
        ({"limit": 0}, "limit: "),
        ({"tasks": ["counterfat"]}, "The closest: counterfact"),
        ({"include_path": "nowhere"}, "is no folder"),
        ({"model_args": {"facts": "nowhere"}}, "No facts named"),
    ],
)
def test_a_slip_in_the_file_is_refused_before_any_model_loads(
    command, study_file, tmp_path, change, message
):
    status, _, err = command("study", study_file(**change), "-o", tmp_path / "out")
    assert status == 2 and message in err
    assert not (tmp_path / "out").exists()


def test_a_key_given_twice_or_aliases_without_end_are_refused(tmp_path):
    for text, message in (
        ("models: [x]\neditors:\n  - {editor: rome, editor: ike}\n", "sets editor twice"),
        ("models: &loop [*loop]\neditors: [none]\n", "limit of 100,000 values"),
    ):
        (tmp_path / "study.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            read_study(tmp_path / "study.yaml")
