"""MEND (Mitchell et al. 2022): a trained hypernetwork turns a fact's gradient into its edit."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, on_cpu
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.mend import easyedit, lessons, stored
from lm_eval_kecal.editors.mend.factors import Cue, Site, read_cues
from lm_eval_kecal.editors.mend.lessons import Course, Lesson
from lm_eval_kecal.editors.mend.settings import MendSettings
from lm_eval_kecal.editors.mend.training import Trainer
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.editors.trained import cached_file, check_unseen, copied
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar


class Mend(Editor[MendSettings]):
    name = "mend"
    title: ClassVar[str] = "MEND"
    header_type: ClassVar[type[stored.Header]] = stored.Header
    settings_type: ClassVar[type[MendSettings]] = MendSettings
    changes_weights = True
    edits_hold = "deltas"
    # An edit has a row for each token in each matrix: 1 MB on GPT-2, and 6 MB on a 7B model.
    facts_at_once = 512
    easyedit_names: ClassVar[Mapping[str, str]] = easyedit.NAMES
    easyedit_other_keys = easyedit.OTHER_KEYS
    implied_by_easyedit = staticmethod(easyedit.implied_settings)

    def __init__(self, settings: MendSettings, architecture: Architecture) -> None:
        if settings.path is not None:
            path = Path(settings.path).expanduser()
            header = self.header_type.read(self.header_type.kind, path)
            settings = header.settings_for(path, settings, architecture)
        super().__init__(settings, architecture)
        if settings.blocks >= architecture.depth:
            raise InputError(
                f"editor.blocks={settings.blocks} is too many for a model of {architecture.depth} "
                f"blocks. Choose fewer than {architecture.depth}."
            )
        self.site = Site(architecture, settings.blocks)
        architecture.mlp_output(0)  # Refuses a mixture of experts.
        self.needs_training_facts = settings.path is None
        self._trained: stored.Trained | None = None
        self._made_for: tuple[object, ...] = ()

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        cues = [Cue.of(decoder, fact, self._instruction(fact)) for fact in facts]
        trained = self.trained(decoder, training)
        check_unseen(facts, trained.seen, trained.path)
        edits: list[Edit] = []
        with progress_bar(f"Editing with {self.title}", len(facts)) as bar:
            for passages in read_cues(decoder, self.site, cues):
                edits += on_cpu(trained.network([passage.factors for passage in passages]))
                bar.update(len(passages))
        return edits

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self.trained(decoder, training)

    def describe_training(self) -> dict[str, Any] | None:
        return None if self._trained is None else self._trained.describe()

    def store(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact], output: Path | None
    ) -> Stored:
        trained = self.trained(decoder, training)
        summary = (
            "After {steps} steps, on {validation_facts} validation facts: "
            "acc {validation_acc:.3f}, locality KL {validation_kl:.4f}"
        )
        return Stored(copied(trained.path, output), summary.format(**trained.header.figures))

    def trained(self, decoder: Decoder, training: Sequence[Fact]) -> stored.Trained:
        """The given editor, or the cache's, which is trained first if need be."""
        # Comparing is quicker than loading, and sequential editing asks once a fact.
        made_for = (weakref.ref(decoder), decoder.fingerprint, tuple(training))
        if self._trained is None or self._made_for != made_for:
            path = self._file(decoder, training)
            self._trained = stored.Trained.load(path, decoder, self.header_type)
            self._made_for = made_for
        return self._trained

    def _instruction(self, fact: Fact) -> str | None:
        """What stands before the fact when its gradient is read."""
        return None

    def _courses(self, training: Sequence[Fact]) -> list[Course]:
        return [Course(*lessons.split(training, self.settings.max_facts, self.settings.seed))]

    def _counts(self, courses: list[Course]) -> dict[str, int]:
        return {
            "training_facts": sum(len(course.learning) for course in courses),
            "validation_facts": sum(len(course.validation) for course in courses),
        }

    def _file(self, decoder: Decoder, training: Sequence[Fact]) -> Path:
        if self.settings.path is not None:
            return Path(self.settings.path).expanduser()
        courses = self._courses(training)
        made_from = {
            "format_version": self.header_type.kind.version,
            "settings": self.settings.of_training(),
        }
        train = partial(self._train, decoder, courses)
        return cached_file(self.title, decoder, _facts_of(courses), made_from, train)

    def _train(self, decoder: Decoder, courses: list[Course], path: Path) -> None:
        counts = self._counts(courses)
        trainer = self._trainer(decoder, courses)
        checkpoint = path.with_suffix(".checkpoint")
        state, figures = trainer.train(checkpoint, self.title)
        header = self.header_type.made_for(
            decoder, settings=self.settings, shapes=trainer.network.shapes, figures=counts | figures
        )
        stored.write(path, header, state, _facts_of(courses))
        checkpoint.unlink()

    def _trainer(self, decoder: Decoder, courses: list[Course]) -> Trainer:
        learning: list[Lesson] = []
        validation: list[Lesson] = []
        for course in courses:
            prepared = lessons.prepare(decoder, self.site, course.facts, course.instruction)
            learning += prepared[: len(course.learning)]
            validation += prepared[len(course.learning) :]
        weights = [1 / len(course.learning) for course in courses for _ in course.learning]
        # Equal weights could round to other draws than none, and so train another editor.
        return Trainer(
            decoder, self.settings, learning, validation, weights if courses[1:] else None
        )


def _facts_of(courses: list[Course]) -> list[Fact]:
    return [fact for course in courses for fact in course.facts]
