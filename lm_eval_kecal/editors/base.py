"""What every editor provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, field_validator

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, summed
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import unknown
from lm_eval_kecal.facts import Fact


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it is not a true-or-false setting")
        return value


OwnSettings = TypeVar("OwnSettings", bound=Settings)


class Editor(ABC, Generic[OwnSettings]):
    """Turns facts into edits, and leaves the model as it was."""

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    needs_training_facts = False
    changes_weights: ClassVar[bool] = False
    # Where edits are large, this many are fitted, scored and dropped before the next.
    facts_at_once: ClassVar[int | None] = None
    # EasyEdit's names for our settings, and those of its keys that need no answer or another one.
    easyedit_names: ClassVar[Mapping[str, str]] = {}
    easyedit_other_keys: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, settings: OwnSettings, architecture: Architecture) -> None:
        self.settings, self.architecture = settings, architecture

    @classmethod
    def check_setting_names(cls, names: Iterable[str]) -> None:
        valid = cls.settings_type.model_fields
        for name in names:
            if name not in valid:
                raise unknown(f"setting of editor={cls.name}:", name, valid)

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        """The settings that depend on the model."""
        return {}

    @classmethod
    def from_easyedit(
        cls, hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        """Our settings for the edit that EasyEdit makes with `hparams`."""
        renamed = {ours: hparams[key] for key, ours in cls.easyedit_names.items() if key in hparams}
        return renamed | cls.implied_by_easyedit(hparams, architecture)

    @staticmethod
    def implied_by_easyedit(
        hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        """The settings that take more than a new name."""
        return {}

    @abstractmethod
    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        """One edit for each fact, which does not depend on the other facts."""

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        """One edit that holds all the facts. Calls since `prepare` may be for the same model."""
        return Edit(summed(self.fit(decoder, facts, training), decoder.device))

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        """Before many facts go into one model: what `fit` must learn from the base model."""

    def describe_training(self) -> dict[str, Any] | None:
        """Which trained editor the last `fit` used, for the results."""
        return None


class NoEditor(Editor[Settings]):
    name = "none"
    settings_type = Settings

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        return [NO_EDIT] * len(facts)
