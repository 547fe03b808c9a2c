"""MEND's arithmetic and its training."""

import random
from dataclasses import replace
from statistics import mean

import plain
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.mend import lessons, stored
from lm_eval_kecal.editors.mend.network import Hypernetwork
from lm_eval_kecal.editors.mend.training import Trainer
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.facts import Fact, load_facts
from lm_eval_kecal.scoring import Probe, score

FACTS, TRAINING = tiny.DEMO.facts[:3], tiny.DEMO_TRAINING.facts


def mend(decoder, **settings):
    return make_editor("mend", decoder.architecture, tiny.MEND | settings)


def trainer(decoder, **settings):
    editor = mend(decoder, **settings)
    prepared = lessons.prepare(decoder, editor.site, TRAINING[:24])
    return Trainer(decoder, editor.settings, prepared[:18], prepared[18:])


@pytest.mark.parametrize("kind", ["gpt2", "gptj", "opt", "opt/350m", "llama"])
def test_an_edit_is_the_papers_function_of_the_gradients_factors(kind):
    model = tiny.model(kind)
    with tiny.decoder(model) as decoder:
        editor = mend(decoder)
        edits = editor.fit(decoder, FACTS, TRAINING)
        state = stored.FORMAT.tensors(editor.trained(decoder, TRAINING).path)["network"]
    assert all(x.any() for x in state.values())
    for fact, edit in zip(FACTS, edits, strict=True):
        factors = plain.mend_factors(model, tiny.tokenizer(), fact, editor.site.modules)
        ours = {name: delta.keys.T @ delta.values for name, delta in edit.deltas.items()}
        torch.testing.assert_close(ours, plain.mend_updates(state, factors), atol=1e-5, rtol=1e-3)


def test_it_edits_every_mlp_matrix_of_the_last_three_blocks():
    model = tiny.model()
    expected = [
        name.removesuffix(".weight")
        for name, _ in model.named_parameters()
        if ".mlp." in name and ".0." not in name
    ]
    assert mend(tiny.decoder(model)).site.modules == expected


def test_untrained_and_without_normalisation_it_is_a_step_of_gradient_descent():
    model, fact = tiny.model(), FACTS[0]
    with tiny.decoder(model) as decoder:
        (lesson,) = lessons.prepare(decoder, mend(decoder).site, [fact])
    factors = lesson.own.factors
    network = Hypernetwork({k: [x.shape[1] for x in pair] for k, pair in factors.items()}, 4)
    network.start([factors], rate=0.5, seed=0)
    for group in network.groups:
        group.mean.zero_(), group.deviation.fill_(1)
    context, answer = plain.split(tiny.tokenizer(), fact.prompt, f" {fact.target_new}")
    labels = torch.tensor([[-100] * len(context) + answer])
    (model(torch.tensor([context + answer]), labels=labels).loss * len(answer)).backward()
    for name, delta in network([factors])[0].deltas.items():
        gradient = model.get_submodule(name).weight.grad
        torch.testing.assert_close(delta.values.T @ delta.keys, -0.5 * gradient, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "opt/350m", "mistral"])
def test_the_losses_are_those_of_whole_passes_through_merged_weights(kind):
    model = tiny.model(kind)
    with tiny.decoder(model) as decoder:
        training = trainer(decoder)
        examples = training.validation[:4]
        edits = training.network([example.lesson.own.factors for example in examples])
        ours = lessons.losses(decoder, training.site, examples, edits)
    for index, (example, edit) in enumerate(zip(examples, edits, strict=True)):
        edited, (tokens, answer, _) = plain.merged(model, edit), example.asked.text
        log_probs = plain.next_log_probs(edited, tokens)[-len(answer) :]
        nll = torch.nn.functional.nll_loss(log_probs, torch.tensor(answer))
        before, after = (
            plain.next_log_probs(one, example.unrelated.text.tokens) for one in (model, edited)
        )
        kl = torch.nn.functional.kl_div(after, before, reduction="batchmean", log_target=True)
        torch.testing.assert_close([ours.nll[index], ours.kl[index]], [nll, kl], atol=1e-4, rtol=0)
        assert kl > 1e-3


def test_training_lowers_the_validation_loss(tmp_path):
    with tiny.decoder() as decoder:
        first, last = (
            trainer(decoder, steps=steps).train(tmp_path / str(steps))[1] for steps in (1, 30)
        )
    assert last["validation_loss"] < 0.95 * first["validation_loss"]


def test_training_that_gets_worse_stops_and_keeps_its_best_state(tmp_path):
    with tiny.decoder() as decoder:
        training = trainer(decoder, steps=200, validate_every=1, patience=2, lr=0.003)
        state, figures = training.train(tmp_path / "checkpoint")
        assert figures["steps_run"] == figures["steps"] + 2 < 200
        training.network.load_state_dict(state)
        assert training.validate()["loss"] == figures["validation_loss"]


def test_training_that_diverges_is_an_error(tmp_path):
    with tiny.decoder() as decoder, pytest.raises(NumericsError, match="MEND's"):
        trainer(decoder, lr=1e30).train(tmp_path / "checkpoint")


@given(st.lists(st.integers(0, 40), max_size=80), st.integers(8, 100), st.integers(0, 9))
def test_no_subject_is_both_learned_and_validated_on(subjects, limit, seed):
    facts = [Fact(f"S{n}", f"The {i} of S{n} is", "x") for i, n in enumerate(subjects)]
    try:
        learning, validation = lessons.split(facts, limit, seed)
    except InputError as error:
        assert "at least 8 subjects" in str(error)
        assert len(set(subjects)) < 8 or limit < len(facts)
        return
    apart = [{fact.subject for fact in part} for part in (learning, validation)]
    assert min(map(len, apart)) >= 2 and apart[0].isdisjoint(apart[1])
    assert len({*learning, *validation}) == min(limit, len(facts))


def test_examples_ask_rewordings_and_keep_other_facts():
    with tiny.decoder() as decoder:
        prepared = trainer(decoder).lessons
    own, chance = prepared[0], random.Random(0)
    examples = [lessons.draw(own, prepared, chance) for _ in range(400)]
    assert {e.asked for e in examples} == {own.own, *own.rewordings}
    assert {e.unrelated for e in examples} == {*own.unrelated, *(o.own for o in prepared[1:])}


def test_facts_are_answered_in_parts_with_the_same_result(monkeypatch):
    questions = [
        Question(tiny.DEMO, fact, fact.prompt, f" {fact.target_new}", edited)
        for edited in (True, False)
        for fact in tiny.DEMO.facts[:5]
    ]

    def loglikelihoods():
        with tiny.decoder() as decoder:
            answers = Experiment(mend(decoder)).answer(decoder, questions)
        return [answer.score.loglikelihood for answer in answers]

    whole = loglikelihoods()
    monkeypatch.setattr("lm_eval_kecal.editors.mend.Mend.facts_at_once", 2)
    assert loglikelihoods() == pytest.approx(whole, abs=1e-4)


def test_a_fact_longer_than_the_window_is_refused_before_any_training(tmp_path, monkeypatch):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path))
    long = replace(FACTS[0], prompt="Well, " * 100 + FACTS[0].prompt)
    with tiny.decoder(max_length=64) as decoder, pytest.raises(InputError, match="window holds 64"):
        mend(decoder).fit(decoder, [long], TRAINING)
    assert not any(tmp_path.iterdir())


def test_briefly_trained_on_gpt2_it_edits_test_facts(real_decoder, knowedit):
    fact_set = load_facts("counterfact")
    facts = random.Random(0).sample(fact_set.facts, 32)
    with real_decoder("openai-community/gpt2") as decoder:
        editor = make_editor("mend", decoder.architecture, {"steps": 25, "max_facts": 120})
        edits = editor.fit(decoder, facts, Experiment(editor).training(fact_set))
        probes = [Probe(f.prompt, f" {f.target_new}", e) for f, e in zip(facts, edits, strict=True)]
        scores = score(decoder, probes, decode=False)
    assert mean(s.is_greedy for s in scores) >= 0.5
    assert mean(s.token_accuracy for s in scores) >= 0.8
    assert editor.describe_training()["validation_kl"] < 0.3
