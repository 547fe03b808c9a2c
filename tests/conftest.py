import json
import os
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BertConfig,
    BertModel,
)

from lm_eval_kecal.cli import main
from lm_eval_kecal.engine.blanks import decoder_for
from lm_eval_kecal.engine.tokens import Tokenizer

pytest_plugins = ["pytester"]

SHARED = Path(__file__).resolve().parents[2] / "shared"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """The slowest first, or one worker ends on them while the other waits."""
    items.sort(key=lambda item: "real_decoder" not in item.fixturenames)


def _shared(relative):
    if not (SHARED / relative).exists():
        reason = f"needs {relative} in ../shared, beside the checkout"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return SHARED / relative


@pytest.fixture(autouse=True)
def _no_local_data(monkeypatch):
    monkeypatch.delenv("KECAL_DATA", raising=False)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KECAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        # Or a test would score the edits that an earlier one fitted.
        patch.setenv("KECAL_EDIT_CACHE_GB", "0")
        yield


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs the command in this process, and gives its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["kecal", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def knowedit(monkeypatch, _no_local_data):
    folder = _shared("data/knowedit")
    monkeypatch.setenv("KECAL_DATA", str(folder))
    return folder


@pytest.fixture
def reference_hparams():
    return _shared("reference/rome_gpt2.yaml")


@pytest.fixture
def pararel():
    return _shared("data/pararel/data")


@pytest.fixture
def wikitext():
    return _shared("data/wikitext/wiki.test.raw")


@pytest.fixture(scope="session")
def real_decoder():
    @cache
    def load(name):
        kind = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=torch.float32)
        return decoder_for(model, Tokenizer(AutoTokenizer.from_pretrained(name)))

    return load


def _saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return _saved(tmp_path_factory.mktemp("model"), tiny.model(), tiny.tokenizer("pieces"))


@pytest.fixture(scope="session")
def tiny_t5_folder(tmp_path_factory):
    return _saved(tmp_path_factory.mktemp("t5"), tiny.model("t5"), tiny.tokenizer("blanks"))


@pytest.fixture(scope="session")
def tiny_retriever(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24}
    model = BertModel(BertConfig(vocab_size=tiny.VOCABULARY, **sizes))
    return _saved(tmp_path_factory.mktemp("retriever"), model, tiny.tokenizer())


@pytest.fixture(scope="session")
def task_manager():
    """Only our tasks: indexing lm-eval's own takes seconds."""
    from lm_eval.tasks import TaskManager

    from lm_eval_kecal.harness.patches import TASK_FOLDER

    return TaskManager(include_path=TASK_FOLDER, include_defaults=False)


@pytest.fixture
def evaluate(tiny_folder, task_manager):
    """`simple_evaluate` on the tiny model and the demo facts, unless told otherwise."""
    from lm_eval import simple_evaluate

    def run(model_args=(), **options):
        defaults = {"model": "edited-hf", "tasks": ["counterfact"], "task_manager": task_manager}
        if "samples" not in options:
            defaults["limit"] = 4
        arguments = {"pretrained": tiny_folder, "facts": "demo", "device": "cpu"} | dict(model_args)
        if arguments.get("editor", "rome") == "rome":
            arguments.setdefault("editor.steps", 4)
        return simple_evaluate(model_args=arguments, **defaults | options)

    return run


@pytest.fixture
def facts_file(tmp_path):
    """Writes one fact for each dict of changes."""

    def write(*changes):
        fact = {"subject": "Peru", "prompt": "The capital of Peru is", "target_new": "Oslo"}
        (tmp_path / "facts.json").write_text(json.dumps([fact | change for change in changes]))
        return str(tmp_path / "facts.json")

    return write
