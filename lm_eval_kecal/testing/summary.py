"""The end of a pytest run: the terminal's summary, and the files that were asked for."""

from pathlib import Path
from typing import Any

import pytest

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing
from lm_eval_kecal.gate.outputs import check_output_name
from lm_eval_kecal.report import build_report, write
from lm_eval_kecal.report.outputs import check_suffix
from lm_eval_kecal.report.pages import markdown_text
from lm_eval_kecal.report.text import visible


def check_names(report: str | None, summary: str | None) -> None:
    try:
        if report:
            check_suffix(Path(report))
        if summary:
            check_output_name(Path(summary))
        if report == summary:
            raise InputError("--kecal-report and --kecal-summary need a file each.")
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def failure_outside_a_check(test: str) -> dict[str, Any]:
    """Without it, a summary would list only what passed."""
    text = f"FAILED outside a check: {visible(test)}"
    return {"passed": False, "text": text, "markdown": f"### {markdown_text(text)}\n"}


def summarise(records: list[dict[str, Any]], session: pytest.Session) -> list[str]:
    """Writes the files, and returns the terminal's lines."""
    options, start = session.config.option, session.config.invocation_params.dir
    # xdist's workers finish in any order.
    checks = sorted((r for r in records if "text" in r), key=lambda r: (r["passed"], r["text"]))
    results = sorted({Path(r["results"]) for r in records if "results" in r})
    # pytest has shown each failure whole.
    lines = [r["text"] if r["passed"] else r["text"].partition("\n")[0] for r in checks]
    try:
        if options.kecal_summary:
            with replacing(start / options.kecal_summary) as partial:
                text = "\n".join(r["markdown"] for r in checks) or "No kecal check ran.\n"
                partial.write_text(text, encoding="utf-8")
        if options.kecal_report and not results:
            lines.append(f"No test evaluated a model, so {options.kecal_report} was not written.")
        elif options.kecal_report:
            failures = [line for r in checks if not r["passed"] for line in r["text"].splitlines()]
            write(build_report(results, problems=failures), start / options.kecal_report)
            lines.append(f"Wrote {options.kecal_report}")
    except InputError as error:
        lines.append(f"Error: {error}")
        session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR
    return lines
