"""The gate's rules, through `kecal check`, on made-up runs."""

import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from stored_runs import BEFORE, RELEASED, TASK, drawn, store

BASE = drawn(200, 1, 0.7)
ONE = {TASK: "paraphrase"}


class Gate:
    def __init__(self, command, folder):
        self.command, self.folder, self.runs = command, folder, 0
        self.baseline = folder / "baseline.json"

    def stored(self, after=BASE, before=BEFORE, dtype="float32", **changes):
        self.runs += 1
        changes = {"tasks": ONE, "model_args": {"dtype": dtype}} | changes
        return store(self.folder / str(self.runs), after, before, **changes)

    def on(self, results, *options):
        status, out, err = self.command("check", results, "--baseline", self.baseline, *options)
        return status, out + err

    def __call__(self, after=BASE, *options, **changes):
        return self.on(self.stored(after, **changes), *options)

    def project(self, text):
        (self.folder / "pyproject.toml").write_text(text)


@pytest.fixture
def gate(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made = Gate(command, tmp_path)
    assert made(BASE, "--update")[0] == 0
    return made


def lost(count, outcomes=BASE, surest=True):
    right = sorted((i for i in outcomes if outcomes[i][1]), key=outcomes.get, reverse=surest)
    return outcomes | {index: (outcomes[index][0], 0.0) for index in right[:count]}


def scaled(factor):
    return {index: (confidence * factor, hit) for index, (confidence, hit) in BASE.items()}


def test_the_same_run_passes_and_writes_the_same_sorted_file(gate):
    written = gate.baseline.read_text()
    assert gate()[0] == 0 and gate(dict(reversed(BASE.items())), "--update")[0] == 0
    assert gate.baseline.read_text() == written
    samples = json.loads(written)["tasks"][TASK]["samples"]
    assert list(samples) == sorted(samples) and len(samples) == 200
    assert len(written.splitlines()) < 260


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 1000), st.sampled_from([1, 4, 16]))
def test_rounding_never_fails_even_at_a_bins_edge(gate, seed, count):
    random = np.random.default_rng(seed)
    edges = {i: (random.integers(1, 10) / 10, float(random.random() < 0.5)) for i in range(count)}
    nudged = {i: (c + random.uniform(-1e-3, 1e-3), hit) for i, (c, hit) in edges.items()}
    assert gate(edges, "--update")[0] == gate(nudged)[0] == 0


def test_one_unsure_answer_may_flip_but_not_a_sure_one_nor_many(gate):
    assert gate(lost(1, surest=False))[0] == 0
    for worse in (lost(1), lost(10, surest=False)):
        status, out = gate(worse)
        assert status == 1 and f"{TASK} acc failed" in out


def test_an_unsure_answer_whose_confidence_vanishes_is_no_tie(gate):
    gate({0: (0.49, 1.0), 1: (0.9, 1.0)}, "--update")
    assert gate({0: (0.4, 0.0), 1: (0.9, 1.0)})[0] == 0
    assert gate({0: (0.001, 0.0), 1: (0.9, 1.0)})[0] == 1


def test_half_precision_allows_more_noise_but_not_more_for_more_damage(gate):
    random, half = np.random.default_rng(0), {"dtype": "bfloat16"}
    unsure = lost(3, surest=False)
    noisy = {i: (min(1, c * random.uniform(0.95, 1.05)), hit) for i, (c, hit) in unsure.items()}
    assert (gate(noisy)[0], gate(noisy, **half)[0]) == (1, 0)
    gained = {i: (BASE[i][0], 1.0) for i in [i for i in BASE if not BASE[i][1]][:4]}
    for worse in (lost(1), lost(14, surest=False) | gained, scaled(0.8)):
        assert gate(worse, **half)[0] == 1


def test_a_failure_gives_the_figures_the_interval_and_the_facts(gate):
    status, out = gate(lost(10), settings={"layer": 3, "steps": 2}, model="tuned")
    old = sum(hit for _, hit in BASE.values()) / 200
    figures = f"baseline {old:.4f}, now {old - 0.05:.4f}, allowed at least {old:.4f}"
    assert status == 1 and f"{TASK} acc failed: {figures}; change -0.0500 [-0.0" in out
    assert out.count("was right at") == 5 and "'wrong " in out
    assert "editor.steps was 20, and is 2" in out and "model was base, and is tuned" in out


def test_mcs_counts_by_its_size_and_an_improvement_is_mentioned(gate):
    sure, unsure, fair = ({0: (c, 1.0), 1: (c, 0.0)} for c in (0.7, 0.1, 0.5))
    gate(sure, "--update")
    assert "|mcs| failed: baseline 0.2000, now 0.4000" in gate(unsure)[1]
    status, out = gate(fair)
    assert status == 0 and "|mcs| improved" in out


def test_the_unedited_model_is_gated_too(gate):
    status, out = gate(before=lost(3, BEFORE))
    assert status == 1 and "pre_acc failed" in out and "before editing" in out


def test_rules_go_from_the_project_to_its_task_to_the_arguments(gate):
    loose = "{acc = 0.05, token_acc = 1, ece = 1, ace = 1, mcs = 1}"
    gate.project(f"[tool.kecal]\ntolerance = {loose}\n")
    assert (gate(lost(10))[0], gate(lost(11))[0]) == (0, 1)
    gate.project(f"[tool.kecal]\ntolerance = {loose}\ntasks.{TASK}.tolerance.acc = 0.1\n")
    assert gate(lost(11))[0] == 0
    assert gate(lost(11), "--tolerance", "acc=0.05")[0] == 1
    assert gate(lost(11), "--tolerance", f"{TASK}:acc=0.06", "--tolerance", "acc=0")[0] == 0


def test_a_limit_holds_whatever_the_baseline_and_stops_an_update(gate):
    written = gate.baseline.read_text()
    assert gate(BASE, "--limit", "acc=0.5", "--limit", "ece=0.5")[0] == 0
    for options in ((), ("--update",)):
        status, out = gate(lost(1, surest=False), "--limit", "acc=0.9", *options)
        assert status == 1 and "allowed at least 0.9000 (limit)" in out
    assert gate.baseline.read_text() == written


def test_a_rule_for_what_was_not_measured_does_not_pass_unseen(gate):
    for rule in ("collapsed=0", "counterfact_paraphrse:acc=0.5"):
        status, out = gate(BASE, "--limit", rule)
        assert status == 1 and "was not measured" in out
    for name in ("counterfact", "counterfact_paraphrse"):
        gate.project(f"[tool.kecal.tasks.{name}]\nlimits = {{acc = 0.99}}\n")
        assert gate()[0] == 1
    gate.project("[tool.kecal.tasks.arc_easy]\nlimits = {acc = 0.5}\n")
    status, out = gate()
    assert status == 0 and "acc on arc_easy is in limits, but was not measured" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tolerances = {acc = 0.1}", "Did you mean 'tolerance'"),
        ("tolerance = 0.1", "Write a table"),
        ("tolerance = {accuracy = 0.1}", "Unknown metric"),
        ("tolerance = {acc = 2}", "0.02 is two points"),
        ("limits = {ece = nan}", "from 0 to 1"),
        ("limits = {ece = '0.1'}", "from 0 to 1"),
        ("limits = {", "Save it as TOML"),
    ],
)
def test_a_slip_in_the_rules_is_refused(gate, text, message):
    gate.project(f"[tool.kecal]\n{text}\n")
    status, out = gate()
    assert status == 2 and message in out and "pyproject.toml" in out


def test_a_missing_baseline_or_task_fails(gate):
    both = ONE | {"counterfact_original": "prompt"}
    assert "counterfact_original is not in the baseline" in gate(tasks=both)[1]
    gate(BASE, "--update", tasks=both)
    assert gate()[0] == 1 and "counterfact_original was not run" in gate()[1]
    gate.baseline.unlink()
    assert gate()[0] == 1 and not gate.baseline.exists()


@pytest.mark.parametrize("value", [math.nan, None, "gone"])
@pytest.mark.parametrize("side", ["run", "baseline"])
def test_a_missing_metric_or_a_nan_fails(gate, value, side):
    results = gate.stored()
    path, key = (results, "ece,none") if side == "run" else (gate.baseline, "ece")
    content = json.loads(path.read_text())
    row = content["results"][TASK] if side == "run" else content["tasks"][TASK]["metrics"]
    row[key] = value
    if value == "gone":
        del row[key]
    path.write_text(json.dumps(content))
    status, out = gate.on(results)
    assert status == 1 and "ece" in out


def test_another_editor_is_judged_whether_or_not_it_can_collapse_a_model(gate):
    content = json.loads(gate.baseline.read_text())
    content["tasks"][TASK]["metrics"]["collapsed"] = 0.0
    gate.baseline.write_text(json.dumps(content))
    assert (gate()[0], gate(editor="ike")[0]) == (1, 0)


def test_metrics_that_the_run_no_longer_has_fail(gate):
    status, out = gate(before={})
    assert status == 1 and "no finite pre_acc in this run" in out


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bins": 15}, "bins was 10, and is 15"),
        ({"confidence": "token_mean"}, "confidence was answer, and is token_mean"),
        ({"after": drawn(100, 1)}, "count was 200, and is 100"),
        ({"text": "New "}, "lacks 200 facts, such as 'New Paraphrase 0'"),
    ],
)
def test_another_measurement_is_refused_with_the_difference_named(gate, changes, message):
    status, out = gate(**changes)
    assert status == 2 and message in out


def test_a_folder_of_several_runs_is_refused(gate):
    gate.stored()
    status, out = gate.on(gate.folder)
    assert status == 2 and "holds 2 runs" in out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "Upgrade"),
        ('"count": 200', '"count": 201', "200 of 201 samples"),
        ('"made_with"', '<<<<<<< HEAD\n"made_with"', "Cannot read the baseline"),
        ('"bins": 10', '"bins": 10, "bins": 5', "'bins' is there twice"),
    ],
)
def test_a_damaged_baseline_is_refused(gate, old, new, message):
    gate.baseline.write_text(gate.baseline.read_text().replace(old, new))
    status, out = gate()
    assert status == 2 and message in out


def test_rules_are_not_lost_to_a_file_without_any(gate, monkeypatch):
    gate.project("[tool.kecal]\nlimits = {acc = 0.99}\n")
    (inner := gate.folder / "inner").mkdir()
    (inner / "pyproject.toml").write_text("[project]\nname = 'inner'\n")
    monkeypatch.chdir(inner)
    assert (gate()[0], gate(BASE, "--config", "pyproject.toml")[0]) == (1, 2)


def test_a_summary_replaces_no_results(gate):
    results = gate.stored()
    assert gate.on(results, "--markdown", results)[0] == 2 and gate.on(results)[0] == 0


def test_an_update_replaces_nothing_but_a_baseline(gate):
    gate.baseline.write_text('{"my": "notes"}')
    assert gate(BASE, "--update")[0] == 2 and gate.baseline.read_text() == '{"my": "notes"}'


def test_a_failure_reaches_junit_and_markdown_with_its_text_as_text(gate):
    odd = "<b>[x](http://example.com) | @team \x07"
    gate(BASE, "--update", text=odd)
    gate(lost(10), "--junit", "out.xml", "--markdown", "out.md", text=odd)
    suite = ElementTree.parse("out.xml").find("testsuite")
    failed = {case.get("name"): case[0] for case in suite if len(case)}
    assert int(suite.get("failures")) == len(failed) < int(suite.get("tests")) == len(suite)
    assert "acc failed" in failed["acc"].get("message") and "<b>[x]" in failed["acc"].text
    page = MarkdownIt().enable("table").render(Path("out.md").read_text())
    assert "<td>acc</td>" in page and "&lt;b&gt;[x](http://example.com) | @team" in page
    assert gate(BASE, "--junit", "out.xml", bins=3)[0] == 2
    assert "bins was 10" in Path("out.xml").read_text()


def test_a_baseline_stored_in_format_1_still_passes_its_run(gate):
    gate.baseline = RELEASED.with_name("baseline_format_1.json")
    status, out = gate.on(RELEASED)
    assert status == 0 and "Changed" not in out
