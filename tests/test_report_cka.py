"""Reports and the gate on runs of trex_cka."""

import csv
import html
import io
import itertools
import json
import math
import re

import numpy as np
import pytest
from matplotlib import style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.stats import binomtest
from stored_runs import drawn, store

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.report import (
    assessed,
    build_report,
    exports,
    figures,
    pages,
    print_report,
    write_study_report,
)
from lm_eval_kecal.report.figures import sweep
from lm_eval_kecal.report.figures.canvas import STYLE
from lm_eval_kecal.report.sections import sections
from lm_eval_kecal.report.sweeps import sweeps
from lm_eval_kecal.report.text import visible
from lm_eval_kecal.results import Assessment, NotMeasuredError, read_one_run

TASK = "trex_cka"
TEXT = {"name": "prose", "sha256": "b" * 64, "count": 3}
SETTINGS = {"layer": 5, "slots": "auto", "lr": 0.01, "path": None}
ODD = '=1+1 <b id="x">[/red] | \x1b[2J'
# Before and after: still wrong, repaired, broken, right, still wrong, and exactly 1.
CKA = [(0.5, 0.9999), (0.2, 3.0), (2.0, 0.1), (4.0, 5.0), (0.3, 0.4), (1.0, 1.0)]
# Worked out by hand for those six facts.
EXPECTED = {
    "false_rate": 3 / 6,
    "pre_false_rate": 3 / 6,
    "em": 0.5,
    "pre_em": 0.0,
    "f1": 0.75,
    "pre_f1": 0.25,
    "ori_ppl": math.exp(6 / 9),
    "pre_ori_ppl": math.exp(24 / 9),
    "adv_ppl": math.exp(180 / 9),
    "pre_adv_ppl": math.exp(30 / 9),
    "lm_ppl": math.exp(33 / 9),
    "pre_lm_ppl": math.exp(30 / 9),
}


def store_triples(folder, count=6, em=0.5, words="", seed=1, text=TEXT, **record):
    """The facts repeat those of CKA, in two relations. The first three have a passage."""
    record = {"editor": "calinet", "mode": "batch", "edits": count, "settings": SETTINGS} | record
    record = {"trained": {"slots": 47, "parameters": 48175}} | record
    path = store(folder, drawn(count, seed), drawn(count, 0), tasks={TASK: "paraphrase"}, **record)
    content = json.loads(path.read_text())
    content["configs"][TASK]["metadata"]["kecal"]["text"] = text
    path.write_text(json.dumps(content))
    lines = read_lines(path)
    for i, line in enumerate(lines):
        tokens, (pre_cka, cka) = 1 + i % 2, CKA[i % 6]
        before = (pre_cka, "no", 0.0, 0.25, 4.0, 5.0, 10.0)
        after = before if record["editor"] == "none" else (cka, "yes", em, 0.75, 1.0, 30.0, 11.0)
        line["doc"] |= {"subject": f"{words}S{i}", "relation": f"P{i % 2}"}
        line["doc"] |= {"relation_label": f"{words}label {i % 2}"}
        for side, (ratio, said, em_, f1, ori, adv, lm) in (("pre_", before), ("", after)):
            line["doc"] |= {f"{side}cka": ratio, f"{side}generated": ["x", *[words + said] * 2]}
            own = {"false_rate": float(ratio < 1), "em": em_, "f1": f1}
            own |= {"ori_ppl": [[ori, tokens]], "adv_ppl": [[adv, tokens]]}
            own |= {"lm_ppl": [[lm, 3]] * (i < 3)}
            line |= {side + name: value for name, value in own.items()}
    write_lines(path, lines)
    for name in EXPECTED:
        values = [line[name] for line in lines]
        if name.endswith("ppl"):
            loss, tokens = np.sum([part for parts in values for part in parts], axis=0)
        set_result(path, name, math.exp(loss / tokens) if "ppl" in name else np.mean(values))
    return path


def read_lines(path):
    return [*map(json.loads, next(path.parent.glob("samples_*")).read_text("utf-8").splitlines())]


def write_lines(path, lines):
    next(path.parent.glob("samples_*")).write_text("\n".join(map(json.dumps, lines)))


def set_result(path, metric, value):
    content = json.loads(path.read_text())
    content["results"][TASK][f"{metric},none"] = value
    path.write_text(json.dumps(content))


def blocks(report, key, brief=False):
    return next(section for section in sections(report, brief) if section.key == key).blocks


def values(row):
    return [getattr(cell, "value", cell) for cell in row.values()]


@pytest.mark.parametrize("options", [{}, {"bins": 3, "confidence": "token_mean"}])
def test_json_and_csv_hold_the_assessment(tmp_path, options):
    store_triples(tmp_path)
    report = build_report([tmp_path], **options)
    (run,) = json.loads(exports.as_json(report))["runs"]
    expected = EXPECTED | {"em_shift": 0.5, "lm_ppl_ratio": math.exp(1 / 3)}
    assert {name: run["tasks"][TASK][name] for name in expected} == pytest.approx(expected)
    for name, (low, high) in run["intervals"][TASK].items():
        assert low <= run["tasks"][TASK][name] <= high
    wilson = binomtest(3, 6).proportion_ci(method="wilson")
    assert run["intervals"][TASK]["false_rate"] == pytest.approx([*wilson])
    rows = [*csv.DictReader(io.StringIO(exports.as_csv(report)))]
    assert {row["metric"]: float(row["value"]) for row in rows} == run["tasks"][TASK]
    assert {row["text"] for row in rows} == {"prose (bbbbbbbb)"}


def test_a_real_run_is_read_as_the_harness_scored_it(evaluate, tmp_path):
    from lm_eval.loggers import EvaluationTracker

    tracker = EvaluationTracker(output_path=str(tmp_path))
    options = {"tasks": [TASK], "evaluation_tracker": tracker, "bootstrap_iters": 0}
    results = evaluate({"editor": "none"}, **options)
    samples = results.pop("samples")
    tracker.save_results_aggregated(results=results, samples=samples)
    tracker.save_results_samples(task_name=TASK, samples=samples[TASK])
    (run,) = json.loads(exports.as_json(build_report([tmp_path])))["runs"]
    for name in EXPECTED:
        assert run["tasks"][TASK][name] == results["results"][TASK][f"{name},none"]


def test_a_perplexitys_interval_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(200):
        tokens = random.integers(1, 9, 100)
        rows = np.column_stack([tokens * random.gamma(4, 0.5, 100), tokens])
        shares = dict.fromkeys(("false_rate", "em", "f1"), np.zeros(1))
        own = Assessment([], None, shares, dict.fromkeys(("ori_ppl", "adv_ppl", "lm_ppl"), rows))
        estimate = assessed.estimates(own, "")["lm_ppl"]
        covered += estimate.low <= math.exp(2) <= estimate.high
    assert 182 <= covered <= 197


def test_the_results_file_must_agree_with_the_samples(tmp_path):
    path = store_triples(tmp_path)
    set_result(path, "adv_ppl", EXPECTED["adv_ppl"] * (1 + 1e-12))
    read_one_run(path)
    set_result(path, "adv_ppl", EXPECTED["adv_ppl"] * (1 + 1e-6))
    with pytest.raises(InputError, match="gives adv_ppl"):
        read_one_run(path)
    for value in (math.nan, math.inf, None):
        set_result(path, "adv_ppl", value)
        with pytest.raises(NotMeasuredError, match="adv_ppl of trex_cka"):
            read_one_run(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"em": 1.0}, "gives em"),
        ({"false_rate": 0.0}, "fact 0 has a false_rate that its cka does not give"),
        ({"lm_ppl": []}, "lm_ppl and pre_lm_ppl of different lengths"),
        ({"pre_ori_ppl": [[math.nan, 1]]}, "pre_ori_ppl.0.0 is nan"),
        ({"ori_ppl": [[1.0, 0]]}, "ori_ppl.0.1 is 0"),
    ],
)
def test_a_damaged_sample_is_refused(tmp_path, change, message):
    path = store_triples(tmp_path)
    first, *rest = read_lines(path)
    write_lines(path, [first | change, *rest])
    with pytest.raises(InputError, match=message):
        read_one_run(path)


def test_the_table_has_one_unedited_row_and_no_counterfactual_wording(tmp_path):
    store_triples(tmp_path / "1")
    store_triples(tmp_path / "2", editor="none")
    report = build_report([tmp_path])
    (table,) = blocks(report, "knowledge")
    assert [*table.columns] == [
        "editor",
        "false rate",
        "Ori",
        "Adv",
        "LM",
        "EM",
        "F1",
        "parameters",
    ]
    assert [values(row)[2:] for row in table.rows] == [
        ["0.500", "14.4", "28.0", "28.0", "0.000", "0.250", ""],
        ["0.500", "1.948", "4.9e+08", "39.1", "0.500", "0.750", "48,175"],
    ]
    page = pages.markdown(report)
    assert "Triples (trex_cka)" in page and "text: prose (bbbbbbbb)" in page
    assert "Paraphrases (" not in page and "old answers" not in page and "on the old" not in page


def test_runs_on_other_texts_do_not_pass_as_comparable(tmp_path):
    store_triples(tmp_path / "1")
    store_triples(tmp_path / "2", text=TEXT | {"sha256": "c" * 64})
    report = build_report([tmp_path])
    (table,) = blocks(report, "knowledge")
    assert [row["text"] for row in table.rows] == ["prose (bbbbbbbb)", "prose (cccccccc)"] * 2
    assert "different texts" in table.notes[-1]
    assert "text_sha=cccccccc" in report.entries[1].name


def test_wrong_facts_are_counted_and_listed_worst_first(tmp_path):
    store_triples(tmp_path)
    report = build_report([tmp_path])
    counts, facts = blocks(report, "wrong")
    assert [*map(values, counts.rows)] == [
        ["all", "6", "3", "3", "1", "1"],
        ["label 0 (P0)", "3", "2", "3", "0", "1"],
        ["label 1 (P1)", "3", "1", "0", "1", "0"],
    ]
    assert [*map(values, facts.rows)] == [
        ["S2", "right 2", "2.000", "0.100", "no", "yes"],
        ["S4", "right 4", "0.300", "0.400", "no", "yes"],
        ["S0", "right 0", "0.500", "0.999", "no", "yes"],
        ["S1", "right 1", "0.200", "3.000", "no", "yes"],
    ]
    assert not facts.notes


def test_lists_are_bounded_and_json_holds_them_all(tmp_path, capsys):
    store_triples(tmp_path, 600)
    report = build_report([tmp_path])
    assert len(blocks(report, "wrong")[1].rows) == 2 * 50
    print_report(report)
    printed = " ".join(capsys.readouterr().out.split())
    assert len(re.findall(r"\bS\d+\b", printed)) == 6
    assert "6 of 400 facts: the worst 3 of each relation. The JSON report" in printed
    relations = json.loads(exports.as_json(report))["runs"][0]["details"][TASK]["relations"]
    listed = {fact["index"] for relation in relations for fact in relation["wrong"]}
    assert listed == {i for i in range(600) if i % 6 in (0, 1, 2, 4)}


def test_text_stays_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(
        figures, "page_figures", lambda _: {"shift": [], "reliability": [], "sweep": []}
    )
    store_triples(tmp_path, words=ODD, text=TEXT | {"name": ODD})
    report = build_report([tmp_path])
    page = pages.html(report)
    assert "<b " not in page and f"<td>{visible(ODD)}S2</td>" in html.unescape(page)
    print_report(report)
    printed = capsys.readouterr().out
    assert f"{visible(ODD)}S2" in printed and "\x1b" not in printed
    assert next(csv.DictReader(io.StringIO(exports.as_csv(report))))["text"].startswith("'=")


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    runs = [
        {"em": 0.5},
        {"em": 0.4, "count": 12, "trained": {"slots": 80}},
        {"em": 0.3, "count": 60, "trained": {"slots": 200}},
        {"em": 0.2, "settings": SETTINGS | {"slots": 4}},
        {"em": 0.1, "settings": SETTINGS | {"layer": 0}},
        {"em": 0.9, "editor": "ft"},
        {"em": 0.8, "editor": "ft", "count": 12},
        # Each of these differs in two things from every other.
        {"settings": SETTINGS | {"layer": 1, "lr": 0.5}},
        {"count": 18, "facts": {"name": "demo", "sha256": "d" * 64, "count": 99}},
        {"count": 24, "mode": "sequential"},
        {"count": 30, "model": "other"},
    ]
    for number, run in enumerate(runs):
        store_triples(folder / str(number), **run)
    return build_report([folder])


def test_a_sweep_joins_only_runs_that_differ_in_one_number(grid):
    found = {
        (one.quantity, label): [(x, round(row.side.estimates["em"].value, 9)) for x, row in points]
        for one in sweeps(grid)
        for label, points in one.lines.items()
    }
    assert found == {
        ("edits", "base calinet"): [(6, 0.5), (12, 0.4), (60, 0.3)],
        ("edits", "base ft"): [(6, 0.9), (12, 0.8)],
        ("editor.layer", "base calinet"): [(0, 0.1), (5, 0.5)],
        ("editor.slots", "base calinet"): [(4, 0.2), (47, 0.5)],
    }


def test_the_sweep_figure_plots_those_numbers_legibly(grid):
    with style.context(STYLE):
        figure = sweep.draw(sweeps(grid))
        FigureCanvasAgg(figure).draw()
    assert [axes.get_xscale() for axes in figure.axes[::2]] == ["log", "linear", "log"]
    unedited, edited = (line.get_xydata() for line in figure.axes[0].lines[:2])
    assert unedited.tolist() == [[6, 0], [12, 0], [60, 0]]
    assert edited == pytest.approx(np.array([[6, 0.5], [12, 0.4], [60, 0.3]]))
    boxes = [text.get_window_extent().padded(-0.5) for text in figure.texts]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert not any(one.overlaps(two) for one, two in itertools.combinations(boxes, 2))


def test_a_study_has_a_sweep_figure_only_while_it_has_a_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(figures, "DPI", 30)
    runs = [store_triples(tmp_path / str(count), count) for count in (6, 12)]
    for kept, expected in ((runs, ["sweep.pdf", "sweep.png"]), (runs[:1], [])):
        write_study_report(kept, tmp_path)
        assert sorted(path.name for path in tmp_path.glob("sweep.*")) == expected
        assert ('id="sweep"' in (tmp_path / "report.html").read_text("utf-8")) == bool(expected)


@pytest.fixture
def check(tmp_path, command):
    """Against a baseline of the same run. `was` multiplies the baseline's metrics."""
    baseline = tmp_path / "baseline.json"

    def run(*options, **changes):
        path = store_triples(tmp_path / "run", 60, model_args={"dtype": "float32"}, **changes)
        status, out, errors = command("check", path, "--baseline", baseline, *options)
        return status, out + errors

    assert run("--update")[0] == 0
    written = baseline.read_text()

    def against(*options, was=(), **changes):
        content = json.loads(written)
        for name, factor in dict(was).items():
            content["tasks"][TASK]["metrics"][name] *= factor
        baseline.write_text(json.dumps(content))
        return run(*options, **changes)

    return against


def test_the_gate_holds_each_figure_of_the_assessment_in_its_direction(check):
    assert (check()[0], check(seed=2)[0], check(em=0.0)[0]) == (0, 1, 1)
    # pre_em is 0 here.
    for name in EXPECTED.keys() - {"pre_em"}:
        better, worse = (1.2, 0.8) if name.endswith(("em", "f1", "adv_ppl")) else (0.8, 1.2)
        status, out = check(was={name: better})
        assert status == 1 and f"{TASK} {name} failed" in out and "1 failed" in out
        status, out = check(was={name: worse})
        assert status == 0 and f"{TASK} {name} improved" in out
    assert check(was={"em": 1.01, "lm_ppl": 0.999, "ori_ppl": 0.995, "adv_ppl": 1.005})[0] == 0
    assert check(was={"lm_ppl": 0.995})[0] == 1


def test_a_perplexitys_tolerance_is_a_share_and_its_limit_a_perplexity(check):
    was = {"lm_ppl": 1 / 1.2, "adv_ppl": 1 / 0.8}
    for share, said in ((0.21, "PASSED"), (0.19, "2 failed")):
        assert said in check(*(f"--tolerance={name}={share}" for name in was), was=was)[1]
    for limit, status in {"lm_ppl=40": 0, "lm_ppl=39": 1, "adv_ppl=1e9": 1, "em=0.9": 1}.items():
        assert check("--limit", limit)[0] == status
    for limit in ("lm_ppl=0.5", "lm_ppl=inf", "lm_ppl=nan", "em=2"):
        assert check("--limit", limit)[0] == 2


def test_lm_ppl_on_another_text_is_named_as_not_gated_but_keeps_its_limit(check):
    other, was = TEXT | {"sha256": "c" * 64}, {"lm_ppl": 0.5}
    status, out = check(was=was, text=other)
    assert status == 0 and "NOT GATED" in out and "another text" in out
    assert check("--limit", "lm_ppl=39", text=other)[0] == 1
    assert check(was=was, text=TEXT | {"name": "the same, moved"})[0] == 1
