"""ROME (Meng et al. 2022): a rank-one change of one MLP's output matrix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, LowRank, on_cpu, summed
from lm_eval_kecal.editors.covariance import KeyCovariance, key_covariances
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.contexts import EditorInContexts
from lm_eval_kecal.editors.rome.prompts import Prompts, in_contexts
from lm_eval_kecal.editors.rome.search import search_values
from lm_eval_kecal.editors.rome.settings import RomeSettings, default_settings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar


class Rome(EditorInContexts[RomeSettings]):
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
        settings.check_layer(architecture)

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return default_settings(architecture)

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        covariance = decoder.kept(self, partial(self._statistics, decoder, "single"))
        return self._fit(decoder, facts, covariance)

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._covariance = self._statistics(decoder, "batch")

    def sequence_state(self) -> Mapping[str, Tensor]:
        return {"inverse": self._covariance.inverse} if self._covariance else {}

    def gathers_statistics(self, mode: str) -> bool:
        # Without the covariance of other keys, ten edits together wreck a small model.
        needed = mode != "single" and self.settings.variant == "guarded"
        return needed or self.settings.covariance == "text"

    def _statistics(self, decoder: Decoder, mode: str) -> KeyCovariance | None:
        if not self.gathers_statistics(mode):
            return None
        return key_covariances(decoder, [self.settings.layer], self.settings.seed, self.text)[0]

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        if self._covariance is None:
            return super().fit_together(decoder, facts, training)
        if self.settings.variant == "guarded":
            texts = [Prompts.of(fact, ["{}"], decoder).rows[0].tokens for fact in facts]
            self._covariance.add(decoder, texts)
        return Edit(summed(self._fit(decoder, facts, self._covariance), decoder.device))

    def _fit(
        self, decoder: Decoder, facts: Sequence[Fact], covariance: KeyCovariance | None
    ) -> list[Edit]:
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        settings, inverse = self.settings, covariance.inverse if covariance else None
        edits = {}
        with progress_bar("Editing with ROME", len(facts)) as bar:
            for search in search_values(decoder, prompts, settings, settings.variant, inverse):
                delta = LowRank(search.direction[None], search.delta[None].clone())
                edits[search.prompts] = Edit({self.module: delta})
                bar.update()
        return on_cpu([edits[own] for own in prompts])
