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
from lm_eval_kecal.editors.stored import ModelHeader, damaged, hashed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.fact import marks, wordings_seen
from lm_eval_kecal.files import stamp
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("MEND editor", 1)


class Header(ModelHeader):
    kind: ClassVar[TensorFormat] = FORMAT
    settings: MendSettings
    shapes: dict[str, tuple[PositiveInt, PositiveInt]]
    figures: dict[str, int | float]


def write(path: Path, header: Header, state: Mapping[str, Tensor], facts: Sequence[Fact]) -> None:
    # Hashes: enough to know a training fact again, without handing out its text.
    seen = torch.tensor(sorted({hashed(mark) for fact in facts for mark in wordings_seen(fact)}))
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

    def check_unseen(self, facts: Sequence[Fact]) -> None:
        known = [fact for fact in facts if not self.seen.isdisjoint(map(hashed, marks(fact)))]
        if known:
            raise InputError(
                f"{self.path} was trained on {len(known)} of the facts under test, such as "
                f"{known[0]}. Leave editor.path out to train an editor without them."
            )

    def describe(self) -> dict[str, Any]:
        return {"sha256": self.sha256, **self.header.figures}
