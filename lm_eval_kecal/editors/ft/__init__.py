"""Fine-tuning: gradient steps on one MLP's output matrix, or on a copy of all weights."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, on_cpu, summed
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.ft.all_weights import train_all_weights
from lm_eval_kecal.editors.ft.examples import read, training_texts
from lm_eval_kecal.editors.ft.one_matrix import Descent, descend, matrix_norm
from lm_eval_kecal.editors.ft.settings import FineTuningSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar, without_progress_bars


class FineTuning(Editor[FineTuningSettings]):
    name = "ft"
    settings_type = FineTuningSettings
    changes_weights = True
    fills_blanks_too = True
    easyedit_other_keys = frozenset(
        {"layers", "num_steps", "batch_size", "weight_decay", "kl_factor", "norm_constraint"}
        | {"objective_optimization", "ln_f_module", "lm_head_module"}
        | {f"{part}_module_tmp" for part in ("rewrite", "layer", "mlp", "attn")}
    )

    def __init__(self, settings: FineTuningSettings, architecture: Architecture) -> None:
        super().__init__(settings.resolved(architecture), architecture)
        self.layer = self.settings.layer_in(architecture)
        self.module = architecture.mlp_output(self.layer)
        self._trains_all = settings.weights == "all"
        self.edits_hold = "weights" if self._trains_all else "deltas"
        self.facts_at_once = 1 if self._trains_all else 256
        self._parameters = 0

    @staticmethod
    def implied_by_easyedit(
        hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        raise InputError(
            "It describes EasyEdit's fine-tuning with Adam, which is not the edit that editor=ft "
            "makes. Run this file with editor=easyedit."
        )

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        if self._trains_all:
            with without_progress_bars():
                return [self.fit_together(decoder, [fact]) for fact in facts]
        edits = {}
        with progress_bar("Fine-tuning", len(facts)) as bar:
            descents = self._descents(decoder, [[fact] for fact in facts])
            for descent in descend(decoder, self.layer, descents):
                if not descent.batch:
                    edits[descent.fact] = Edit({self.module: descent.delta()})
                    bar.update()
        return list(map(_finite, facts, on_cpu([edits[fact] for fact in facts])))

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        settings = self.settings
        if self._trains_all:
            edit = train_all_weights(decoder, facts, settings)
            self._parameters = sum(weight.numel() for weight in edit.weights.values())
            return edit
        steps = math.ceil(sum(len(fact.training_prompts) for fact in facts) / settings.examples)
        with progress_bar("Fine-tuning", settings.epochs * steps, "step") as bar:
            (descent,) = self._descents(decoder, [facts])
            for _ in descend(decoder, self.layer, [descent]):
                bar.update()
        edit = _finite(facts[0], Edit({self.module: descent.delta()}))
        return Edit(summed([edit], decoder.device))

    def sequence_state(self) -> dict[str, Any]:
        return {}

    def describe_training(self) -> dict[str, Any] | None:
        return {"parameters": self._parameters}

    def _descents(self, decoder: Decoder, groups: Sequence[Sequence[Fact]]) -> Iterator[Descent]:
        """One for each group of facts. Its texts are read no sooner than needed."""
        texts = [training_texts(decoder, facts) for facts in groups]
        examples = read(decoder, self.layer, [text for own in texts for text in own])
        norm = None
        for facts, own in zip(groups, texts, strict=True):
            seen = list(islice(examples, len(own)))
            if norm is None:
                width = seen[0].keys.shape[1]
                norm = matrix_norm(decoder, decoder.model.get_submodule(self.module), width)
                self._parameters = width * self.architecture.width
            yield Descent(facts[0], seen, self.settings, norm)


def _finite(fact: Fact, edit: Edit) -> Edit:
    if not all(delta.values.isfinite().all() for delta in edit.deltas.values()):
        raise NumericsError(f"The edit of {fact}")
    return edit
