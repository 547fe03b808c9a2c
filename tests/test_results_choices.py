"""Calibration from the samples of multiple-choice tasks equals that of a live run."""

import math

import pytest
import stock_tasks
from lm_eval.loggers import EvaluationTracker
from logged_runs import Chatty, logged, recorded, reported, rewrite
from stock_tasks import QUESTIONS, listing, task
from test_choices import FLAG, expected, group

from lm_eval_kecal import choices
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness.runs import Run
from lm_eval_kecal.report import write_study_report
from lm_eval_kecal.results import check_whole, choice_tasks, read_results

NAMES = ("acc", "conf", "ece", "ace", "mcs")
BOTH = (*NAMES, *(f"{name}_norm" for name in NAMES))
DIGITS = [row | {"choices": ["1", "0", "22"]} for row in QUESTIONS]
IN_CONTEXT = {
    "doc_to_text": lambda doc: doc["label"],
    "doc_to_choice": lambda doc: [f"{doc['question']} {choice}" for choice in doc["choices"]],
    "doc_to_target": lambda _: "1",
}
FILTERS = [{"name": name, "filter": [{"function": "take_first"}]} for name in ("a", "b")]


def assert_same(figures, live, names=BOTH):
    assert {n: figures[n] for n in names} == pytest.approx({n: live[n] for n in names}, abs=1e-9)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({"target_delimiter": " -> ", "repeats": 2}, {"limit": 7}),
        ({"metric_list": listing("acc", "acc_norm", "acc_mutual_info")}, {}),
        ({"doc_to_target": "{{choices[label]}}"}, {"samples": {"capitals": [9, 2, 5, 11]}}),
        ({"doc_to_target": lambda doc: bool(doc["label"])}, {}),
        ({"rows": DIGITS}, {}),
        ({"rows": DIGITS, "doc_to_target": lambda doc: doc["choices"][doc["label"]]}, {}),
        ({"rows": QUESTIONS[:5] * 3}, {}),
        ({}, {"apply_chat_template": True}),
        ({"gen_prefix": "It is"}, {"apply_chat_template": True}),
        ({"gen_prefix": "It is "}, {"apply_chat_template": True}),
    ],
)
def test_afterwards_equals_live(tmp_path, changes, options):
    live = logged(tmp_path / "live", [task(**changes)], metadata=FLAG, **options)["capitals"]
    assert "ece,none" not in logged(tmp_path / "stock", [task(**changes)], **options)["capitals"]
    report = reported(tmp_path)
    assert (report["problems"], len(report["runs"])) == ([], 2)
    for run in report["runs"]:
        assert_same(run["tasks"]["capitals"], recorded(live))


def test_the_order_of_keys_and_lines_changes_nothing(tmp_path):
    def turned(line):
        return line | {"arguments": dict(reversed(line["arguments"].items()))}

    logged(tmp_path, [task()])
    before = reported(tmp_path)
    rewrite(tmp_path, "capitals", lambda lines: map(turned, reversed(lines)))
    assert reported(tmp_path) == before


def test_each_filter_has_its_own_figures(tmp_path):
    def negated(responses, _):
        return [(-own[0][0], False) for own in responses]

    filters = [FILTERS[0], {"name": "b", "filter": [{"function": "custom", "filter_fn": negated}]}]
    live = logged(tmp_path / "live", [group("g", task(filter_list=filters))], metadata=FLAG)
    logged(tmp_path / "stock", [group("g", task(filter_list=filters))])
    (run,) = reported(tmp_path / "stock")["runs"]
    assert live["capitals"]["conf,a"] != live["capitals"]["conf,b"]
    for name in "ab":
        assert_same(run["tasks"][f"capitals,{name}"], recorded(live["capitals"], name))
        assert_same(run["tasks"][f"g,{name}"], recorded(live["g"], name), NAMES[1:])


def test_choices_in_the_context_have_lengths_only_in_a_live_run(tmp_path):
    live = recorded(logged(tmp_path / "live", [task(**IN_CONTEXT)], metadata=FLAG)["capitals"])
    assert_same(reported(tmp_path / "live")["runs"][0]["tasks"]["capitals"], live)
    logged(tmp_path / "stock", [task(**IN_CONTEXT)])
    report = reported(tmp_path / "stock")
    (run,), (problem,) = report["runs"], report["problems"]
    assert_same(run["tasks"]["capitals"], live, NAMES)
    assert "ece_norm" not in run["tasks"]["capitals"]
    assert choice_tasks.NO_LENGTHS in problem
    mistake = run["details"]["capitals"]["confident_mistakes"][0]
    assert mistake["said"] in QUESTIONS[mistake["index"]]["choices"]
    assert mistake["right_answer"] is None


def test_nested_groups_pool_and_keep_the_harnesss_acc_apart(tmp_path):
    parts = [QUESTIONS[:3], QUESTIONS[3:10], QUESTIONS[10:]]
    a, b, c = (task(rows, task=name) for name, rows in zip("abc", parts, strict=True))
    live = logged(tmp_path / "live", [group("outer", group("inner", a, b), c)], metadata=FLAG)
    logged(tmp_path / "stock", [group("outer", group("inner", a, b), c)])
    figures = reported(tmp_path / "stock")["runs"][0]["tasks"]
    for name in ("outer", "inner"):
        assert_same(figures[name], recorded(live[name]), set(BOTH) - {"acc_norm"})
    outer = figures["outer"]
    assert outer["acc"] != outer["pooled_acc"] == pytest.approx(outer["conf"] - outer["mcs"])
    assert "acc_norm" not in outer


def test_bins_are_the_runs_own_unless_given(tmp_path):
    logged(tmp_path, [group("g", task())], metadata=FLAG | {"bins": 3})
    for given, bins in ((None, 3), (7, 7)):
        figures = reported(tmp_path, bins=given)["runs"][0]["tasks"]
        for name in ("g", "capitals"):
            assert_same(figures[name], expected(QUESTIONS, bins), ["ace"])
    with pytest.raises(InputError, match="--bins must be from 1"):
        read_results([tmp_path], bins=0)


@pytest.mark.parametrize("metadata", [FLAG, None])
def test_a_tasks_own_bins_are_said_to_differ(tmp_path, metadata):
    listed = [*listing("acc"), {"metric": "ace", "bins": 2}]
    logged(tmp_path, [task(metric_list=listed)], metadata=metadata)
    (problem,) = reported(tmp_path)["problems"]
    assert "ace is not the harness's for capitals" in problem


@pytest.mark.parametrize("metadata", [FLAG, None])
def test_what_would_be_wrong_is_left_out_and_the_rest_stays(tmp_path, metadata):
    lm = Chatty()
    score = lm.score
    lm.score = lambda context, choice: math.nan if context == "?" else score(context, choice)
    own = {"process_results": lambda *_: {"acc": 1}, "metric_list": listing("acc")}
    tasks = [
        group("g", task(), task(task="own", **own)),
        task(task="own2", **own),
        task(task="several", doc_to_target=lambda _: [0, 1]),
        task(task="nan", doc_to_text="?", metric_list=listing("acc")),
        task(task="cloze", output_type="loglikelihood", doc_to_target="question"),
    ]
    logged(tmp_path, tasks, lm, metadata=metadata)
    for name in ("own", "cloze"):
        next(tmp_path.glob(f"samples_{name}_*")).unlink()
    report = reported(tmp_path)
    assert list(report["runs"][0]["tasks"]) == ["capitals"]
    for line in (
        f"each of own, own2: {choices.OWN_SCORING}",
        f"several: {choices.SEVERAL_RIGHT}",
        f"nan: {choices.NOT_FINITE}",
        f"cloze: {choices.NOT_CHOICES}",
        "the group g: its task own has none",
    ):
        assert sum(f"No calibration for {line}" in each for each in report["problems"]) == 1


def test_an_acc_that_is_not_the_top_choices_is_left_out(tmp_path):
    logged(tmp_path, [task(), task(task="no_acc", metric_list=listing("exact_match"))])
    rewrite(tmp_path, "capitals", lambda lines: [line | {"target": "0"} for line in lines])
    with pytest.raises(InputError, match=f"{choice_tasks.DISAGREES}.*{choice_tasks.NO_ACC}"):
        read_results([tmp_path])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:-1], "23 samples of 23 questions, but the run scored 24"),
        (lambda lines: [lines[1], *lines[1:]], "24 samples of 23 questions"),
        (lambda lines: [line | {"conf_norm": 0.5} for line in lines], "gives conf_norm 0.5"),
        (lambda lines: [line | {"conf": "high"} for line in lines], "conf 'high'"),
    ],
)
def test_damaged_samples_are_refused(tmp_path, damage, message):
    logged(tmp_path, [task()], metadata=FLAG)
    rewrite(tmp_path, "capitals", damage)
    with pytest.raises(InputError, match=message):
        read_results([tmp_path])


def test_a_cell_of_any_kind_is_checked_whole_and_needs_no_report(tmp_path, capsys):
    lm = Chatty()
    lm.generate_until = lambda requests: ["text"] * len(requests)
    logged(tmp_path, [stock_tasks.generation() | {"filter_list": FILTERS}], lm, limit=3)
    check_whole(tmp_path)
    (tmp_path / "report.md").write_text("of an earlier grid")
    write_study_report([tmp_path], tmp_path)
    assert choices.NOT_CHOICES in capsys.readouterr().err
    assert not (tmp_path / "report.md").exists()
    rewrite(tmp_path, "generation", lambda lines: lines[:3])
    with pytest.raises(InputError, match="cut off"):
        check_whole(tmp_path)
    next(tmp_path.glob("samples_*")).unlink()
    with pytest.raises(InputError, match="is missing"):
        check_whole(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "metadata", "label"),
    [
        ({"mode": "sequential", "edits": 2}, None, "rome (mode=sequential, edits=2"),
        ({"mode": "batch", "edits": 2}, {"calibration": False}, "rome (mode=batch, edits=2"),
        ({"editor": "none"}, None, "none"),
    ],
)
def test_an_edited_run_reads_back(evaluate, tmp_path, monkeypatch, arguments, metadata, label):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    tracker = EvaluationTracker()
    members = task(QUESTIONS[:3], task="a"), task(QUESTIONS[3:], task="b")
    tasks = [group("g", *members), stock_tasks.generation(), "counterfact_original"]
    options = {"evaluation_tracker": tracker, "metadata": metadata, "bootstrap_iters": 0}
    results = evaluate(arguments, tasks=tasks, **options)
    Run(results, results.pop("samples"), tracker).save(tmp_path)
    check_whole(tmp_path)
    (run,) = reported(tmp_path)["runs"]
    assert run["name"].startswith(f"{run['model']} {label}")
    assert set(run["tasks"]) == {"g", "a", "b", "counterfact_original"}
    assert ("mcs_shift_norm" in run["tasks"]["g"]) == (metadata is None)
    for name, figures in run["tasks"].items():
        live = recorded(results["results"][name])
        assert_same(figures, live, live)
