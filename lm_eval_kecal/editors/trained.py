"""What editors share that are trained once, on other facts than those under test."""

import logging
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_eval_kecal.cache import cache_folder, cache_key, making
from lm_eval_kecal.editors.stored import hashed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.apart import marks, wordings_seen
from lm_eval_kecal.files import replacing
from lm_eval_kecal.fingerprint import config_of

logger = logging.getLogger(__name__)


def cached_file(
    name: str,
    decoder: Decoder,
    facts: Sequence[Fact],
    made_from: Mapping[str, Any],
    train: Callable[[Path], None],
) -> Path:
    """The cache's file for this model, these facts and `made_from`. `train` writes it, once."""
    key = {
        **made_from,
        "model": [decoder.fingerprint, decoder.precision, config_of(decoder.model)],
        "tokenizer": decoder.tokenizer.fingerprint(),
        "facts": [(f.subject, f.prompt, f.target_new, f.paraphrases, f.unrelated) for f in facts],
    }
    path = cache_folder() / "editors" / f"{name.lower()}-{cache_key(key)}.safetensors"
    if not path.exists():
        with making(path):
            if not path.exists():
                logger.warning(
                    "Training %s for %s, once. Later runs load it from %s.",
                    name,
                    decoder.name,
                    path,
                )
                train(path)
    return path


def copied(path: Path, output: Path | None) -> Path:
    if output is not None:
        with replacing(output) as partial:
            shutil.copyfile(path, partial)
    return output or path


def hashes_of(training: Sequence[Fact]) -> Tensor:
    """Enough to know a training fact again, without handing out its text."""
    return torch.tensor(sorted({hashed(mark) for fact in training for mark in wordings_seen(fact)}))


def check_unseen(facts: Sequence[Fact], hashes: Collection[int], path: Path) -> None:
    if known := [fact for fact in facts if any(hashed(mark) in hashes for mark in marks(fact))]:
        raise InputError(
            f"{path} was trained on {len(known)} of the facts under test, such as {known[0]}. "
            "Leave editor.path out to train an editor without them."
        )
