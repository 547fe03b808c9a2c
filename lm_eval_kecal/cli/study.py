"""kecal study"""

from pathlib import Path
from typing import Annotated

import typer


def study(
    config: Annotated[Path, typer.Argument(help="A YAML file of models and editors.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The folder for the runs and the report.")
    ],
) -> None:
    """Run a grid of models, editors and settings, and write its report. Run it again to resume."""
    from lm_eval_kecal.study.config import read_study

    # Before the slow imports, so that a slip in the file shows at once.
    grid = read_study(config)

    from lm_eval_kecal.report import write_study_report
    from lm_eval_kecal.study.run import run_study

    outcome = run_study(grid, output)
    write_study_report(outcome.folders, output, outcome.problems)
    if outcome.problems:
        lines = [*outcome.problems, "Run the command again to retry what failed."]
        typer.echo("\n".join(lines), err=True)
        raise typer.Exit(1)
