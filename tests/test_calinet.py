"""CaliNet: its training, its file, and `kecal inspect`."""

import json
import tomllib
from dataclasses import replace
from pathlib import Path

import plain
import pytest
import tiny
import torch

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.cka import held_wrongly
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.calinet import examples, stored
from lm_eval_kecal.editors.calinet.settings import CaliNetSettings
from lm_eval_kecal.editors.calinet.training import Trainer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.facts.prose import Cloze, read_prose
from lm_eval_kecal.facts.triples import TEMPLATES, _core
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score

FACTS = tiny.TRIPLES.facts[:6]
ARGUMENTS = ",".join(f"editor.{name}={value}" for name, value in tiny.CALINET.items())
STORED = Path(__file__).parent / "data" / "calinet_v1.safetensors"


def calinet(decoder, **settings):
    return make_editor("calinet", decoder.architecture, settings)


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("kind", [*tiny.DENSE, *tiny.BLANK_FILLERS])
def test_training_on_stored_activations_sees_the_whole_model_s_logits(kind, last):
    model = tiny.model(kind)
    with tiny.decoder(model) as decoder:
        layer = decoder.architecture.depth - 1 if last else 1
        texts = [decoder.text(fact.prompt, fact.target_new) for fact in FACTS]
        read = examples.read(decoder, layer, texts, whole=not last)
        trainer = Trainer(decoder, layer, CaliNetSettings(), read, examples.Silence.at(read), [], 8)
        trainer.slots.values.normal_(generator=torch.Generator().manual_seed(0))
        ours = decoder.logits(trainer._hidden(list(range(len(texts))), 0)).log_softmax(-1)
        slots = trainer.slots.frozen(decoder.parts.mlp_input(layer))
    edited = plain.merged(model, Edit(slots={decoder.architecture.mlp_output(layer): slots}))
    expected = [
        plain.next_log_probs(edited, [t.source, *t.tokens[1:]] if t.source else t.tokens)
        for t in texts
    ]
    rows = [own[-len(text.answer) :] for own, text in zip(expected, texts, strict=True)]
    torch.testing.assert_close(ours, torch.cat(rows), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_the_blocks_below_the_slots_run_no_more_often_for_more_steps(kind):
    counts = []
    for steps in (2, 12):
        with tiny.decoder(tiny.model(kind)) as decoder:
            matrix = decoder.model.get_submodule(decoder.architecture.mlp_output(1))
            calls = []
            with matrix.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
                editor = calinet(decoder, **tiny.CALINET | {"steps": steps, "layer": 1})
                editor.fit_together(decoder, FACTS)
        counts.append(len(calls))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("facts", [FACTS[:3], tiny.DEMO.facts[:3]], ids=["triples", "counterfact"])
def test_no_prompt_under_test_reaches_the_edit(facts):
    def changed(fact):
        relation = fact.relation and replace(fact.relation, test=(), validation=(), false=())
        return replace(fact, paraphrases=("Something else",), relation=relation)

    with tiny.decoder() as decoder:
        one, other = (
            joint_edit(calinet(decoder, **tiny.CALINET), decoder, own, (), "batch").slots
            for own in (facts, [*map(changed, facts)])
        )
    assert all(torch.equal(one[name].values, other[name].values) for name in one)


def test_train_on_wrong_takes_the_facts_that_the_task_finds_false(evaluate):
    settings = {f"editor.{name}": value for name, value in tiny.CALINET.items()}
    arguments = {"editor": "calinet", "editor.train_on": "wrong"} | settings
    run = evaluate(arguments, tasks=["trex_cka"], limit=8)
    docs = [sample["doc"] for sample in run["samples"]["trex_cka"]]
    wrong = [doc["pre_cka"] < 1 for doc in docs]
    assert 0 < sum(wrong) < len(wrong)
    assert [doc["cka"] != doc["pre_cka"] for doc in docs] == wrong
    run = evaluate(arguments | {"mode": "batch"}, tasks=["trex_cka"], limit=8)
    trained = run["configs"]["trex_cka"]["metadata"]["kecal"]["trained"]
    assert (trained["facts"], trained["trained_facts"]) == (8, sum(wrong))
    with pytest.raises(InputError, match="needs false templates"):
        evaluate(arguments)


def test_with_no_wrong_fact_nothing_is_edited():
    with tiny.decoder() as decoder:
        right = [
            f for f, wrong in zip(FACTS, held_wrongly(decoder, FACTS), strict=True) if not wrong
        ]
        editor = calinet(decoder, **tiny.CALINET, train_on="wrong")
        assert right and joint_edit(editor, decoder, right, (), "batch") is NO_EDIT


def test_in_sequence_each_fact_adds_slots():
    with tiny.decoder() as decoder:
        editor = calinet(decoder, **tiny.CALINET, slots=5)
        (slots,) = joint_edit(editor, decoder, FACTS[:3], (), "sequential").slots.values()
    assert slots.keys.shape == (15, 32)
    assert editor.describe_training()["parameters"] == 15 * (32 + 1 + 32)


def test_the_default_sizes_are_the_paper_s_on_t5_base():
    sizes = [CaliNetSettings().slots_for(facts) * (2 * 768 + 1) for facts in (100, 1000)]
    assert 0.09e6 < sizes[0] <= 0.1e6 and 0.45e6 < sizes[1] <= 0.5e6
    with pytest.raises(InputError, match="Choose from 0 to 11"):
        make_editor("calinet", Architecture("t5", 12, 768), {"layer": 12})


def test_t5_small_learns_facts_and_keeps_its_grasp_of_text(real_decoder, pararel, wikitext):
    facts = load_facts(str(pararel)).facts[:20]
    passages = [Cloze.scored(own, True) for own in read_prose(str(wikitext)).passages[::4]]
    with real_decoder("google-t5/t5-small") as decoder:
        edit = joint_edit(calinet(decoder), decoder, facts, (), "batch")

        def measured(edit):
            asked = [
                Probe(prompt, f" {fact.target_new}", edit, decoding="free")
                for fact in facts
                for prompt in fact.paraphrases
            ]
            said = zip(score(decoder, asked, decode=False), asked, strict=True)
            text = score(decoder, [Probe(q, a, edit, after=b) for q, a, b in passages], False)
            loss = -sum(s.loglikelihood for s in text) / sum(len(s.hits) for s in text)
            return sum(s.generated == p.answer.strip() for s, p in said) / len(asked), loss

        (em_before, loss_before), (em, loss) = measured(NO_EDIT), measured(edit)
    assert em_before < 0.3 and em > 0.75
    assert abs(loss - loss_before) < 0.05


@pytest.fixture
def trained(command, tiny_t5_folder, tmp_path):
    arguments = f"pretrained={tiny_t5_folder},facts=demo_triples,edits=4,{ARGUMENTS}"
    status, out, err = command("train", "calinet", "-a", arguments, "-o", tmp_path / "slots")
    assert status == 0 and out.strip() == str(tmp_path / "slots") and "validation_acc" in err
    return str(tmp_path / "slots")


def test_stored_slots_give_the_run_that_trains_them(evaluate, trained, tiny_t5_folder):
    def run(model_args, **options):
        arguments = {"pretrained": tiny_t5_folder, "editor": "calinet"} | model_args
        return evaluate(arguments, tasks=["trex_cka"], **options)

    fresh = run({f"editor.{k}": v for k, v in tiny.CALINET.items()} | {"mode": "batch"})
    assert run({"editor.path": trained})["results"] == fresh["results"]
    record = run({"editor.path": trained}, limit=2)["configs"]["trex_cka"]["metadata"]["kecal"]
    assert (record["mode"], record["edits"], record["settings"]["steps"]) == ("batch", 4, 3)
    for model_args, options, message in [
        ({}, {"limit": 5}, "1 of this run's are not among them.* edits=4"),
        ({"mode": "single"}, {}, "has no mode=single. Give mode=batch"),
        ({"editor.slots": 3}, {}, "was trained with slots=auto"),
    ]:
        with pytest.raises(InputError, match=message):
            run({"editor.path": trained} | model_args, **options)


def test_slots_are_refused_by_another_model_and_when_damaged(trained):
    other = tiny.model("t5")
    other.shared.weight.data += 1
    with tiny.decoder(other) as decoder, pytest.raises(InputError, match="was trained for"):
        stored.Adapter.load(Path(trained), decoder)
    Path(trained).write_bytes(Path(trained).read_bytes()[:-9])
    with pytest.raises(InputError, match="Cannot read the CaliNet adapter"):
        make_editor("calinet", Architecture.of(other.config), {"path": trained})


def test_a_file_of_format_1_still_opens(real_decoder):
    """Written by `kecal train calinet` for the first four demo triples."""
    facts = tiny.TRIPLES.facts[:4]
    with real_decoder("google-t5/t5-small") as decoder:
        edit = joint_edit(calinet(decoder, path=str(STORED)), decoder, facts, (), "batch")
        scores = score(decoder, [Probe(f.prompt, f" {f.target_new}", edit) for f in facts])
    assert all(one.is_greedy for one in scores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-a", "facts=demo"], "Give -o a file"), (["-o", "new"], "Give --model_args facts=")],
)
def test_training_says_what_it_lacks(command, arguments, message):
    status, _, err = command("train", "calinet", *arguments)
    assert status == 2 and message in err


def test_inspect_shows_what_stock_transformers_computes(command, trained):
    model, tokenizer, prompt = tiny.model("t5"), tiny.tokenizer("blanks"), FACTS[0].prompt
    with tiny.decoder(model) as decoder:
        adapter = stored.Adapter.load(Path(trained), decoder)
    slots, norm = adapter.slots, model.decoder.final_layer_norm
    shown = json.loads(command("inspect", trained, "--json", "--facts", 9)[1])["slots"]
    peaks = [max((one["strength"] for one in slot["facts"]), default=0) for slot in shown]
    assert peaks == sorted(peaks, reverse=True)
    shown.sort(key=lambda slot: slot["slot"])

    def decoded(scores, count):
        return [tokenizer.decode([token]) for token in scores.topk(count).indices]

    entering, mlp = [], model.decoder.block[-1].layer[-1].DenseReluDense
    with mlp.register_forward_pre_hook(lambda _, x: entering.append(x[0][0, -1])):
        for fact in FACTS[:4]:
            plain.next_log_probs(model, plain.split(tokenizer, fact.prompt, "x")[0])
    for slot, key, bias, value in zip(shown, slots.keys, slots.biases, slots.values, strict=True):
        assert slot["tokens"][:5] == decoded(model.lm_head.weight @ (norm.weight * value), 5)
        firing = {f.prompt for f, x in zip(FACTS, entering, strict=False) if key @ x + bias > 0}
        assert {one["prompt"] for one in slot["facts"]} == firing
        assert (slot["fired_by"], len(slot["tokens"])) == (len(firing), 30)

    layers = json.loads(command("inspect", trained, "--json", "--prompt", prompt)[1])["prompts"]
    *lower, last = layers[prompt]
    assert len(lower) == 2 and all(one["without"] == one["with_slots"] for one in lower)
    for name, own in ("without", model), ("with_slots", plain.merged(model, adapter.edit)):
        chances = plain.next_log_probs(own, plain.split(tokenizer, prompt, "x")[0])[-1].exp()
        tokens, ours = zip(*last[name], strict=True)
        assert list(tokens) == decoded(chances, 10)
        assert ours == pytest.approx(chances.topk(10).values.tolist(), abs=1e-5)

    status, out, _ = command("inspect", trained, "--slot", 1, "--prompt", "\x1b[2J It is")
    assert status == 0 and "Slot 1," in out and "layer 2  with " in out and "\x1b" not in out
    assert command("inspect", trained, "--slot", 99)[0] == 2


def test_what_the_slots_are_silent_on_is_no_template_under_test():
    templates = tomllib.loads(TEMPLATES.read_text()).values()
    held_out = {_core(one) for own in templates for one in (*own["true"], *own["false"])}
    assert held_out.isdisjoint(map(_core, examples.ASIDES))
