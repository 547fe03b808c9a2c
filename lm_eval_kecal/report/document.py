"""The parts of a report as the terminal, Markdown and HTML all show them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report import text


@dataclass(frozen=True)
class Number:
    value: str
    interval: str = ""

    @classmethod
    def of(cls, estimate: Estimate | None, signed: bool = False) -> "Number":
        if estimate is None:
            return cls("")
        return cls(text.number(estimate.value, signed), text.interval(estimate, signed))


Cell = str | Number
Cells = dict[str, Cell]


@dataclass(frozen=True)
class Table:
    title: str
    # Rows under their heading, such as a model's name; "" is no heading.
    groups: dict[str, list[Cells]]
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> list[Cells]:
        return [row for rows in self.groups.values() for row in rows]

    @property
    def columns(self) -> dict[str, bool]:
        """Whether each holds numbers. One that is blank throughout is left out."""
        rows = self.rows
        return {
            column: isinstance(cell, Number)
            for column, cell in (rows[0].items() if rows else ())
            if any(row[column] not in ("", Number("")) for row in rows)
        }


@dataclass(frozen=True)
class Statements:
    title: str
    # (subject, what is said of it)
    items: list[tuple[str, str]]


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    lead: str
    blocks: Sequence[Table | Statements]
    # Too long for a terminal, and folded away on a page.
    detail: bool = False
