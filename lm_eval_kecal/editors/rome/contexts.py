"""What ROME and MEMIT share as editors: their contexts may be sampled from the model."""

from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.rome.prompts import OwnSettings, in_contexts
from lm_eval_kecal.engine.decoder import Decoder


class EditorInContexts(Editor[OwnSettings]):
    sampled_settings = frozenset({"context_templates"})

    def sample_settings(self, decoder: Decoder) -> None:
        self.settings, _ = in_contexts(decoder, self.settings, [])
