"""The records of a file of JSON or JSON Lines."""

import io
import json
from collections.abc import Iterator
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.layouts import layout_of
from lm_eval_kecal.facts.records import Record

LAYOUT = 'a JSON list of objects with "subject", "prompt" and "target_new", or one object a line'


def json_records(content: bytes, where: str) -> Iterator[Record]:
    for place, value in _values(content, where):
        if not isinstance(value, dict):
            raise InputError(
                f"{where}, {place}: {value!r:.80} is not an object. The file must be {LAYOUT}."
            )
        if "prompt" not in value and (rewrite := value.get("requested_rewrite")):
            if not isinstance(rewrite, dict):
                raise InputError(
                    f"{where}, {place}: Its requested_rewrite is {rewrite!r:.80}. "
                    "Write it as one object, and give each edit a record of its own."
                )
            value |= rewrite
        yield Record(place, layout_of(tuple(value)), list(value.values()))


def _values(content: bytes, where: str) -> Iterator[tuple[str, Any]]:
    # The suffix does not tell: `datasets` and pandas write lines to files named .json.
    try:
        whole = parse_json(content, where, f"{LAYOUT}; a table's name must end in .csv or .tsv")
    except InputError as error:
        cause = error.__cause__
        if not isinstance(cause, json.JSONDecodeError) or not _is_lines(cause):
            raise
        for number, line in enumerate(io.StringIO(cause.doc, newline=None), 1):
            if text := line.strip():
                yield f"line {number}", parse_json(text, f"line {number} of {where}", LAYOUT)
    else:
        if isinstance(whole, dict) and isinstance(whole.get("subject"), dict | list):
            raise InputError(
                f"{where} holds a column under each name, and must be {LAYOUT}. "
                'In pandas, use to_json(orient="records").'
            )
        for index, value in enumerate(whole if isinstance(whole, list) else [whole]):
            yield f"record {index} (counting from 0)", value


def _is_lines(error: json.JSONDecodeError) -> bool:
    return error.msg == "Extra data" and error.doc.lstrip().startswith("{")


def parse_json(content: bytes | str, where: str, layout: str) -> Any:
    try:
        # Numbers stay as they were typed: 1.50 is an answer, not a quantity.
        return json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=_object)
    except RecursionError:
        raise InputError(f"Cannot read {where}: it is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise InputError(
            f"Cannot read {where}: {error}{_near(error)}. Save it in UTF-8 as {layout}."
        ) from error


def _near(error: ValueError) -> str:
    """Shows the comment, or the comma too many, where the parser only expects something else."""
    if not isinstance(error, json.JSONDecodeError):
        return ""
    text = error.doc[max(0, error.pos - 20) : error.pos + 20].strip()
    return f", near {text!r}" if error.doc.strip() else ", as it is empty"


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        # NaN is unequal to itself.
        if (first := fields.setdefault(key.strip().lower(), value)) is not value and first != value:
            raise ValueError(f"the object {fields!r:.160} has two values for {key!r}")
    return fields
