"""InstructEdit (Zhang et al. 2024): MEND trained on several tasks, each behind its instruction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, StringConstraints, field_validator, model_validator

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Settings
from lm_eval_kecal.editors.mend import Mend, lessons, stored
from lm_eval_kecal.editors.mend.forms import FORMS, dealt, form_of
from lm_eval_kecal.editors.mend.lessons import Course
from lm_eval_kecal.editors.mend.settings import MendSettings
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts import Fact, FactSet, held_apart
from lm_eval_kecal.facts.apart import MIN_SUBJECTS
from lm_eval_kecal.facts.sources import load_training_split
from lm_eval_kecal.tensor_files import TensorFormat

# Model-written.
INSTRUCTIONS = {
    "replace": "Replace the answer to this statement.",
    "question": "Answer this question in a new way.",
    "insert": "Learn this new fact.",
}
# They choose among the uses of one trained editor, and have no part in its training.
OF_USE = {"task": "auto", "instruction": None}

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)]


class Task(Settings):
    instruction: Words
    # A data set or a file. None derives the task of this name from the run's training facts.
    facts: Words | None = None
    # Of the facts. It is filled in, so that a record and a study see a changed file.
    sha256: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _layout(cls, task: Any) -> Any:
        keys = task.keys() if isinstance(task, dict) else set()
        if "instruction" not in keys or keys - cls.model_fields.keys():
            raise ValueError("write a task as NAME: {instruction: TEXT, facts: FILE}")
        return task


class InstructSettings(MendSettings):
    # Fewer than MEND's, which pays for reading each fact both with and without its instruction.
    steps: int = Field(500, ge=1)
    tasks: dict[Words, Task] = Field(
        {name: Task(instruction=text) for name, text in INSTRUCTIONS.items()},
        min_length=1,
        max_length=100,
    )
    # Whose instruction the run's facts are edited under. `auto` goes by each fact's form.
    task: Words = "auto"
    # In place of a task's: one that training need not have seen.
    instruction: Words | None = None

    def of_training(self) -> dict[str, Any]:
        return {key: x for key, x in super().of_training().items() if key not in OF_USE}


class Header(stored.Header):
    kind: ClassVar[TensorFormat] = TensorFormat("InstructEdit editor", 1)
    settings: InstructSettings

    @field_validator("settings")
    @classmethod
    def _for_any_use(cls, settings: InstructSettings) -> InstructSettings:
        return settings.model_copy(update=OF_USE)

    def settings_for(self, path: Path, given: Any, ours: Architecture) -> Any:
        asked = {name: getattr(given, name) for name in given.model_fields_set - OF_USE.keys()}
        unpinned = {
            name: task.model_copy(update={"sha256": None})
            for name, task in self.settings.tasks.items()
        }
        if asked.get("tasks") == unpinned:
            del asked["tasks"]
        settings = super().settings_for(path, InstructSettings.model_construct(**asked), ours)
        return settings.model_copy(update={name: getattr(given, name) for name in OF_USE})


class InstructEdit(Mend):
    name = "instructedit"
    title = "InstructEdit"
    header_type = Header
    settings_type = InstructSettings
    settings: InstructSettings

    def __init__(self, settings: InstructSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        _check(self.settings)
        self._under_test = FactSet("", "", ())
        self._files: dict[str, FactSet] = {}
        if settings.path is None:
            tasks = {name: self._loaded(name, task) for name, task in settings.tasks.items()}
            self.settings = settings.model_copy(update={"tasks": tasks})
            self.needs_training_facts = len(self._files) < len(tasks)

    def hold_apart(self, under_test: FactSet) -> None:
        if under_test != self._under_test:
            self._under_test, self._made_for = under_test, ()

    def _loaded(self, name: str, task: Task) -> Task:
        if task.facts is None:
            return task
        with _blaming(name):
            file = self._files[name] = load_training_split(task.facts)
        if task.sha256 not in (None, file.sha256):
            raise InputError(
                f"{task.facts} is not the file that the sha256 of the task {name!r} names. "
                "Give that file, or take the sha256 out."
            )
        return task.model_copy(update={"sha256": file.sha256})

    def _instruction(self, fact: Fact) -> str:
        settings = self.settings
        name = form_of(fact) if settings.task == "auto" else settings.task
        return settings.instruction or settings.tasks[name].instruction

    def _courses(self, training: Sequence[Fact]) -> list[Course]:
        tasks, seed = self.settings.tasks, self.settings.seed
        derived = dealt(training, [name for name in tasks if name not in self._files])
        splits = {}
        for name in tasks:
            own = self._files.get(name) or FactSet("train_facts", "", tuple(derived[name]))
            with _blaming(name):
                # Derived facts too: one that became a question may now be a fact under test.
                facts = held_apart(own, self._under_test) if own.facts else []
                splits[name] = lessons.split(facts, self.settings.max_facts // len(tasks), seed)
        held = {fact.subject.casefold() for _, validation in splits.values() for fact in validation}
        courses = []
        for name, (learning, validation) in splits.items():
            if not (kept := [fact for fact in learning if fact.subject.casefold() not in held]):
                raise InputError(
                    f"Other tasks validate on every subject of the task {name!r}. "
                    "Give it more facts."
                )
            courses.append(Course(kept, validation, tasks[name].instruction))
        return courses

    def _counts(self, courses: list[Course]) -> dict[str, int]:
        named = zip(self.settings.tasks, courses, strict=True)
        by_task = {f"training_facts.{name}": len(course.learning) for name, course in named}
        return super()._counts(courses) | by_task


def _check(settings: InstructSettings) -> None:
    tasks = settings.tasks
    if "auto" in tasks:
        raise InputError("editor.task=auto could not name a task 'auto'. Rename that task.")
    for name, task in tasks.items():
        if task.facts is None and name not in FORMS:
            raise InputError(
                f"The task {name!r} has no facts. Give it facts: FILE. Only {', '.join(FORMS)} "
                "are derived from train_facts."
            )
    if settings.max_facts < (least := MIN_SUBJECTS * len(tasks)):
        raise InputError(f"{len(tasks)} tasks need editor.max_facts={least} or more.")
    if settings.task != "auto":
        if settings.task not in tasks:
            raise unknown("editor.task", settings.task, tasks)
        if settings.instruction:
            raise InputError("Give editor.task or editor.instruction, not both.")
    elif not settings.instruction and not FORMS.keys() <= tasks.keys():
        raise InputError(
            "With your own tasks, say under which instruction the run's facts are edited: set "
            f"editor.task to one of {', '.join(tasks)}, or editor.instruction to a text."
        )


@contextmanager
def _blaming(task: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"The task {task!r} cannot be trained on: {error}") from None
