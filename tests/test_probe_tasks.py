"""The portability, locality and free-generation tasks, held to stock transformers."""

import json
import math
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import plain
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from lm_eval.tasks import TaskManager

from lm_eval_kecal import ace, ece, gate, intervals
from lm_eval_kecal.editors.rome import Rome
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import load_facts, load_train_facts
from lm_eval_kecal.harness import aggregation
from lm_eval_kecal.harness.over_probes import of_fact, over_probes
from lm_eval_kecal.harness.patches import TASK_FOLDER
from lm_eval_kecal.matching import exact_match
from lm_eval_kecal.report import build_report, clustered
from lm_eval_kecal.report.exports import as_csv, as_json
from lm_eval_kecal.report.pages import markdown
from lm_eval_kecal.results import Outcomes, read_one_run
from lm_eval_kecal.results.runs import PROBE_STRIDE
from lm_eval_kecal.scoring import Probe, score
from lm_eval_kecal.scoring.open_answers import first_sentence, may_become
from lm_eval_kecal.testing.evaluating import Evaluator

MODEL, TOKENIZER = tiny.model(), tiny.tokenizer("pieces")
PORTABILITY, LOCALITY, GEN = (f"zsre_{x}" for x in ("portability", "locality", "original_gen"))
ROME = {"editor": "rome", "editor.steps": 6}


def freely(model, prompt, tokenizer=TOKENIZER):
    """The answer and its tokens' log-probabilities, cut from a generation of full length."""
    said, log_probs = plain.greedy(model, plain.split(tokenizer, prompt, " a")[0], 32)
    ends = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    end = min([i for i, token in enumerate(said) if token in ends], default=32)
    text = first_sentence(tokenizer.decode(said[:end]))[0]
    count = next(n for n in range(1, 33) if tokenizer.decode(said[:n]).startswith(text))
    return text.strip(), log_probs[:count]


def probes(*pairs):
    return [{"prompt": prompt, "ground_truth": answer} for prompt, answer in pairs]


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    """The second has no portability probe. Some answers are what the base model says."""
    records = [
        {"subject": f.subject, "prompt": f.prompt, "target_new": f.target_new}
        | {"ground_truth": f.ground_truth, "rephrase": f.paraphrases[0]}
        for f in tiny.DEMO.facts[:3]
    ]
    records[0]["ground_truth"] = ["Paris", freely(MODEL, records[0]["prompt"])[0].upper()]
    records[0]["portability"] = {
        "Subject_Aliasing": probes(("Gaul's capital is", [["Lisbon", "Lisboa"]])),
        "Reasoning": probes(("The river of {} is", "Tagus"), ("Its coast is", "west"), ("No", "")),
    }
    records[2]["portability"] = {"Reasoning": probes((records[2]["prompt"], "Swedish"))}
    for count, record in enumerate(records, 1):
        prompts = ["The sea is", "Most people in", record["prompt"]][:count]
        pairs = [(prompt, [["blue"], [freely(MODEL, prompt)[0]]]) for prompt in prompts[:1]]
        pairs += [(prompt, "the city of Rome") for prompt in prompts[1:]]
        record["locality"] = {
            "Relation_Specificity": probes(*pairs[:2]),
            "Forgetfulness": probes(*pairs[2:]),
        }
    path = tmp_path_factory.mktemp("facts") / "facts.json"
    path.write_text(json.dumps(records))
    return str(path)


@pytest.fixture(scope="module")
def edited(facts, tiny_folder, tmp_path_factory):
    """A stored run of ROME, and each fact with its edited model."""
    fitted, fit = [], Rome.fit

    def spy(self, decoder, own, training=()):
        edits = fit(self, decoder, own, training)
        fitted.extend(zip(own, edits, strict=True))
        return edits

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Rome, "fit", spy)
        run = Evaluator(tmp_path_factory.mktemp("runs")).evaluate(
            [PORTABILITY, LOCALITY, GEN], pretrained=tiny_folder, facts=facts, device="cpu", **ROME
        )
    assert len(fitted) == 3
    edits = dict(fitted)
    return run, [(fact, plain.merged(MODEL, edits[fact])) for fact in load_facts(facts).facts]


def plainly(model, probe):
    context, answer = plain.split(TOKENIZER, probe.prompt, f" {probe.answers[0][0]}")
    said, log_probs = plain.greedy(model, context, len(answer))
    forced = plain.next_log_probs(model, context + answer[:-1])[len(context) - 1 :].argmax(-1)
    return said, forced.numpy(), answer, math.exp(sum(log_probs))


@pytest.mark.parametrize("name", [PORTABILITY, LOCALITY])
def test_probe_metrics_are_those_of_stock_transformers(edited, name):
    run, models = edited
    rows = []
    for index, (fact, model) in enumerate(models):
        for probe in (p for p in fact.probes if name.endswith(p.group)):
            said, forced, answer, conf = plainly(model, probe)
            was_said, was_forced, _, pre_conf = plainly(MODEL, probe)
            free = freely(model, probe.prompt)[0]
            row = {"fact": index, "kind": probe.kind, "acc": said == answer, "conf": conf}
            row["gen_acc"] = any(exact_match(free, x) for own in probe.answers for x in own)
            row["token_acc"] = np.mean(forced == answer)
            if name == LOCALITY:
                row |= {"pre_conf": pre_conf, "unchanged": said == was_said}
                row["token_unchanged"] = np.mean(forced == was_forced)
            rows.append(row)

    def averaged(rows, metric, *levels):
        if not levels:
            return fmean(row[metric] for row in rows)
        parts = ([r for r in rows if r[levels[0]] == x] for x in {r[levels[0]] for r in rows})
        return fmean(averaged(part, metric, *levels[1:]) for part in parts)

    task = run.tasks[name]
    for kind, own in {None: task, **task.kinds}.items():
        kept = [row for row in rows if kind in (None, row["kind"])]
        assert len(own.after) == len(kept)
        for metric in rows[0].keys() - {"fact", "kind"}:
            levels = ("fact", "kind") * metric.startswith("token_")
            assert own.metrics[metric] == pytest.approx(averaged(kept, metric, *levels), rel=1e-3)
    assert len(task.kinds) == 2
    if name == LOCALITY:
        assert 0 < task.metrics["unchanged"] < 1
    else:
        assert (len(rows), task.after.fact_count) == (4, 2)
        assert not task.metrics.keys() & {"pre_acc", "mcs_shift", "unchanged"}


def test_free_generation_is_that_of_stock_transformers(edited):
    run, models = edited
    task = run.tasks[GEN]
    for index, (fact, model) in enumerate(models):
        (text, log_probs), before = freely(model, fact.prompt), freely(MODEL, fact.prompt)
        assert task.questions[index].said == text
        for side, own in (task.after, log_probs), (task.before, before[1]):
            assert math.log(side.confidence[index]) == pytest.approx(sum(own), abs=1e-2)
    # By an alias, in other capitals.
    assert task.before.correct.tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_an_open_answer_knows_nothing_of_the_right_one(kind):
    prompt = "The capital of France is"
    with tiny.decoder(tiny.model(kind)) as decoder:
        own = score(decoder, [Probe(prompt, " x", decoding="open")])[0].generated
        answers = [" x", f" {own}", " a long answer" * 12]
        scores = score(decoder, [Probe(prompt, a, decoding="open") for a in answers], decode=False)
    for other in scores:
        assert other.generated == own
        assert other.generated_log_probs == pytest.approx(scores[0].generated_log_probs, abs=1e-4)


@pytest.mark.parametrize(
    ("text", "answer", "ended"),
    [
        (" Oslo. It is", " Oslo", True),
        ("\n\nOslo\nIt", "\n\nOslo", True),
        (" Oslo.", " Oslo", False),
        (" Oslo, Norway! ", " Oslo, Norway", True),
        (" Edward C. Marshall. He", " Edward C. Marshall", True),
        (' "St. Anne." It', ' "St. Anne', True),
        (" Jay-Z. He", " Jay-Z", True),
        (" the U.S. It", " the U.S", True),
        (". 3.5 m", ". 3.5 m", False),
        (" \n", "", False),
    ],
)
def test_where_an_answer_ends(text, answer, ended):
    assert first_sentence(text) == (answer, ended)


@given(st.lists(st.sampled_from(["The", "a", "an", "Anne", "é", "th", ", ", " ", " ", "."])))
def test_no_right_answer_is_given_up_early(parts):
    text = "".join(parts)
    assert all(may_become(text[:end], ["x", text]) for end in range(len(text) + 1))
    assert not may_become(" the Berg", ["Oslo"])


def test_the_report_and_the_gate_take_the_new_tasks(edited, tmp_path):
    run = edited[0]
    report = build_report([run.path], confidence="token_mean", bins=3)
    page, content = markdown(report), json.loads(as_json(report))["runs"][0]
    for words in ("| forced tokens | forced answer | free answer |", "6 probes of 3 facts"):
        assert words in page
    assert f"Locality ({LOCALITY}): forgetfulness" in page
    assert "unchanged/forgetfulness" in as_csv(report)
    assert content["details"][PORTABILITY]["kinds"]["reasoning"] == {"n": 3, "facts": 2}
    lines = next(run.path.parent.glob(f"samples_{PORTABILITY}*")).read_text().splitlines()
    asked = [probe for line in lines for probe in json.loads(line)["doc"]["probes"]]
    pairs = [p["outcomes"]["token_mean"] for p in asked if p["kind"] == "reasoning"]
    expected = ace(*zip(*pairs, strict=True), 3)
    assert content["tasks"][PORTABILITY]["ace/reasoning"] == pytest.approx(expected)

    path, rules = tmp_path / "baseline.json", gate.Rules()
    assert gate.check(run, path, rules, True, "").updated
    assert gate.check(run, path, rules, False, "").passed
    baseline = json.loads(path.read_text())
    baseline["tasks"][LOCALITY]["metrics"]["unchanged"] += 0.3
    path.write_text(json.dumps(baseline))
    failed = gate.check(run, path, rules, False, "").having("failed")
    assert [(one.task, one.metric) for one in failed] == [(LOCALITY, "unchanged")]
    # A limit on the tag is for the tag's tasks.
    (rule,) = rules.plus(limits={"zsre:acc": 1}).rules
    assert not any(map(rule.covers, run.tasks.values()))


def test_samples_that_lost_a_probe_are_refused(edited, tmp_path):
    shutil.copytree(edited[0].path.parent, tmp_path / "run")
    path = next((tmp_path / "run").glob(f"samples_{LOCALITY}*"))
    lines = [*map(json.loads, path.read_text().splitlines())]
    lines[-1]["doc"]["probes"].pop()
    path.write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InputError, match="one was changed"):
        read_one_run(tmp_path / "run")


def test_copies_of_a_probe_add_no_certainty():
    random = np.random.default_rng(0)
    confidence = random.random(120)
    correct = (random.random(120) < confidence**3).astype(float)
    pairs = [*zip(confidence.tolist(), correct.tolist(), strict=True)]
    copied = over_probes(aggregation.ece).stderr([[pair] * 9 for pair in pairs])
    assert copied == pytest.approx(aggregation.ece.stderr(pairs), rel=0.1)
    rows = [(i * PROBE_STRIDE + j, *pair) for i, pair in enumerate(pairs) for j in range(9)]
    for metric, more in ("ece", [10]), ("ace", [10]), ("mcs", []), ("abs_mcs", []):
        ours = clustered.resampled(Outcomes.of(rows, True), metric, 10).estimate()
        alone = getattr(intervals, metric)(confidence, correct, *more).estimate()
        assert vars(ours) == pytest.approx(vars(alone))


def test_errors_of_uneven_facts_are_those_of_resampling_facts():
    random = np.random.default_rng(0)
    sizes, chances = random.integers(1, 30, 200), random.beta(0.5, 0.5, 200)
    hits = [(random.random(n) < p).astype(float) for n, p in zip(sizes, chances, strict=True)]
    draws = random.integers(200, size=(4000, 200))
    spread = np.std(np.array([*map(sum, hits)])[draws].sum(1) / sizes[draws].sum(1))
    way, means = over_probes(fmean), [of_fact(own.tolist()) for own in hits]
    assert way(means) == pytest.approx(np.concatenate(hits).mean())
    assert way.stderr(means) == pytest.approx(spread, rel=0.05)
    share = clustered.share(np.concatenate(hits), np.repeat(np.arange(200), sizes))
    assert share.high - share.low == pytest.approx(2 * 1.96 * spread, rel=0.08)
    pairs = [[(0.5, hit) for hit in own] for own in hits]
    assert over_probes(aggregation.ece)(pairs) == pytest.approx(
        ece([0.5] * sizes.sum(), np.concatenate(hits))
    )


def test_samples_choose_facts_and_each_probe_gets_its_own_chat(evaluate, facts):
    tokenizer = tiny.tokenizer.__wrapped__("pieces")
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    arguments = {"pretrained": tiny.model(), "tokenizer": tokenizer, "facts": facts}
    arguments |= {"editor": "ike", "editor.demonstrations": 0, "train_facts": "demo"}
    results = evaluate(
        arguments | {"mode": "batch"},
        tasks=[PORTABILITY],
        samples={PORTABILITY: [1, 2]},
        apply_chat_template=True,
        num_fewshot=1,
    )
    (line,) = results["samples"][PORTABILITY]
    prompt, context = line["doc"]["probes"][0]["prompt"], line["arguments"][0][0]
    assert line["doc_id"] == 2
    assert context.endswith(f"[user]{prompt}[assistant]{prompt}")
    assert context.count(prompt) == 2
    # The fact without a probe is edited too.
    assert results["configs"][PORTABILITY]["metadata"]["kecal"]["edits"] == 2


def test_unchanged_is_whole_under_first_token_and_absent_without_an_editor(evaluate, facts, edited):
    arguments = {"facts": facts, "confidence": "first_token"}
    row = evaluate(arguments | ROME, tasks=[LOCALITY])["results"][LOCALITY]
    assert row["unchanged,none"] == edited[0].tasks[LOCALITY].metrics["unchanged"]
    assert all(isinstance(value, float) for key, value in row.items() if "_stderr" in key)
    row = evaluate(arguments | {"editor": "none"}, tasks=[LOCALITY])["results"][LOCALITY]
    assert not any("unchanged" in key for key in row)
    # Each fact's first probe lists the base model's own answer second.
    assert row["gen_acc,none"] == pytest.approx(3 / 6)


def test_missing_or_unreadable_probes_stop_only_the_task_that_asks_them(evaluate, facts_file):
    with pytest.raises(InputError, match="None of the 4 chosen facts of demo has a locality"):
        evaluate(tasks=[LOCALITY])
    path = facts_file({"locality": {"neighbours": {"prompt": ["a"], "ground_truth": ["b"]}}})
    assert load_facts(path).facts
    with pytest.raises(InputError, match=r'record 0.*Write its locality as \{"neighbours"'):
        evaluate({"facts": path}, tasks=[LOCALITY])


def test_recent_runs_on_a_stand_in_without_old_answers(evaluate, facts, tmp_path, monkeypatch):
    records = json.loads(Path(facts).read_text())
    for record in records:
        del record["ground_truth"]
    (tmp_path / "wiki_recent").mkdir()
    for split, own in ("test", records[:1]), ("train", records[1:]):
        (tmp_path / f"wiki_recent/recent_{split}.json").write_text(json.dumps(own))
    monkeypatch.setenv("KECAL_DATA", str(tmp_path))
    assert len(load_train_facts(None, load_facts("recent")).facts) == 2
    tasks = ["recent", "recent_paraphrase_gen", "recent_locality"]
    rows = evaluate({"facts": None}, tasks=tasks)["results"]
    assert {name: "pre_acc,none" in row for name, row in rows.items()} == {
        "recent_original": False,
        "recent_paraphrase": False,
        "recent_paraphrase_gen": False,
        "recent_locality": True,
    }


def test_knowedits_probes_and_aliases_are_read_whole(knowedit):
    facts = load_facts("counterfact").facts
    groups = [probe.group for fact in facts for probe in fact.probes]
    assert (groups.count("portability"), groups.count("locality")) == (4845, 5954)
    assert "Syrian Arab Republic" in facts[0].names_of("Syria")
    # One fact's probes name another person than its new answer.
    assert all("Daniel Bedingfield" not in fact.names_of(fact.target_new) for fact in facts)


def test_a_group_counts_each_probe_once(evaluate, facts, tmp_path):
    listed = [{"metric": name, "weight_by_size": True} for name in ("conf", "mcs", "ece")]
    group = {"group": "g", "task": [PORTABILITY, LOCALITY], "aggregate_metric_list": listed}
    (tmp_path / "group.yaml").write_text(json.dumps(group))
    manager = TaskManager(include_path=[TASK_FOLDER, tmp_path], include_defaults=False)
    run = evaluate({"facts": facts}, tasks=["g"], task_manager=manager)
    pairs = [pair for own in run["samples"].values() for sample in own for pair in sample["ece"]]
    assert run["groups"]["g"]["conf,none"] == pytest.approx(fmean(conf for conf, _ in pairs))
    assert run["groups"]["g"]["mcs,none"] == pytest.approx(fmean(conf - hit for conf, hit in pairs))
