"""The editors, and how one is set up from defaults, an hparams file and single settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.editors.calinet import CaliNet
from lm_eval_kecal.editors.ft import FineTuning
from lm_eval_kecal.editors.hparams import read_hparams
from lm_eval_kecal.editors.ike import Ike
from lm_eval_kecal.editors.memit import Memit
from lm_eval_kecal.editors.mend import Mend
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError, unknown

EDITORS: dict[str, type[Editor[Any]]] = {
    editor.name: editor for editor in (NoEditor, Rome, Ike, Mend, CaliNet, FineTuning, Memit)
}


def editor_type(name: str) -> type[Editor[Any]]:
    if name.lower() not in EDITORS:
        raise unknown("editor", name, EDITORS)
    return EDITORS[name.lower()]


def make_editor(
    name: str,
    architecture: Architecture,
    settings: Mapping[str, Any] | None = None,
    hparams: str | Path | None = None,
) -> Editor[Any]:
    """`settings` win over the `hparams` file, which wins over the model's defaults."""
    editor = editor_type(name)
    if architecture.fills_blanks and not editor.fills_blanks_too:
        able = ", ".join(other.name for other in EDITORS.values() if other.fills_blanks_too)
        raise InputError(
            f"editor={editor.name} needs a causal model, which {architecture.model_type} is not. "
            f"Set editor= to one of {able}."
        )
    editor.check_setting_names(settings or {})
    from_file = read_hparams(Path(hparams).expanduser(), editor, architecture) if hparams else {}
    try:
        chosen = editor.settings_type(
            **editor.defaults(architecture) | from_file | {**(settings or {})}
        )
    except ValidationError as error:
        problems = (f"{e['loc'][0]}={e['input']!r:.80}: {e['msg']}" for e in error.errors())
        raise InputError(f"Bad {editor.name} setting. {'. '.join(problems)}.") from None
    return editor(chosen, architecture)
