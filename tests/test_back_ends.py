"""The flag on two real back ends: `hf`, and `local-completions` against a server on loopback."""

import json
import runpy
from pathlib import Path

import datasets
import lm_eval
import pytest
import stock_rows
import tiny
import torch
from conftest import _shared
from lm_eval.tasks import TaskManager
from stock_rows import Question, calibration_of, independent

SERVER = Path(__file__).parent.parent / "benchmarks/completions_server.py"
SUFFIXES = ["", "_norm"]


@pytest.fixture(scope="module")
def back_ends(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("served"))
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    with runpy.run_path(str(SERVER))["serving"](folder) as url:
        served = {"model": folder, "base_url": url, "tokenizer_backend": "huggingface"}
        yield {"hf": {"pretrained": folder, "dtype": "float32"}, "local-completions": served}


def written_rows():
    return [stock_rows.arc(index)[0] for index in range(len(stock_rows.QUIZ))]


def real_rows():
    lines = _shared("data/arc_easy/ARC-Easy-test.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines[::60]]


def question_in(row):
    texts, context = row["choices"]["text"], f"Question: {row['question']}\nAnswer:"
    right = row["choices"]["label"].index(row["answerKey"])
    return Question([(context, text) for text in texts], [*map(len, texts)], right)


@torch.inference_mode()
def loglikelihood(model, context, choice):
    start, whole = (tiny.tokenizer().encode(text) for text in (context, f"{context} {choice}"))
    logprobs = model(torch.tensor([whole])).logits[0].log_softmax(-1)
    return sum(logprobs[at - 1, whole[at]].item() for at in range(len(start), len(whole)))


@pytest.mark.parametrize("source", [written_rows, real_rows])
def test_both_agree_with_an_independent_computation_and_each_other(back_ends, monkeypatch, source):
    rows, model = source(), tiny.model()
    splits = dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list(rows))
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: splits)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    arc = Path(lm_eval.__file__).parent / "tasks/arc"
    options = {"task_manager": TaskManager(include_path=arc, include_defaults=False)}
    options |= {"metadata": {"calibration": True}, "batch_size": 16, "device": "cpu"}
    questions, found = [*map(question_in, rows)], {}

    for name, arguments in back_ends.items():
        results = lm_eval.simple_evaluate(name, dict(arguments), tasks=["arc_easy"], **options)
        found[name] = calibration_of(results["results"]["arc_easy"])
        samples = results["samples"]["arc_easy"]
        logged = [[score for score, _ in sample["filtered_resps"]] for sample in samples]
        assert found[name] == pytest.approx(independent(questions, logged, SUFFIXES), abs=1e-9)

    # Other batches round float32 otherwise, hence the wider tolerance.
    direct = [[loglikelihood(model, *request) for request in one.requests] for one in questions]
    assert found["hf"] == pytest.approx(independent(questions, direct, SUFFIXES), abs=1e-5)
    assert found["local-completions"] == pytest.approx(found["hf"], abs=1e-5)
