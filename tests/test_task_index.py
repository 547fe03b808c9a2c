"""The cache of parsed task files gives the stock index, whatever happens to the files or to it."""

import os
import shutil

import pytest
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.tasks import TaskManager, _index

from lm_eval_kecal.harness.task_index import STOCK_FOLDER, quick_indexing


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def parsed(monkeypatch):
    """The names of the files that lm-eval parses for its index."""
    names, stock = [], _index.load_yaml
    monkeypatch.setattr(_index, "load_yaml", lambda f, **k: names.append(f.name) or stock(f, **k))
    return names


@pytest.fixture
def folder(tmp_path, cache):
    own = tmp_path / "tasks"
    shutil.copytree(STOCK_FOLDER / "arc", own)
    (own / "_base").write_text("tag: old\n")
    (own / "mine.yaml").write_text("task: mine\ninclude: _base\n")
    return own


def index(folder):
    # As text, so that order and types count.
    entries = TaskManager(include_path=folder, include_defaults=False).task_index.values()
    return [repr(vars(entry) | {"tags": sorted(entry.tags)}) for entry in entries]


def quick(folder):
    with quick_indexing(folder):
        return index(folder)


def test_the_command_gets_the_stock_index_without_parsing(cache, parsed):
    def indexed():
        return EvaluatorConfig(model="edited-hf", tasks=["arc_easy"]).process_tasks().task_index

    # Every entry of the first comes from lm-eval's parser.
    stock = indexed()
    assert len(parsed) > 10_000
    parsed.clear()
    assert list(indexed().items()) == list(stock.items())
    assert len(parsed) < 500
    assert "arc_easy.yaml" not in parsed


def test_other_models_leave_the_cache_alone(cache, monkeypatch):
    files = [STOCK_FOLDER / "arc" / "arc_easy.yaml"]
    monkeypatch.setattr(_index.TaskIndex, "_iter_yaml_files", lambda root: files)
    EvaluatorConfig(model="hf", tasks=["arc_easy"]).process_tasks()
    assert not cache.exists()


def test_every_change_of_a_file_shows(folder):
    def rewritten_with_its_size_and_time():
        was = (folder / "_base").stat()
        (folder / "_base").write_text("tag: new\n")
        os.utime(folder / "_base", ns=(was.st_atime_ns, was.st_mtime_ns))

    for change in (
        rewritten_with_its_size_and_time,
        lambda: (folder / "more.yaml").write_text("task: more\n"),
        (folder / "_base").unlink,
    ):
        before = quick(folder)
        change()
        assert quick(folder) == quick(folder) == index(folder) != before
    (folder / "dangling.yaml").symlink_to("nowhere")
    assert quick(folder) == index(folder)


def test_what_json_or_the_stamps_cannot_hold_is_parsed_each_time(folder, parsed):
    (folder / "keys.yaml").write_text("task: keys\nmetadata: {1: one}\n")
    (folder / "date.yaml").write_text("task: date\nmetadata: {day: 2020-01-01}\n")
    (folder / "outer.yaml").write_text("task: outer\ninclude: ../outside\n")
    (folder / "broken.yaml").write_text("task: [")
    (folder.parent / "outside").write_text("tag: old\n")
    quick(folder)
    (folder.parent / "outside").write_text("tag: newer\n")
    stock = index(folder)
    parsed.clear()
    assert quick(folder) == stock
    assert parsed == ["broken.yaml", "date.yaml", "keys.yaml", "outer.yaml"]


@pytest.mark.parametrize("damage", ["", '{"key": ', "[]", "{}"])
def test_a_damaged_cache_is_made_again(folder, cache, parsed, damage):
    stock = quick(folder)
    (file,) = (cache / "tasks").iterdir()
    file.write_text(damage)
    assert quick(folder) == stock
    parsed.clear()
    assert (quick(folder), parsed) == (stock, [])


def test_a_cache_that_cannot_be_written_is_done_without(folder, cache):
    cache.write_text("a file in the folder's place")
    assert quick(folder) == index(folder)
