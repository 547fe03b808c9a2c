"""The editors, and how one is set up from defaults, an hparams file and single settings."""

from collections.abc import Iterable, Iterator, Mapping
from inspect import isabstract
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.editors.calinet import CaliNet
from lm_eval_kecal.editors.easyedit import EasyEdit
from lm_eval_kecal.editors.ft import FineTuning
from lm_eval_kecal.editors.hparams import read_hparams
from lm_eval_kecal.editors.ike import Ike
from lm_eval_kecal.editors.instructedit import InstructEdit
from lm_eval_kecal.editors.kn import KnowledgeNeurons
from lm_eval_kecal.editors.memit import Memit
from lm_eval_kecal.editors.mend import Mend
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.editors.serac import Serac
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.plugins import Offers, Origin

EDITORS: dict[str, type[Editor[Any]]] = {
    editor.name: editor
    for editor in (
        NoEditor,
        Rome,
        Ike,
        Mend,
        CaliNet,
        FineTuning,
        Memit,
        KnowledgeNeurons,
        Serac,
        InstructEdit,
        EasyEdit,
    )
}


def editor_type(name: str) -> type[Editor[Any]]:
    return _find(name)[0]


def _find(name: str) -> tuple[type[Editor[Any]], Origin | None]:
    plugins = Offers.of("kecal_editors", _by_name)
    if offer := plugins.get("editor", name.lower(), EDITORS):
        return offer.value, offer.origin
    if name.lower() not in EDITORS:
        raise plugins.explaining(unknown("editor", name, [*EDITORS, *plugins.names]))
    return EDITORS[name.lower()], None


def _by_name(editors: Iterable[Any]) -> Iterator[tuple[str, type[Editor[Any]]]]:
    for editor in editors:
        if not (isinstance(editor, type) and issubclass(editor, Editor)) or isabstract(editor):
            raise TypeError(f"{editor!r} is not a subclass of Editor with a fit method")
        yield editor.name.lower(), editor


def make_editor(
    name: str,
    architecture: Architecture,
    settings: Mapping[str, Any] | None = None,
    hparams: str | Path | None = None,
) -> Editor[Any]:
    """`settings` win over the `hparams` file, which wins over the model's defaults."""
    editor, origin = _find(name)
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
    made = editor(chosen, architecture)
    made.origin = origin or made.origin
    return made
