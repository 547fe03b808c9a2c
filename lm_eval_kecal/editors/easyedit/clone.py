"""Finds the user's clone of EasyEdit, and imports and runs one method of it."""

import hashlib
import io
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
import yaml

from lm_eval_kecal.editors.easyedit.methods import Method
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.plugins import Origin
from lm_eval_kecal.temporary import overridden

# Apart from any `easyeditor` that the user's own program has imported.
ALIAS = "_kecal_easyeditor"


def find_clone() -> Path:
    spec = find_spec("easyeditor")
    if spec is None or not spec.submodule_search_locations:
        raise InputError(
            "editor=easyedit needs EasyEdit, which is not on PyPI. Run `git clone "
            "https://github.com/zjunlp/EasyEdit`, and add that folder to PYTHONPATH."
        )
    return Path(next(iter(spec.submodule_search_locations))).resolve()


def origin_of(clone: Path) -> Origin:
    """A hash of the source, because a clone has no version and is often changed in place."""
    digest = hashlib.sha256()
    for file in sorted(clone.rglob("*.py")):
        digest.update(file.read_bytes())
    return Origin("easyeditor", digest.hexdigest()[:12])


def fresh_import(clone: Path, method: Method) -> ModuleType:
    """Anew, because methods keep what they learn of a model and its edits in module globals."""
    for name in [name for name in sys.modules if name.partition(".")[0] == ALIAS]:
        del sys.modules[name]
    # These two packages' own __init__ would import every method, and the vision libraries.
    for name, folder in ((ALIAS, clone), (f"{ALIAS}.models", clone / "models")):
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        sys.modules[name].__path__ = [str(folder)]
    try:
        return import_module(f"{ALIAS}.models.{method.package}")
    except ImportError as error:
        raise InputError(
            f"Cannot import models/{method.package} from {clone}: {error}. Install the package "
            "that it lacks, or check out EasyEdit's commit 14cea82."
        ) from error


def their_hparams(module: ModuleType, method: Method, values: Mapping[str, Any]) -> Any:
    """Through EasyEdit's own reader, which takes only a file."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "hparams.yaml")
        file.write_text(yaml.safe_dump(dict(values)))
        try:
            return getattr(module, method.hparams_class).from_hparams(str(file))
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(
                f"EasyEdit refuses these settings: {error}. Correct hparams= or editor.NAME."
            ) from error


@contextmanager
def contained(seed: int) -> Iterator[None]:
    """Seeded and quiet, with no pickle loaded and no stray file left in the working folder."""
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        undo.enter_context(torch.enable_grad())
        undo.enter_context(overridden(torch, load=_refuse_pickle))
        undo.enter_context(redirect_stdout(io.StringIO()))
        undo.enter_context(chdir(undo.enter_context(TemporaryDirectory())))
        yield


def _refuse_pickle(file: object, *args: Any, **options: Any) -> NoReturn:
    raise InputError(
        f"EasyEdit would load the pickle {file}, which can run any code. Set the hparams key "
        "that names it to a file that does not exist, so that EasyEdit computes it."
    )
