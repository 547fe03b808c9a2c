"""The pytest plugin, run by pytest."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import stock_tasks
import tiny
import torch

from lm_eval_kecal import gate
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.gate.outputs import as_text
from lm_eval_kecal.harness import runs
from lm_eval_kecal.testing.evaluating import Evaluator

GATED = """
import os, pytest

@pytest.mark.parametrize("editor", ["rome", "none"], ids=["rome", "no/editor"])
def test_gate(kecal, editor):
    settings = {{"steps": int(os.environ.get("STEPS", 2))}} if editor == "rome" else {{}}
    results = kecal.evaluate(
        "counterfact_original", pretrained={model!r}, facts="demo", limit=3, device="cpu",
        editor=editor, settings=settings,
    )
    assert 0 <= results["counterfact_original"].ece <= 1
    kecal.check(results, tolerance={{"acc": 0, "ece": 0, "mcs": 0}})

def test_other():
    assert True
"""


@pytest.fixture
def project(pytester, monkeypatch):
    """Runs pytest in this process, which has torch imported already."""
    import lm_eval_kecal.testing.fixture
    import lm_eval_kecal.testing.summary  # noqa: F401

    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    # pytester forgets what a run imports, and torch's modules cannot be imported twice.
    monkeypatch.setattr("_pytest.pytester.SysModulesSnapshot.restore", forget_tests)
    return pytester


def forget_tests(_):
    sys.modules.pop("test_model", None)


def counted(monkeypatch, owner, name):
    seen, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: seen.append(a) or real(*a, **k))
    return seen


def test_a_gate_fails_without_a_baseline_then_passes_then_sees_a_change(
    project, tiny_folder, monkeypatch
):
    project.makepyfile(test_model=GATED.format(model=tiny_folder))
    first = project.runpytest("-m", "kecal")
    first.assert_outcomes(failed=2, deselected=1)
    first.stdout.fnmatch_lines(["*no baseline*--kecal-update*"])
    project.runpytest("--kecal-update").assert_outcomes(passed=3)
    names = sorted(path.name for path in (project.path / "test_model").iterdir())
    assert names[0].startswith("test_gate[no_editor]-") and names[1] == "test_gate[rome].json"
    passed = project.runpytest()
    passed.assert_outcomes(passed=3)
    passed.stdout.fnmatch_lines(["*= kecal =*", "PASSED against test_model/test_gate*"])

    monkeypatch.setenv("STEPS", "30")
    files = ["--junitxml=j.xml", "--kecal-summary=s.md", "--kecal-report=r.json"]
    project.runpytest(*files).assert_outcomes(passed=2, failed=1)
    for name in ("j.xml", "s.md", "r.json"):
        assert "editor.steps was 2, and is 30" in (project.path / name).read_text()
    assert len(json.loads((project.path / "r.json").read_text())["runs"]) == 2


def test_workers_of_xdist_share_an_evaluation_and_report_to_one_summary(pytester, tiny_folder):
    text = GATED.format(model=tiny_folder).replace('["rome", "none"]', '["none", "none"]')
    pytester.makepyfile(test_model=text)
    result = pytester.runpytest_subprocess("-n2", "--kecal-update", "--kecal-report=r.json")
    result.assert_outcomes(passed=3)
    assert result.stdout.str().count("Wrote the baseline") == 2
    assert len(json.loads((pytester.path / "r.json").read_text())["runs"]) == 1


def test_markers_and_the_project_set_rules_and_arguments(project, tiny_folder):
    project.makepyprojecttoml("[tool.kecal]\nlimits = {acc = 0.9}\n")
    project.makepyfile(
        test_model=f"""
        import pytest

        pytestmark = pytest.mark.kecal(
            pretrained={tiny_folder!r}, facts="demo", editor="none", limit=2, device="cpu"
        )

        def test_held_to_the_projects_limit(kecal):
            kecal.check(kecal.evaluate())

        @pytest.mark.kecal(limits={{"acc": 0}})
        class TestOwnLimit:
            def test_two_names(self, kecal):
                kecal.check(kecal.evaluate(), name="a")
                kecal.check(kecal.evaluate(limit=1), name="b")

            def test_one_baseline_twice(self, kecal):
                kecal.check(kecal.evaluate())
                kecal.check(kecal.evaluate())

            def test_a_slip(self, kecal):
                kecal.evaluate(editor="rom")
        """
    )
    result = project.runpytest("--kecal-update", "--strict-markers", "--kecal-summary=s.md")
    assert (project.path / "s.md").read_text().count("### FAILED") == 3
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(["*at least 0.9000 (limit)*", "*a name=*", "*Did you mean 'rome'*"])
    assert (project.path / "test_model/TestOwnLimit.test_two_names.b.json").exists()


def test_a_benchmark_on_a_model_in_memory_is_measured_anew_when_it_changes(project):
    project.makepyfile(
        test_model="""
        import pytest, stock_tasks, tiny

        def test_gate(kecal, request):
            model = tiny.model()
            def evaluate():
                return kecal.evaluate(
                    stock_tasks.task(), model="hf", pretrained=model, tokenizer=tiny.tokenizer()
                )
            results = evaluate()
            assert results["capitals"].ece_norm != results["capitals"].ece
            if not request.config.option.kecal_update:
                model.lm_head.weight.data *= 20
                results = evaluate()
            kecal.check(results)
        """
    )
    project.runpytest("--kecal-update").assert_outcomes(passed=1)
    result = project.runpytest()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["capitals * failed: baseline*"])


def test_a_model_loads_once_and_only_changed_inputs_are_run_again(
    project, tiny_folder, facts_file, tmp_path, monkeypatch
):
    loads, evaluations = (
        counted(monkeypatch, runs, "load_model"),
        counted(monkeypatch, runs.Tasks, "run"),
    )
    evaluator, fact = Evaluator(tmp_path / "runs"), {"ground_truth": "Lima"}
    arguments = {"tasks": "counterfact_original", "pretrained": tiny_folder, "device": "cpu"}
    arguments |= {"facts": facts_file(fact), "editor": "none"}
    first = evaluator.evaluate(**arguments)
    assert evaluator.evaluate(**arguments).path == first.path
    assert evaluator.evaluate(**arguments | {"editor": "rome"}).editor == "rome"
    facts_file({"ground_truth": "Cusco"})
    assert evaluator.evaluate(**arguments).path != first.path
    assert (len(loads), len(evaluations)) == (1, 3)


def test_a_group_is_gated_on_its_tasks_samples(project, tiny_folder, tmp_path):
    from lm_eval.api.group import Group
    from lm_eval.api.task import ConfigurableTask

    group = Group("g")
    for name in "ab":
        group.add(ConfigurableTask(config=stock_tasks.task(task=name)))
    run = Evaluator(tmp_path).evaluate(group, "hf", pretrained=tiny_folder, limit=4)
    for update in (True, False):
        verdict = gate.check(run, tmp_path / "baseline.json", gate.Rules(), update, "")
        assert verdict.passed
    assert {(f.task, f.metric) for f in verdict.findings} > {("g", "ece"), ("g", "ece_norm")}


def test_what_cannot_be_gated_is_named_and_a_changed_definition_is_refused(project, tmp_path):
    model = tiny.model().train()

    def check(*tasks, update=False):
        arguments = {"pretrained": model, "tokenizer": tiny.tokenizer(), "limit": 2}
        run = Evaluator(tmp_path).evaluate(tasks, "hf", **arguments)
        return as_text(gate.check(run, tmp_path / "baseline.json", gate.Rules(), update, ""))

    state = torch.get_rng_state()
    check(stock_tasks.task(), update=True)
    assert model.training and torch.equal(state, torch.get_rng_state())
    text = check(stock_tasks.task(), stock_tasks.generation())
    assert "NOT GATED" in text and "No calibration for generation" in text
    for change in ({"description": "Be brief. "}, {"doc_to_target": lambda _: 0}):
        with pytest.raises(InputError, match="wording was"):
            check(stock_tasks.task(**change))


def test_a_run_that_does_not_use_it_imports_nothing_heavy_and_hears_nothing(tmp_path):
    (tmp_path / "test_plain.py").write_text(
        "import sys\n\ndef test_plain(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('kecal')\n"
        "    assert not {'torch', 'numpy', 'pydantic', 'lm_eval'} & set(sys.modules)\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", "-p", "no:hypothesispytest"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "kecal" not in done.stdout + done.stderr


def test_a_report_of_an_unknown_kind_is_refused_before_any_test(project):
    result = project.runpytest("--kecal-report", Path("report.docx"))
    assert result.ret == pytest.ExitCode.USAGE_ERROR
