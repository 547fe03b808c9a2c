"""Plugins: the example package, really installed, and faulty ones beside it."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from lm_eval_kecal import plugins
from lm_eval_kecal.editors import editor_type, make_editor
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.harness.runs import Tasks
from lm_eval_kecal.study.config import Study
from lm_eval_kecal.study.plan import folder_of, jobs_of

EXAMPLE = Path(__file__).parents[1] / "examples/plugin"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = tmp_path_factory.mktemp("target")
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", folder, EXAMPLE]
    subprocess.run(install, check=True)
    return folder


@pytest.fixture(autouse=True)
def _installed(target, monkeypatch):
    monkeypatch.syspath_prepend(target)
    plugins._entries.cache_clear()
    yield
    plugins._entries.cache_clear()
    sys.modules.pop("other", None)


@pytest.fixture
def other(tmp_path, monkeypatch):
    """Adds the package `other`, with one hook."""

    def add(hook, answer, version="2.0"):
        (tmp_path / "other.py").write_text(
            f"from kecal_example import Editor, Remind, hookimpl\nanswer = {answer}\n"
            f"@hookimpl\ndef {hook}():\n    return answer\n"
        )
        info = tmp_path / "other-0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: other\nVersion: {version}\n")
        (info / "entry_points.txt").write_text("[kecal]\nother = other\n")
        monkeypatch.syspath_prepend(tmp_path)
        plugins._entries.cache_clear()

    return add


def test_a_run_uses_its_editor_reader_and_data_set_and_says_so(evaluate):
    arguments = {"editor": "remind", "editor.times": 2, "facts": "capitals"}
    results = evaluate(arguments, tasks=["counterfact_original"])
    record = results["configs"]["counterfact_original"]["metadata"]["kecal"]
    assert record["editor_from"] == {"package": "kecal-example", "version": "1.0"}
    assert (record["settings"], record["facts"]["count"]) == ({"times": 2}, 2)


def test_its_editor_passes_the_contract():
    # Not through pytester, which unloads the modules that a run imports, some of torch among them.
    options = ["-q", "-k", "gpt2", "-p", "no:cacheprovider", "--import-mode=importlib"]
    assert pytest.main([str(EXAMPLE / "test_remind.py"), *options]) == pytest.ExitCode.OK


def test_the_docs_show_the_example():
    page = (EXAMPLE.parents[1] / "docs/plugins.md").read_text()
    for file in ("kecal_example/__init__.py", "test_remind.py"):
        assert (EXAMPLE / file).read_text() in page


def test_a_study_runs_a_cell_again_for_a_new_version(other, tiny_folder, tmp_path):
    study = Study(models=tiny_folder, editors="mine", model_args={"facts": "demo"})
    tasks, folders = Tasks(["counterfact_original"], None), set()
    for version in ("1", "2", "2"):
        other("kecal_editors", "[type('Mine', (Remind,), {'name': 'mine'})]", version)
        folders.add(folder_of(jobs_of(study.cells())[0], tasks, tmp_path))
    assert len(folders) == 2


@pytest.mark.parametrize(
    ("hook", "answer", "use", "name"),
    [
        ("kecal_editors", "[Remind]", editor_type, "remind"),
        ("kecal_editors", "[type('R', (Remind,), {'name': 'ROME'})]", editor_type, "rome"),
        ("kecal_data_sets", "{'zsre': {'test': 'x'}}", load_facts, "zsre"),
        ("kecal_readers", "{'TOML': print}", load_facts, "capitals"),
    ],
)
def test_a_clash_stops_only_the_runs_that_use_the_name(other, hook, answer, use, name):
    other(hook, answer)
    with pytest.raises(InputError, match=r"is defined by .*kecal.* and by other 2\.0"):
        use(name)
    assert editor_type("ike") and load_facts("demo")


@pytest.mark.parametrize(
    ("hook", "answer", "cause"),
    [
        ("kecal_editors", "__import__('not_there')", "No module named 'not_there'"),
        ("kecal_editors", "[Editor]", "with a fit method"),
        ("kecal_editor", "[]", "unknown hook"),
    ],
)
def test_a_broken_plugin_is_named_and_stops_nothing_else(other, hook, answer, cause, caplog):
    other(hook, answer)
    assert editor_type("rome") and editor_type("remind")
    assert "other 2.0 failed to load" in caplog.text
    with pytest.raises(InputError, match=f"Unknown editor 'mine'.*other 2.0 failed.*{cause}"):
        editor_type("mine")


def test_a_plugins_reader_goes_before_the_built_in_one(other, tmp_path):
    fact = "__import__('kecal_example').Fact('a', 'a is', path.read_text())"
    other("kecal_readers", f"{{'.csv': lambda path: [{fact}]}}")
    (tmp_path / "own.csv").write_text("no header")
    assert load_facts(str(tmp_path / "own.csv")).facts[0].target_new == "no header"


def test_bad_facts_and_missing_splits_are_refused(tmp_path):
    (tmp_path / "empty.toml").touch()
    with pytest.raises(InputError, match=r"kecal-example 1\.0 cannot read"):
        load_facts(str(tmp_path / "empty.toml"))
    with pytest.raises(InputError, match="no training split"):
        load_train_facts("capitals", tiny.DEMO)


def test_edits_that_do_not_add_up_are_not_joined(other):
    other(
        "kecal_editors",
        "[type('M', (Remind,), dict(name='mine', fit_together=Editor.fit_together))]",
    )
    with tiny.decoder() as decoder, pytest.raises(InputError, match="do not add up"):
        make_editor("mine", decoder.architecture).fit_together(decoder, tiny.DEMO.facts[:2])
