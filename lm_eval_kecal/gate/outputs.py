"""A verdict as text, as Markdown for a pull request, and as JUnit XML."""

from pathlib import Path
from xml.etree import ElementTree

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.gate.rules import WORSE
from lm_eval_kecal.gate.verdict import Finding, Move, Verdict
from lm_eval_kecal.report.pages import markdown_text
from lm_eval_kecal.report.text import counted, visible

COLUMNS = ("task", "metric", "baseline", "now", "allowed", "change [95%, paired]", "")


def headline(verdict: Verdict) -> str:
    if verdict.updated:
        return f"Wrote the baseline {verdict.baseline}"
    counts = [f"{n} {s}" for s in ("failed", "improved") if (n := len(verdict.having(s)))]
    parts = [counted(len(verdict.findings), "metric") + " checked", *counts]
    parts += ["some tasks NOT GATED"] * bool(verdict.ungated)
    return (
        f"{'PASSED' if verdict.passed else 'FAILED'} against {verdict.baseline}: {', '.join(parts)}"
    )


def as_text(verdict: Verdict) -> str:
    lines = [headline(verdict), *verdict.missing, *map(_sentence, _shown(verdict))]
    if verdict.moves:
        lines += ["Moved most:", *(f"  {_move(move)}" for move in verdict.moves)]
    return "\n".join(map(visible, [*lines, *_remarks(verdict)]))


def as_markdown(verdict: Verdict) -> str:
    def bullets(lines: list[str]) -> str:
        return "\n".join(f"- {markdown_text(line)}" for line in lines)

    parts = [f"### {markdown_text(headline(verdict))}", bullets(verdict.missing)]
    if shown := _shown(verdict):
        header, *rows = ([*map(markdown_text, row)] for row in (COLUMNS, *map(_cells, shown)))
        parts.append("\n".join(f"| {' | '.join(r)} |" for r in (header, ["---"] * 7, *rows)))
    if verdict.moves:
        parts += ["Moved most:", bullets([_move(move) for move in verdict.moves]), "<!-- -->"]
    return "\n\n".join(filter(None, [*parts, bullets(_remarks(verdict))])) + "\n"


def as_junit(verdict: Verdict) -> str:
    cases = [("kecal", f"measured {n}", line, line) for n, line in enumerate(verdict.missing, 1)]
    for finding in verdict.findings:
        failure = _sentence(finding) if finding.status == "failed" else ""
        moves = [_move(move) for move in verdict.moves if move.task.startswith(finding.task)]
        details = "\n".join(map(visible, [failure, *moves, *verdict.notes]))
        cases.append((finding.task, finding.metric, failure, details))
    root = ElementTree.Element("testsuites")
    failures = sum(bool(failure) for _, _, failure, _ in cases)
    suite = ElementTree.SubElement(
        root, "testsuite", name="kecal check", tests=str(len(cases)), failures=str(failures)
    )
    for task, name, failure, details in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=visible(task), name=name)
        if failure:
            element = ElementTree.SubElement(case, "failure", message=visible(failure))
            element.text = "\n".join(map(visible, details.split("\n")))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "unicode") + "\n"


def check_output_name(path: Path) -> None:
    if path.suffix.lower() in (".json", ".jsonl", ".toml"):
        raise InputError(f"{path} is named as baselines and results are. End it in .md or .xml.")


def _remarks(verdict: Verdict) -> list[str]:
    return [*(f"Not gated. {line}" for line in verdict.ungated), *verdict.notes]


def _shown(verdict: Verdict) -> list[Finding]:
    return verdict.having("failed") + verdict.having("improved")


def _cells(finding: Finding) -> tuple[str, ...]:
    metric, change = finding.metric, finding.change
    side = "at most" if WORSE[metric.removesuffix("_norm")] > 0 else "at least"
    return (
        finding.task,
        f"|{metric}|" if "mcs" in metric else metric,
        _figure(finding.baseline),
        _figure(finding.now),
        f"{side} {_figure(finding.allowed)}" + " (limit)" * finding.at_limit,
        f"{change.value:+.4f} [{change.low:+.4f}, {change.high:+.4f}]" if change else "",
        finding.status,
    )


def _figure(value: float) -> str:
    # A wrecked model's perplexity has hundreds of digits.
    return f"{value:.4f}" if value < 1e6 else f"{value:.4e}"


def _sentence(finding: Finding) -> str:
    task, metric, baseline, now, allowed, change, status = _cells(finding)
    sentence = f"{task} {metric} {status}: baseline {baseline}, now {now}"
    if status == "improved":
        return sentence
    return f"{sentence}, allowed {allowed}" + f"; change {change} (95%, paired)" * bool(change)


def _move(move: Move) -> str:
    was, now = (f"{'right' if ok else 'wrong'} at {conf:.3f}" for ok, conf in (move.was, move.now))
    question = move.question
    where = f"{move.task} {question.number}" + ", before editing" * move.before_editing
    wrong = not move.now[0] and not move.before_editing and question.said is not None
    said = f": {question.said!r} for {question.right_answer!r}" if wrong else ""
    return f"{where}: {question.prompt[-100:]!r} was {was}, is {now}{said}"
