"""A trained editor's file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from lm_eval_kecal.editors.mend.network import Hypernetwork
from lm_eval_kecal.editors.mend.settings import MendSettings
from lm_eval_kecal.editors.stored import ModelHeader, damaged
from lm_eval_kecal.editors.trained import hashes_of
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.files import stamp
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("MEND editor", 1)


class Header(ModelHeader):
    kind: ClassVar[TensorFormat] = FORMAT
    settings: MendSettings
    shapes: dict[str, tuple[PositiveInt, PositiveInt]]
    figures: dict[str, int | float]


def write(path: Path, header: Header, state: Mapping[str, Tensor], facts: Sequence[Fact]) -> None:
    seen = hashes_of(facts)
    header.kind.write(path, {"network": state, "training": {"seen": seen}}, header.model_dump())


@dataclass(frozen=True)
class Trained:
    path: Path
    header: Header
    sha256: str
    network: Hypernetwork
    seen: frozenset[int]

    @classmethod
    def load(cls, path: Path, decoder: Decoder, header_type: type[Header] = Header) -> "Trained":
        header = header_type.read(header_type.kind, path)
        header.check_model(path, decoder)
        parts = header.kind.tensors(path)
        with torch.device("meta"):
            network = Hypernetwork(header.shapes, header.settings.rank)
        try:
            network.load_state_dict(parts["network"], assign=True)
            seen = frozenset(parts["training"]["seen"].tolist())
        except (KeyError, RuntimeError):
            raise damaged(path, "its tensors do not fit its header") from None
        return cls(path, header, stamp(str(path)), network.to(decoder.device), seen)

    def describe(self) -> dict[str, Any]:
        return {"sha256": self.sha256, **self.header.figures}
