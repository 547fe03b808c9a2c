"""Tables, figures and pages made from the harness's output folders."""

import sys
from collections.abc import Sequence
from pathlib import Path

from lm_eval_kecal.report.content import build_report
from lm_eval_kecal.report.outputs import FIGURES, write
from lm_eval_kecal.report.sweeps import sweeps
from lm_eval_kecal.report.terminal import print_report
from lm_eval_kecal.report.text import visible
from lm_eval_kecal.results import NoCalibrationError

__all__ = ["build_report", "print_report", "write", "write_study_report"]


def write_study_report(results: Sequence[Path], folder: Path, problems: Sequence[str] = ()) -> None:
    """Prints the tables and writes every kind of output. `problems` head the report."""
    pages = [folder / f"report.{suffix}" for suffix in ("html", "md", "json", "csv")]
    figures = {folder / f"{name}.{suffix}": name for name in FIGURES for suffix in ("png", "pdf")}
    try:
        report = build_report(results, problems=problems) if results else None
    except NoCalibrationError as error:
        print(f"There is no report. {visible(str(error))}", file=sys.stderr)
        report = None
    if report is None:
        # An earlier grid's report would pass for this one's.
        for path in (*pages, *figures):
            path.unlink(missing_ok=True)
        return
    for path in pages:
        write(report, path)
    for path, name in figures.items():
        if name == "sweep" and not sweeps(report):
            path.unlink(missing_ok=True)
        else:
            write(report, path, name)
    print_report(report)
