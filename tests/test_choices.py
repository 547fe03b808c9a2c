"""Calibration on the harness's multiple-choice tasks, and on their groups."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval import simple_evaluate
from lm_eval.api.group import Group
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask
from lm_eval.config.group import AggMetricConfig
from lm_eval.utils import make_table
from scipy.special import softmax
from stock_tasks import QUESTIONS, listing, task
from torchmetrics.functional.classification import binary_calibration_error

from lm_eval_kecal import ace, choices
from lm_eval_kecal.errors import InputError

FLAG = {"calibration": True}
OURS = {"conf", "ece", "ace", "mcs"}


class Seeded(LM):
    """A back end that has nothing but loglikelihoods."""

    def loglikelihood(self, requests):
        return [(self.score(*request.args), False) for request in requests]

    def score(self, context, continuation):
        return -np.random.default_rng(list((context + continuation).encode())).exponential(3)

    generate_until = loglikelihood_rolling = None


@pytest.fixture
def run(task_manager, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)

    def evaluate(*tasks, metadata=FLAG, lm=None):
        options = {"task_manager": task_manager, "metadata": metadata}
        return simple_evaluate(lm or Seeded(), tasks=list(tasks), **options)

    return evaluate


def expected(rows, bins=10, norm=False):
    confidence, correct = [], []
    for row in rows:
        scores = [
            Seeded().score(row["question"], f" {choice}") / (len(choice) if norm else 1)
            for choice in row["choices"]
        ]
        confidence.append(softmax(scores).max())
        correct.append(int(np.argmax(scores) == row["label"]))
    return {
        "conf": np.mean(confidence),
        "ece": binary_calibration_error(*map(torch.tensor, (confidence, correct)), bins).item(),
        "ace": ace(confidence, correct, bins),
        "mcs": np.mean(confidence) - np.mean(correct),
    }


def figures(row, suffix=""):
    return {name: row[f"{name}{suffix},none"] for name in OURS if f"{name}{suffix},none" in row}


def group(name, *members, also=()):
    entries = [AggMetricConfig("acc", weight_by_size=False), *map(AggMetricConfig, also)]
    made = Group(name, aggregate_metric_list=entries)
    for member in members:
        made.add(member if isinstance(member, Group) else ConfigurableTask(config=member))
    return made


@given(st.lists(st.floats(-1e4, 0), min_size=1, max_size=9))
def test_confidence_is_the_top_softmax_share(scores):
    assert choices.top_share(scores) == pytest.approx(softmax(scores).max())
    assert choices.top_share([*scores, -math.inf]) == choices.top_share(scores)
    assert math.isnan(choices.top_share([*scores, math.nan]))


@pytest.mark.parametrize("bins", [10, 3])
def test_the_flag_adds_both_kinds_with_standard_errors(run, bins):
    results = run(task(), metadata=FLAG | {"bins": bins})
    row = results["results"]["capitals"]
    assert figures(row) == pytest.approx(expected(QUESTIONS, bins))
    assert figures(row, "_norm") == pytest.approx(expected(QUESTIONS, bins, norm=True))
    assert all(0 < row[f"{name}{end}_stderr,none"] < 0.2 for name in OURS for end in ("", "_norm"))
    assert results["higher_is_better"]["capitals"]["ece_norm"] is False
    assert results["configs"]["capitals"]["metadata"]["kecal_choices"]["bins"] == bins
    assert "|ece_norm" in make_table(results)


def test_without_the_flag_the_harness_is_stock_also_after_a_run_with_it(run, task_manager):
    from lm_eval import evaluator

    (made,) = task_manager.load([task()])["tasks"].values()
    flagged, ours = run(made), run(made, metadata=None)
    assert figures(flagged["results"]["capitals"])
    with pytest.MonkeyPatch.context() as patch:
        for name in ("evaluate", "_process_results"):
            patch.setattr(evaluator, name, getattr(evaluator, name).__wrapped__)
        stock = run(made, metadata=None)
    assert ours | {"date": 0} == stock | {"date": 0}
    assert stock["results"]["capitals"].items() <= flagged["results"]["capitals"].items()


def test_nested_groups_pool_their_samples(run):
    parts = [QUESTIONS[:3], QUESTIONS[3:10], QUESTIONS[10:]]
    a, b, c = (task(rows, task=name) for name, rows in zip("abc", parts, strict=True))
    results = run(group("outer", group("inner", a, b), c))
    rows = results["results"]
    assert figures(rows["inner"]) == pytest.approx(expected(QUESTIONS[:10]))
    assert figures(rows["outer"]) == pytest.approx(expected(QUESTIONS))
    assert figures(rows["outer"], "_norm") == pytest.approx(expected(QUESTIONS, norm=True))
    whole = run(task())["results"]["capitals"]
    assert rows["outer"]["ece_stderr,none"] == whole["ece_stderr,none"]
    assert rows["outer"]["acc,none"] == pytest.approx(np.mean([rows[n]["acc,none"] for n in "abc"]))
    assert figures(results["groups"]["outer"]) == figures(rows["outer"])


def test_a_group_weights_pre_acc_as_it_does_acc(evaluate):
    members = task(QUESTIONS[:3], task="a"), task(QUESTIONS[3:], task="b")
    row = evaluate({"editor": "none"}, tasks=[group("g", *members)], limit=None)["groups"]["g"]
    assert (row["pre_acc,none"], row["pre_ece,none"]) == (row["acc,none"], row["ece,none"])


def test_a_group_with_a_task_left_out_gets_no_partial_figure(run, caplog):
    own = task(task="b", process_results=lambda *_: {"acc": 0.5}, metric_list=listing("acc"))
    assert not figures(run(group("g", task(), own))["results"]["g"])
    assert "No calibration for the group g" in caplog.text


def test_mutual_information_and_a_task_without_acc_change_nothing(run):
    for metrics in (["acc", "acc_mutual_info"], ["acc_norm"]):
        row = run(task(metric_list=listing(*metrics)))["results"]["capitals"]
        assert figures(row) == pytest.approx(expected(QUESTIONS))
        assert row["acc,none"] == pytest.approx(row["conf,none"] - row["mcs,none"])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"doc_to_target": lambda _: [0, 1]}, "several right answers"),
        ({"process_results": lambda *_: {"acc": 1}}, "code of its own"),
        (
            {"output_type": "loglikelihood", "doc_to_target": "question", "doc_to_choice": None},
            "not a multiple-choice task",
        ),
    ],
)
def test_what_would_be_wrong_is_left_out_with_one_line(run, caplog, changes, reason):
    results = run(task(metric_list=listing("acc"), **changes))
    assert not figures(results["results"]["capitals"])
    assert [reason in line for line in caplog.messages if "No calibration" in line] == [True]
    assert reason in results["configs"]["capitals"]["metadata"]["kecal_choices"]["left_out"]
    if "process_results" not in changes:
        with pytest.raises(InputError, match=f"lists ece, but.*{reason}"):
            run(task(metric_list=[{"metric": "ece"}], **changes), metadata=None)


def test_a_score_that_is_not_finite_costs_only_the_calibration(run, caplog):
    lm = Seeded()
    lm.score = lambda context, continuation: math.nan if continuation == " the sea" else -1.0
    row = run(group("g", task()), lm=lm)["results"]["g"]
    assert "acc,none" in row and not figures(row)
    assert choices.NOT_FINITE in caplog.text


def test_the_metrics_work_by_name_without_the_flag(run):
    listed = [{"metric": "ece", "bins": 4}, {"metric": "ace"}, {"metric": "mcs"}]
    parts = (task(QUESTIONS[n::2], task=f"t{n}", metric_list=listed) for n in (0, 1))
    row = run(group("g", *parts, also=["ece", "ace", "mcs"]), metadata=None)["results"]["g"]
    reference = expected(QUESTIONS) | {"ece": expected(QUESTIONS, 4)["ece"]}
    assert figures(row) == pytest.approx({name: reference[name] for name in ("ece", "ace", "mcs")})
    assert "acc,none" not in row


def test_a_group_of_tasks_with_other_bins_gets_no_ece(run, caplog):
    parts = (task(task=f"t{n}", metric_list=[{"metric": "ece", "bins": n}]) for n in (3, 4))
    assert not figures(run(group("g", *parts, also=["ece"]), metadata=None)["results"]["g"])
    assert "over the same bins" in caplog.text


def test_the_flag_changes_no_groups_accuracy(run):
    def accuracy(metadata):
        only_norm = task(QUESTIONS[8:], task="b", metric_list=listing("acc_norm"))
        return run(group("g", task(QUESTIONS[:8]), only_norm), metadata=metadata)["results"]["g"]

    assert accuracy(None).items() < accuracy(FLAG).items()


@pytest.mark.parametrize("hidden", [-1, "no such choice"])
def test_hidden_answers_give_no_calibration(run, caplog, hidden):
    results = run(task([row | {"label": hidden} for row in QUESTIONS]))
    assert not figures(results["results"]["capitals"]) and caplog.text.count("No calibration") == 1
    record = results["configs"]["capitals"]["metadata"]["kecal_choices"]
    assert record["left_out"] == choices.UNLABELLED


def test_predict_only_reports_nothing(task_manager):
    options = {"task_manager": task_manager, "metadata": FLAG, "predict_only": True}
    assert not figures(simple_evaluate(Seeded(), tasks=[task()], **options)["results"]["capitals"])


def test_a_tasks_own_use_of_the_word_is_not_the_flag(run):
    own = task(metadata={"calibration": "temperature", "bins": "wide"})
    assert not figures(run(own, metadata=None)["results"]["capitals"])


def test_a_flag_that_is_no_truth_value_is_refused(run):
    with pytest.raises(InputError, match="calibration is 'yes'"):
        run(task(), metadata={"calibration": "yes"})
