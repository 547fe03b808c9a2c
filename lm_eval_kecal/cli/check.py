"""kecal check"""

from pathlib import Path
from typing import Annotated, Any

import typer

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing


def _rule_option(help: str) -> Any:
    return typer.Option(metavar="[TASK:]METRIC=VALUE", help=f"{help} May be repeated.")


def check(
    results: Annotated[
        Path, typer.Argument(help="An --output_path folder of lm_eval --log_samples, or its file.")
    ],
    baseline: Annotated[Path, typer.Option(help="The baseline's JSON file.")],
    update: Annotated[bool, typer.Option("--update", help="Make this run the baseline.")] = False,
    tolerance: Annotated[list[str] | None, _rule_option("How much worse it may get.")] = None,
    limit: Annotated[list[str] | None, _rule_option("The worst that it may be.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="The file of rules.", show_default="nearest pyproject.toml")
    ] = None,
    junit: Annotated[Path | None, typer.Option(help="Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, typer.Option(help="Write a pull request's summary.")] = None,
) -> None:
    """Fail if accuracy or calibration is worse than a baseline's."""
    from lm_eval_kecal import gate
    from lm_eval_kecal.gate import outputs
    from lm_eval_kecal.results import NotMeasuredError, read_one_run

    def write(verdict: gate.Verdict) -> None:
        for path, render in ((junit, outputs.as_junit), (markdown, outputs.as_markdown)):
            if path is not None:
                with replacing(path) as partial:
                    partial.write_text(render(verdict), encoding="utf-8")

    files = [path.resolve() for path in (baseline, junit, markdown) if path]
    if len(set(files)) < len(files):
        raise InputError("--baseline, --junit and --markdown must each name a file of its own.")
    for path in files[1:]:
        outputs.check_output_name(path)
    try:
        rules = gate.Rules.of_file(config) if config else gate.Rules.of_project(Path.cwd())
        if config and not rules.rules:
            raise InputError(f"{config} sets no rules. Put them under [tool.kecal].")
        rules = rules.plus(_pairs(tolerance), _pairs(limit))
        verdict = gate.check(read_one_run(results), baseline, rules, update, "add --update")
    except NotMeasuredError as error:
        verdict = gate.Verdict(str(baseline), [str(error)])
    except InputError as error:
        # An earlier run's summary must not stand for this one.
        write(gate.Verdict(str(baseline), [str(error)]))
        raise
    write(verdict)
    typer.echo(outputs.as_text(verdict).encode(errors="backslashreplace"))
    raise typer.Exit(0 if verdict.passed else 1)


def _pairs(texts: list[str] | None) -> dict[str, float]:
    pairs = {}
    for text in texts or ():
        key, _, value = text.partition("=")
        try:
            pairs[key.strip()] = float(value)
        except ValueError:
            raise InputError(f"Cannot read {text!r}. Write acc=0.02 or TASK:acc=0.02.") from None
    return pairs
