"""`kecal report`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Figure(StrEnum):
    reliability = "reliability"
    shift = "shift"
    sweep = "sweep"


class Confidence(StrEnum):
    answer = "answer"
    token_mean = "token_mean"
    first_token = "first_token"


def report(
    results: Annotated[
        list[Path],
        typer.Argument(
            help="An --output_path folder of lm_eval --log_samples, or a file in it.",
        ),
    ],
    output: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE",
            help="Also write a .html, .md, .json, .csv, .png, .svg or .pdf file. May be repeated.",
        ),
    ] = None,
    figure: Annotated[
        Figure, typer.Option(help="What a .png, .svg or .pdf file shows.")
    ] = Figure.reliability,
    confidence: Annotated[
        Confidence | None,
        typer.Option(
            help="The definition of confidence on fact tasks.", show_default="each run's own"
        ),
    ] = None,
    bins: Annotated[
        int | None,
        typer.Option(
            help="The bins of ECE, ACE and the diagrams.", show_default="each run's own, or 10"
        ),
    ] = None,
    compare: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="A B",
            help="Compare two runs, paired. Give each one's number, name or part of its name.",
            show_default="if there are exactly two",
        ),
    ] = None,
) -> None:
    """Tables, reliability diagrams and comparisons, from the results of lm_eval."""
    from lm_eval_kecal.report import build_report, print_report, write
    from lm_eval_kecal.report.outputs import check_suffix

    for path in output or ():
        check_suffix(path)
    built = build_report(results, confidence and confidence.value, compare, bins=bins)
    # Files come first, so that a reader who stops early, such as `head`, cannot prevent them.
    for path in output or ():
        write(built, path, figure.value)
    print_report(built)
