"""Runs a method of EasyEdit on a copy of the model, and keeps the weights that it changed."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ConfigDict, Field

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.editors.easyedit import clone, copies
from lm_eval_kecal.editors.easyedit.methods import method_named
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact


class EasyEditSettings(Settings):
    """The other keys are EasyEdit's, and it checks them."""

    model_config = ConfigDict(extra="allow")
    alg_name: str = ""
    random_seed: int = Field(0, ge=0, lt=2**32)


class EasyEdit(Editor[EasyEditSettings]):
    name = "easyedit"
    settings_type = EasyEditSettings
    changes_weights = True
    finds_weights_by_name = True
    edits_hold = "weights"
    # An edit is as large as the weights that it stands in for.
    facts_at_once = 1

    def __init__(self, settings: EasyEditSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        if not settings.alg_name:
            raise InputError(
                "editor=easyedit needs hparams=FILE, one of EasyEdit's files with an alg_name, "
                "such as hparams/ROME/gpt2-xl.yaml in its clone."
            )
        self.method = method_named(settings.alg_name)
        # Refuses a mixture of experts.
        architecture.mlp_output(0)
        if not self.method.takes_many:
            self.modes = ("single", "sequential")
        self.clone = clone.find_clone()
        self.origin = clone.origin_of(self.clone)
        self._joint_module = self._imported()
        # So that a bad setting is refused before the model loads.
        self._hparams(self._joint_module, "cpu")

    @classmethod
    def check_setting_names(cls, names: Iterable[str]) -> None:
        if owned := sorted({"device", "fp16", "model_parallel"} & {*names}):
            raise InputError(f"editor.{owned[0]} has no effect. Use --device and dtype=.")

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._joint_module = self._imported()

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        return [self._edit(self._imported(), decoder, [fact]) for fact in facts]

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        if len(facts) > 1 and not self.method.takes_many:
            raise InputError(
                f"{self.settings.alg_name} edits one fact at a time. Use mode=sequential."
            )
        return self._edit(self._joint_module, decoder, facts)

    def _imported(self) -> ModuleType:
        return clone.fresh_import(self.clone, self.method)

    def _hparams(self, module: ModuleType, device: str) -> Any:
        values = self.settings.model_dump(exclude={"random_seed"}) | {"device": device}
        # The method runs in a temporary folder.
        for key in values.keys() & {"stats_dir", "P_loc"}:
            values[key] = str(Path(values[key]).expanduser().resolve())
        return clone.their_hparams(module, self.method, values)

    def _edit(self, module: ModuleType, decoder: Decoder, facts: Sequence[Fact]) -> Edit:
        name = f"EasyEdit's {self.settings.alg_name} edit of {facts[0]}"
        texts = [decoder.text(fact.prompt, fact.target_new) for fact in facts]
        tokens = torch.tensor([texts[0].tokens], device=decoder.device)
        edited = self._edited_copy(module, decoder, facts)
        weights = copies.changed_weights(decoder.model, edited)
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise NumericsError(name)
        logits = copies.logits_of(edited, tokens)
        del edited
        if not copies.reproduces(decoder.model, weights, tokens, logits):
            raise InputError(
                f"{name} changes more than the model's weights, so its scores here would be "
                "wrong. Use another method."
            )
        return Edit(weights=weights)

    def _edited_copy(self, module: ModuleType, decoder: Decoder, facts: Sequence[Fact]) -> Any:
        tokenizer = deepcopy(decoder.tokenizer.backend)
        tokenizer.pad_token = tokenizer.eos_token
        tokenizer.padding_side = self.method.padding_side
        # No paraphrase or probe: they are the test.
        fields = ("subject", "prompt", "target_new", "ground_truth")
        requests = [{field: getattr(fact, field) for field in fields} for fact in facts]
        for request in requests if self.method.needs_space else ():
            scored = decoder.text(request["prompt"], request["target_new"]).answer
            if tokenizer.encode(f" {request['target_new']}", add_special_tokens=False) == scored:
                request["target_new"] = f" {request['target_new']}"
        hparams = self._hparams(module, str(decoder.device))
        apply, model = getattr(module, self.method.function), copies.stock_copy(decoder.model)
        with clone.contained(self.settings.random_seed):
            edited, _ = apply(
                model, tokenizer, requests, hparams, copy=False, keep_original_weight=False
            )
        # LoRA gives a PEFT model.
        return edited.merge_and_unload() if hasattr(edited, "merge_and_unload") else edited
