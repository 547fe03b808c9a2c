"""The data sets that have names, and where their files come from."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import Fact, FactSet
from lm_eval_kecal.facts.reading import read_facts
from lm_eval_kecal.facts.triples import fact_set_of, read_pararel
from lm_eval_kecal.plugins import Offers

DEFAULT = "counterfact"
DEMO_FOLDER = Path(__file__).parent / "demo"
KNOWEDIT_REPOSITORY = "zjunlp/KnowEdit"
# Within a copy of KnowEdit, by split.
KNOWEDIT_FILES = {
    "counterfact": {
        "test": "wiki_counterfact/test_cf.json",
        "train": "wiki_counterfact/train_cf.json",
    },
    "zsre": {"test": "ZsRE/ZsRE-test-all.json"},
    "recent": {"test": "wiki_recent/recent_test.json", "train": "wiki_recent/recent_train.json"},
}
DEMO_TRIPLES = "demo_triples"
NAMES = ("demo", DEMO_TRIPLES, *KNOWEDIT_FILES)


def load_facts(source: str) -> FactSet:
    """The facts under test of a named data set, or those of a file or of ParaRel's folder."""
    return _load(source, "test", _data_sets())


def load_train_facts(source: str | None, under_test: FactSet) -> FactSet:
    """`source`'s training facts; unset, the split that goes with the facts under test."""
    plugins = _data_sets()
    if source is None:
        source = "demo" if under_test.name == DEMO_TRIPLES else under_test.name
        source = source if _has_training_split(source, plugins) else DEFAULT
    return _training_split(source, plugins)


def load_training_split(source: str) -> FactSet:
    """That of a named data set, or all facts of a file."""
    return _training_split(source, _data_sets())


def _training_split(source: str, plugins: Offers) -> FactSet:
    if source in (*NAMES, *plugins.names) and not _has_training_split(source, plugins):
        raise InputError(f"{source} has no training split. Give train_facts=counterfact or a file.")
    return _load(source, "train", plugins)


def demo_prose() -> str:
    return (DEMO_FOLDER / "prose.txt").read_text(encoding="utf-8")


def _has_training_split(name: str, plugins: Offers) -> bool:
    if offer := plugins.get("data set", name, NAMES):
        return "train" in offer.value
    return name == "demo" or "train" in KNOWEDIT_FILES.get(name, {})


def _data_sets() -> Offers:
    return Offers.of("kecal_data_sets", _checked_splits)


def _checked_splits(data_sets: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, files in data_sets.items():
        if not isinstance(files, Mapping) or files.keys() - {"train"} != {"test"}:
            raise TypeError(f'{name!r} must map "test", and at most also "train", to a file')
        yield name, files


def _by_suffix(readers: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f".{suffix.lower().lstrip('.')}", read) for suffix, read in readers.items())


def _load(source: str, split: str, plugins: Offers) -> FactSet:
    if offer := plugins.get("data set", source, NAMES):
        file = offer.value[split]
        return _read(Path(file() if callable(file) else file), source)
    if source == "demo":
        return read_facts(DEMO_FOLDER / f"{split}.json", source)
    if source == DEMO_TRIPLES:
        return fact_set_of(source, json.loads((DEMO_FOLDER / "triples.json").read_bytes()), {})
    if source in KNOWEDIT_FILES:
        return read_facts(_knowedit_file(source, split), source)
    path = Path(source).expanduser()
    if not path.exists():
        names = ", ".join([*NAMES, *plugins.names])
        raise plugins.explaining(
            InputError(f"No facts named {source!r}. Give a file, ParaRel's folder or {names}.")
        )
    return _read(path, source)


def _read(path: Path, name: str) -> FactSet:
    if path.is_dir():
        return read_pararel(path, name)
    # A plugin's reader goes before ours, but for JSON, which the named data sets are in.
    reader = Offers.of("kecal_readers", _by_suffix).get("reader", path.suffix.lower(), [".json"])
    if reader is None:
        return read_facts(path, name)
    try:
        facts = tuple(reader.value(path))
        if not facts or not all(isinstance(fact, Fact) for fact in facts):
            raise TypeError("a reader must give one Fact or more, and nothing else")
    except Exception as error:
        raise InputError(
            f"The plugin {reader.origin} cannot read {path} ({type(error).__name__}: {error}). "
            "Check the file against that plugin's layout."
        ) from error
    # Not the file's hash: another version of the reader may find other facts in it.
    # Empty fields are left out, so that a new one of Fact's changes no hash.
    filled = [{key: value for key, value in asdict(fact).items() if value} for fact in facts]
    digest = hashlib.sha256(json.dumps(filled, sort_keys=True).encode()).hexdigest()
    return FactSet(name, digest, facts)


def _knowedit_file(name: str, split: str) -> Path:
    file = KNOWEDIT_FILES[name][split]
    argument = "train_facts" if split == "train" else "facts"
    fix = (
        f"Set KECAL_DATA to a copy of KnowEdit, the folder that holds {file}, "
        f"or try the embedded facts with --model_args {argument}=demo."
    )
    if folder := os.environ.get("KECAL_DATA"):
        path = Path(folder).expanduser() / file
        if not path.is_file():
            raise InputError(f"{path} does not exist. {fix}")
        return path
    return hub_file(KNOWEDIT_REPOSITORY, f"benchmark/{file}", fix)


def hub_file(data_set: str, file: str, fix: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(data_set, file, repo_type="dataset"))
    # The hub client raises its HTTP library's errors as well as its own.
    except Exception as error:
        raise InputError(
            f"Cannot download {file} from {data_set} ({type(error).__name__}). {fix}"
        ) from error
