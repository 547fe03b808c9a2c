"""MEMIT (Meng et al. 2023): ROME's values, written by least squares into several MLPs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.covariance import KeyCovariance, key_covariances
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.prompts import Prompts, in_contexts
from lm_eval_kecal.editors.rome.search import search_values
from lm_eval_kecal.editors.rome.settings import SearchSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar

KEYS_AT_ONCE = 512


class MemitSettings(SearchSettings):
    # How many blocks are edited. `layer` is the last of them.
    spread: int = Field(4, ge=1)
    # How many tokens of ordinary text weigh against one fact.
    weight: float = Field(200, gt=0)


# From hparams/MEMIT in zjunlp/EasyEdit.
_GPT = {"lr": 0.5, "clip": 0.75, "steps": 25, "weight": 15_000}
_LLAMA = _GPT | {"layer": 8, "spread": 5, "clip": 4, "decay": 1e-3}
PUBLISHED: dict[Architecture, dict[str, Any]] = {
    Architecture("gpt2", 48, 1600): _GPT
    | {"layer": 17, "spread": 5, "steps": 20, "weight": 20_000},
    Architecture("gptj", 28, 4096): _GPT | {"layer": 8, "spread": 6},
    Architecture("llama", 32, 4096): _LLAMA,
    Architecture("llama", 28, 3072): _LLAMA,
    Architecture("mistral", 32, 4096): _LLAMA,
    Architecture("qwen2", 28, 3584): _LLAMA,
}


class Memit(Editor[MemitSettings]):
    name = "memit"
    settings_type = MemitSettings
    changes_weights = True
    edits_hold = "deltas"
    easyedit_names: ClassVar[Mapping[str, str]] = easyedit.NAMES | {"mom2_update_weight": "weight"}
    easyedit_other_keys = easyedit.OTHER_KEYS | {"layer_selection", "batch_size"}

    def __init__(self, settings: MemitSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        architecture.mlp_output(0)  # Refuses a mixture of experts.
        settings.check_layer(architecture)
        # There may be fewer blocks than that below it.
        self.layers = range(max(0, settings.layer + 1 - settings.spread), settings.layer + 1)
        self.settings = settings.model_copy(update={"spread": len(self.layers)})
        self._covariances: list[KeyCovariance] = []

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        # The rule is tuned on GPT-2 and SmolLM2-135M, with benchmarks/tune_joint.py.
        return PUBLISHED.get(architecture, {"layer": architecture.depth // 4 + 1, "clip": 1})

    @staticmethod
    def implied_by_easyedit(
        hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        easyedit.check_supported("MEMIT", hparams, architecture, layer_selection="all")
        settings: dict[str, Any] = {"context_lengths": [(10, 5)]}
        if isinstance(layers := hparams.get("layers"), list):
            whole = layers and all(type(layer) is int for layer in layers)
            if not whole or layers[0] < 0 or layers != [*range(layers[0], layers[0] + len(layers))]:
                raise InputError("layers must be blocks in a row, such as [4, 5, 6].")
            settings |= {"layer": layers[-1], "spread": len(layers)}
        return settings

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._covariances = key_covariances(decoder, self.layers, self.settings.seed, self.text)

    def gathers_statistics(self, mode: str) -> bool:
        return True

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        self.prepare(decoder, training)
        return self._fit(decoder, facts, together=False)

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        return self._fit(decoder, facts, together=True)[0]

    def _fit(self, decoder: Decoder, facts: Sequence[Fact], together: bool) -> list[Edit]:
        """For each fact, the edit that holds it."""
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        goals, edits = {}, [NO_EDIT] * len(facts)
        with progress_bar("Finding MEMIT's values", len(facts)) as bar:
            for search in search_values(decoder, prompts, self.settings, "memit"):
                goals[search.prompts] = search.delta.clone()
                bar.update()
        targets = None
        with progress_bar("Writing MEMIT's values", len(self.layers), "layer") as bar:
            for done, covariance in enumerate(self._covariances):
                keys, others, states = self._read(decoder, prompts, edits, covariance.layer)
                if targets is None:
                    targets = states + torch.stack([goals[own] for own in prompts])
                values = (targets - states) / (len(self.layers) - done)
                name = self.architecture.mlp_output(covariance.layer)
                # In units of the covariance, which is a sum over its tokens.
                weight = covariance.tokens / self.settings.weight
                if together:
                    delta = LowRank(_jointly(covariance, keys, others, weight), values)
                    edits = [_with(edits[0], name, delta)] * len(facts)
                else:
                    rows = zip(edits, keys.split(1), others, values.split(1), strict=True)
                    edits = [
                        _with(edit, name, LowRank(_solved(covariance, key, own, weight), value))
                        for edit, key, own, value in rows
                    ]
                bar.update()
        return edits

    def _read(
        self, decoder: Decoder, prompts: list[Prompts], edits: list[Edit], layer: int
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Under the edits so far, for each fact: its key in `layer`, the keys of the other tokens
        of its prompt and answer, and its subject's residual stream after the last edited block."""
        keys, others, states = [], [], []
        matrix = decoder.model.get_submodule(self.architecture.mlp_output(layer))
        pairs = zip(prompts, edits, strict=True)
        for batch in decoder.budget("score").batches(pairs, lambda pair: pair[0].all_tokens):
            rows = [(row, edit) for own, edit in batch for row in own.rows[:-1]]
            pack = Pack([Span(row.tokens) for row, _ in rows], decoder.device)
            seen: list[Tensor] = []
            with (
                matrix.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0])),
                decoder.stopping(self.settings.layer),
            ):
                trace = decoder.trace(pack, self.settings.layer, [edit for _, edit in rows])
            every, starts = pack.unpadded(seen[0]).to(decoder.device).float(), iter(pack.starts)
            for own, _ in batch:
                places = [(next(starts), row) for row in own.rows[:-1]]
                # A text's first token has outsized activations, and the subject may be that token.
                usual = [(start, row) for start, row in places if row.subject] or places
                subjects = [start + row.subject for start, row in usual]
                keys.append(every[subjects].mean(0))
                states.append(trace.residual[subjects].float().mean(0))
                start, bare = places[0]
                others.append(
                    every[[start + i for i in range(len(bare.tokens)) if i != bare.subject]]
                )
        return torch.stack(keys), others, torch.stack(states)


def _jointly(
    covariance: KeyCovariance, keys: Tensor, others: list[Tensor], weight: float
) -> Tensor:
    """Afterwards the covariance holds these facts too, so that later ones leave them alone."""
    for part in torch.cat([keys, *others]).split(KEYS_AT_ONCE):
        covariance.add_keys(part, weight)
    return (weight * keys.double() @ covariance.inverse).float()


def _solved(covariance: KeyCovariance, key: Tensor, others: Tensor, weight: float) -> Tensor:
    """As `_jointly` for one fact, but it leaves the covariance as it is."""
    weighed, gram = covariance.woodbury(torch.cat([key, others]), weight)
    return torch.linalg.solve_ex(gram, weighed).result[:1].float()


def _with(edit: Edit, name: str, delta: LowRank) -> Edit:
    if not (delta.keys.isfinite().all() and delta.values.isfinite().all()):
        raise NumericsError("MEMIT's edit")
    return Edit({**edit.deltas, name: delta})
