"""Tables, figures and pages made from the harness's output folders."""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_kecal.report.content import build_report
from lm_eval_kecal.report.outputs import FIGURES, write
from lm_eval_kecal.report.terminal import print_report

__all__ = ["build_report", "print_report", "write", "write_study_report"]


def write_study_report(results: Sequence[Path], folder: Path, problems: Sequence[str] = ()) -> None:
    """Prints the tables and writes every kind of output. `problems` head the report."""
    report = build_report(results, problems=problems)
    for suffix in ("html", "md", "json", "csv"):
        write(report, folder / f"report.{suffix}")
    for figure in FIGURES:
        for suffix in ("png", "pdf"):
            write(report, folder / f"{figure}.{suffix}", figure)
    print_report(report)
