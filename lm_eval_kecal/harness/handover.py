"""What an editor learns from the base model is learned on rank 0, and handed to the others.

Each could learn it again, but sampled text and training depend on a device's rounding.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from lm_eval_kecal.cache import cache_folder
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.files import replacing, stamp
from lm_eval_kecal.harness.ranks import Ranks
from lm_eval_kecal.temporary import overridden, updated
from lm_eval_kecal.tensor_files import noting_files


def learn(experiment: Experiment, decoder: Decoder, fact_sets: Sequence[FactSet]) -> dict[str, Any]:
    """Gives the settings that were sampled, and the hash of each file of the cache that it used."""
    editor = experiment.editor
    editor.sample_settings(decoder)
    settings = {name: getattr(editor.settings, name) for name in editor.sampled_settings}
    with noting_files() as used:
        if editor.needs_training_facts or editor.gathers_statistics("single"):
            for fact_set in fact_sets:
                experiment.prepare_editor(decoder, fact_set)
    cache = cache_folder()
    kept = sorted(path for path in used if path.is_relative_to(cache) and path.exists())
    files = {str(path.relative_to(cache)): stamp(str(path)) for path in kept}
    return {"settings": settings, "files": files}


def hand_over(ranks: Ranks, peer: int, learned: dict[str, Any]) -> None:
    for name in learned["files"]:
        if ranks.receive(peer):
            ranks.send(peer, torch.from_numpy(np.fromfile(cache_folder() / name, np.uint8)))


@contextmanager
def taken_over(ranks: Ranks, experiment: Experiment, learned: dict[str, Any]) -> Iterator[None]:
    """Within this, the editor finds rank 0's files in the cache."""
    editor, files, cache = experiment.editor, learned["files"], cache_folder()
    editor.settings = editor.settings.model_copy(update=learned["settings"])
    present = [name for name in files if (cache / name).exists()]
    with ExitStack() as undo:
        if any(stamp(str(cache / name)) != files[name] for name in present):
            # This machine has trained an editor of its own. That stays, and so do its edits.
            cache, present = Path(undo.enter_context(TemporaryDirectory())), []
            undo.enter_context(updated(os.environ, {"KECAL_CACHE": str(cache)}))
            undo.enter_context(overridden(experiment, cache=None))
        for name in files:
            ranks.send(0, name not in present)
            if name not in present:
                content = ranks.receive(0)
                with replacing(cache / name) as partial:
                    partial.write_bytes(content.numpy().data)
        yield
