"""Reads the YAML files that users write: hparams and studies."""

from pathlib import Path
from typing import Any

import yaml

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import read_bytes

MAX_FILE_MIB = 1
MAX_VALUES = 100_000


def read_mapping(path: Path) -> dict[str, Any]:
    content = read_bytes(path, MAX_FILE_MIB)
    try:
        _check_nodes(yaml.compose(content, yaml.SafeLoader))
        mapping = yaml.safe_load(content)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}\nSave it as YAML, in UTF-8.") from None
    if not isinstance(mapping, dict) or not mapping:
        raise InputError(f"{path} holds no settings. Write one `name: value` a line.")
    return mapping


def _check_nodes(root: Any) -> None:
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.SequenceNode):
            nodes += node.value
        elif isinstance(node, yaml.MappingNode):
            # YAML loaders keep the last of two values without a word.
            seen = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        raise InputError(f"sets {key.value} twice. Keep one.")
                    seen.add(key.value)
                nodes.append(value)
        # Aliases let a short file stand for any number.
        if len(nodes) > MAX_VALUES:
            raise InputError(f"holds more than the limit of {MAX_VALUES:,} values. Shorten it.")
