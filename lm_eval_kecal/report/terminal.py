"""The report in a terminal. Every string goes in as Text, which rich does not read as markup."""

import io
import sys

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table as RichTable
from rich.text import Text

from lm_eval_kecal.report import wording
from lm_eval_kecal.report.content import Report
from lm_eval_kecal.report.document import Cell, Statements, Table
from lm_eval_kecal.report.names import listed
from lm_eval_kecal.report.sections import sections
from lm_eval_kecal.report.text import visible

PROSE_WIDTH = 100
UNLIMITED = 10_000
NARROWEST_LABEL = 16


def print_report(report: Report) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console()

    def say(words: str, style: str = "", indent: int = 0) -> None:
        text = _text(words, style)
        console.print(Padding.indent(text, indent) if indent else text, width=PROSE_WIDTH)

    say(wording.title(report), "bold")
    say(wording.summary(report))
    for problem in report.problems:
        say(f"Problem: {problem}", "bold red")
    for section in sections(report, brief=True):
        if section.detail:
            continue
        console.line()
        say(section.title, "bold underline")
        say(section.lead, "dim")
        for block in section.blocks:
            console.line()
            say(block.title, "bold")
            if isinstance(block, Statements):
                for subject, words in block.items:
                    say(subject, "cyan")
                    say(words, indent=2)
                continue
            for note in block.notes:
                say(note, "dim")
            _print_table(block, console)
    console.line()
    say("Runs", "bold underline")
    for position, entry in enumerate(report.entries, 1):
        say(f"{position}. {entry.name}")
        record = entry.run.record
        if record and record.settings:
            say(listed(record.settings), "dim", indent=3)
        if record and record.trained:
            say(f"trained: {listed(record.trained)}", "dim", indent=3)
    say("A .html, .md or .json report (-o) adds the most confident wrong answers.", "dim")


def _print_table(table: Table, console: Console) -> None:
    if not table.rows:
        return
    # rich would cut digits off to make a table fit, so a narrow terminal gets long lines instead.
    wide = Console(width=UNLIMITED)
    drawn = _drawn(table, " ")
    if console.is_terminal and wide.measure(drawn).maximum > console.width:
        drawn = _drawn(table, "\n")
        labels = max(wide.measure(cell).maximum for cell in drawn.columns[0].cells)
        spare = console.width - wide.measure(drawn).maximum
        drawn.columns[0].max_width = max(labels + spare, NARROWEST_LABEL)
    wide.print(drawn)


def _drawn(table: Table, before_interval: str) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    columns = table.columns
    for column, numeric in columns.items():
        header = Text(column.replace(" ", before_interval) if numeric else column)
        drawn.add_column(header, justify="right" if numeric else "left", overflow="fold")
    for heading, rows in table.groups.items():
        if heading:
            drawn.add_row(_text(heading, "cyan"))
        for row in rows:
            cells = [_cell(row[column], before_interval) for column in columns]
            cells[0].pad_left(2 if heading else 0)
            drawn.add_row(*cells)
    return drawn


def _cell(cell: Cell, before_interval: str) -> Text:
    if isinstance(cell, str):
        return _text(cell)
    if not cell.interval:
        return Text(cell.value)
    return Text.assemble(cell.value, before_interval, (cell.interval, "dim"))


def _text(words: str, style: str = "") -> Text:
    return Text(visible(words), style)
