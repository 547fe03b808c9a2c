"""The records of an xlsx workbook: finds the sheet that holds them."""

from collections.abc import Iterator

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import tables
from lm_eval_kecal.facts.records import Record
from lm_eval_kecal.facts.xlsx import sheets_of


def workbook_records(content: bytes, where: str, notes: list[str]) -> Iterator[Record]:
    try:
        sheets = sheets_of(content, where)
    except InputError:
        raise
    # A damaged file fails in zipfile, zlib, the XML parser or any of openpyxl's classes.
    except Exception as error:
        raise InputError(
            f"Cannot read {where} ({type(error).__name__}: {error!s:.200}). "
            "Save it again as xlsx, without a password."
        ) from error
    headers = {name: tables.likeliest_header(rows) for name, rows in sheets.items() if rows}
    if not headers:
        raise InputError(
            f"{where} has no cell that can be read. Fill it in or, if it was saved as Strict Open "
            "XML, save it as an ordinary xlsx workbook."
        )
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
