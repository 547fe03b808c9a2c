"""What every editor provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator
from torch import Tensor

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, combined
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.plugins import Origin
from lm_eval_kecal.resuming import joint_part, part_by_part

MODES = ("single", "batch", "sequential")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_values(cls, value: object) -> object:
        if isinstance(value, bool):
            raise ValueError("it is not a true-or-false setting")
        return value


class LayerSettings(Settings):
    layer: Annotated[int, Field(ge=0)] | Literal["last"] = "last"

    def layer_in(self, architecture: Architecture) -> int:
        last = architecture.depth - 1
        if self.layer != "last" and self.layer > last:
            raise InputError(f"editor.layer={self.layer} does not exist. Choose from 0 to {last}.")
        return last if self.layer == "last" else self.layer


OwnSettings = TypeVar("OwnSettings", bound=Settings)


class Editor(ABC, Generic[OwnSettings]):
    """Turns facts into edits, and leaves the model as it was."""

    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]] = Settings
    # The package whose code makes the edits, unless it is this one.
    origin: Origin | None = None
    needs_training_facts = False
    changes_weights: ClassVar[bool] = False
    # Whether it may take gradients through the model, which some quantised kernels drop silently.
    needs_gradients: ClassVar[bool] = True
    # Whether it looks the MLPs' weights up by their stock names, which an adapter changes.
    finds_weights_by_name: ClassVar[bool] = False
    # The field of `Edit` that it fills, so that an export is refused early. None if it varies.
    edits_hold: str | None = None
    # Where edits are large, this many are fitted, scored and dropped before the next.
    facts_at_once: int | None = None
    # False where its edits depend on something that no key can hold, such as a server.
    cacheable = True
    fills_blanks_too: ClassVar[bool] = False
    # What `text=` gave, for an editor that gathers statistics of ordinary text.
    text: Prose | None = None
    # How many facts its joint edit holds, where that is not the run's choice.
    facts_held: int | None = None
    # The first is the default.
    modes: tuple[str, ...] = MODES
    # The settings that `sample_settings` fills in. On several ranks, rank 0's hold for all.
    sampled_settings: ClassVar[frozenset[str]] = frozenset()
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

        def add_part(joint: Edit, part: Sequence[Fact]) -> Edit:
            edits = self.fit(decoder, part, training)
            apart = (e.weights or e.prefix or e.demonstrations or e.router for e in edits)
            if len(facts) > 1 and any(apart):
                raise InputError(
                    f"The edits of editor={self.name} hold a router, text or whole weights, which "
                    "do not add up. Use mode=single, or give the editor its own fit_together."
                )
            return combined([joint, *edits], decoder.device)

        # A record of training that counts facts would count only the last part's.
        counts = type(self).recounted is not Editor.recounted
        size = self.facts_at_once or (len(facts) if counts else joint_part(decoder.device))
        return part_by_part("Editing", facts, size, add_part)

    def hold_apart(self, under_test: FactSet) -> None:
        """Told before it fits some of these, for an editor with training facts of its own."""

    def sample_settings(self, decoder: Decoder) -> None:
        """Sets `sampled_settings` in `self.settings`, as its first `fit` would."""

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        """Before many facts go into one model: what `fit` must learn from the base model."""

    def sequence_state(self) -> Mapping[str, Tensor] | None:
        """The tensors that hold all that `fit_together` has learned since `prepare`.

        A killed sequence resumes by filling them in place. None has it start again.
        """
        return None

    def also_reads(self) -> object:
        """For the cache's key, as JSON: what decides its edits besides `fit`'s arguments."""
        return None

    def gathers_statistics(self, mode: str) -> bool:
        """Whether it reads `text`."""
        return False

    def describe_training(self) -> dict[str, Any] | None:
        """Which trained editor the last `fit` used, for the results."""
        return None

    def recounted(self, trained: dict[str, Any], facts: int, edited: int) -> dict[str, Any]:
        """What `describe_training` gave after one of a run's calls of `fit`, for all of them."""
        return trained

    def store(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact], output: Path | None
    ) -> Stored:
        """Trains, and writes the file that `editor.path` loads."""
        raise InputError(f"editor={self.name} has nothing to train and store.")


class NoEditor(Editor[Settings]):
    name = "none"
    needs_gradients = False
    fills_blanks_too = True

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        return [NO_EDIT] * len(facts)
