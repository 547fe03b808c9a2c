"""ROME (Meng et al. 2022): a rank-one change of one MLP's output matrix."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, LowRank, summed
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.covariance import KeyCovariance
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.prompts import Prompts, generate_templates
from lm_eval_kecal.editors.rome.search import search_values
from lm_eval_kecal.editors.rome.settings import RomeSettings, default_settings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar


class Rome(Editor[RomeSettings]):
    name = "rome"
    settings_type = RomeSettings
    changes_weights = True
    edits_hold = "deltas"
    easyedit_names: ClassVar[Mapping[str, str]] = easyedit.NAMES
    easyedit_other_keys = easyedit.OTHER_KEYS
    implied_by_easyedit = staticmethod(easyedit.implied_settings)

    def __init__(self, settings: RomeSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.module = architecture.mlp_output(settings.layer)
        self._covariance: KeyCovariance | None = None
        if settings.layer >= architecture.depth - 1:
            raise InputError(
                f"editor.layer={settings.layer} leaves no block to carry the edit from the subject "
                f"to the answer. This model has {architecture.depth}, counted from 0: choose a "
                f"layer below {architecture.depth - 1}."
            )

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return default_settings(architecture)

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        return self._fit(decoder, facts, None)

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        """Without the covariance of other keys, ten edits together wreck a small model."""
        if self.settings.variant == "guarded":
            self._covariance = KeyCovariance(decoder, self.settings.layer, self.settings.seed)

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        if self._covariance is None:
            return super().fit_together(decoder, facts, training)
        texts = [Prompts.of(fact, ["{}"], decoder).rows[0].tokens for fact in facts]
        self._covariance.add(decoder, texts)
        return Edit(summed(self._fit(decoder, facts, self._covariance.inverse), decoder.device))

    def _fit(
        self, decoder: Decoder, facts: Sequence[Fact], inverse_covariance: Tensor | None
    ) -> list[Edit]:
        settings = self.settings
        templates = settings.context_templates or tuple(
            generate_templates(decoder, settings.context_lengths, settings.seed)
        )
        # Sampling depends on the device's rounding, so the results record what was drawn.
        self.settings = settings.model_copy(update={"context_templates": templates})
        prompts = [Prompts.of(fact, templates, decoder) for fact in facts]
        edits = {}
        with progress_bar("Editing with ROME", len(facts)) as bar:
            for search in search_values(decoder, prompts, settings, inverse_covariance):
                delta = LowRank(search.direction[None], search.delta[None])
                edits[search.prompts] = Edit({self.module: delta.cpu_copy()})
                bar.update()
        return [edits[own] for own in prompts]
