"""The records of an xlsx workbook."""

import io
import re
import warnings
from collections.abc import Iterator
from datetime import date
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import coordinate_to_tuple
from openpyxl.utils.escape import unescape
from openpyxl.worksheet.cell_range import CellRange

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import tables
from lm_eval_kecal.facts.records import Record, Unreadable
from lm_eval_kecal.facts.tables import Cell, Row

MAX_UNPACKED_MIB = 256
# All that a spreadsheet keeps of a number.
DIGITS = 15
FIXED_FORMAT = re.compile(r"0+(?:\.(0+))?")
FORMULA_OR_MERGE = re.compile(rb"[<:](?:f|mergeCell)[\s/>]")
RETYPE = "Format the column as Text, and type the value as the model should read it."
NO_RESULT = Unreadable(
    "is a formula whose stored result is none or 0. Open the file in a spreadsheet and save it, "
    "or type the value."
)
MERGED = Unreadable("is merged with the cell to its left. Unmerge them, or delete the row.")


def workbook_records(content: bytes, where: str, notes: list[str]) -> Iterator[Record]:
    try:
        sheets = _sheets(content, where)
    except InputError:
        raise
    # A damaged file fails in zipfile, zlib, the XML parser or any of openpyxl's classes.
    except Exception as error:
        raise InputError(
            f"Cannot read {where} ({type(error).__name__}: {error!s:.200}). "
            "Save it again as xlsx, without a password."
        ) from error
    headers = {name: tables.likeliest_header(rows) for name, rows in sheets.items() if rows}
    with_facts = [name for name, header in headers.items() if header and not header.layout.missing]
    if len(with_facts) > 1:
        raise InputError(
            f"{where} has facts in the sheets {', '.join(map(repr, with_facts))}. "
            "Put them in one sheet, or each sheet in a file of its own."
        )
    best = tables.closest(headers.values())
    name = next((name for name in headers if headers[name] is best), None)
    where += f", sheet {name!r}" if len(headers) > 1 else ""
    header = tables.checked(best, where)
    if others := [repr(other) for other in headers if other != name]:
        notes.append(f"Ignored for want of a header: sheet {', '.join(others):.200}.")
    return tables.table_records(sheets[str(name)], header, where, notes)


def _sheets(content: bytes, where: str) -> dict[str, list[Row]]:
    archive = ZipFile(io.BytesIO(content))
    # zipfile reads no more of a member than its stated size.
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_MIB << 20:
        raise InputError(
            f"{where} unpacks to more than the limit of {MAX_UNPACKED_MIB} MiB. Save it as CSV."
        )
    # They are about styles and extensions that openpyxl would lose on saving.
    with warnings.catch_warnings(action="ignore"):
        book: Any = load_workbook(io.BytesIO(content), True, data_only=True, keep_links=False)
        return {
            sheet.title: _rows(sheet, archive.read(sheet._worksheet_path), where)
            for sheet in book.worksheets
        }


def _rows(sheet: Any, xml: bytes, where: str) -> list[Row]:
    # Some programs state too small a size, and openpyxl would stop there.
    sheet.reset_dimensions()
    rows: dict[int, list[Cell]] = {}
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        count += len(cells)
        tables.check_size(where, number, len(cells), count)
        if any(texts := ["" if cell.value is None else _text(cell) for cell in cells]):
            rows[number] = texts

    def put(number: int, column: int, cell: Cell) -> None:
        nonlocal count
        row = rows.setdefault(number, [])
        count += max(1, column - len(row))
        tables.check_size(where, number, column, count)
        row += [""] * (column - len(row))
        row[column - 1] = cell

    # Read row by row, openpyxl tells of neither formulas nor merged cells.
    formulas, merges = _uncomputed_and_merged(xml) if FORMULA_OR_MERGE.search(xml) else ([], [])
    for number, column in formulas:
        put(number, column, NO_RESULT)
    for merge in merges:
        count += merge.size["rows"]
        tables.check_size(where, 0, 0, count)
        value = next(iter(rows.get(merge.min_row, [])[merge.min_col - 1 :]), "")
        for number in filter(rows.get, range(merge.min_row, merge.max_row + 1) if value else ()):
            for column in range(merge.min_col, merge.max_col + 1):
                put(number, column, value if column == merge.min_col else MERGED)
    return [Row(*row) for row in sorted(rows.items())]


def _uncomputed_and_merged(xml: bytes) -> tuple[list[tuple[int, int]], list[CellRange]]:
    formulas, merges = [], []
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            merges.append(CellRange(element.attrib["ref"]))
        elif tag == "row":
            # Libraries that write formulas store no result, or 0.
            formulas += [
                coordinate_to_tuple(cell.attrib["r"])
                for cell in element
                if cell.get("t", "n") == "n"
                and cell.find("{*}f") is not None
                and cell.findtext("{*}v", "") in ("", "0")
            ]
            element.clear()
    return formulas, merges


def _text(cell: Any) -> Cell:
    """What the sheet shows, where that is the same in every country and loses nothing."""
    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return Unreadable(f"is the truth value {str(value).upper()}, not a text. {RETYPE}")
    form = cell.number_format.replace("\\", "").lower().removesuffix(";@")
    if not isinstance(value, int | float):
        if isinstance(value, date) and form == "yyyy-mm-dd":
            return f"{value:%Y-%m-%d}"
        return Unreadable(f"is the date or time {value}, which has many spellings. {RETYPE}")
    plain = f"{value:.{DIGITS}g}"
    if form in ("general", "@") and "e" not in plain:
        return plain
    if (fixed := FIXED_FORMAT.fullmatch(form)) and "e" not in plain:
        shown = f"{value:0{len(form) + (value < 0)}.{len(fixed[1] or '')}f}"
        if float(shown) == float(plain):
            return shown
    return Unreadable(
        f"is the number {value}, which the format {cell.number_format!r} shows otherwise. {RETYPE}"
    )
