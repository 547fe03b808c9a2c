"""A trained editor's file."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.mend.network import Hypernetwork
from lm_eval_kecal.editors.mend.settings import MendSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.fact import marks, wordings_seen
from lm_eval_kecal.tensor_files import TensorFormat

FORMAT = TensorFormat("MEND editor", 1)


class Header(BaseModel):
    model: str
    architecture: Architecture
    fingerprint: str
    precision: str
    tokenizer: list[int]
    settings: MendSettings
    shapes: dict[str, tuple[PositiveInt, PositiveInt]]
    figures: dict[str, int | float]

    @classmethod
    def of(
        cls,
        decoder: Decoder,
        settings: MendSettings,
        network: Hypernetwork,
        figures: dict[str, Any],
    ) -> "Header":
        return cls(
            model=decoder.name,
            architecture=decoder.architecture,
            fingerprint=decoder.fingerprint,
            precision=decoder.precision,
            tokenizer=decoder.tokenizer.fingerprint(),
            settings=settings,
            shapes=network.shapes,
            figures=figures,
        )


def write(path: Path, header: Header, state: Mapping[str, Tensor], facts: Sequence[Fact]) -> None:
    # Hashes: enough to know a training fact again, without handing out its text.
    seen = torch.tensor(sorted({_hashed(mark) for fact in facts for mark in wordings_seen(fact)}))
    FORMAT.write(path, {"network": state, "training": {"seen": seen}}, header.model_dump())


def read_header(path: Path) -> Header:
    try:
        return Header.model_validate(FORMAT.header(path))
    except ValidationError as error:
        raise _damaged(path, f"its {error.errors()[0]['loc'][0]} cannot be read") from None


def another_model(path: Path, header: Header, ours: str) -> InputError:
    return InputError(
        f"{path} was trained for {header.model} (fingerprint {header.fingerprint[:12]}), not for "
        f"{ours}. Use that model and its tokenizer, in {header.precision}, or leave "
        "editor.path out to train an editor for this one."
    )


@dataclass(frozen=True)
class Trained:
    path: Path
    header: Header
    sha256: str
    network: Hypernetwork
    seen: frozenset[int]

    @classmethod
    def load(cls, path: Path, decoder: Decoder) -> "Trained":
        header = read_header(path)
        if header.fingerprint != decoder.fingerprint:
            raise another_model(
                path, header, f"{decoder.name} (fingerprint {decoder.fingerprint[:12]})"
            )
        if header.tokenizer != decoder.tokenizer.fingerprint():
            raise another_model(path, header, "a model with this tokenizer or add_bos_token")
        parts = FORMAT.tensors(path)
        with torch.device("meta"):
            network = Hypernetwork(header.shapes, header.settings.rank)
        try:
            network.load_state_dict(parts["network"], assign=True)
            seen = frozenset(parts["training"]["seen"].tolist())
        except (KeyError, RuntimeError):
            raise _damaged(path, "its tensors do not fit its header") from None
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(path, header, sha256, network.to(decoder.device), seen)

    def check_unseen(self, facts: Sequence[Fact]) -> None:
        known = [fact for fact in facts if not self.seen.isdisjoint(map(_hashed, marks(fact)))]
        if known:
            raise InputError(
                f"{self.path} was trained on {len(known)} of the facts under test, such as "
                f"{known[0]}. Leave editor.path out to train an editor without them."
            )

    def describe(self) -> dict[str, Any]:
        return {"sha256": self.sha256, **self.header.figures}


def _hashed(mark: str) -> int:
    return int.from_bytes(hashlib.sha256(mark.encode()).digest()[:8], signed=True)


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it and train again.")
