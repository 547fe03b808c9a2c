"""Reads the YAML files that users write: hparams and studies."""

import re
from pathlib import Path
from typing import Any

import yaml

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import check_no_zero_byte, read_bytes

MAX_FILE_MIB = 1
MAX_VALUES = 100_000
MAX_NESTING = 32
# YAML 1.1 reads 010 as 8, and 1:30 as 90.
OTHER_BASE = re.compile(r"[-+]?(0+[1-7][0-7]+|[1-9][0-9]*(:[0-5]?[0-9])+)")
# It is no space to YAML, so it would become part of a name or a value.
STRAY_NO_BREAK_SPACE = re.compile(r"(^|[-:])\xa0|\xa0$")
TOO_MANY = f"holds more than the limit of {MAX_VALUES:,} values. Shorten it."


def read_mapping(path: Path) -> dict[str, Any]:
    content = read_bytes(path, MAX_FILE_MIB)
    try:
        _check_events(content)
        _check_nodes(yaml.compose(content, yaml.SafeLoader))
        mapping = yaml.safe_load(content)
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    # A value that does not fit its tag, such as `!!bool maybe`, fails in any of the others.
    except (yaml.YAMLError, RecursionError, ValueError, LookupError, AttributeError) as error:
        if isinstance(error, yaml.reader.ReaderError):
            check_no_zero_byte(content, str(path), "Save it in UTF-8.")
        raise InputError(
            f"Cannot read {path}: {error}\n"
            "Save it as YAML, in UTF-8, with plain spaces and not tabs or no-break spaces."
        ) from None
    if not isinstance(mapping, dict) or not mapping:
        raise InputError(f"{path} holds no settings. Write one `name: value` a line.")
    return mapping


def _check_events(content: bytes) -> None:
    """As the file is parsed, so that a limit stops it early."""
    depth = values = 0
    for event in yaml.parse(content, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if depth > MAX_NESTING:
            raise InputError(f"is nested past the limit of {MAX_NESTING} levels. Flatten it.")
        # Half of them may be keys.
        if values > 2 * MAX_VALUES:
            raise InputError(TOO_MANY)
        if isinstance(event, yaml.ScalarEvent) and not event.style and depth:
            _check_unquoted(event.value, event.start_mark, depth)


def _check_unquoted(text: str, start: Any, depth: int) -> None:
    line = f"in line {start.line + 1}"
    # Below the top lie model arguments, where a blank facts: or peft: would run something else.
    if not text and depth > 1:
        raise InputError(f"lacks a value {line}. Fill it in, write null, or delete the line.")
    if STRAY_NO_BREAK_SPACE.search(text):
        raise InputError(f"has a no-break space {line}, in {text!r:.80}. Type a plain space.")
    if OTHER_BASE.fullmatch(text):
        raise InputError(
            f"has {text:.80} {line}, which YAML reads as another number. "
            "Write a number in plain digits without leading zeros, or a text in quotes."
        )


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
            raise InputError(TOO_MANY)
