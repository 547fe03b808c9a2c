"""Each patch of lm-eval, and what it assumes. These fail when lm-eval moves."""

import subprocess
import sys
from importlib.metadata import distribution
from inspect import signature
from pathlib import Path

import pytest
from lm_eval import evaluator, evaluator_utils
from lm_eval._cli import HarnessCLI
from lm_eval.api import metrics, registry
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks import TaskManager

from lm_eval_kecal.harness import aggregation, autoload
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.patches import TASK_FOLDER

FILES = sorted((Path(__file__).parents[1] / "harness_configs").glob("*.yaml"))
CONFIGS = [file for file in FILES if not file.name.startswith("study_")]


def python(code):
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


def cli_config(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["lm_eval", "run", *map(str, arguments)])
    return EvaluatorConfig.from_cli(HarnessCLI().parse_args())


def test_other_programs_import_next_to_nothing():
    loaded = python("import sys; print(*sorted(m for m in sys.modules if 'lm_eval' in m))")
    assert loaded == "lm_eval_kecal lm_eval_kecal.harness lm_eval_kecal.harness.autoload"
    assert python("import sys; print('numpy' in sys.modules)") == "False"


def test_the_built_ins_load_beside_ours():
    code = (
        "import sys; from lm_eval.api import registry as r; r.get_model('dummy'); "
        "r.get_aggregation('mean'); "
        "print('edited-hf' in r.model_registry, 'hf' in r.model_registry, "
        "'ece' in r.metric_registry, 'acc' in r.metric_registry, 'torch' in sys.modules)"
    )
    assert python(code) == "True True True True False"


def test_every_patched_module_exists():
    assert registry.get_model("edited-hf") is EditedLM
    assert set(autoload.PATCHES) <= set(sys.modules)


def test_entry_points_name_what_is_registered():
    registries = {
        "lm_eval.models": registry.get_model,
        "lm_eval.metrics": registry.get_metric,
        "lm_eval.aggregations": registry.get_aggregation,
    }
    points = [
        p for p in distribution("lm-eval-kecal").entry_points if p.group.startswith("lm_eval")
    ]
    assert {point.group for point in points} == set(registries)
    assert all(registries[point.group](point.name) is point.load() for point in points)


def test_our_aggregations_get_a_standard_error_that_stock_withholds():
    assert metrics.stderr_for_metric.__wrapped__(aggregation.ece, 10) is None
    assert evaluator_utils.stderr_for_metric(aggregation.ece, 10) == aggregation.ece.stderr
    assert evaluator_utils.stderr_for_metric(aggregation.ece, 0) is None
    assert evaluator_utils.stderr_for_metric(metrics.mean, 10) is metrics.mean_stderr


def test_our_tasks_join_the_stock_ones_and_the_users_win(tmp_path):
    (tmp_path / "mine.yaml").write_text("task: counterfact_original\ndataset_path: mine\n")
    manager = TaskManager(None, str(tmp_path))
    assert {"arc_easy", "counterfact", "counterfact_paraphrase"} <= set(manager.all_tasks)
    assert manager.task_index["counterfact_original"].yaml_path.parent == tmp_path
    assert manager.include_path == str(tmp_path)
    assert TaskManager(include_defaults=False).all_tasks == []


def test_only_edited_hf_loses_the_command_lines_defaults(monkeypatch):
    def chosen(*arguments):
        config = cli_config(monkeypatch, "--tasks", "counterfact", "--model", *arguments)
        return config.batch_size, config.device

    assert chosen("hf") == (1, "cuda:0")
    assert chosen("edited-hf") == (None, None)
    assert chosen("edited-hf", "--batch_size", "1", "--device", "cpu") == ("1", "cpu")


def test_a_task_that_inherits_our_tag_joins_it(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        f"task: mine\ninclude: {TASK_FOLDER}/counterfact_original.yaml"
    )
    manager = TaskManager(include_path=[TASK_FOLDER, tmp_path], include_defaults=False)
    expected = {"mine", "counterfact_original", "counterfact_paraphrase"}
    assert manager.task_index["counterfact"].tags == expected


def test_model_args_add_to_those_of_a_config(monkeypatch):
    path = CONFIGS[0].with_name("counterfact_ike.yaml")
    config = cli_config(monkeypatch, "--config", path, "--model_args", "pretrained=other")
    assert config.model_args == {"pretrained": "other", "editor": "ike"}


def test_someone_elses_ece_takes_the_name():
    code = (
        "import lm_eval.api.metrics; from lm_eval.api import registry as r; "
        "r.register_aggregation('ece')(max); "
        "r.register_metric(metric='ece', aggregation='ece', higher_is_better=True)(min); "
        "print(r.get_metric('ece') is min, r.get_metric_aggregation('ece') is max)"
    )
    assert python(code) == "True True"


def test_bad_input_ends_the_command_without_a_traceback(monkeypatch, capsys):
    arguments = ["--model", "edited-hf", "--tasks", "counterfact", "--model_args", "facts=nil"]
    monkeypatch.setattr(sys, "argv", ["lm_eval", *arguments])
    command = HarnessCLI()
    with pytest.raises(SystemExit, match="2"):
        command.execute(command.parse_args())
    assert "Error: No facts named 'nil'" in capsys.readouterr().err


def test_evaluate_has_the_arguments_that_binding_reads():
    assert {"lm", "task_dict", "samples"} <= set(signature(evaluator.evaluate).parameters)
    assert evaluator._handle_back_comp({}) == ({}, {})


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_runs(monkeypatch, evaluate, tiny_folder, path):
    config = cli_config(monkeypatch, "--config", path)
    small = {"pretrained": tiny_folder, "facts": "demo"}
    results = evaluate(config.model_args | small, model=config.model, tasks=config.tasks)
    assert all("mcs_shift,none" in table for table in results["results"].values())
    assert len(results["results"]) == 2
