"""A run on several ranks gives what one process gives, and ends when one of them fails."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import pytest
import rank_runs
import tiny
import torch
import torch.distributed as dist
from lm_eval import evaluator
from torch.nn.attention import SDPBackend, sdpa_kernel

from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank, Slots
from lm_eval_kecal.editors import EDITORS
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.harness import messages
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.harness.ranks import Ranks
from lm_eval_kecal.harness.runs import Tasks

PATIENCE = 600


@contextmanager
def started(command, environment=(), **options):
    """Afterwards nothing of it is left."""
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | dict(environment)
    command = [*map(str, command)]
    with subprocess.Popen(command, env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            # torchrun ends its workers on this signal.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def assert_same(ours, theirs, tolerance=2e-4, where=""):
    """In structure, order and text, and in numbers up to rounding."""
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_same(ours[key], theirs[key], tolerance, f"{where}/{key}")
    elif isinstance(theirs, list):
        assert_same(dict(enumerate(ours)), dict(enumerate(theirs)), tolerance, where)
    elif isinstance(theirs, float):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True), where
    else:
        assert ours == theirs, where


def test_two_processes(tiny_folder, tmp_path, subtests):
    rank_runs.write_probed_facts(tmp_path / "probed.json")
    tiny.model(initializer_range=0.1).save_pretrained(tmp_path / "other")
    tiny.tokenizer("pieces").save_pretrained(tmp_path / "other")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    command = [sys.executable, rank_runs.__file__, tiny_folder, tmp_path]
    with started(command, world | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}) as process:
        assert process.wait(PATIENCE) == 0
    first, second = (json.loads((tmp_path / f"rank{n}.json").read_text()) for n in (0, 1))

    for name, (model_args, options) in rank_runs.runs(tmp_path).items():
        with subtests.test(name), pytest.MonkeyPatch.context() as patch:
            # With the editor that rank 0 trained: this process may have other threads.
            patch.setenv("KECAL_CACHE", str(tmp_path / "cache0"))
            alone = rank_runs.evaluated(tiny_folder, model_args, options)
            assert_same(
                first[name]["results"], alone["results"], 0.05 if "dtype" in model_args else 2e-4
            )
            assert second[name]["results"] is None
            facts = alone["fitted"]
            shares = [facts, []] if "mode" in model_args else [facts[::2], facts[1::2]]
            shares = [facts, facts] if name == "stored facts" else shares
            assert [first[name]["fitted"], second[name]["fitted"]] == shares

    with subtests.test("what was learned is handed over, and replaces nothing"):
        ours, theirs = (
            {f.name: f.read_bytes() for f in (tmp_path / c).glob("statistics/*")}
            for c in ("cache0", "cache1")
        )
        assert theirs and theirs.items() <= ours.items()
        (own,) = (tmp_path / "cache1" / "editors").glob("*.safetensors")
        assert own.read_text() == "trained here"

    for name, rank, cause in [
        ("bad facts", 1, "No facts named 'nil'"),
        ("other weights", 0, "Rank 1 differs from rank 0 in its model's config, weights."),
        ("other settings", 0, "in its editor, confidence."),
        ("rank 0 raises", 0, "ZeroDivisionError"),
        ("rank 1 raises", 1, "ZeroDivisionError"),
    ]:
        with subtests.test(name):
            assert cause in first[name] and cause in second[name]
            assert f"Rank {rank} stopped the run." in (second, first)[rank][name]
    assert first["bad facts"].startswith("InputError")
    assert first["killed"].startswith("RankError: Rank 1 has ended")


@pytest.fixture
def nodes():
    """For each of two network namespaces, joined by a veth pair: how to run a command in it."""
    with ExitStack() as undo:
        try:
            holders = []
            for _ in range(2):
                holding = ["unshare", "--net", "sh", "-c", "echo made && exec cat"]
                pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
                holders.append(undo.enter_context(started(holding, text=True, **pipes)))
                if not holders[-1].stdout.readline():
                    raise OSError(holders[-1].stderr.read())
            inside = [["nsenter", f"--net=/proc/{holder.pid}/ns/net"] for holder in holders]
            steps = [(0, f"link add name wire type veth peer name wire netns {holders[1].pid}")]
            for node in (0, 1):
                own = (
                    f"address add 10.9.0.{node + 1}/24 dev wire",
                    "link set wire up",
                    "link set lo up",
                )
                steps += [(node, step) for step in own]
            for node, step in steps:
                done = subprocess.run([*inside[node], "ip", *step.split()], capture_output=True)
                if done.returncode:
                    raise OSError(done.stderr)
        except OSError as error:
            pytest.skip(f"cannot make network namespaces with a veth pair: {error}")
        yield inside


def test_torchrun_on_two_nodes(nodes, tiny_folder, tmp_path):
    model_args = rank_runs.ROME | {"pretrained": tiny_folder, "facts": "demo"}
    arguments = ",".join(f"{key}={value}" for key, value in model_args.items())
    # The stock tasks take seconds to index, and are not asked for.
    program = tmp_path / "command.py"
    program.write_text(
        "from lm_eval.tasks._index import TaskIndex\n"
        "from lm_eval.__main__ import cli_evaluate\n"
        "build = TaskIndex.build\n"
        "TaskIndex.build = staticmethod(lambda folders: build(folders[1:]))\n"
        "cli_evaluate()\n"
    )
    with ExitStack() as undo:
        processes = []
        for node, inside in enumerate(nodes):
            launcher = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr 10.9.0.1"
            )
            options = "--model edited-hf --tasks counterfact --limit 3 --log_samples --device cpu"
            command = [*inside, sys.executable, *launcher.split(), program, *options.split()]
            command += ["--model_args", arguments, "--output_path", tmp_path / f"out{node}"]
            own = {"GLOO_SOCKET_IFNAME": "wire", "KECAL_CACHE": str(tmp_path / f"cache{node}")}
            processes.append(undo.enter_context(started(command, own)))
        assert [process.wait(PATIENCE) for process in processes] == [0, 0]
    (file,) = tmp_path.rglob("results_*.json")
    assert file.is_relative_to(tmp_path / "out0")
    alone = rank_runs.evaluated(tiny_folder, rank_runs.ROME, {})["results"]
    assert_same(json.loads(file.read_text())["results"], alone["results"])
    for task, samples in alone["samples"].items():
        (lines,) = (own.read_text().splitlines() for own in tmp_path.rglob(f"samples_{task}_*"))
        assert_same([json.loads(line)["doc"] for line in lines], [own["doc"] for own in samples])


def on_three_ranks(work, timeout=PATIENCE):
    """In threads, each with its own end of a group. Gives what each returned or raised."""
    store = dist.HashStore()

    def run(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=timeout)
        ranks = Ranks(dist.ProcessGroupGloo(store, rank, 3, options))
        try:
            with ranks.running():
                return work(ranks), ranks
        except Exception as error:
            return error, ranks

    # The threads set and restore this choice out of turn.
    with sdpa_kernel([*SDPBackend.__members__.values()][1:]), ThreadPoolExecutor(3) as pool:
        return [outcome for outcome, _ in [*pool.map(run, range(3))]]


@pytest.mark.parametrize(("mode", "limit"), [("single", 2), ("single", 7), ("sequential", 4)])
def test_three_ranks(tiny_folder, task_manager, mode, limit):
    arguments = rank_runs.ROME | {"facts": "demo", "mode": mode, "device": "cpu"}
    lms = [EditedLM(tiny_folder, **arguments) for _ in range(4)]
    tasks = [task_manager.load(["counterfact"]) for _ in lms]

    def work(ranks, place=None):
        place = ranks.rank if ranks else place
        lms[place].ranks = ranks
        return evaluator.evaluate(lms[place], tasks[place], limit=limit, bootstrap_iters=20)

    first, *others = on_three_ranks(work)
    assert others == [None, None]
    assert_same(rank_runs.comparable(first), rank_runs.comparable(work(None, 3)))
    if mode == "sequential":
        held = [next(iter(lm.experiment.joint.edit.deltas.values())) for lm in lms[:3]]
        assert all(d.keys.equal(held[0].keys) and d.values.equal(held[0].values) for d in held)


def test_a_fit_may_outlast_the_timeout_for_joining():
    def work(ranks):
        if ranks.rank:
            return ranks.receive(0)
        time.sleep(4)
        for peer in ranks.peers:
            ranks.send(peer, "fitted")

    assert on_three_ranks(work, timeout=3) == [None, "fitted", "fitted"]


def test_an_error_reaches_a_rank_that_waits_for_another():
    def work(ranks):
        if ranks.rank == 2:
            raise InputError("It is \N{COLLISION SYMBOL}" * 10_000)
        ranks.receive(0 if ranks.rank else 2)

    errors = on_three_ranks(work)
    assert all(type(error) is InputError and "It is" in str(error) for error in errors)


def test_an_edit_arrives_bit_for_bit():
    rows = torch.randn(4, 6)
    edit = Edit(
        deltas={"a": LowRank(rows.T, rows[:0])},
        demonstrations=("é", "\ud800"),
        slots={"b": Slots("c", rows.double(), rows[0, 0], rows / 0)},
        weights={"d": rows.bfloat16()},
    )

    def work(ranks):
        return (
            [ranks.send(peer, edit) for peer in ranks.peers] if not ranks.rank else ranks.receive(0)
        )

    for arrived in on_three_ranks(work)[1:]:
        ours, theirs = [], []
        assert messages.encoded(arrived, ours) == messages.encoded(edit, theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert (arrived.demonstrations, arrived.slots["b"].reads) == (("é", "\ud800"), "c")


def test_only_our_own_values_travel():
    with pytest.raises(TypeError, match="PosixPath cannot be sent"):
        messages.encoded([Path()], [])
    with pytest.raises(TypeError, match="not known here"):
        messages.decoded({"object": ["pathlib", "Path", {"dict": []}]}, None)


class Counting(Editor):
    """It edits the facts of rank 1 alone."""

    name = "counting"
    file = "one"

    def fit(self, decoder, facts, training=()):
        edits = [Edit(prefix="So. ") if f in tiny.DEMO.facts[1::3] else NO_EDIT for f in facts]
        size = max(len(edit.prefix) for edit in edits)
        self.record = {"sha256": self.file, "seen": len(facts), "size": size}
        return edits

    def describe_training(self):
        return self.record

    def recounted(self, trained, facts, edited):
        return trained | {"seen": facts, "share": edited / facts}


def test_any_editors_record_is_recounted_over_the_ranks(tiny_folder, task_manager, monkeypatch):
    monkeypatch.setitem(EDITORS, "counting", Counting)
    monkeypatch.setenv("KECAL_EDIT_CACHE_GB", "0")
    lms = [EditedLM(tiny_folder, editor="counting", facts="demo", device="cpu") for _ in range(3)]
    tasks = [task_manager.load(["counterfact_original"]) for _ in lms]

    def work(ranks):
        lm = lms[ranks.rank]
        lm.ranks = ranks
        run = evaluator.evaluate(lm, tasks[ranks.rank], limit=limit, bootstrap_iters=0)
        return run and run["configs"]["counterfact_original"]["metadata"]["kecal"]["trained"]

    # The second run leaves a rank idle, and counts nothing of the first.
    for limit, share in ((5, 2 / 5), (2, 1 / 2)):
        expected = {"sha256": "one", "seen": limit, "size": 4, "share": share}
        assert on_three_ranks(work) == [expected, None, None]
    lms[1].experiment.editor.file = "another"
    assert all("different trained editors" in str(error) for error in on_three_ranks(work))


def test_rank_0s_sampled_contexts_hold_for_all(tiny_folder, task_manager):
    arguments = rank_runs.ROME | {"editor.seed": 1, "facts": "demo", "device": "cpu"}
    lms = [EditedLM(tiny_folder, **arguments) for _ in range(3)]
    tasks = [task_manager.load(["counterfact_original"]) for _ in lms]

    def work(ranks):
        lm = lms[ranks.rank]
        lm.ranks = ranks
        evaluator.evaluate(lm, tasks[ranks.rank], limit=1, bootstrap_iters=0)
        return lm.experiment.editor.settings.context_templates

    # Only rank 0 has a fact, so the others have sampled nothing themselves.
    first, *others = on_three_ranks(work)
    assert len(first) == 21 and others == [first, first]


def test_under_a_launcher_a_loaded_model_runs_alone_and_a_study_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert EditedLM(tiny.model(), tokenizer=tiny.tokenizer()).ranks is None
    with pytest.raises(InputError, match="one process"):
        Tasks(["counterfact"])
