"""The command, and each form that a report takes."""

import csv
import html
import io
import itertools
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib import style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from stored_runs import RELEASED, TASK, drawn, store
from typer.testing import CliRunner

from lm_eval_kecal.cli import app
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.report import build_report, pages, print_report, write, write_study_report
from lm_eval_kecal.report.figures import reliability, shift
from lm_eval_kecal.report.figures.canvas import STYLE
from lm_eval_kecal.report.text import visible

ODD = '=1+1 <b id="x">[/red] [a](b) | *c* _d_ `e` $\\frac$ &amp; :smile: \x1b[2J\n# \u202e'
SHOWN = visible(ODD)
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def kecal(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def odd_study(tmp_path_factory):
    """The outputs for two runs with odd text wherever a user's text can stand."""
    folder = tmp_path_factory.mktemp("study")
    odd = {"model": ODD, "text": ODD, "tasks": {TASK: "paraphrase"}}
    store(folder / "1", model_args={"token": "made-up-secret", "peft": ODD}, **odd)
    store(folder / "2", drawn(40, 5), editor="mend", trained={"validation_kl": 0.25}, **odd)
    write_study_report([folder], folder, [f"Failed: {ODD}"])
    return folder


def test_a_study_report_has_every_file_and_opens_with_its_problems(odd_study):
    assert {path.name for path in odd_study.iterdir() if path.is_file()} == {
        *(f"report.{suffix}" for suffix in ("html", "md", "json", "csv")),
        *(f"{name}.{suffix}" for name in ("reliability", "shift") for suffix in ("png", "pdf")),
    }
    for name in ("report.html", "report.md", "report.json"):
        text = (odd_study / name).read_text(encoding="utf-8")
        assert text.index("Failed: ") < text.index(TASK) < text.index("validation_kl")
        assert "made-up-secret" not in text
    pdf = (odd_study / "reliability.pdf").read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf


def test_text_stays_text_in_markdown(odd_study):
    page = MARKDOWN.render((odd_study / "report.md").read_text(encoding="utf-8"))
    assert set(re.findall(r"<(\w+)", page)) == {
        *("h1", "h2", "h3", "p", "ul", "li", "strong"),
        *("table", "thead", "tbody", "tr", "th", "td"),
    }
    assert f"<td>{SHOWN}Paraphrase " in html.unescape(page)


@given(st.text("\\`*_[]()<>|&~$#!-+=.:1a; \n", min_size=1).filter(str.strip))
def test_any_text_survives_markdown(text):
    escaped = pages.markdown_text(text)
    for source in (f"- {escaped}", f"| {escaped} |\n|---|"):
        (inline,) = (token for token in MARKDOWN.parse(source) if token.type == "inline")
        assert [(t.type, t.content) for t in inline.children] == [("text", visible(text).strip())]


def test_the_csv_holds_the_jsons_numbers_and_no_formula(odd_study):
    report = json.loads((odd_study / "report.json").read_text())
    with (odd_study / "report.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert {row["model"] for row in rows} == {f"'{SHOWN}"}
    for run in report["runs"]:
        own = [row for row in rows if row["editor"] == run["editor"] and not row["minus_run"]]
        assert run["model"] == ODD
        assert {row["metric"]: float(row["value"]) for row in own} == run["tasks"][TASK]
        ends = {row["metric"]: [float(row["low"]), float(row["high"])] for row in own if row["low"]}
        assert ends == run["intervals"][TASK]
    (difference,) = (row for row in rows if row["metric"] == "acc_difference")
    compared = report["comparisons"][0]["tasks"][TASK]["metrics"]["acc"]
    assert float(difference["value"]) == pytest.approx(compared["second"] - compared["first"])


def test_text_stays_text_in_the_terminal(odd_study, capsys):
    print_report(build_report([odd_study]))
    printed = capsys.readouterr().out
    assert SHOWN in printed
    assert "\x1b" not in printed


def test_a_terminal_without_unicode_gets_escapes(tmp_path, monkeypatch):
    store(tmp_path, model="caf\xe9")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    print_report(build_report([tmp_path]))
    assert rb"1. caf\xe9 rome" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize("columns", [30, 80])
def test_a_narrow_terminal_loses_no_digit(tmp_path, capsys, monkeypatch, columns):
    store(tmp_path, model="an-organisation/a-model-with-a-long-name")
    report = build_report([tmp_path])
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    print_report(report)
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    for estimate in report.entries[0].tasks[TASK].after.estimates.values():
        assert f"{estimate.high:.3f}]" in printed
    assert max(map(len, printed.splitlines())) <= 80


def test_the_page_works_in_a_narrow_browser(odd_study, tmp_path):
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if browser is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    page = (odd_study / "report.html").read_text(encoding="utf-8")
    # The page allows no script, so a frame's parent does the measuring.
    (tmp_path / "frame.html").write_text(
        f"""<meta charset="utf-8"><iframe width="375" srcdoc="{html.escape(page)}"></iframe><script>
        onload = () => {{
          const page = frames[0].document, all = name => [...page.querySelectorAll(name)];
          all("details").forEach(details => details.open = true);
          document.body.textContent = JSON.stringify({{
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
            drawn: all("img").map(image => image.naturalWidth > 0),
            addresses: all("[src], [href]").map(e => (e.src || e.getAttribute("href"))[0]),
            injected: all("b, script").length,
            cells: all("td, th").map(cell => cell.textContent),
          }});
        }}</script>""",
        encoding="utf-8",
    )
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--dump-dom"),
        f"--user-data-dir={tmp_path / 'profile'}",
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
    ]
    address = (tmp_path / "frame.html").as_uri()
    dom = subprocess.check_output([browser, *flags, address], encoding="utf-8", timeout=120)
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert seen["overflow"] == seen["injected"] == 0
    assert seen["drawn"] == [True] * 3
    assert set(seen["addresses"]) == {"d", "#"}  # data: and the page's own anchors
    assert SHOWN in seen["cells"]
    assert any(cell.startswith(f"{SHOWN}wrong") for cell in seen["cells"])


@pytest.mark.parametrize(("runs", "facts"), [(1, 12_000), (9, 300)])
def test_no_words_in_a_figure_overlap_or_leave_it(tmp_path, runs, facts):
    for number in range(runs):
        name = "a/$long$/" + "folder-name/" * 6 * (number % 2)
        options = {"model": name, "settings": {"layer": number}, "tasks": {TASK: "paraphrase"}}
        store(tmp_path / str(number), drawn(facts, number), drawn(facts, 99), **options)
    report = build_report([tmp_path])
    with style.context(STYLE):
        for figure in (reliability.draw(reliability.cards(report)), shift.draw(report.tasks)):
            FigureCanvasAgg(figure).draw()
            texts = [*figure.texts, *(text for axes in figure.axes for text in axes.texts)]
            boxes = [text.get_window_extent().padded(-0.5) for text in texts]
            assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
            assert not any(one.overlaps(two) for one, two in itertools.combinations(boxes, 2))
            assert not any(text.get_parse_math() for text in figure.findobj(Text))


def test_the_figures_plot_the_reports_numbers(tmp_path):
    after, before = {0: (0.85, 1), 1: (0.85, 0), 2: (0.3, 1)}, dict.fromkeys(range(3), (0.5, 0))
    store(tmp_path / "1", after, before, tasks={TASK: "paraphrase"})
    store(tmp_path / "2", after, before, tasks={TASK: "paraphrase"}, editor="none")
    report = build_report([tmp_path])

    def points(figure):
        lines = [line for axes in figure.axes for line in axes.lines if line.get_marker() == "o"]
        return [line.get_xydata().tolist() for line in lines]

    diagrams = reliability.draw(reliability.cards(report))
    assert points(diagrams) == [[[0.5, 0]], [[0.3, 1], [0.85, 0.5]]]
    assert [[text.get_text() for text in axes.texts] for axes in diagrams.axes] == [
        ["3"],
        ["1", "2"],
    ]
    assert [x for ((x, _),) in points(shift.draw(report.tasks))] == [pytest.approx(-0.5)]


def test_the_command_writes_each_file_without_the_heavy_libraries(tmp_path):
    starts = {"a.html": b"<!DOCTYPE", "a.md": b"# ", "a.json": b"{", "new/a.SVG": b"<?xml"}
    code = (
        "import sys; from lm_eval_kecal.cli import app; app(standalone_mode=False); "
        "print({'torch', 'transformers', 'lm_eval', 'scipy'} & set(sys.modules))"
    )
    outputs = [f"-o{tmp_path / name}" for name in starts]
    command = [sys.executable, "-c", code, "report", RELEASED, *outputs]
    printed = subprocess.check_output(command, encoding="utf-8")
    assert "unedited" in printed
    assert printed.endswith("set()\n")
    for name, start in starts.items():
        assert (tmp_path / name).read_bytes().startswith(start)


def test_the_options_reach_the_report(tmp_path):
    for editor in ("none", "ike", "rome"):
        store(tmp_path / editor, editor=editor)
    options = ["--figure", "shift", "--confidence", "token_mean", "--compare", "rome", "ike"]
    printed = kecal(tmp_path, "-o", tmp_path / "a.svg", *options).output
    assert "A is base rome. B is base ike." in printed
    assert "confidence: token_mean" in printed
    assert "mcs_shift" in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_a_run_without_edits_still_gets_its_figures(tmp_path):
    store(tmp_path, editor="none", tasks={TASK: "paraphrase"})
    report = build_report([tmp_path])
    for figure, words in (("reliability", "unedited"), ("shift", "No shift")):
        write(report, tmp_path / "a.svg", figure)
        assert words in (tmp_path / "a.svg").read_text(encoding="utf-8")


def test_a_bad_output_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match=r"'\.htm'. Did you mean '\.html'"):
        kecal(tmp_path / "missing", "-o", tmp_path / "a.md", "-o", tmp_path / "a.htm")
    results = store(tmp_path)
    with pytest.raises(InputError, match="holds a run's results"):
        kecal(tmp_path, "-o", results)
    assert "kecal" in results.read_text()
