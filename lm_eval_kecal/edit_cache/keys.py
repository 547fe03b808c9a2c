"""All that can alter an edit. A needless miss costs time, but a stale hit is a wrong number."""

import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from pydantic import BaseModel
from torch import Tensor, nn
from xxhash import xxh3_128_hexdigest

from lm_eval_kecal.cache import cache_key
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.files import stamp
from lm_eval_kecal.fingerprint import config_of, exact_digest

PACKAGE = Path(__file__).parents[1]
MAX_FILES = 10_000
# In a folder, a larger file goes by its size and its time of change.
MAX_READ_BYTES = 1 << 20
TOKENIZER_OPTIONS = (
    *("name_or_path", "special_tokens_map", "chat_template", "padding_side", "truncation_side"),
    *("model_max_length", "clean_up_tokenization_spaces", "split_special_tokens"),
)


class Unkeyable(Exception):
    """Something that decides the edits cannot be read. Its text goes after "because"."""


def key_of_run(editor: Editor[Any], decoder: Decoder, training: Sequence[Fact], mode: str) -> str:
    """All but the facts, and the settings' own values, which `fit` may change."""
    kind = type(editor)
    backends: Any = torch.backends
    return cache_key(
        {
            "model": decoder.kept(_model, partial(_model, decoder.model)),
            "precision": decoder.precision,
            "products": [
                backends.cuda.matmul.fp32_precision,
                backends.mkldnn.matmul.fp32_precision,
            ],
            "device": decoder.device.type,
            "tokenizer": _tokenizer(decoder.tokenizer),
            "max_length": decoder.max_length,
            "editor": [kind.__module__, kind.__qualname__, editor.origin, editor.also_reads()],
            "files": list(_named_files(dict(editor.settings))),
            "text": editor.text and [editor.text.passages, editor.text.spare],
            "training": key_of_facts(training),
            "mode": mode,
            # They differ where the files have changed under a running process.
            "code": [_OURS_AT_IMPORT, _contents(PACKAGE), source_at_first(kind), _source(kind)],
            "libraries": [library.__version__ for library in (torch, transformers, tokenizers)],
        }
    )


def key_of_facts(facts: Sequence[Fact]) -> str:
    """Also of the fields that `==` leaves out, since an editor is free to read them."""
    return cache_key([[getattr(fact, field.name) for field in fields(fact)] for fact in facts])


def random_states(editor: Editor[Any]) -> object:
    """Of the global generators. Our own editors seed theirs from their settings."""
    if not _foreign_packages(type(editor)):
        return None
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
    return random.getstate(), numpy, [own.tolist() for own in (torch.get_rng_state(), *gpus)]


@cache
def source_at_first(editor: type) -> list[object]:
    return _source(editor)


def _source(editor: type) -> list[object]:
    return [_package_source(name) for name in _foreign_packages(editor)]


def _foreign_packages(editor: type) -> list[str]:
    names = {_package_of(kind) for kind in editor.__mro__ if issubclass(kind, Editor)}
    return sorted(names - {PACKAGE.name})


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _package_source(name: str) -> object:
    module = sys.modules.get(name)
    places = list(getattr(module, "__path__", ())) or [getattr(module, "__file__", None) or ""]
    if not all(map(os.path.exists, places)):
        raise Unkeyable(f"the code of {name} is in no file")
    return [_contents(Path(place)) for place in places]


def _model(model: Any) -> str:
    if getattr(model.config, "quantization_config", None):
        raise Unkeyable("the model is quantised")
    # Such as peft, or a model's remote code.
    packages = {_package_of(type(own)) for own in model.modules()} - {"torch", "transformers"}
    modules = [(name, _module(module)) for name, module in model.named_modules()]
    # With their second names, which tell which of them are tied.
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    digests = {tensor: _tensor(tensor) for tensor in {tensor for _, tensor in named}}
    weights = [(name, digests[tensor]) for name, tensor in named]
    distinct = [name for name, _ in model.named_parameters()]
    code = [_package_source(name) for name in sorted(packages)]
    return cache_key([config_of(model), modules, weights, distinct, code])


def _module(module: nn.Module) -> object:
    """What is no weight: a norm's epsilon, a LoRA adapter's strength and whether it is on."""
    if module._forward_hooks or module._forward_pre_hooks or not _has_stock_forward(module):
        raise Unkeyable("the model has hooks or a forward of its own")
    attributes = {
        name: _tensor(value) if isinstance(value, Tensor) else repr(value)
        for name, value in vars(module).items()
        if isinstance(value, Tensor) or _is_plain(value)
    }
    return type(module).__module__, type(module).__qualname__, attributes


def _has_stock_forward(module: nn.Module) -> bool:
    """The decoder's own forwards, and accelerate's, compute what the class's does."""
    if not isinstance(forward := vars(module).get("forward"), partial):
        return forward is None
    package = str(getattr(forward.func, "__module__", "")).partition(".")[0]
    return package in (PACKAGE.name, "accelerate") or forward.func is nn.functional.gelu


def _is_plain(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str | int | float | None)


def _tensor(tensor: Tensor) -> str:
    if tensor.is_meta:
        raise Unkeyable("some of the model's weights are offloaded")
    # A subclass keeps its scales, or its other shards, elsewhere.
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_quantized or tensor.is_sparse:
        raise Unkeyable("the model is quantised")
    return exact_digest(tensor)


def _tokenizer(tokenizer: Tokenizer) -> object:
    backend = tokenizer.backend
    if not backend.is_fast:
        raise Unkeyable("the tokenizer is not a fast one")
    # First, since a call also resets the padding and truncation that the last one left behind.
    tokens = tokenizer.fingerprint()
    rules = xxh3_128_hexdigest(backend.backend_tokenizer.to_str().encode())
    options = [getattr(backend, name, None) for name in TOKENIZER_OPTIONS]
    return type(backend).__name__, tokens, rules, options, tokenizer.add_bos_token


def _named_files(value: object) -> Iterator[object]:
    """Any text in the settings may name a file, a folder or a model of the hub."""
    if isinstance(value, str | Path):
        if os.path.exists(path := os.path.expanduser(value)):  # noqa: PTH110, PTH111
            yield str(value), _contents(Path(path))
        # Most texts are no valid name there.
        with suppress(ValueError, OSError):
            if isinstance(config := try_to_load_from_cache(str(value), "config.json"), str):
                yield str(value), Path(config).parent.name
    elif isinstance(value, Mapping):
        yield from _named_files(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset | BaseModel):
        for part in value:
            yield from _named_files(part)


def _contents(path: Path) -> object:
    try:
        if not path.is_dir():
            return stamp(str(path))
        files = sorted(islice(_files_in(path), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            raise Unkeyable(f"{path} holds more than {MAX_FILES:,} files")
        return cache_key([(os.path.relpath(file, path), _in_brief(Path(file))) for file in files])
    except OSError as error:
        raise Unkeyable(f"{error.filename} cannot be read") from None


def _files_in(folder: Path) -> Iterator[str]:
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name not in ("__pycache__", ".git")]
        yield from (f"{parent}/{name}" for name in (*folders, *files))


def _in_brief(file: Path) -> object:
    if not file.is_file():
        return None
    if (status := file.stat()).st_size > MAX_READ_BYTES:
        return status.st_size, status.st_mtime_ns
    return xxh3_128_hexdigest(file.read_bytes())


_OURS_AT_IMPORT: object = None
with suppress(Unkeyable):
    _OURS_AT_IMPORT = _contents(PACKAGE)
