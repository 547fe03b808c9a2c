"""The file of trained slots."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from lm_eval_kecal.edit import Edit, Slots
from lm_eval_kecal.editors.calinet.settings import CaliNetSettings
from lm_eval_kecal.editors.stored import ModelHeader, damaged, hashed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, Statement
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("CaliNet adapter", 1)
TENSORS = ("keys", "biases", "values")


class Header(ModelHeader):
    settings: CaliNetSettings
    # Those that the slots were trained on.
    facts: list[Statement]
    figures: dict[str, int | float]

    @property
    def layer(self) -> int:
        return self.settings.layer_in(self.architecture)


def write(path: Path, header: Header, slots: Slots, given: Sequence[Fact]) -> None:
    tensors = {name: getattr(slots, name).cpu() for name in TENSORS}
    marks = torch.tensor(sorted(set(map(_mark, given))))
    FORMAT.write(path, {"slots": tensors, "facts": {"given": marks}}, header.model_dump())


@dataclass(frozen=True)
class Adapter:
    path: Path
    header: Header
    slots: Slots
    given: frozenset[int]

    @classmethod
    def load(cls, path: Path, decoder: Decoder) -> "Adapter":
        header = Header.read(FORMAT, path)
        header.check_model(path, decoder)
        parts = FORMAT.tensors(path)
        try:
            keys, biases, values = (parts["slots"][name].float() for name in TENSORS)
            given = frozenset(parts["facts"]["given"].flatten().tolist())
        except KeyError:
            raise damaged(path, "it lacks a tensor") from None
        shape = (header.figures.get("slots"), decoder.architecture.width)
        if not keys.shape == values.shape == shape or biases.shape != shape[:1]:
            raise damaged(path, "its tensors do not fit its header")
        tensors = (tensor.to(decoder.device) for tensor in (keys, biases, values))
        return cls(path, header, Slots(decoder.parts.mlp_input(header.layer), *tensors), given)

    @property
    def edit(self) -> Edit:
        return Edit(slots={self.header.architecture.mlp_output(self.header.layer): self.slots})

    def check_holds(self, facts: Sequence[Fact]) -> None:
        if others := [fact for fact in facts if _mark(fact) not in self.given]:
            raise InputError(
                f"{self.path} was trained for {len(self.given)} facts, and {len(others)} of this "
                f"run's are not among them, such as {others[0]}. Give the same facts= with "
                f"edits={len(self.given)}, or leave editor.path out to train on these. "
                "In `kecal train`, the demo of trex_cka is facts=demo_triples."
            )


def _mark(fact: Fact) -> int:
    """With its training prompts, so that none of them can come back as a test."""
    return hashed(json.dumps([fact.training_prompts, fact.target_new]))
