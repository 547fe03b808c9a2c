"""The figures, as files and as pictures for the page."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from matplotlib import style
from matplotlib.figure import Figure

from lm_eval_kecal.report.content import Report
from lm_eval_kecal.report.figures import reliability, shift, sweep
from lm_eval_kecal.report.figures.canvas import STYLE
from lm_eval_kecal.report.sweeps import sweeps

DPI = 300
MOST_PIXELS = 30_000
# Without a date, the same results give the same bytes.
UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Picture:
    description: str
    address: str


def save_figure(report: Report, name: str, path: Path) -> None:
    with style.context(["default", STYLE]):
        if name == "shift":
            figure = shift.draw(report.featured)
        elif name == "sweep":
            figure = sweep.draw(sweeps(report))
        else:
            figure = reliability.draw(reliability.cards(report))
        _save(figure, path, path.suffix.lower().removeprefix("."))


def page_figures(report: Report) -> dict[str, list[Picture]]:
    """In pieces one column wide, which a narrow screen can stack."""
    with style.context(["default", STYLE]):
        return {
            "shift": [
                _picture(shift.draw([task], report.featured), f"mcs_shift by editor. {task.title}")
                for task in report.featured
                if shift.shifted(task)
            ],
            "sweep": [_picture(sweep.draw([one]), sweep.title(one)) for one in sweeps(report)],
            "reliability": [
                _picture(reliability.draw([card]), _described(card))
                for card in reliability.cards(report, editors_across=1)
            ],
        }


def _described(card: reliability.Card) -> str:
    return f"Reliability of {card.title}, {' and '.join(card.names)}. {card.subtitle}"


def _picture(figure: Figure, description: str) -> Picture:
    svg = io.BytesIO()
    _save(figure, svg, "svg")
    encoded = base64.b64encode(svg.getvalue()).decode()
    return Picture(description, f"data:image/svg+xml;base64,{encoded}")


def _save(figure: Figure, target: Path | IO[bytes], kind: str) -> None:
    dpi = min(DPI, MOST_PIXELS / figure.get_figheight())
    figure.savefig(target, format=kind, dpi=dpi, metadata=UNDATED.get(kind))
