"""The data sets that have names, and where their files come from."""

import os
from pathlib import Path

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import FactSet
from lm_eval_kecal.facts.reading import read_facts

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
}
NAMES = ("demo", *KNOWEDIT_FILES)


def load_facts(source: str) -> FactSet:
    """The facts under test of a named data set, or those of a file."""
    return _load(source, "test")


def load_train_facts(source: str | None, under_test: FactSet) -> FactSet:
    """`source`'s training facts; unset, the split that goes with the facts under test."""
    if source is None:
        source = under_test.name if _has_training_split(under_test.name) else DEFAULT
    elif source in NAMES and not _has_training_split(source):
        raise InputError(f"{source} has no training split. Give train_facts=counterfact or a file.")
    return _load(source, "train")


def demo_prose() -> str:
    return (DEMO_FOLDER / "prose.txt").read_text(encoding="utf-8")


def _has_training_split(name: str) -> bool:
    return name == "demo" or "train" in KNOWEDIT_FILES.get(name, {})


def _load(source: str, split: str) -> FactSet:
    if source == "demo":
        return read_facts(DEMO_FOLDER / f"{split}.json", source)
    if source in KNOWEDIT_FILES:
        return read_facts(_knowedit_file(source, split), source)
    path = Path(source).expanduser()
    if not path.exists():
        raise InputError(f"No facts named {source!r}. Give a JSON file or {', '.join(NAMES)}.")
    return read_facts(path, source)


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

    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(KNOWEDIT_REPOSITORY, f"benchmark/{file}", repo_type="dataset"))
    except (
        Exception
    ) as error:  # The hub client raises its HTTP library's errors as well as its own.
        raise InputError(
            f"Cannot download {file} from {KNOWEDIT_REPOSITORY} ({type(error).__name__}). {fix}"
        ) from error
