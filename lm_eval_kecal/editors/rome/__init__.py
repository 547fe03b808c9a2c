"""ROME (Meng et al. 2022): a rank-one change of one MLP's output matrix."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, LowRank, combined, on_cpu
from lm_eval_kecal.editors.covariance import KeyCovariance
from lm_eval_kecal.editors.rome import easyedit
from lm_eval_kecal.editors.rome.keyed import KeyedEditor
from lm_eval_kecal.editors.rome.prompts import Prompts, in_contexts
from lm_eval_kecal.editors.rome.search import search_values
from lm_eval_kecal.editors.rome.settings import RomeSettings, default_settings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.resuming import joint_part, part_by_part

LABEL = "Editing with ROME"


class Rome(KeyedEditor[RomeSettings]):
    name = "rome"
    settings_type = RomeSettings
    easyedit_names: ClassVar[Mapping[str, str]] = easyedit.NAMES
    easyedit_other_keys = easyedit.OTHER_KEYS
    implied_by_easyedit = staticmethod(easyedit.implied_settings)
    # An inherited one does not count.
    sequence_state = KeyedEditor.sequence_state

    def __init__(self, settings: RomeSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.module = architecture.mlp_output(settings.layer)
        self.layers = [settings.layer]
        settings.check_layer(architecture)

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return default_settings(architecture)

    def gathers_statistics(self, mode: str) -> bool:
        # Without the covariance of other keys, ten edits together wreck a small model.
        needed = mode != "single" and self.settings.variant == "guarded"
        return needed or self.settings.covariance == "text"

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        covariances = self._base_covariances(decoder)
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        return on_cpu(self._edits(decoder, prompts, covariances))

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        covariances = self._joint_covariances or self._base_covariances(decoder)
        self.settings, prompts = in_contexts(decoder, self.settings, facts)
        if self._joint_covariances and self.settings.variant == "guarded":
            covariances[0].add(decoder, [own.rows[0].tokens for own in prompts])

        def add_part(joint: Edit, part: Sequence[Prompts]) -> Edit:
            return combined([joint, *self._edits(decoder, part, covariances)], decoder.device)

        return part_by_part(LABEL, prompts, joint_part(decoder.device), add_part)

    def _edits(
        self, decoder: Decoder, prompts: Sequence[Prompts], covariances: Sequence[KeyCovariance]
    ) -> list[Edit]:
        settings, inverse = self.settings, covariances[0].inverse if covariances else None
        edits = {}
        with progress_bar(LABEL, len(prompts)) as bar:
            for search in search_values(decoder, prompts, settings, settings.variant, inverse):
                delta = LowRank(search.direction[None], search.delta[None].clone())
                edits[search.prompts] = Edit({self.module: delta})
                bar.update()
        return [edits[own] for own in prompts]
