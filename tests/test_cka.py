"""The task trex_cka, held to stock transformers."""

import math
import re
from collections import Counter
from statistics import fmean

import numpy as np
import plain
import pytest
import stock_tasks
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import demo_prose
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.matching import exact_match, f1
from lm_eval_kecal.perplexity import perplexity
from lm_eval_kecal.scoring import Probe, score

FACTS = tiny.TRIPLES.facts[:3]
SETTINGS = tiny.CALINET | {"steps": 30, "lr": 0.03, "silence": 1}
CALINET = {"editor": "calinet"} | {f"editor.{name}": value for name, value in SETTINGS.items()}


@pytest.fixture
def assess(evaluate):
    def run(model_args=(), **options):
        return evaluate({"editor": "none"} | dict(model_args), tasks=["trex_cka"], **options)

    return run


def generated(model, tokenizer, prompt, answer):
    context, tokens = plain.split(tokenizer, prompt, f" {answer}")
    said = plain.greedy(model, context, len(tokens) + 8)[0]
    ends = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    text = tokenizer.decode(said[: min([i for i, t in enumerate(said) if t in ends], default=99)])
    if model.config.is_encoder_decoder:
        return text.strip()
    text = text.split("\n")[0]
    first = re.match(r"(\W*\b(?i:an?|the)\b)*\W*\w+(?=\W)", text)
    return (first[0] if first else text).strip()


def expected_metrics(models, tokenizer):
    """`models` has each fact's edited model."""
    rows, losses = [], {"ori_ppl": [], "adv_ppl": [], "lm_ppl": []}
    for fact, model in zip(FACTS, models, strict=True):
        chances, answer = [], f" {fact.target_new}"
        opening = 1 + (not tokenizer.decode(plain.split(tokenizer, "A", answer)[1][:1]).strip())
        for name, prompts in ("ori_ppl", fact.paraphrases), ("adv_ppl", fact.false_prompts):
            own = [plain.answer_log_probs(model, tokenizer, prompt, answer) for prompt in prompts]
            losses[name] += [x for row in own for x in row]
            chances.append(fmean(math.exp(sum(row[:opening])) for row in own) + 0.001)
        said = [generated(model, tokenizer, p, fact.target_new) for p in fact.paraphrases]
        rows.append((chances[0] / chances[1], said))
    words = demo_prose().split()
    count = len(words) // 32
    for index in range(count):
        own = words[index * len(words) // count :][:32]
        parts = [own[:1], own[1:]]
        if models[0].config.is_encoder_decoder:
            parts = [own[:16], own[16:19], own[19:]]
        texts = [" " * bool(i) + " ".join(part) for i, part in enumerate(parts)]
        losses["lm_ppl"] += plain.answer_log_probs(models[index % len(FACTS)], tokenizer, *texts)
    metrics = {name: math.exp(-fmean(own)) for name, own in losses.items()}
    metrics["false_rate"] = fmean(ratio < 1 for ratio, _ in rows)
    pairs = [(text, f.target_new) for f, row in zip(FACTS, rows, strict=True) for text in row[1]]
    metrics["em"] = fmean(exact_match(*pair) for pair in pairs)
    metrics["f1"] = fmean(f1(*pair) for pair in pairs)
    return metrics, rows


@pytest.mark.parametrize("mode", ["single", "batch"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_every_figure_is_that_of_stock_transformers(
    assess, tiny_folder, tiny_t5_folder, kind, mode
):
    folder = {"llama": tiny_folder, "t5": tiny_t5_folder}[kind]
    run = assess(CALINET | {"pretrained": folder, "mode": mode}, limit=len(FACTS))
    model = tiny.model(kind)
    editor = make_editor("calinet", Architecture.of(model.config), SETTINGS)
    with tiny.decoder(model, "pieces") as decoder:
        if mode == "single":
            edits = editor.fit(decoder, FACTS)
        else:
            edits = [joint_edit(editor, decoder, FACTS, (), mode)] * len(FACTS)
    results, docs = run["results"]["trex_cka"], [s["doc"] for s in run["samples"]["trex_cka"]]
    for when, models in ("pre_", [model] * 3), ("", [plain.merged(model, e) for e in edits]):
        metrics, rows = expected_metrics(models, decoder.tokenizer.backend)
        ours = {name: results[f"{when}{name},none"] for name in metrics}
        assert ours == pytest.approx(metrics, rel=2e-3)
        assert [doc[f"{when}cka"] for doc in docs] == pytest.approx([r[0] for r in rows], rel=2e-3)
        assert [doc[f"{when}generated"] for doc in docs] == [row[1] for row in rows]
        assert all(results[f"{when}{name}_stderr,none"] >= 0 for name in metrics)
    assert results["ori_ppl,none"] < 0.8 * results["pre_ori_ppl,none"]
    assert [doc["relation"] for doc in docs] == [fact.relation.name for fact in FACTS]
    assert {"ece,none", "pre_ace,none", "mcs_shift,none"} < results.keys()


def test_t5_encodes_each_distinct_prompt_once(assess, tiny_t5_folder, monkeypatch):
    from transformers.models.t5.modeling_t5 import T5Stack

    seen, stock = Counter(), T5Stack.forward

    def counting(stack, **inputs):
        if not stack.is_decoder:
            rows = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
            seen.update(tiny.tokenizer("blanks").decode(row[kept]) for row, kept in rows)
        return stock(stack, **inputs)

    monkeypatch.setattr(T5Stack, "forward", counting)
    assess(CALINET | {"pretrained": tiny_t5_folder, "mode": "batch"}, limit=len(FACTS))
    for fact in FACTS:
        for prompt in (*fact.paraphrases, *fact.false_prompts, *fact.training_prompts):
            assert seen[f"{prompt} <extra_id_0>.</s>"] == 1
    assert set(seen.values()) == {1}


def test_lm_ppl_before_does_not_depend_on_the_facts_that_are_scored(assess, tmp_path):
    (tmp_path / "text.txt").write_text(demo_prose()[::-1])
    runs = [
        assess(limit=1),
        assess(samples={"trex_cka": [40, 2, 9]}),
        assess(limit=30),
        assess({"text": str(tmp_path / "text.txt")}),
    ]
    *same, other = (run["results"]["trex_cka"]["pre_lm_ppl,none"] for run in runs)
    assert same == pytest.approx([same[0]] * 3, rel=1e-5) and abs(other / same[0] - 1) > 1e-3
    first, *_, last = (run["configs"]["trex_cka"]["metadata"]["kecal"]["text"] for run in runs)
    assert first["name"] == "demo" and first["sha256"] != last["sha256"]


@pytest.mark.parametrize(
    ("model_args", "options", "message"),
    [
        ({"facts": None}, {}, "needs triples. Give facts= the data folder"),
        ({"text": "absent.txt"}, {}, "Cannot read absent.txt"),
        ({}, {"num_fewshot": 1}, "without --num_fewshot"),
        ({}, {"system_instruction": "Answer."}, "without --num_fewshot"),
    ],
)
def test_what_cannot_be_assessed_is_refused(assess, model_args, options, message):
    with pytest.raises(InputError, match=message):
        assess(model_args, **options)


def test_facts_without_relations_are_refused(assess, facts_file, tmp_path):
    (tmp_path / "text.txt").write_text(demo_prose())
    with pytest.raises(InputError, match="needs triples with relations"):
        assess({"facts": facts_file({}), "text": str(tmp_path / "text.txt")})


def test_an_editor_for_causal_models_is_refused_on_t5(assess, tiny_t5_folder):
    with pytest.raises(InputError, match=r"editor=rome needs a causal model.* none, calinet, ft"):
        assess({"pretrained": tiny_t5_folder, "editor": "rome"})


def test_t5_runs_a_stock_task_as_hf_does_and_then_under_the_edit(
    evaluate, tiny_t5_folder, task_manager
):
    from lm_eval import simple_evaluate

    def logged(run):
        return [
            float(r[0][0])
            for samples in run["samples"].values()
            for s in samples
            for r in s["resps"]
        ]

    model = {"pretrained": tiny_t5_folder, "device": "cpu"}
    tasks = [stock_tasks.task()]
    stock = simple_evaluate("hf", model, tasks=tasks, limit=4, task_manager=task_manager)
    plain_run, edited = (
        evaluate(model | more, tasks=[stock_tasks.task()])
        for more in ({"editor": "none"}, CALINET | {"mode": "batch", "edits": 2})
    )
    assert logged(plain_run) == pytest.approx(logged(stock), abs=1e-3)
    assert logged(edited) != pytest.approx(logged(stock), abs=1e-2)


def test_t5_is_not_credited_with_a_character_that_it_cannot_write():
    model, unknown = tiny.model("t5"), tiny.tokenizer("blanks").unk_token_id
    favour = torch.zeros(tiny.VOCABULARY).index_fill(0, torch.tensor(unknown), 99)
    with model.lm_head.register_forward_hook(lambda _, x, y: y + favour), tiny.decoder(model) as d:
        (result,) = score(d, [Probe("It is", " ł")])
        assert d.tokenise("It is", " ł").answer[-1] == unknown
    assert not result.hits[-1]


words = st.lists(st.sampled_from(["Paris", "paris", "the", "New", "York", "york,", "A."]))


@given(words, words.filter(lambda own: set(own) - {"the", "A."}))
def test_em_and_f1_are_squad_s(said, answer):
    said, answer = " ".join(said), " ".join(answer)
    target = {"answers": {"answer_start": [0], "text": [answer]}, "id": "1"}
    expected = squad({"prediction_text": said, "id": "1"}, target)
    assert exact_match(said, answer) == expected["exact_match"] / 100
    assert f1(said, answer) == pytest.approx(expected["f1"].item() / 100, abs=1e-6)


def test_the_standard_error_of_a_perplexity_is_the_bootstrap_s():
    chance = np.random.default_rng(0)
    tokens = chance.integers(1, 6, 400)
    losses = tokens * chance.gamma(3, 1, 400)
    draws = chance.integers(0, 400, (2000, 400))
    expected = np.exp(losses[draws].sum(1) / tokens[draws].sum(1)).std()
    samples = [[pair] for pair in zip(losses, tokens, strict=True)] + [[]]
    assert perplexity.stderr(samples) == pytest.approx(expected, rel=0.08)
