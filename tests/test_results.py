import json
import shutil

import pytest
from lm_eval.loggers import EvaluationTracker
from stored_runs import AFTER, BEFORE, RELEASED, TASK, TIME, drawn, store

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.results import read_results, stored

LATER = "2026-03-04T05-06-08"


def harness_metrics(row):
    return {
        key.removesuffix(",none"): value
        for key, value in row.items()
        if key.endswith(",none") and "_stderr" not in key
    }


def samples_of(folder):
    return folder / f"samples_{TASK}_{TIME}.jsonl"


def task_in(folder, confidence=None):
    (run,) = read_results([folder], confidence).runs
    return run.tasks[TASK]


@pytest.mark.parametrize("output_path", ["out", "out/mine.json"])
def test_a_real_run_reads_back_under_every_definition(evaluate, tiny_folder, tmp_path, output_path):
    chosen = {"samples": {TASK: [9, 2, 5]}, "tasks": [TASK]}
    tracker = EvaluationTracker(output_path=str(tmp_path / output_path))
    run = evaluate({"bins": 3}, evaluation_tracker=tracker, **chosen)
    samples = run.pop("samples")
    tracker.save_results_aggregated(run, samples)
    tracker.save_results_samples(TASK, samples[TASK])

    assert read_results([tmp_path]).runs[0].model == tiny_folder
    assert task_in(tmp_path).metrics == harness_metrics(run["results"][TASK])
    assert task_in(tmp_path).after.index.tolist() == [2, 5, 9]
    for confidence in ("token_mean", "first_token"):
        fresh = evaluate({"bins": 3, "confidence": confidence}, **chosen)["results"][TASK]
        assert task_in(tmp_path, confidence).metrics == pytest.approx(
            harness_metrics(fresh), abs=1e-6
        )


def test_samples_of_the_first_release_open_under_their_own_definition_only():
    (file,) = RELEASED.glob("results_*")
    expected = harness_metrics(json.loads(file.read_text())["results"][TASK])
    assert task_in(RELEASED).metrics == task_in(RELEASED, "answer").metrics == expected
    with pytest.raises(InputError, match=r"do not hold token_mean. Leave out --confidence"):
        task_in(RELEASED, "token_mean")


def test_runs_in_one_folder_keep_their_own_samples(tmp_path):
    store(tmp_path, drawn(40, 7), time=LATER)
    first = store(tmp_path)
    runs = read_results([tmp_path]).runs
    assert [run.tasks[TASK].after.confidence[0] for run in runs] == [
        AFTER[0][0],
        drawn(40, 7)[0][0],
    ]
    for given in ([first], [samples_of(tmp_path)], [first, samples_of(tmp_path)]):
        assert [run.time for run in read_results(given).runs] == [TIME]


def test_the_search_follows_links_once_and_skips_hidden_folders(tmp_path):
    study = tmp_path / ".hidden" / "study"
    store(study / "a" / "b", model="nested")
    store(study / ".partial", model="unfinished")
    store(tmp_path / "elsewhere", model="linked")
    (study / "link").symlink_to(tmp_path / "elsewhere")
    (study / "a" / "loop").symlink_to(study)
    assert [run.model for run in read_results([study]).runs] == ["linked", "nested"]


def test_what_is_left_out_is_named(tmp_path):
    store(tmp_path / "whole")
    store(tmp_path / "orphaned", tasks={TASK: "paraphrase"}).unlink()
    (tmp_path / f"results_{TIME}.json").write_text('{"configs": {"arc_easy": {}}}')
    read = read_results([tmp_path])
    assert len(read.runs) == 1
    orphan, stock = read.left_out
    assert str(samples_of(tmp_path / "orphaned")) in orphan
    assert "arc_easy: it is not a multiple-choice task" in stock
    with pytest.raises(InputError, match=r"No task in .* has calibration"):
        read_results([tmp_path / f"results_{TIME}.json"])


def test_line_order_endings_and_separators_in_text_change_nothing(tmp_path):
    store(tmp_path, text="a\u2028b\x85")
    expected = task_in(tmp_path)
    lines = samples_of(tmp_path).read_bytes().splitlines()
    samples_of(tmp_path).write_bytes(b"\r\n".join(reversed(lines)) + b"\r\n\r\n")
    assert task_in(tmp_path).after.confidence.tolist() == expected.after.confidence.tolist()
    assert task_in(tmp_path).asked(3) == "a\u2028b\x85Paraphrase 3"


def test_the_shift_covers_only_facts_with_an_old_answer(tmp_path):
    store(tmp_path, {0: (0.9, 0), 1: (0.5, 1), 2: (0.1, 1)}, {1: (0.25, 0)})
    assert task_in(tmp_path).metrics["mcs_shift"] == -0.75


def changed(lines, **fields):
    return [json.dumps(json.loads(lines[0]) | fields), *lines[1:]]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: [*lines[:-1], lines[-1][:50]], "Line 40 of .* is cut off"),
        (lambda lines: lines[:-1], "39 samples of 39 facts, but the run scored 40"),
        (lambda lines: [], "0 samples"),
        (lambda lines: lines * 2, "80 samples of 40 facts"),
        (lambda lines: [lines[1], *lines[1:]], "40 samples of 39 facts"),
        (lambda lines: changed(lines, conf=0.123), "gives conf .* different runs"),
        (lambda lines: changed(lines, conf=float("nan")), "Line 1 .* conf is nan"),
        (lambda lines: changed(lines, acc=0.5), "acc is 0.5"),
        (lambda lines: changed(lines, doc={}), "doc.index is missing"),
        (lambda lines: [line.replace("pre_acc", "x") for line in lines], "lacks the pre_acc"),
        (lambda lines: ["[]"], "its content is"),
    ],
)
def test_damaged_samples_are_refused(tmp_path, damage, message):
    store(tmp_path)
    path = samples_of(tmp_path)
    path.write_text("\n".join(damage(path.read_text().splitlines())))
    with pytest.raises(InputError, match=message):
        read_results([tmp_path])


def test_another_runs_samples_are_refused(tmp_path):
    store(tmp_path / "a")
    store(tmp_path / "b", AFTER, dict(enumerate(reversed([*BEFORE.values(), (0.5, 1)]))))
    shutil.copy(samples_of(tmp_path / "b"), tmp_path / "a")
    with pytest.raises(InputError, match="gives pre_"):
        read_results([tmp_path / "a"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format_version": 1', '"format_version": 2', "format_version 2.*Upgrade"),
        ('"bins": 10', '"bins": 1001', "limit of 1,000"),
        ('"bins": 10', '"bins": 3', "gives ece"),
        ('"ece,none": ', '"ece,none": NaN, "x": ', "ece of .* is nan"),
        ('"n-samples"', '"x"', "without its results"),
        ('"model_args": {}}}', "", "cut off"),
    ],
)
def test_a_results_file_that_cannot_be_trusted_is_refused(tmp_path, old, new, message):
    path = store(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_results([tmp_path])


def test_missing_and_oversized_input_names_the_fix(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="does not exist"):
        read_results([tmp_path / "typo"])
    with pytest.raises(InputError, match=r"no results file.*--log_samples"):
        read_results([tmp_path])
    store(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="limit of 0 MiB"):
        patch.setattr(stored, "SAMPLES_LIMIT_MIB", 0)
        read_results([tmp_path])
    samples_of(tmp_path).unlink()
    with pytest.raises(InputError, match="--log_samples"):
        read_results([tmp_path])
