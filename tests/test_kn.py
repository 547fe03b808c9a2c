"""Knowledge Neurons, against one forward pass of stock transformers for each gradient."""

from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
import tiny
import torch
import yaml

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, combined
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.attribution import Attribution, Prediction, attribute
from lm_eval_kecal.editors.kn import KnSettings, knowledge_neurons, usual_activations
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.testing import plain

FACTS = tiny.DEMO.facts[:3]
SETTINGS = {"steps": 3, "selectivity": 1, "threshold": 0.3}
LAYERS = (2, 3)
GPT2 = Architecture("gpt2", 12, 768)


def matrix(model, layer):
    return model.get_submodule(Architecture.of(model.config).mlp_output(layer))


def scaled_run(model, tokens, token, layer, scale):
    """The token's probability, and the layer's activations, scaled at the last token alone."""
    seen = []

    def scale_last(_, inputs):
        rows = inputs[0].flatten(0, -2)
        seen.append((scale * rows[-1]).detach().requires_grad_())
        return torch.cat([rows[:-1], seen[0][None]]).view_as(inputs[0])

    with matrix(model, layer).register_forward_pre_hook(scale_last):
        return model(torch.tensor([tokens])).logits[0, -1].softmax(-1)[token], seen[0]


def plain_scores(model, tokens, token, layer, points):
    slope = sum(
        weight * torch.autograd.grad(*scaled_run(model, tokens, token, layer, scale))[0]
        for scale, weight in points
    )
    activations = scaled_run(model, tokens, token, layer, 1)[1].detach()
    return activations * slope, activations


def gauss(steps):
    return [((x + 1) / 2, w / 2) for x, w in np.transpose(np.polynomial.legendre.leggauss(steps))]


def attributions(model, cases, steps, first_layer=0):
    with tiny.decoder(model) as decoder:
        memory = Memory()
        pack = Pack([Span(tokens) for tokens, _ in cases], decoder.device, memory, remember=True)
        decoder.hidden(pack)
        predictions = [
            Prediction(Span(tokens[-1:], slots[:-1]), token)
            for (tokens, token), slots in zip(cases, pack.slots, strict=True)
        ]
        return list(attribute(decoder, memory, predictions, first_layer, steps))


def random_cases(*lengths):
    chance = np.random.default_rng(0)
    drawn = (chance.integers(tiny.VOCABULARY, size=length + 1).tolist() for length in lengths)
    return [(tokens[:-1], tokens[-1]) for tokens in drawn]


def fit(model, facts, **settings):
    editor = make_editor("kn", Architecture.of(model.config), SETTINGS | settings)
    with tiny.decoder(model) as decoder:
        return editor.fit(decoder, facts)


def changes(edit):
    return {name: delta.values.T @ delta.keys for name, delta in edit.deltas.items()}


@pytest.mark.parametrize("kind", tiny.DENSE)
def test_scores_are_those_of_plain_autograd(kind):
    model, cases = tiny.model(kind), random_cases(1, 9)
    for (tokens, token), found in zip(cases, attributions(model, cases, 2), strict=True):
        for layer in range(4):
            scores, activations = plain_scores(model, tokens, token, layer, gauss(2))
            torch.testing.assert_close(found.activations[layer], activations, atol=1e-4, rtol=0)
            assert (found.scores[layer] - scores).abs().max() < 1e-3 * scores.abs().max()


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "opt/350m", "mistral"])
def test_a_layer_s_scores_add_up_to_the_probability_that_it_brings(kind):
    # More rows than one pass takes.
    model, cases = tiny.model(kind), random_cases(1, 2, 5, 8, 13, 30)
    # OPT's ReLU makes the gradient jump, which quadrature follows slowly.
    error = 0.02 if kind == "opt/350m" else 0.002
    for (tokens, token), found in zip(cases, attributions(model, cases, 24), strict=True):
        for layer, scores in enumerate(found.scores):
            whole, silenced = (scaled_run(model, tokens, token, layer, x)[0].item() for x in (1, 0))
            assert scores.sum().item() == pytest.approx(whole - silenced, abs=error * whole)


def test_the_default_steps_give_the_integral_of_a_fine_riemann_sum():
    model, cases = tiny.model(), random_cases(7)
    (found,) = attributions(model, cases, KnSettings(first_layer=2).steps, first_layer=2)
    scores, _ = plain_scores(model, *cases[0], 2, [((k + 0.5) / 50, 1 / 50) for k in range(50)])
    assert (found.scores[0] - scores).abs().max() < 1e-3 * scores.abs().max()


def test_an_unlikely_token_has_scores_in_half_precision():
    model, ((tokens, _),) = tiny.model(), random_cases(7)
    model.lm_head.weight.data *= 6
    least = plain.next_log_probs(model, tokens)[-1].min(0)
    assert least.values.exp().half() == 0
    cases = [(tokens, int(least.indices))]
    (exact,), (half,) = attributions(model, cases, 4), attributions(model.half(), cases, 4)
    assert (half.scores - exact.scores).abs().max() < 0.2 * exact.scores.abs().max()


def test_usual_activations_are_those_of_stock_transformers():
    model, seen = tiny.model(), []
    prose = files("lm_eval_kecal.facts").joinpath("ordinary.txt").read_text(encoding="utf-8")
    with matrix(model, 3).register_forward_pre_hook(lambda _, x: seen.append(x[0][0, 1:])):
        for line in prose.splitlines():
            plain.next_log_probs(model, tiny.tokenizer().encode(line)[:16])
    with tiny.decoder(model) as decoder:
        usual = usual_activations(decoder, 2)
    torch.testing.assert_close(usual[1], torch.cat(seen).square().mean(0).sqrt())


@pytest.mark.parametrize(
    ("kind", "old_answer"), [("gpt2", "Rome"), ("llama", None), ("opt/350m", "the sea")]
)
def test_the_edit_moves_the_old_token_s_neurons_toward_the_new_token(kind, old_answer):
    model, tokenizer = tiny.model(kind), tiny.tokenizer()
    fact = Fact("tower", "The tower is in", "the north", old_answer)
    context, answer = plain.split(tokenizer, fact.prompt, " the north")
    rivals = plain.next_log_probs(model, context + answer[:-1])[-len(answer) :].argmax(-1).tolist()
    if old_answer:
        parting = int(old_answer.startswith("the"))
        rivals[parting] = tokenizer.encode(f" {old_answer}")[parting]
    embeddings, end = model.lm_head.weight.detach(), tiny.decoder(model).parts.blocks[-1]
    if kind == "opt/350m":
        embeddings = embeddings @ model.model.decoder.project_out.weight.detach()
    with tiny.decoder(model) as decoder:
        usual = usual_activations(decoder, LAYERS[0])
    expected, streams = 0, []
    for place, (old, new) in enumerate(zip(rivals, answer, strict=True)):
        tokens = context + answer[:place]
        found = (plain_scores(model, tokens, old, layer, gauss(3)) for layer in LAYERS)
        scores, activations = map(torch.stack, zip(*found, strict=True))
        scores[activations.abs() < usual] = 0
        signs = (scores >= 0.3 * scores.max()) * activations.sign()
        with (end.final_layer_norm if kind == "opt/350m" else end).register_forward_hook(
            lambda _, x, y: streams.append((x[0] if kind == "opt/350m" else y).flatten(0, -2)[-1])
        ):
            plain.next_log_probs(model, tokens)
        move = 8 * embeddings[new] - embeddings[old]
        move *= 0.2 * streams[-1].norm() / move.norm() / (signs * activations).sum()
        expected += (old != new) * move[:, None] * signs[:, None]
    made = changes(fit(model, [fact])[0])
    for layer, change in zip(LAYERS, expected, strict=True):
        own = made.pop(Architecture.of(model.config).mlp_output(layer))
        torch.testing.assert_close(own, change, atol=1e-4, rtol=1e-3)
    assert not made


def test_an_answer_that_the_model_gives_needs_no_edit():
    model = tiny.model("gpt2")
    (the,) = tiny.tokenizer().encode(" the")
    model.transformer.ln_f.bias.data = 100 * model.lm_head.weight.data[the]
    facts = [Fact("tower", "The tower is in", "the", old) for old in (None, "the")]
    assert [edit.deltas for edit in fit(model, facts)] == [{}, {}]


@pytest.mark.parametrize(
    ("wordings", "share", "expected"),
    [
        ([[1, 0.03, 0.01, -2]], 0.7, [0, 1]),
        ([[-1, -1, 0, -2]], 0.7, []),
        ([[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 0, 1]], 0.7, [0]),
        ([[1, 1, 1, 0], [1, 1, 0, 1], [1, 0, 0, 1]], 0.5, [0, 1]),
        ([[1, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 1]], 0.7, [0]),
    ],
)
def test_neurons_are_those_that_the_prompt_shares_with_other_wordings(wordings, share, expected):
    ones = torch.ones(1, 4)
    found = [Attribution(torch.tensor([row]).float(), ones, ones.norm()) for row in wordings]
    kept = knowledge_neurons(found, 0 * ones, KnSettings(first_layer=0, share=share))
    assert kept[0].nonzero()[:, 0].tolist() == expected


def test_training_paraphrases_sift_the_neurons_and_test_ones_do_not():
    model, bare = tiny.model(), Fact("tower", "The tower is in", "the", "Rome")
    others = ("They built the tower in", "You will find the tower in")
    facts = [bare, replace(bare, paraphrases=others), replace(bare, train_paraphrases=others)]
    alone, tested, sifted, unsifted = (
        {(name, int(n)) for name, delta in edit.deltas.items() for n in delta.keys[0].nonzero()}
        for edit in (*fit(model, facts), *fit(model, facts[2:], share=0))
    )
    assert set() < sifted < alone == tested == unsifted


@pytest.mark.parametrize("mode", ["batch", "sequential"])
def test_many_edits_are_each_fitted_on_the_base_or_on_those_before(mode):
    model, expected = tiny.model(), NO_EDIT
    for fact in FACTS:
        start = plain.merged(model, expected) if mode == "sequential" else model
        expected = combined([expected, *fit(start, [fact], selectivity=0)], model.device)
    editor = make_editor("kn", Architecture.of(model.config), SETTINGS | {"selectivity": 0})
    with tiny.decoder(model) as decoder:
        joint = joint_edit(editor, decoder, FACTS, (), mode)
    assert joint.deltas
    torch.testing.assert_close(changes(joint), changes(expected), atol=1e-4, rtol=1e-3)


def test_a_model_that_overflows_is_reported():
    model = tiny.model()
    matrix(model, 3).weight.data[0, 0] = torch.inf
    with pytest.raises(NumericsError, match="attribution of the fact"):
        fit(model, FACTS[:1])


def test_easyedit_s_keys_are_read(tmp_path):
    def read(**changed):
        theirs = {"alg_name": "KN", "lr_scale": 1.0, "n_toks": 10, "batch_size": 20, "steps": 20}
        path = tmp_path / "kn.yaml"
        path.write_text(yaml.safe_dump(theirs | {"adaptive_threshold": 0.2, "p": 0.4} | changed))
        return make_editor("kn", GPT2, hparams=path).settings

    assert read(refine=True) == KnSettings(first_layer=6, steps=20, threshold=0.2, share=0.4)
    assert read(refine=False).share == 0
    with pytest.raises(InputError, match="true or false"):
        read(refine="often")


@pytest.mark.parametrize(
    ("architecture", "settings", "message"),
    [
        (GPT2, {"first_layer": 12}, "from 0 to 11"),
        (GPT2, {"steps": 257}, "steps=257"),
        (GPT2, {"threshold": 0}, "threshold=0"),
        (Architecture("mixtral", 4, 32), {}, "mixture-of-experts"),
        (Architecture("t5", 4, 32), {}, "needs a causal model"),
    ],
)
def test_what_cannot_work_is_refused(architecture, settings, message):
    with pytest.raises(InputError, match=message):
        make_editor("kn", architecture, settings)
