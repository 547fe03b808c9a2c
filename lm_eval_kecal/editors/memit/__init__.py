"""MEMIT (Meng et al. 2023): ROME's values, written by least squares into several MLPs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, on_cpu
from lm_eval_kecal.editors.covariance import KeyCovariance, watching_keys
from lm_eval_kecal.editors.memit.settings import (
    MemitSettings,
    default_settings,
    easyedit_defaults,
    implied_settings,
)
from lm_eval_kecal.editors.memit.updates import OneEach, OneForAll, Update
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.keyed import KeyedEditor
from lm_eval_kecal.editors.rome.prompts import Prompts, in_contexts
from lm_eval_kecal.editors.rome.search import search_values
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.resuming import joint_part, part_by_part


class Memit(KeyedEditor[MemitSettings]):
    name = "memit"
    settings_type = MemitSettings
    easyedit_names: ClassVar[Mapping[str, str]] = easyedit.NAMES | {"mom2_update_weight": "weight"}
    easyedit_other_keys = easyedit.OTHER_KEYS | {"layer_selection", "batch_size"}
    implied_by_easyedit = staticmethod(implied_settings)
    # An inherited one does not count.
    sequence_state = KeyedEditor.sequence_state

    def __init__(self, settings: MemitSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        architecture.mlp_output(0)  # Refuses a mixture of experts.
        settings.check_layer(architecture)
        # There may be fewer blocks than that below it.
        self.layers = range(max(0, settings.layer + 1 - settings.spread), settings.layer + 1)
        self.settings = settings.model_copy(update={"spread": len(self.layers)})

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return default_settings(architecture)

    @classmethod
    def from_easyedit(
        cls, hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        return easyedit_defaults(architecture) | super().from_easyedit(hparams, architecture)

    def gathers_statistics(self, mode: str) -> bool:
        return True

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        return on_cpu(self._fit(decoder, facts, self._base_covariances(decoder), OneEach))

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        return self._fit(decoder, facts, self._joint_covariances, OneForAll)[0]

    def _fit(
        self,
        decoder: Decoder,
        facts: Sequence[Fact],
        covariances: Sequence[KeyCovariance],
        kind: type[Update],
    ) -> list[Edit]:
        """For each fact, the edit that holds it."""
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        edits = [NO_EDIT] * len(facts)
        goals = self._search(decoder, prompts, edits, "Finding MEMIT's values")
        targets: list[Tensor] = []
        with progress_bar("Writing MEMIT's values", len(self.layers), "layer") as bar:
            for done, covariance in enumerate(covariances):
                module = self.architecture.mlp_output(covariance.layer)
                update, states = kind(module, covariance, self.settings.weight), list[Tensor]()
                for batch in self._read(decoder, prompts, edits, covariance.layer):
                    keys, others, own_states = zip(*batch, strict=True)
                    update.add(keys, others)
                    states += own_states
                targets = targets or _moved(states, goals)
                left = len(self.layers) - done
                values = [(goal - now) / left for goal, now in zip(targets, states, strict=True)]
                edits = update.onto(edits, values)
                bar.update()
        # The search moved the last block's output alone, but later tokens also read the blocks
        # below it, and other facts move them too.
        for _ in range(self.settings.corrections):
            values = _moved(values, self._search(decoder, prompts, edits, "Correcting them"))
            edits = update.onto(edits, values)
        sides = (x for e in set(edits) for d in e.deltas.values() for x in (d.keys, d.values))
        if not torch.stack([x.isfinite().all() for x in sides]).all():
            raise NumericsError("MEMIT's edit")
        return edits

    def _search(
        self, decoder: Decoder, prompts: list[Prompts], edits: list[Edit], label: str
    ) -> Tensor:
        """What each fact still needs at the last block, under its edit so far."""
        deltas = torch.zeros(len(prompts), self.architecture.width, device=decoder.device)

        def search_part(unchanged: Edit, part: Sequence[int]) -> Edit:
            rows = {replace(prompts[row], under=edits[row]): row for row in part}
            with progress_bar(label, len(part)) as bar:
                for search in search_values(decoder, list(rows), self.settings, "memit"):
                    deltas[rows[search.prompts]] = search.delta
                    bar.update()
            return unchanged

        every, size = range(len(prompts)), joint_part(decoder.device)
        part_by_part(label, every, size, search_part, lambda: {"deltas": deltas}, keep_last=True)
        return deltas

    def _read(
        self, decoder: Decoder, prompts: list[Prompts], edits: list[Edit], layer: int
    ) -> Iterator[list[tuple[Tensor, Tensor, Tensor]]]:
        """Under the edits so far, for each fact of a batch: its subject's keys in `layer`, the keys
        of the other tokens of its prompt and answer, and its subject's residual stream after the
        last edited block. The first and the last have a row for each context, times its share."""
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
            every, starts, read = seen[layer], iter(pack.starts), []
            for own, _ in batch:
                places = [(next(starts), row) for row in own.rows[:-1]]
                # A text's first token has outsized activations, and the subject may be that token.
                usual = [(start, row) for start, row in places if row.subject] or places
                subjects = [start + row.subject for start, row in usual]
                start, bare = places[0]
                others = [start + i for i in range(len(bare.tokens)) if i != bare.subject]
                keys, states = every[subjects], trace.residual[subjects].float()
                read.append((keys * _share(keys), every[others], states * _share(states)))
            yield read


def _share(by_context: Tensor) -> float:
    """The factor on each row with which a fact's contexts together weigh 1 in least squares.

    The paper fits their mean alone. With hundreds of facts, no single context then gets its value.
    """
    return len(by_context) ** -0.5


def _moved(by_fact: Sequence[Tensor], deltas: Tensor) -> list[Tensor]:
    return [rows + delta * _share(rows) for rows, delta in zip(by_fact, deltas, strict=True)]
