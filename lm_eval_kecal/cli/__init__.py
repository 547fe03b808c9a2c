"""The command `kecal`. Each command imports its heavy libraries only when it runs."""

import sys

import typer

from lm_eval_kecal.cli.cache import cache
from lm_eval_kecal.cli.check import check
from lm_eval_kecal.cli.export import export
from lm_eval_kecal.cli.facts import facts
from lm_eval_kecal.cli.inspect import inspect
from lm_eval_kecal.cli.report import report
from lm_eval_kecal.cli.study import study
from lm_eval_kecal.cli.train import train
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.start_up import collect_less_garbage

app = typer.Typer(
    help="What knowledge editing does to a language model's calibration.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (report, check, study, train, export, inspect, facts, cache):
    app.command()(command)


def main() -> None:
    collect_less_garbage()
    try:
        app()
    except (InputError, NumericsError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except SystemExit as stop:
        # What typer makes of Ctrl-C, without a word.
        if stop.code == 130:
            print("Interrupted.", file=sys.stderr)
        raise
