"""What the files of trained editors share: the model that they belong to, and their settings."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ValidationError

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.tensor_files import TensorFormat

OwnSettings = TypeVar("OwnSettings", bound=BaseModel)


class Stored(NamedTuple):
    path: Path
    # One line on how the training went.
    summary: str


class ModelHeader(BaseModel):
    model: str
    architecture: Architecture
    fingerprint: str
    precision: str
    tokenizer: list[int]
    settings: Any

    @classmethod
    def made_for(cls, decoder: Decoder, **fields: Any) -> Self:
        return cls(
            model=decoder.name,
            architecture=decoder.architecture,
            fingerprint=decoder.fingerprint,
            precision=decoder.precision,
            tokenizer=decoder.tokenizer.fingerprint(),
            **fields,
        )

    @classmethod
    def read(cls, kind: TensorFormat, path: Path) -> Self:
        try:
            return cls.model_validate(kind.header(path))
        except ValidationError as error:
            raise damaged(path, f"its {error.errors()[0]['loc'][0]} cannot be read") from None

    def settings_for(self, path: Path, given: OwnSettings, ours: Architecture) -> OwnSettings:
        """The file's own, which none that the user gave may contradict."""
        if self.architecture != ours:
            model = f"a {ours.model_type} model of {ours.depth} blocks and width {ours.width}"
            raise self._another_model(path, model)
        for name in sorted(given.model_fields_set - {"path"}):
            if (theirs := getattr(self.settings, name)) != getattr(given, name):
                raise InputError(
                    f"{path} was trained with {name}={theirs}. Leave editor.{name} out to use it, "
                    "or editor.path to train another."
                )
        return self.settings.model_copy(update={"path": vars(given)["path"]})

    def check_model(self, path: Path, decoder: Decoder) -> None:
        if self.fingerprint != decoder.fingerprint:
            model = f"{decoder.name} (fingerprint {decoder.fingerprint[:12]})"
            raise self._another_model(path, model)
        if self.tokenizer != decoder.tokenizer.fingerprint():
            raise self._another_model(path, "a model with this tokenizer or add_bos_token")

    def _another_model(self, path: Path, ours: str) -> InputError:
        return InputError(
            f"{path} was trained for {self.model} (fingerprint {self.fingerprint[:12]}), not for "
            f"{ours}. Use that model and its tokenizer, in {self.precision} and with the peft= or "
            "revision= that it had, or train an editor for this one."
        )


def hashed(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it and train again.")
