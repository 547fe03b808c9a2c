"""The records of a table, be it a text file or a sheet: finds the header, and reads below it."""

import ast
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import compress, islice
from typing import Any, NamedTuple

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import PROBE_GROUPS
from lm_eval_kecal.facts.json_files import parse_json
from lm_eval_kecal.facts.layouts import REQUIRED_FIELDS, Layout, layout_of
from lm_eval_kecal.facts.records import Record, Unreadable, fact_of

# A sheet's own limits.
MAX_ROWS, MAX_COLUMNS = 1_048_576, 16_384
MAX_CELLS = 20_000_000
HEADER_WITHIN_ROWS = 100
# A list, an object, or a tuple as Python prints it.
STRUCTURED = re.compile(r"""\[\s*[\[\]{"']|\{\s*["']|\((["'].*["'],.*)?\)$""")
# [1984, 1985] is how pandas writes a list of numbers, and also an interval.
UNQUOTED_LIST = re.compile(r"\[([-\d\s.]+|[^\],]*,[^\]]*)\]")
# A CSV file has them in the spreadsheet's language: #VALUE! is also #WERT! and #¡VALOR!.
FORMULA_ERROR = re.compile(r"#(N/[ABD]|NV|Н/Д|[¡¿]?[A-ZÀ-ÞА-Я][A-ZÀ-ÞА-Я/0]+[!?])|Err:\d{3}")  # noqa: RUF001

Cell = str | Unreadable


class Row(NamedTuple):
    """A row that is not empty, and the number that a spreadsheet gives it."""

    number: int
    cells: Sequence[Cell]


class Header(NamedTuple):
    number: int
    layout: Layout


def check_size(where: str, rows: int, columns: int, cells: int) -> None:
    limits = ("rows", rows, MAX_ROWS), ("columns", columns, MAX_COLUMNS)
    for what, count, limit in (*limits, ("cells", cells, MAX_CELLS)):
        if count > limit:
            raise InputError(f"{where} is past the limit of {limit:,} {what}. Split it.")


def formula_error(code: str) -> Unreadable:
    return Unreadable(f"is {code}, the error of a formula. Repair it, or empty the cell.")


def likeliest_header(rows: Iterable[Row]) -> Header | None:
    """The first row that names every required field, or else the one that comes closest."""
    near = []
    for row in islice(rows, HEADER_WITHIN_ROWS):
        near.append(Header(row.number, _layout(row)))
        if not near[-1].layout.missing:
            break
    return closest(near)


def closest(headers: Iterable[Header | None]) -> Header | None:
    return min(filter(None, headers), key=lambda one: len(one.layout.missing), default=None)


def checked(header: Header | None, where: str) -> Header:
    needed = ", ".join(REQUIRED_FIELDS)
    if header is None or len(header.layout.missing) == len(REQUIRED_FIELDS):
        raise InputError(
            f"{where} has no header. Name the columns {needed} in one of its first "
            f"{HEADER_WITHIN_ROWS} rows."
        )
    layout, where = header.layout, f"{where}, row {header.number}"
    for place in layout.ignored:
        if meant := layout.meant(place):
            raise InputError(
                f"{where}: Unknown column {layout.names[place]!r}. Did you mean {meant!r}? "
                "Rename it to that or, to have it ignored, to something unlike it."
            )
    if layout.missing:
        raise InputError(
            f"{where}: The header lacks {', '.join(layout.missing)}, and has "
            f"{', '.join(map(repr, layout.names)):.200}. Name three columns {needed}."
        )
    return header


def table_records(
    rows: Iterable[Row], header: Header, where: str, notes: list[str]
) -> Iterator[Record]:
    layout = header.layout
    fields = {at: field for field, places in layout.places.items() for at in places}
    # Columns that hold something.
    filled: set[int] = set()
    for row in rows:
        values: list[Any] = [*row.cells, *[""] * (len(layout.names) - len(row.cells))]
        for at, field in fields.items():
            values[at] = _value(values[at], field)
        record = Record(f"row {row.number}", layout, values)
        if row.number < header.number and _is_fact(record):
            raise InputError(
                f"{where}, row {row.number}: A fact stands above the header, which is row "
                f"{header.number}. Move the header to the top."
            )
        if row.number > header.number and not _repeats(header, row):
            filled.update(compress(range(len(row.cells)), row.cells))
            yield record
    names = dict(enumerate(layout.names))
    if nameless := [str(at + 1) for at in sorted(filled) if not names.get(at)]:
        notes.append(f"Ignored for want of a name: column {', '.join(nameless):.200}.")


def _layout(row: Row) -> Layout:
    return layout_of(tuple(cell if isinstance(cell, str) else "" for cell in row.cells))


def _repeats(header: Header, row: Row) -> bool:
    """As where files were joined end to end."""
    at = header.layout.places["prompt"][0]
    same_prompt = at < len(row.cells) and row.cells[at] == header.layout.names[at]
    return same_prompt and _layout(row).places == header.layout.places


def _is_fact(record: Record) -> bool:
    with suppress(InputError):
        return fact_of(record) is not None
    return False


def _value(cell: Cell, field: str) -> Any:
    if not isinstance(cell, str) or not cell:
        return cell
    # The usual cell, which none of the patterns below can match.
    if cell[0] not in "#E[{(" and field not in PROBE_GROUPS:
        return cell
    if FORMULA_ERROR.fullmatch(cell):
        return formula_error(cell)
    if field not in PROBE_GROUPS and not STRUCTURED.match(cell):
        if field in REQUIRED_FIELDS or not UNQUOTED_LIST.fullmatch(cell):
            return cell
        return Unreadable(
            f"{cell!r:.80} may be a list or one text. Put each text in quotes within the brackets: "
            '["1", "2"] is two, and ["[1, 2]"] is one.'
        )
    try:
        return parse_json(_as_json(cell), "", "")
    except InputError:
        form = (
            '{"KIND": [{"prompt": "a", "ground_truth": "b"}]}, or use the columns '
            f"{field}_prompt and {field}_ground_truth"
            if field in PROBE_GROUPS
            else '["a", "b"]'
        )
        return Unreadable(f"{cell!r:.80} is not JSON. Write it as {form}.")


def _as_json(cell: str) -> str:
    """pandas writes a list as Python prints it."""
    if "'" in cell or cell == "()":
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(cell)
            # NumPy prints ['a' 'b'], which Python would read as ['ab'].
            if repr(value) == cell:
                return json.dumps(value)
    return cell
