"""The keys that an edit is to leave alone, as the inverse of their second moment."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_kecal.cache import cache_folder, cache_key
from lm_eval_kecal.editors.own_text import TEXT_LENGTH, TEXTS_AT_ONCE, own_texts
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.fingerprint import config_of
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("key covariance", 1)
TOKENS_PER_UNIT = 4
# Added to the diagonal, as a share of its mean: there are few tokens for so many units.
RIDGE = 0.01
# A token of an edited fact counts as this many of ordinary text.
FACT_WEIGHT = 10

logger = logging.getLogger(__name__)


class KeyCovariance:
    def __init__(self, layer: int, moment: Tensor, tokens: int) -> None:
        """`moment` is a sum over that many tokens."""
        self.layer, self.tokens = layer, tokens
        moment.diagonal().add_(RIDGE * moment.diagonal().mean())
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(moment.double()))

    def add(self, decoder: Decoder, texts: Sequence[list[int]]) -> None:
        """Edits of this layer do not change its keys."""
        for batch in decoder.budget("fit").batches(texts, len):
            self.add_keys(_keys(decoder, [self.layer], batch)[self.layer], FACT_WEIGHT)

    def add_keys(self, keys: Tensor, weight: float) -> None:
        weighed, gram = self.woodbury(keys, weight)
        self.inverse.addmm_(weighed.T, torch.linalg.solve_ex(gram, weighed).result, alpha=-1)

    def woodbury(self, keys: Tensor, weight: float) -> tuple[Tensor, Tensor]:
        """The two factors of Woodbury's identity for adding `keys`."""
        keys = keys.double()
        weighed = keys @ self.inverse
        gram = weighed @ keys.T
        gram.diagonal().add_(1 / weight)
        return weighed, gram


def key_covariances(
    decoder: Decoder, layers: Sequence[int], seed: int, text: Prose | None
) -> list[KeyCovariance]:
    """Over `text`, or else over text that the model writes. The cache keeps each layer's."""
    width = _keys(decoder, layers[:1], [decoder.tokenizer.encode("It is")])[layers[0]].shape[1]
    count = -(-TOKENS_PER_UNIT * width // (TEXT_LENGTH * TEXTS_AT_ONCE))
    given = None if text is None else _batches_of(decoder, text, count)
    paths = {layer: _path(decoder, layer, given or seed) for layer in layers}
    found = {layer: own for layer, path in paths.items() if (own := _load(path, width))}
    if missing := [layer for layer in layers if layer not in found]:
        moments = torch.zeros(len(missing), width, width, device=decoder.device)
        batches: Iterator[list[list[int]]] = iter(given) if given else own_texts(decoder, seed)
        tokens = 0
        with progress_bar("Gathering key statistics", count * TEXTS_AT_ONCE, "text") as bar:
            for _, texts in zip(range(count), batches, strict=False):
                by_layer = _keys(decoder, missing, texts)
                for layer, moment in zip(missing, moments, strict=True):
                    moment.addmm_(by_layer[layer].T, by_layer[layer])
                tokens += sum(len(own) - 1 for own in texts)
                bar.update(len(texts))
        for layer, moment in zip(missing, moments, strict=True):
            _store(paths[layer], moment, tokens)
            found[layer] = moment, tokens
    return [KeyCovariance(i, found[i][0].to(decoder.device), found[i][1]) for i in layers]


@contextmanager
def watching_keys(decoder: Decoder, layers: Sequence[int]) -> Iterator[dict[int, Tensor]]:
    """By layer, the key of each token of the pack that runs within."""
    keys: dict[int, Tensor] = {}
    with ExitStack() as hooks:
        for layer in layers:
            matrix = decoder.model.get_submodule(decoder.architecture.mlp_output(layer))

            def keep(_: object, x: tuple[Tensor, ...], layer: int = layer) -> None:
                keys[layer] = x[0].flatten(0, -2).to(decoder.device, torch.float32)

            hooks.enter_context(matrix.register_forward_pre_hook(keep))
        yield keys


def _keys(decoder: Decoder, layers: Sequence[int], texts: Sequence[list[int]]) -> dict[int, Tensor]:
    pack = Pack([Span(text) for text in texts], decoder.device)
    with watching_keys(decoder, layers) as keys, decoder.stopping(max(layers)):
        decoder.hidden(pack)
    # A text's first token has outsized activations.
    rows = torch.tensor(pack.last(length - 1 for length in pack.lengths), device=decoder.device)
    return {layer: own[rows] for layer, own in keys.items()}


def _batches_of(decoder: Decoder, text: Prose, count: int) -> list[list[list[int]]]:
    wanted, length = count * TEXTS_AT_ONCE, min(TEXT_LENGTH + 1, decoder.max_length)
    if len(text.spare) < wanted:
        raise InputError(
            f"{text.name} is too short for this model's key statistics, which leave out the "
            f"passages of lm_ppl. Give text= {text.words_for(wanted):,} words or more, or leave "
            "it out to have the model write its own."
        )
    spread = (text.spare[index * len(text.spare) // wanted] for index in range(wanted))
    texts = [decoder.tokenizer.encode(passage)[:length] for passage in spread]
    return [texts[start::count] for start in range(count)]


def _path(decoder: Decoder, layer: int, source: object) -> Path | None:
    """None for a model that has no fingerprint, because its weights are offloaded."""
    try:
        model = [decoder.fingerprint, decoder.precision, config_of(decoder.model)]
    except InputError:
        return None
    window = min(TEXT_LENGTH + 1, decoder.max_length)
    made_from = [FORMAT.version, model, decoder.tokenizer.fingerprint(), window, layer, source]
    return cache_folder() / "statistics" / f"{cache_key(made_from)}.safetensors"


def _load(path: Path | None, width: int) -> tuple[Tensor, int] | None:
    """What is missing or damaged is made again."""
    with suppress(InputError, KeyError):
        if path and (moment := FORMAT.tensors(path)["keys"]["moment"]).shape == (width, width):
            return moment, FORMAT.header(path)["tokens"]
    return None


def _store(path: Path | None, moment: Tensor, tokens: int) -> None:
    try:
        if path:
            FORMAT.write(
                path, {"keys": {"moment": moment.to("cpu", copy=True)}}, {"tokens": tokens}
            )
    except InputError as error:
        logger.warning("The key statistics are not kept for the next run. %s", error)
