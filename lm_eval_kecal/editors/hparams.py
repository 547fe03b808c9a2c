"""Reads an editor's settings from a YAML file, in our names or in EasyEdit's."""

from pathlib import Path
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.yaml_files import read_mapping

# These say how EasyEdit loads a model and where it writes. Here the model arguments do.
EASYEDIT_RUN_KEYS = frozenset(
    {"alg_name", "model_name", "device", "model_parallel", "fp16", "max_length"}
    | {"results_dir", "stats_dir"}
)


def read_hparams(
    path: Path, editor: type[Editor[Any]], architecture: Architecture
) -> dict[str, Any]:
    hparams = read_mapping(path)
    if editor.settings_type.model_config.get("extra") == "allow":
        # The editor hands them on as they are. Where the model runs is no setting of an edit.
        return {str(key): value for key, value in hparams.items() if key != "device"}
    ours = editor.settings_type.model_fields
    theirs = EASYEDIT_RUN_KEYS | editor.easyedit_other_keys | editor.easyedit_names.keys()
    try:
        method = str(hparams.get("alg_name", editor.name)).lower()
        if method != editor.name:
            raise InputError(
                f"It is for {hparams['alg_name']}, but the editor is {editor.name}. "
                "Set editor= to match, or give another file."
            )
        for key in hparams:
            if key not in ours and key not in theirs:
                raise unknown(f"{editor.name} setting", key, [*ours, *sorted(theirs)])
        for key, name in editor.easyedit_names.items():
            if key != name and key in hparams and name in hparams:
                raise InputError(f"{key} and {name} are the same setting. Keep one.")
        in_easyedit_names = bool(hparams.keys() - ours.keys() - EASYEDIT_RUN_KEYS)
        translated = editor.from_easyedit(hparams, architecture) if in_easyedit_names else {}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return translated | {key: value for key, value in hparams.items() if key in ours}
