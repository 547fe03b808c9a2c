"""What ROME and MEMIT share: sampled contexts, and the key statistics of their layers."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.covariance import KeyCovariance, key_covariances
from lm_eval_kecal.editors.rome.prompts import OwnSettings, in_contexts
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact


class KeyedEditor(Editor[OwnSettings]):
    changes_weights = True
    edits_hold = "deltas"
    sampled_settings = frozenset({"context_templates"})
    layers: Sequence[int]
    # They take in the facts that go into one model.
    _joint_covariances: Sequence[KeyCovariance] = ()

    def sample_settings(self, decoder: Decoder) -> None:
        self.settings, _ = in_contexts(decoder, self.settings, [])

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._joint_covariances = self._gathered(decoder, "batch")

    def sequence_state(self) -> Mapping[str, Tensor]:
        return {str(own.layer): own.inverse for own in self._joint_covariances}

    def _base_covariances(self, decoder: Decoder) -> Sequence[KeyCovariance]:
        """For single edits, which leave them as they are."""
        return decoder.kept(self, partial(self._gathered, decoder, "single"))

    def _gathered(self, decoder: Decoder, mode: str) -> Sequence[KeyCovariance]:
        if not self.gathers_statistics(mode):
            return ()
        return key_covariances(decoder, self.layers, self.settings.seed, self.text)
