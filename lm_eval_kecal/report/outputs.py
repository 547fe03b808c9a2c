"""Writes a report to the kind of file that a name asks for."""

from pathlib import Path

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.files import replacing
from lm_eval_kecal.report import exports, pages
from lm_eval_kecal.report.content import Report

TEXTS = {
    ".html": pages.html,
    ".md": pages.markdown,
    ".json": exports.as_json,
    ".csv": exports.as_csv,
}
IMAGES = (".png", ".svg", ".pdf")
FIGURES = ("reliability", "shift", "sweep")


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in (*TEXTS, *IMAGES):
        raise unknown(f"kind of file for {path}:", path.suffix, [*TEXTS, *IMAGES])


def write(report: Report, path: Path, figure: str = "reliability") -> None:
    """`figure` is what an image file shows."""
    check_suffix(path)
    if figure not in FIGURES:
        raise unknown("figure", figure, FIGURES)
    if any(path.resolve() == entry.run.path.resolve() for entry in report.entries):
        raise InputError(f"{path} holds a run's results. Write the report to another file.")
    with replacing(path) as partial:
        if render := TEXTS.get(path.suffix.lower()):
            partial.write_text(render(report), encoding="utf-8")
        else:
            from lm_eval_kecal.report.figures import save_figure

            save_figure(report, figure, partial)
