"""What a report says about multiple-choice tasks."""

import csv
import io
import json

import numpy as np
import pytest
from logged_runs import Other, logged, reported
from stock_tasks import QUESTIONS, task
from stored_runs import TASK, store
from test_choices import Seeded, group

from lm_eval_kecal.report import build_report, content, exports, pages
from lm_eval_kecal.report.figures import reliability


@pytest.fixture(scope="module")
def two_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, lm in (("first", Seeded()), ("second", Other())):
        a, b, c = (task(QUESTIONS[n::3], task=own) for n, own in enumerate("abc"))
        logged(folder / name, [group("outer", group("inner", a), b), c], lm, f"model={name}")
    return folder


def test_groups_stand_for_their_tasks_in_figures_only(two_runs, monkeypatch):
    report = build_report([two_runs / "first"])
    assert [card.rows[0].measures.task.key for card in reliability.cards(report)] == [
        f"{name}{kind}" for name in ("outer", "c", "inner") for kind in ("", ", length-normalised")
    ]
    assert "| b |" in pages.markdown(report)
    monkeypatch.setattr(content, "MOST_FEATURED", 4)
    assert {rows.task.name for rows in build_report([two_runs]).featured} == {"outer", "c"}


def test_a_page_without_edits_speaks_of_neither_edits_nor_facts(two_runs):
    page = pages.markdown(build_report([two_runs])).partition("## Runs")[0]
    assert "question by question" in page
    assert [word for word in ("fact", "edit", " old", "None") if word in page] == []


def test_the_csv_has_the_jsons_names_and_numbers(two_runs):
    report = build_report([two_runs])
    rows = list(csv.DictReader(io.StringIO(exports.as_csv(report))))
    own = [row for row in rows if row["run"] == "first" and row["task"] == "outer"]
    figures = json.loads(exports.as_json(report))["runs"][0]["tasks"]["outer"]
    assert {row["metric"]: float(row["value"]) for row in own} == figures
    assert "pooled_acc_norm_difference" in {row["metric"] for row in rows}


def test_wrong_answers_name_the_question_and_both_choices(tmp_path):
    logged(tmp_path, [task()])
    mistakes = reported(tmp_path)["runs"][0]["details"]["capitals"]["confident_mistakes"]
    assert len(mistakes) == 5
    for mistake in mistakes:
        row = QUESTIONS[mistake["index"]]
        top = np.argmax([Seeded().score(row["question"], f" {c}") for c in row["choices"]])
        assert mistake["prompt"] == row["question"]
        assert mistake["said"] == row["choices"][top] != mistake["right_answer"]
        assert mistake["right_answer"] == row["choices"][row["label"]]


def test_runs_are_paired_by_document_and_copy(tmp_path):
    logged(tmp_path / "1", [task(QUESTIONS[:12] + QUESTIONS[4:6] * 2)])
    logged(tmp_path / "2", [task(QUESTIONS[:3:-1] + QUESTIONS[4:5])])
    compared = reported(tmp_path)["comparisons"][0]["tasks"]["capitals"]
    assert compared["n"] == compared["n_norm"] == 9
    assert "the 9 questions in both" in compared["notes"][0]
    assert {metric["difference"] for metric in compared["metrics"].values()} == {0}
    assert compared["gained"] == compared["lost"] == []


def test_other_prompts_for_the_same_documents_are_pointed_out(tmp_path):
    logged(tmp_path / "1", [task()])
    logged(tmp_path / "2", [task(description="Answer. ")])
    compared = reported(tmp_path)["comparisons"][0]["tasks"]["capitals"]
    assert compared["notes"] == ["The runs' prompts differ on 24 questions."]


@pytest.mark.parametrize(
    "arguments",
    [
        'api_key=S3CRET,hf_token=S3CRET,header={"a":"b","x":"S3CRET="},tokenizer=gpt2',
        {"header": {"x": "S3CRET"}, "more": [{"Authorization": "S3CRET"}], "tokenizer": "gpt2"},
        {"base_url": "http://me:S3CRET@server.invalid/v1?key=S3CRET", "tokenizer": "gpt2"},
    ],
)
def test_no_credential_reaches_a_report(tmp_path, arguments):
    logged(tmp_path, [task()], model_args=arguments)
    report = build_report([tmp_path])
    assert report.entries[0].name == "Chatty"
    for text in (exports.as_json(report), pages.markdown(report)):
        assert "gpt2" in text
        assert "S3CRET" not in text


def test_names_tell_modes_edits_and_collapse_apart(tmp_path):
    store(tmp_path / "a", mode="sequential", edits=100, collapsed=True)
    store(tmp_path / "b", mode="sequential", edits=20, collapsed=False)
    store(tmp_path / "c", mode="batch", edits=20)
    store(tmp_path / "d")
    runs = reported(tmp_path)["runs"]
    assert [run["name"] for run in runs] == [
        "base rome (mode=batch, edits=20)",
        "base rome (mode=sequential, edits=20)",
        "base rome (mode=sequential, edits=100, collapsed=true)",
        "base rome",
    ]
    said = ["collapsed the model" in run["details"][TASK]["finding"] for run in runs]
    assert said == [False, False, True, False]
