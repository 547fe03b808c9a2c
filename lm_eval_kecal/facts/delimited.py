"""The records of a CSV or TSV file."""

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import tables
from lm_eval_kecal.facts.layouts import REQUIRED_FIELDS
from lm_eval_kecal.facts.records import Record
from lm_eval_kecal.facts.tables import Header, Row
from lm_eval_kecal.files import check_no_zero_byte

SEPARATORS = ",;\t|"
ENCODING = 'Save the file as "CSV UTF-8", or as xlsx.'
QUOTING = 'Put "quotes" around a value that holds a separator or a quote, and double its own quotes'


def delimited_records(content: bytes, where: str, notes: list[str]) -> Iterator[Record]:
    check_no_zero_byte(content, where, ENCODING)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {where} is not UTF-8. {ENCODING}") from None
    tables.check_size(where, max(map(text.count, "\r\n")), 0, max(map(text.count, SEPARATORS)))
    headers = {separator: _header(text, separator, where) for separator in SEPARATORS}
    header = tables.checked(tables.closest(headers.values()), where)
    separator = next(separator for separator in headers if headers[separator] is header)
    rows = list(_rows(text, separator, where, header))
    _check_widths([row for row in rows if row.number > header.number], header, where)
    return tables.table_records(rows, header, where, notes)


def _header(text: str, separator: str, where: str) -> Header | None:
    with suppress(InputError):
        return tables.likeliest_header(_rows(text, separator, where))
    return None


def _rows(text: str, separator: str, where: str, header: Header | None = None) -> Iterator[Row]:
    """A title may hold any quotes, but from the header on a stray one would change a value."""
    lines = io.StringIO(text, newline=None)
    lenient, strict = (
        csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        for strict in (False, True)
    )
    for number in count(1):
        try:
            cells = next(strict if header and number >= header.number else lenient, None)
        except csv.Error as error:
            raise InputError(f"{where}, row {number}: {error}. {QUOTING}.") from None
        if cells is None:
            return
        tables.check_size(where, 0, len(cells), 0)
        if header and _swallows_rows(cells, separator, header):
            raise InputError(
                f"{where}, row {number}: An open quote joins it to the next row. {QUOTING}."
            )
        if any(cells := [cell.strip() for cell in cells]):
            yield Row(number, cells)


def _swallows_rows(cells: list[str], separator: str, header: Header) -> bool:
    """Whether a value holds the rest of its row and more, as between two ditto marks."""
    # Any row has at least two separators.
    suspect = [at for at, cell in enumerate(cells) if "\n" in cell and cell.count(separator) > 1]
    if not suspect:
        return False
    places = [header.layout.places[field][0] for field in REQUIRED_FIELDS]
    # No subject looks so. Any other value may, unless a later line of it is a fact by itself.
    if places[0] in suspect:
        return True
    for line in separator.join(cells).split("\n")[1:]:
        if len(values := line.split(separator)) > max(places):
            subject, prompt, _ = (values[at].strip() for at in places)
            if subject and (subject in prompt or "{}" in prompt):
                return True
    return False


def _check_widths(rows: list[Row], header: Header, where: str) -> None:
    """A separator too many or too few moves values into the next column."""
    width = len(header.layout.names)
    # Up to the last value that is read.
    needed = max(map(max, header.layout.places.values())) + 1
    # Some exports end every row but the header with a separator.
    padded = len(rows) > 1 and len({len(row.cells) for row in rows}) == 1
    for number, cells in rows:
        if len(cells) < needed or (len(cells) > width and (any(cells[width:]) or not padded)):
            fix = QUOTING if len(cells) > width else "Keep the separators of empty values too"
            raise InputError(
                f"{where}, row {number}: It has {len(cells)} values, {cells!r:.200}, and the "
                f"header has {width}. {fix}."
            )
