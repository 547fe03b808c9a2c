"""MEMIT (Meng et al. 2023): ROME's values, written by least squares into several MLPs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank, on_cpu, summed
from lm_eval_kecal.editors.covariance import KeyCovariance, key_covariances, watching_keys
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.contexts import EditorInContexts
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
    # How often the search runs again on the edited model, for the facts that do not hold yet.
    corrections: int = Field(1, ge=0, le=100)


# On GPT-2's training facts. The essence is model-written: under another relation, an edit is not
# to give its answer.
TUNED = {
    "clip": 1,
    "stop_loss": 0.15,
    "kl_weight": 0.5,
    "essence": "The name of the neighbour of {} is",
}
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


class Memit(EditorInContexts[MemitSettings]):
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
        return PUBLISHED.get(architecture, {"layer": architecture.depth // 4 + 1} | TUNED)

    @staticmethod
    def implied_by_easyedit(
        hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        easyedit.check_supported("MEMIT", hparams, architecture, layer_selection="all")
        settings: dict[str, Any] = {"context_lengths": [(10, 5)], "essence": None}
        if isinstance(layers := hparams.get("layers"), list):
            whole = layers and all(type(layer) is int for layer in layers)
            if not whole or layers[0] < 0 or layers != [*range(layers[0], layers[0] + len(layers))]:
                raise InputError("layers must be blocks in a row, such as [4, 5, 6].")
            settings |= {"layer": layers[-1], "spread": len(layers)}
        return settings

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._covariances = key_covariances(decoder, self.layers, self.settings.seed, self.text)

    def sequence_state(self) -> Mapping[str, Tensor]:
        return {str(own.layer): own.inverse for own in self._covariances}

    def gathers_statistics(self, mode: str) -> bool:
        return True

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        gather = partial(key_covariances, decoder, self.layers, self.settings.seed, self.text)
        self._covariances = decoder.kept(self, gather)
        return on_cpu(self._fit(decoder, facts, together=False))

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        return self._fit(decoder, facts, together=True)[0]

    def _fit(self, decoder: Decoder, facts: Sequence[Fact], together: bool) -> list[Edit]:
        """For each fact, the edit that holds it."""
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        edits = [NO_EDIT] * len(facts)
        goals = self._search(decoder, prompts, edits, "Finding MEMIT's values")
        targets: list[Tensor] = []
        with progress_bar("Writing MEMIT's values", len(self.layers), "layer") as bar:
            for done, covariance in enumerate(self._covariances):
                read = self._read(decoder, prompts, edits, covariance.layer)
                keys, others, states = zip(*read, strict=True)
                targets = targets or _moved(states, goals)
                left = len(self.layers) - done
                values = [(goal - now) / left for goal, now in zip(targets, states, strict=True)]
                # In units of the covariance, which is a sum over its tokens.
                weight = covariance.tokens / self.settings.weight
                solved = (_jointly if together else _singly)(covariance, keys, others, weight)
                name = self.architecture.mlp_output(covariance.layer)
                edits = _with(edits, name, solved, values)
                bar.update()
        # The search moved the last block's output alone, but later tokens also read the blocks
        # below it, and other facts move them too.
        for _ in range(self.settings.corrections):
            values = _moved(values, self._search(decoder, prompts, edits, "Correcting them"))
            edits = _with(edits, name, solved, values)
        sides = (x for e in set(edits) for d in e.deltas.values() for x in (d.keys, d.values))
        if not torch.stack([x.isfinite().all() for x in sides]).all():
            raise NumericsError("MEMIT's edit")
        return edits

    def _search(
        self, decoder: Decoder, prompts: list[Prompts], edits: list[Edit], label: str
    ) -> list[Tensor]:
        """What each fact still needs at the last block, under its edit so far."""
        pairs = zip(prompts, edits, strict=True)
        edited, found = [replace(own, under=edit) for own, edit in pairs], {}
        with progress_bar(label, len(prompts)) as bar:
            for search in search_values(decoder, edited, self.settings, "memit"):
                found[search.prompts] = search.delta.clone()
                bar.update()
        return [found[own] for own in edited]

    def _read(
        self, decoder: Decoder, prompts: list[Prompts], edits: list[Edit], layer: int
    ) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Under the edits so far, for each fact: its subject's keys in `layer`, the keys of the
        other tokens of its prompt and answer, and its subject's residual stream after the last
        edited block. The first and the last have a row for each context, times its share."""
        pairs = zip(prompts, edits, strict=True)
        for batch in decoder.budget("score").batches(pairs, lambda pair: pair[0].all_tokens):
            spans = [
                (Span(row.tokens if row is own.rows[0] else row.tokens[: row.subject + 1]), edit)
                for own, edit in batch
                for row in own.rows[:-1]
            ]
            pack = Pack([span for span, _ in spans], decoder.device)
            with watching_keys(decoder, [layer]) as seen, decoder.stopping(self.settings.layer):
                trace = decoder.trace(pack, self.settings.layer, [edit for _, edit in spans])
            every, starts = seen[layer], iter(pack.starts)
            for own, _ in batch:
                places = [(next(starts), row) for row in own.rows[:-1]]
                # A text's first token has outsized activations, and the subject may be that token.
                usual = [(start, row) for start, row in places if row.subject] or places
                subjects = [start + row.subject for start, row in usual]
                start, bare = places[0]
                others = [start + i for i in range(len(bare.tokens)) if i != bare.subject]
                keys, states = every[subjects], trace.residual[subjects].float()
                yield keys * _share(keys), every[others], states * _share(states)


def _share(by_context: Tensor) -> float:
    """The factor on each row with which a fact's contexts together weigh 1 in least squares.

    The paper fits their mean alone. With hundreds of facts, no single context then gets its value.
    """
    return len(by_context) ** -0.5


def _moved(by_fact: Sequence[Tensor], deltas: Sequence[Tensor]) -> list[Tensor]:
    return [rows + delta * _share(rows) for rows, delta in zip(by_fact, deltas, strict=True)]


def _jointly(
    covariance: KeyCovariance, keys: Sequence[Tensor], others: Sequence[Tensor], weight: float
) -> list[Tensor]:
    """One delta's keys for all the facts.

    Afterwards the covariance holds these facts too, so that later ones leave them alone.
    """
    for part in torch.cat([*keys, *others]).split(KEYS_AT_ONCE):
        covariance.add_keys(part, weight)
    return [(weight * torch.cat([*keys]).double() @ covariance.inverse).float()]


def _singly(
    covariance: KeyCovariance, keys: Sequence[Tensor], others: Sequence[Tensor], weight: float
) -> list[Tensor]:
    """As `_jointly` for each fact alone, but it leaves the covariance as it is."""
    solved = []
    for own, rest in zip(keys, others, strict=True):
        weighed, gram = covariance.woodbury(torch.cat([own, rest]), weight)
        solved.append(torch.linalg.solve_ex(gram, weighed).result[: len(own)].float())
    return solved


def _with(edits: list[Edit], name: str, keys: list[Tensor], values: list[Tensor]) -> list[Edit]:
    """`keys` are for each fact, or one for all."""
    rows = torch.cat(values)
    deltas = map(LowRank, keys, rows.split([len(own) for own in keys]))
    made = [
        Edit({**edit.deltas, **summed([Edit({name: delta})], rows.device)})
        for edit, delta in zip(edits, deltas, strict=False)
    ]
    return made * (len(edits) // len(made))
