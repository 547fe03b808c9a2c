"""What a sheet shows of a cell, where that is the same in every country and loses nothing."""

import re
from datetime import date
from typing import Any

from openpyxl.utils.escape import unescape

from lm_eval_kecal.facts.records import Unreadable
from lm_eval_kecal.facts.tables import Cell, formula_error

# All that a spreadsheet keeps of a number.
DIGITS = 15
FIXED = re.compile(r"0+(?:\.(0+))?")
# Only what must be escaped, since openpyxl has undone the escape of a literal _x0041_ already.
ESCAPE = re.compile(r"_x00([01][0-9A-F]|5F)_", re.IGNORECASE)
# Built-in formats that openpyxl takes for General.
EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}
# Excel counts a 29 February 1900, so programs store earlier dates a day or more apart.
FIRST_SAFE_MONTH = (1900, 3)
RETYPE = "Format the column as Text, and type the value as the model should read it."


def shown(cell: Any) -> Cell:
    value = cell.value
    if isinstance(value, str):
        if cell.data_type == "e":
            return formula_error(value)
        return ESCAPE.sub(lambda found: unescape(found[0]), value).replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return Unreadable(f"is the truth value {str(value).upper()}, not a text. {RETYPE}")
    form = cell.number_format.replace("\\", "").lower().removesuffix(";@")
    if isinstance(value, date) and form == "yyyy-mm-dd":
        if (value.year, value.month) < FIRST_SAFE_MONTH:
            return Unreadable(f"is a date before March 1900, on which programs disagree. {RETYPE}")
        return f"{value:%Y-%m-%d}"
    if not isinstance(value, int | float) or cell.style_array.numFmtId in EAST_ASIAN_DATES:
        return Unreadable(f"is a date or time, which spreadsheets show in many ways. {RETYPE}")
    plain = f"{value:.{DIGITS}g}"
    if form in ("general", "@") and "e" not in plain:
        return plain
    if (fixed := FIXED.fullmatch(form)) and "e" not in plain:
        padded = f"{value:0{len(form) + (value < 0)}.{len(fixed[1] or '')}f}"
        if float(padded) == float(plain):
            return padded
    return Unreadable(f"is the number {plain}, which the sheet shows otherwise. {RETYPE}")
