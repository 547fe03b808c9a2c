"""What a report says: its rows, names, words and comparisons."""

import json

import numpy as np
import pytest
from stored_runs import AFTER, BEFORE, TASK, drawn, store

from lm_eval_kecal import ece
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.report import build_report
from lm_eval_kecal.report.exports import as_json
from lm_eval_kecal.report.sections import sections

OTHER_FACTS = {"name": "demo", "sha256": "b" * 64, "count": 1000}


def content(*folders, **options):
    return json.loads(as_json(build_report(folders, **options)))


def table(folder, key="calibration"):
    (section,) = (s for s in sections(build_report([folder])) if s.key == key)
    return section.blocks[-1]


def column(table, name):
    return [row[name] for row in table.rows]


def steady(confidence, right, count=200):
    return {index: (confidence, float(index < right * count)) for index in range(count)}


def test_every_figure_of_the_harness_is_repeated_exactly_inside_its_interval(tmp_path):
    recorded = json.loads(store(tmp_path).read_text())["results"][TASK]
    (run,) = content(tmp_path)["runs"]
    for key, value in recorded.items():
        metric = key.removesuffix(",none")
        low, high = run["intervals"][TASK][metric]
        assert low < run["tasks"][TASK][metric] == value < high


def test_bins_and_mistakes_by_hand(tmp_path):
    store(tmp_path, {0: (0.0, 0), 1: (0.1, 1), 2: (0.95, 1), 7: (1.0, 0), 8: (0.5, 0)})
    (run,) = content(tmp_path)["runs"]
    assert [(b["edges"], b["count"], b["conf"], b["acc"]) for b in run["bins"][TASK]["after"]] == [
        ([0, 0.1], 2, 0.05, 0.5),
        ([0.4, 0.5], 1, 0.5, 0),
        ([0.9, 1], 2, 0.975, 0.5),
    ]
    mistakes = run["details"][TASK]["confident_mistakes"]
    assert [(m["prompt"], m["said"], m["conf"]) for m in mistakes] == [
        ("Paraphrase 7", "wrong 7", 1),
        ("Paraphrase 8", "wrong 8", 0.5),
        ("Paraphrase 0", "wrong 0", 0),
    ]


def test_each_model_has_one_unedited_row(tmp_path):
    rounded = {index: (confidence + 1e-6, right) for index, (confidence, right) in BEFORE.items()}
    store(tmp_path / "1", editor="rome")
    store(tmp_path / "2", editor="ike", before=rounded)
    store(tmp_path / "3", editor="none")
    store(tmp_path / "4", model="chat")
    labels = {model: [r["editor"] for r in rows] for model, rows in table(tmp_path).groups.items()}
    assert labels == {"base": ["unedited", "ike", "rome"], "chat": ["unedited", "rome"]}
    assert (
        column(table(tmp_path), "ECE")[0].value == f"{ece(*zip(*BEFORE.values(), strict=True)):.3f}"
    )


def test_unedited_results_that_differ_are_both_shown(tmp_path):
    store(tmp_path / "1", editor="ike")
    store(tmp_path / "2", before=drawn(40, 9))
    assert column(table(tmp_path), "editor")[:2] == [
        "unedited, before ike",
        "unedited, before rome",
    ]


def test_without_an_edit_there_is_no_finding(tmp_path):
    store(tmp_path, editor="none")
    (run,) = content(tmp_path)["runs"]
    assert run["tasks"][TASK]["mcs_shift"] == 0
    assert "mcs_shift" not in run["intervals"][TASK]
    assert run["details"][TASK]["finding"] is None
    assert "mcs_shift" not in table(tmp_path, "shift").columns


def test_what_differs_between_rows_becomes_a_column(tmp_path):
    store(tmp_path / "1", before={}, editor="ike")
    assert table(tmp_path).notes == ["facts: demo (aaaaaaaa); confidence: answer; bins: 10; n: 40"]
    store(tmp_path / "2", drawn(9, 0), {}, bins=5, confidence="first_token", facts=OTHER_FACTS)
    assert [column(table(tmp_path), name) for name in ("facts", "confidence", "bins", "n")] == [
        ["demo (aaaaaaaa)", "demo (bbbbbbbb)"],
        ["answer", "first_token"],
        ["10", "5"],
        ["40", "9"],
    ]
    assert table(tmp_path, "findings").items[1][1].startswith("With confidence=first_token: ")


def test_a_users_own_task_under_another_definition(tmp_path):
    store(tmp_path, steady(0.25, 1), steady(0.04, 0), tasks={"my_facts_v2": "paraphrase"})
    (run,) = content(tmp_path, confidence="token_mean")["runs"]
    assert run["tasks"]["my_facts_v2"]["mcs_shift"] == pytest.approx(-0.7)
    assert run["details"]["my_facts_v2"]["confidence"] == "token_mean"
    assert table(tmp_path).title == "Paraphrases (my_facts_v2)"


@pytest.mark.parametrize(
    ("before", "after", "phrases"),
    [
        (
            steady(0.6, 0.5),
            steady(0.5, 0.9),
            ["toward underconfidence (-0.500", "starts overconfident and ends under", "is worse"],
        ),
        (
            steady(0.9, 0.3),
            steady(0.9, 0.7),
            ["toward underconfidence", "is overconfident before and after", "is better"],
        ),
        (
            steady(0.2, 0.5),
            steady(0.8, 0.5),
            ["toward overconfidence", "ends overconfident", "better or worse calibrated cannot"],
        ),
        (steady(0.5, 0.5), steady(0.5, 0.5), ["shift cannot be told from noise", "not measurably"]),
        (steady(0.9, 0, 2), steady(0.9, 1, 2), ["shift cannot be told from noise"]),
        ({}, steady(0.9, 0.5), ["no old answers", "is overconfident"]),
        (steady(0.9, 0, 100), steady(0.2, 0.5), ["+0.900 to -0.800", "Only 100 of the 200"]),
    ],
)
def test_the_words_follow_the_intervals(tmp_path, before, after, phrases):
    store(tmp_path, after, before)
    finding = content(tmp_path)["runs"][0]["details"][TASK]["finding"]
    assert [phrase for phrase in phrases if phrase not in finding] == []


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ({}, {"editor": "ike", "bins": 5}, ["rome", "ike"]),
        ({}, {"settings": {"layer": 4, "steps": 20}}, ["rome (layer=3)", "rome (layer=4)"]),
        ({}, {"after": drawn(9, 0)}, ["rome (n=40)", "rome (n=9)"]),
        ({}, {"model_args": "peft=lora,editor=rome"}, ["rome", "rome (peft=lora)"]),
        ({}, {"facts": OTHER_FACTS}, ["rome (facts_sha=aaaaaaaa)", "rome (facts_sha=bbbbbbbb)"]),
        (
            {"trained": {"sha256": "1" * 64, "steps": 5}},
            {"trained": {"sha256": "2" * 64, "steps": 6}},
            ["rome (trained_sha=11111111)", "rome (trained_sha=22222222)"],
        ),
        (
            {"time": "2026-01-01T00-00-01"},
            {"time": "2026-01-01T00-00-02"},
            ["rome (time=2026-01-01T00-00-01)", "rome (time=2026-01-01T00-00-02)"],
        ),
    ],
)
def test_names_hold_only_what_differs(tmp_path, first, second, names):
    runs = content(store(tmp_path / "1", **first), store(tmp_path / "2", **second))["runs"]
    assert [run["name"] for run in runs] == [f"base {name}" for name in names]


def test_two_editors_on_differently_loaded_models_are_not_shown_as_on_one(tmp_path):
    for editor, step in (("ike", "1"), ("rome", "2")):
        store(tmp_path / step, editor=editor, model_args={"subfolder": step})
    task = build_report([tmp_path]).tasks[0]
    assert [row.label for row in task.rows] == [
        "unedited, before ike (subfolder=1)",
        "unedited, before rome (subfolder=2)",
        "ike (subfolder=1)",
        "rome (subfolder=2)",
    ]


def test_runs_are_paired_by_fact(tmp_path):
    first = {0: (0.9, 1), 3: (0.8, 1), 5: (0.6, 0), 6: (0.3, 0)}
    second = {9: (0.1, 1), 6: (0.5, 1), 5: (0.7, 1), 3: (0.4, 0)}
    (pair,) = content(store(tmp_path / "1", first), store(tmp_path / "2", second))["comparisons"]
    task = pair["tasks"][TASK]
    assert task["n"] == 3
    assert "the 3 facts in both" in task["notes"][0]
    assert task["metrics"]["acc"]["difference"] == pytest.approx(1 / 3)
    assert task["metrics"]["ece"]["difference"] == pytest.approx(1.2 / 3 - 1.1 / 3)
    assert [flip["first"]["index"] for flip in task["gained"]] == [5, 6]
    assert [(f["first"]["said"], f["second"]["said"]) for f in task["lost"]] == [
        ("right 3", "wrong 3")
    ]


def test_a_flipped_fact_is_listed_with_the_wrong_answer(tmp_path):
    store(tmp_path / "1", {0: (0.9, 0)}, editor="ike")
    store(tmp_path / "2", {0: (0.4, 1)})
    flips = table(tmp_path, "flips")
    assert flips.title == f"{TASK}: right only in B"
    assert column(flips, "A said") == ["wrong 0"]


def test_pairing_finds_a_change_that_separate_intervals_hide(tmp_path):
    first = drawn(600, 0)
    wrong = [index for index, (_, right) in first.items() if not right]
    second = first | {index: (first[index][0], 1.0) for index in wrong[:12]}
    second = {int(i): second[i] for i in np.random.default_rng(0).permutation(600)}
    report = content(store(tmp_path / "1", first, {}), store(tmp_path / "2", second, {}))
    one, two = (run["intervals"][TASK]["acc"] for run in report["runs"])
    low, high = report["comparisons"][0]["tasks"][TASK]["metrics"]["acc"]["interval"]
    assert two[0] < one[1]
    assert 0 < low < 0.02 < high < 0.04


@pytest.mark.parametrize(
    ("change", "note", "metrics"),
    [
        ({"facts": OTHER_FACTS}, "the facts differ", []),
        ({"confidence": "token_mean"}, "--confidence", []),
        ({"after": {99: (0.5, 1)}}, "no fact in common", []),
        ({"tasks": {TASK: "prompt"}}, "one run asks the paraphrase", []),
        ({"tasks": {"other": "prompt"}}, "only one of the runs", []),
        ({"text": "Well, "}, "different prompts", []),
        ({"bins": 5}, "10 and 5 bins", ["acc", "conf", "mcs", "abs_mcs"]),
        ({"editor": "none"}, "old answers", ["acc", "conf", "ece", "ace", "mcs", "abs_mcs"]),
    ],
)
def test_unlike_runs_are_not_compared_in_silence(tmp_path, change, note, metrics):
    (pair,) = content(store(tmp_path / "1"), store(tmp_path / "2", **change))["comparisons"]
    assert note in pair["tasks"][TASK]["notes"][0]
    assert list(pair["tasks"][TASK]["metrics"]) == metrics


def test_any_two_runs_of_a_study_can_be_compared(tmp_path):
    for editor in ("ike", "mend", "rome"):
        store(tmp_path / editor, AFTER, editor=editor)
    assert content(tmp_path)["comparisons"] == []
    (pair,) = content(tmp_path, pair=("3", "mend"))["comparisons"]
    assert (pair["first"], pair["second"]) == ("base rome", "base mend")
    for unclear in ("base", "4", "memit"):
        with pytest.raises(InputError, match=r"does not pick out one run.*2: 'base mend'"):
            content(tmp_path, pair=("1", unclear))
