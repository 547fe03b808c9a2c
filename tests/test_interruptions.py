"""Killed runs, Ctrl-C, running out of GPU memory, and `kecal cache`."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest
import tiny
import torch
from lm_eval._cli import HarnessCLI

from lm_eval_kecal import fitting, tensor_files
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.likelihoods import Continuation

FACTS = FactSet("demo", tiny.DEMO.sha256, tiny.DEMO.facts[:4])
QUESTIONS = [Question(FACTS, f, f.paraphrases[0], f" {f.target_new}", True) for f in FACTS.facts]
KEY = "0123456789abcdef01234567"


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA does not survive a fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_run_killed_while_it_writes_is_finished_by_two_at_once(evaluate, tmp_path, monkeypatch):
    fork = multiprocessing.get_context("fork")
    writing, cache = fork.Event(), tmp_path / "cache"
    monkeypatch.setenv("KECAL_CACHE", str(cache))
    monkeypatch.setattr(fitting, "CPU_PART", 2)
    # Here, so that no child pays for the imports.
    evaluate(limit=1, bootstrap_iters=0)

    def stall_in_the_second(tensors, path, metadata, save=tensor_files.save_file):
        save(tensors, path, metadata)
        if list(cache.glob("edits/*/*.safetensors")):
            os.truncate(path, 100)
            writing.set()
            time.sleep(600)

    def run(name, gigabytes):
        # OpenMP's threads do not survive a fork either.
        torch.set_num_threads(1)
        os.environ["KECAL_EDIT_CACHE_GB"] = gigabytes
        if name == "killed":
            tensor_files.save_file = stall_in_the_second
        samples = evaluate(limit=6, bootstrap_iters=0)["samples"]
        (tmp_path / name).write_text(json.dumps(samples, default=str))

    def started(name, gigabytes="1"):
        (process := fork.Process(target=run, args=(name, gigabytes), daemon=True)).start()
        return process

    killed = started("killed")
    assert writing.wait(120)
    killed.kill()
    killed.join()
    (kept,) = cache.glob("edits/*/*.safetensors")
    before = kept.stat().st_ino
    for process in [started("whole", "0"), started("one"), started("other")]:
        process.join(120)
        assert process.exitcode == 0
    assert killed.exitcode == -signal.SIGKILL and kept.stat().st_ino == before
    assert len({(tmp_path / name).read_text() for name in ("whole", "one", "other")}) == 1
    assert len(list(cache.glob("edits/*/*.safetensors"))) == 3


def ctrl_c(*_, **__):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture
def keyboard():
    """A shell starts a job in the background with Ctrl-C ignored."""
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, earlier)


def test_ctrl_c_ends_kecal_with_one_line(command, keyboard, monkeypatch):
    monkeypatch.setattr("lm_eval_kecal.harness.runs.parse_model_args", ctrl_c)
    assert command("train", "mend") == (130, "", "Interrupted.\n")


@pytest.mark.parametrize("model", ["edited-hf", "hf"])
def test_ctrl_c_ends_lm_eval_with_one_line_for_our_model(
    model, keyboard, tmp_path, monkeypatch, capsys
):
    (config := tmp_path / "run.yaml").write_text(f"model: {model}\ntasks: [counterfact]")
    monkeypatch.setattr("sys.argv", ["lm_eval", "run", "--config", str(config)])
    monkeypatch.setattr("lm_eval.config.evaluate_config.EvaluatorConfig.process_tasks", ctrl_c)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    harness = HarnessCLI()
    with pytest.raises((SystemExit, KeyboardInterrupt)) as stop:
        harness.execute(harness.parse_args())
    ours = (SystemExit, (130,), "Interrupted.\n")
    found = stop.type, stop.value.args, capsys.readouterr().err
    assert found == (ours if model == "edited-hf" else (KeyboardInterrupt, (), ""))


def short_of_memory(decoder, fails):
    """Gives the tokens of each pass that ends, and of each that `fails`, given its number too."""
    passed, failed = [], []

    def check(_, inputs):
        tokens = inputs[0].shape[1]
        if fails(tokens, len(passed) + len(failed)):
            failed.append(tokens)
            raise torch.OutOfMemoryError("CUDA out of memory.")
        passed.append(tokens)

    decoder.parts.blocks[-1].register_forward_pre_hook(check)
    return passed, failed


def scored(editor, mode, fails):
    settings = {"calinet": tiny.CALINET, "ft": tiny.FT}.get(editor, {"steps": 3, "layer": 1})
    with tiny.decoder() as decoder:
        experiment = Experiment(
            make_editor(editor, decoder.architecture, settings), FACTS, mode=mode
        )
        passed, failed = short_of_memory(decoder, fails)
        scores = [own.score.loglikelihood for own in experiment.answer(decoder, QUESTIONS)]
    return scores, experiment.describe(FACTS), passed, failed


def test_out_of_memory_halves_the_batch_and_goes_on():
    expected, _, passed, _ = scored("rome", "single", lambda *_: False)
    scores, _, smaller, failed = scored("rome", "single", lambda n, _: n > max(passed) * 0.6)
    assert scores == pytest.approx(expected, abs=1e-3)
    assert len(failed) == 1 and max(smaller) <= failed[0] / 2


@pytest.mark.parametrize(
    ("editor", "mode"),
    [("rome", "sequential"), ("memit", "batch"), ("calinet", "batch"), ("ft", "batch")],
)
def test_out_of_memory_leaves_nothing_half_done(editor, mode, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    # Once before, so that both runs find the key statistics.
    scored(editor, mode, lambda *_: False)
    expected, record, _, _ = scored(editor, mode, lambda *_: False)
    late = {"rome": 8, "memit": 4}.get(editor, 1)
    scores, same, _, failed = scored(editor, mode, lambda _, number: number == late)
    assert failed and same == record and scores == pytest.approx(expected, abs=1e-3)


def test_an_editor_without_a_budget_gets_half_the_facts(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    calls = []

    class Greedy(Editor[Settings]):
        name = "greedy"

        def fit(self, decoder, facts, training=()):
            calls.append(len(facts))
            if len(facts) > 2:
                raise torch.OutOfMemoryError
            return [Edit(prefix=fact.subject) for fact in facts]

    with tiny.decoder() as decoder:
        experiment = Experiment(Greedy(Settings(), decoder.architecture))
        edits, _ = experiment.fitted(decoder, FACTS, list(FACTS.facts))
    assert calls == [4, 4, 2, 2] and all(
        edit.prefix == fact.subject for fact, edit in edits.items()
    )


def test_loglikelihoods_go_on_until_one_request_is_too_large(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    asked = [Continuation(tuple(range(start, start + 9)), 2) for start in range(8)]
    with tiny.decoder() as decoder:
        experiment = Experiment(make_editor("none", decoder.architecture))
        expected = [own for own, _ in experiment.likelihoods(decoder, asked, False)]
        short_of_memory(decoder, lambda tokens, _: tokens > 8)
        found = [own for own, _ in experiment.likelihoods(decoder, asked, False)]
        assert found == pytest.approx(expected, abs=1e-4)
        with pytest.raises(InputError, match="cannot get smaller"):
            experiment.likelihoods(decoder, [Continuation(tuple(range(20)), 2)], False)


def test_kecal_cache_deletes_only_our_files_and_editors_only_if_told(
    command, tmp_path, monkeypatch
):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path))
    monkeypatch.delenv("KECAL_EDIT_CACHE_GB")
    ours = {
        f"edits/{KEY}/{KEY}.safetensors",
        f"edits/{KEY}/.partial-abcd_123/.tmpAb3dEf",
        f"statistics/{KEY}.safetensors",
    }
    editors = {f"editors/mend-{KEY}.safetensors", f"editors/mend-{KEY}.checkpoint"}
    theirs = {"notes.txt", "edits/mine.safetensors", f"edits/{KEY}/notes.txt"}
    theirs |= {"editors/mend.safetensors", f"statistics/old/{KEY}.safetensors"}
    for name in ours | editors | theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(1000))

    def left():
        return {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}

    status, shown, _ = command("cache")
    assert status == 0 and "fitted edits 2 files 2.0 kB of at most 10.0 GB" in " ".join(
        shown.split()
    )
    assert command("cache", "--editors")[0] == 2 and left() == ours | editors | theirs
    assert command("cache", "--clear")[0] == 0 and left() == editors | theirs
    assert command("cache", "--clear", "--editors")[0] == 0 and left() == theirs


def test_kecal_cache_does_not_import_torch():
    program = "import sys; sys.modules['torch'] = None; from lm_eval_kecal.cli import main; main()"
    subprocess.run([sys.executable, "-c", program, "cache", "--clear"], check=True)
