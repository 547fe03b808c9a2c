"""The report as Markdown and as one HTML page."""

import re
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lm_eval_kecal.report import wording
from lm_eval_kecal.report.content import Report
from lm_eval_kecal.report.document import Number, Table
from lm_eval_kecal.report.sections import sections
from lm_eval_kecal.report.text import visible

_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*<>|&~$#@]
    | \](?=[(\[:])                   # links; other brackets are plain text
    | (?<![^\W_])_ | _(?![^\W_])     # inside a word, an underscore is plain text
    | :(?=//) | (?<=www)\.           # addresses that would become links
    | ^[-+=\[] | (?<=\d)[.)](?=\s|$)  # lists and rules
    """,
    re.VERBOSE | re.IGNORECASE,
)


def markdown(report: Report) -> str:
    return _render("report.md.jinja", report, autoescape=False, finalize=markdown_text)


def html(report: Report) -> str:
    from lm_eval_kecal.report.figures import page_figures

    def finalize(value: Any) -> Any:
        # A macro returns finished HTML.
        return value if hasattr(value, "__html__") else visible(str(value))

    return _render("report.html.jinja", report, True, finalize, figures=page_figures(report))


def markdown_text(value: object) -> str:
    if isinstance(value, Number):
        return f"{value.value} {value.interval}".strip()
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", visible(str(value)).strip())


def _render(name: str, report: Report, autoescape: bool, finalize: Any, **more: Any) -> str:
    """`finalize` sees every value that the template prints, so none goes out unescaped."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=autoescape,
        finalize=finalize,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.tests["table"] = lambda block: isinstance(block, Table)
    return environment.get_template(name).render(
        title=wording.title(report),
        noun=wording.noun(report),
        summary=wording.summary(report),
        problems=report.problems,
        sections=sections(report),
        **more,
    )
