"""The end of a pytest run: the terminal's summary, and the files that were asked for."""

from pathlib import Path
from typing import Any

import pytest

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.files import replacing
from lm_eval_kecal.report import build_report, write
from lm_eval_kecal.report.outputs import check_suffix


def check_report_name(name: str) -> None:
    try:
        check_suffix(Path(name))
    except InputError as error:
        raise pytest.UsageError(f"--kecal-report: {error}") from None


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
