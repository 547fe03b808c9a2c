"""The rows of each sheet of an xlsx file. calamine is faster, but hides number formats."""

import io
import re
import warnings
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import tables
from lm_eval_kecal.facts.records import Unreadable
from lm_eval_kecal.facts.tables import Cell, Row
from lm_eval_kecal.facts.xlsx_cells import shown

MAX_UNPACKED_MIB = 256
FORMULA_OR_MERGE = re.compile(rb"[<:](?:f|mergeCell)[\s/>]")
NO_RESULT = Unreadable(
    "is a formula whose stored result is none or 0. Open the file in a spreadsheet, recalculate "
    "and save it, or type the value."
)
MERGED = Unreadable("is merged with the cell to its left. Unmerge them, or delete the row.")


def sheets_of(content: bytes, where: str) -> dict[str, list[Row]]:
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
        if any(texts := ["" if cell.value is None else shown(cell) for cell in cells]):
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
        # LibreOffice keeps what a merge covers, which the sheet no longer shows.
        for number in filter(rows.get, range(merge.min_row, merge.max_row + 1)):
            for column in range(merge.min_col, merge.max_col + 1):
                put(number, column, MERGED if value and column > merge.min_col else value)
    return [Row(number, cells) for number, cells in sorted(rows.items()) if any(cells)]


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
