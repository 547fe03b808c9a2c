"""The model arguments that `edited-hf` adds to `hf`'s, checked before any model loads."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import signature
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.calibration import check_bins
from lm_eval_kecal.edit_cache import EditCache
from lm_eval_kecal.editors import EDITORS, editor_type, make_editor
from lm_eval_kecal.editors.base import MODES
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.experiment import Experiment, UneditedScores
from lm_eval_kecal.facts import FactSet, load_facts
from lm_eval_kecal.facts.prose import Prose, read_prose
from lm_eval_kecal.scoring import CONFIDENCES

DEFAULTS = {
    "editor": "rome",
    "hparams": None,
    "facts": None,
    "train_facts": None,
    "text": None,
    # The editor's first.
    "mode": None,
    "edits": None,
    "confidence": "answer",
    "bins": 10,
}
SETTING = "editor."


@dataclass(frozen=True)
class Arguments:
    editor: str
    settings: dict[str, Any]
    hparams: str | None
    facts: FactSet | None
    train_facts: str | None
    confidence: str
    bins: int
    mode: str | None
    edit_count: int | None
    text: Prose | None

    @classmethod
    def split(
        cls,
        model_args: Mapping[str, Any],
        facts_of: Callable[[str], FactSet] = load_facts,
        prose_of: Callable[[str], Prose] = read_prose,
    ) -> tuple["Arguments", dict[str, Any]]:
        """Ours, and the rest."""
        # lm-eval leaves the space of "a=1, b=2" in the key.
        rest = {key.strip(): value for key, value in model_args.items()}
        own = {key: rest.pop(key, default) for key, default in DEFAULTS.items()}
        settings = {k.removeprefix(SETTING): rest.pop(k) for k in [*rest] if k.startswith(SETTING)}
        # lm-eval reads editor=none as None.
        editor = editor_type(str(own["editor"]))
        editor.check_setting_names(settings)
        if "mode" in map(str.strip, model_args) and own["mode"] not in MODES:
            raise unknown("mode", own["mode"], MODES)
        if own["edits"] is not None and (type(own["edits"]) is not int or own["edits"] < 1):
            raise InputError(f"edits must be a number of facts, not {own['edits']!r}.")
        # Settings or a plugin's own code may change the default, once the editor is made.
        known = editor in EDITORS.values() and not settings and own["hparams"] is None
        _check_edit_count(own["edits"], own["mode"] or (editor.modes[0] if known else None))
        if own["confidence"] not in CONFIDENCES:
            raise unknown("confidence", own["confidence"], CONFIDENCES)
        check_bins(own["bins"])
        if misplaced := sorted(rest.keys() & editor.settings_type.model_fields.keys()):
            raise InputError(
                f"{misplaced[0]} is the editor's setting: write editor.{misplaced[0]}."
            )
        if rest.get("tp_plan") is not None:
            raise InputError("A tensor-parallel model cannot be edited. Take tp_plan out.")
        hparams, facts, train_facts, text = (
            _path(own, key) for key in ("hparams", "facts", "train_facts", "text")
        )
        arguments = cls(
            editor=editor.name,
            settings=settings,
            hparams=hparams,
            facts=None if facts is None else facts_of(facts),
            train_facts=train_facts,
            confidence=own["confidence"],
            bins=own["bins"],
            mode=own["mode"],
            edit_count=own["edits"],
            text=None if text is None else prose_of(text),
        )
        return arguments, rest

    def experiment(self, config: Any, unedited: UneditedScores | None = None) -> Experiment:
        """For the model of a transformers config."""
        editor = make_editor(self.editor, Architecture.of(config), self.settings, self.hparams)
        mode = self.mode or editor.modes[0]
        if mode not in editor.modes:
            raise InputError(
                f"With these settings, editor={editor.name} has no mode={mode}. "
                f"Give mode={' or mode='.join(editor.modes)}."
            )
        _check_edit_count(self.edit_count, mode)
        editor.text = self.text
        experiment = Experiment(
            editor,
            self.facts,
            self.train_facts,
            self.confidence,
            self.bins,
            unedited,
            mode,
            self.edit_count,
            EditCache.for_run(editor),
        )
        if self.facts is not None:
            experiment.taken_from(self.facts)
            if editor.needs_training_facts:
                experiment.training(self.facts)
        return experiment


def _check_edit_count(count: int | None, mode: str | None) -> None:
    if mode == "single" and count is not None:
        raise InputError("edits= goes with mode=batch or mode=sequential. Here, use --limit.")


def _path(arguments: Mapping[str, Any], key: str) -> str | None:
    if arguments[key] == "":
        raise InputError(f"{key}= is empty. Give it a value, or leave it out.")
    return None if arguments[key] is None else str(arguments[key])


@contextmanager
def explaining_unknown_arguments(stock_model: type) -> Iterator[None]:
    """`hf` hands what it does not know to transformers, so only a failure there shows a typo."""
    try:
        yield
    except TypeError as error:
        if not (found := re.search(r"unexpected keyword argument '(.+?)'", str(error))):
            raise
        stock = [name for name in signature(stock_model).parameters if name != "kwargs"]
        raise unknown("model argument", found[1], [*DEFAULTS, f"{SETTING}NAME", *stock]) from error
