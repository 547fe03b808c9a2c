"""The package installed outside the checkout, and run through the stock command."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
STOCK_COMMAND = Path(sysconfig.get_path("scripts")) / "lm_eval"


def run(*command, cwd=None):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def from_wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def from_git(folder):
    """A repository of the working tree, so that uncommitted work is what is tested."""
    shutil.copytree(CHECKOUT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "results"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "test"]):
        run("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def install(requirement, folder):
    """Returns the Python of a new environment that borrows this one's dependencies."""
    venv.create(folder)
    python = folder / "bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    # A path in a .pth file adds the packages there but not their .pth files, so not the checkout.
    (next(folder.glob("lib/*/site-packages")) / "z.pth").write_text(sysconfig.get_path("purelib"))
    location = run(python, "-c", "import lm_eval_kecal as k; print(k.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(folder)
    return python


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_the_stock_command_runs_as_typed(source, tmp_path, monkeypatch):
    python = install(source(tmp_path / "source"), tmp_path / "environment")
    records = json.loads((CHECKOUT / "lm_eval_kecal/facts/demo/test.json").read_bytes())
    (tmp_path / "wiki_counterfact").mkdir()
    (tmp_path / "wiki_counterfact/test_cf.json").write_text(json.dumps(records[:2]))
    monkeypatch.setenv("KECAL_DATA", str(tmp_path))
    arguments = ["--tasks", "counterfact_paraphrase", "--model", "edited-hf"]
    table = run(python, STOCK_COMMAND, *arguments, cwd=tmp_path)
    rows = [
        [cell.strip() for cell in line.split("|")] for line in table.splitlines() if "±" in line
    ]
    assert rows[0][1] == "counterfact_paraphrase"
    stderrs = {row[5]: float(row[9]) for row in rows}
    assert {"acc", "token_acc", "conf", "ece", "ace", "mcs", "pre_ece", "mcs_shift"} <= set(stderrs)


def test_a_config_run_writes_results_and_samples(tmp_path):
    config = CHECKOUT / "harness_configs/demo.yaml"
    run(STOCK_COMMAND, "run", "--config", config, "--limit", 3, cwd=tmp_path)
    folder = tmp_path / "results/demo/HuggingFaceTB__SmolLM2-135M"
    results = json.loads(next(folder.glob("results_*.json")).read_text())
    assert results["results"]["counterfact_original"]["acc,none"] == 1
    assert results["configs"]["counterfact_original"]["metadata"]["kecal"]["editor"] == "rome"
    lines = next(folder.glob("samples_counterfact_original_*")).read_text().splitlines()
    first = json.loads(lines[0])
    assert (len(lines), first["acc"], first["filtered_resps"][0][1]) == (3, 1, "True")
    assert 0.5 < first["conf"] <= 1
