"""Fine-tuning, held to training a copy of the model with stock transformers."""

import copy

import plain
import pytest
import tiny
import torch

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.joint import joint_edit

FACTS = tiny.TRIPLES.facts[:2]


def fitted(model, mode="batch", **settings):
    editor = make_editor("ft", Architecture.of(model.config), settings)
    with tiny.decoder(model) as decoder:
        return joint_edit(editor, decoder, FACTS, (), mode)


def stock_loss(model, tokenizer, prompt, answer):
    """The summed loss, and how many tokens it is over."""
    context, tokens = plain.split(tokenizer, prompt, f" {answer}")
    inputs = {"input_ids": context + tokens, "labels": [-100] * len(context) + tokens}
    if model.config.is_encoder_decoder:
        tokens = [*tokens, tokenizer.convert_tokens_to_ids("<extra_id_1>")]
        said = [0, context[1], *tokens[:-1]]
        inputs = {"input_ids": context[0], "decoder_input_ids": said, "labels": [-100, *tokens]}
    loss = model(**{name: torch.tensor([own]) for name, own in inputs.items()}).loss
    return loss * len(tokens), len(tokens)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_continued_pretraining_equals_training_a_copy(kind):
    model = tiny.model(kind)
    tokenizer = tiny.decoder(model).tokenizer.backend
    edit = fitted(model, weights="all", epochs=3, lr=0.01)
    trained = copy.deepcopy(model)
    optimiser = torch.optim.Adafactor(trained.parameters(), 0.01)
    for _ in range(3):
        pairs = [(prompt, f.target_new) for f in FACTS for prompt in f.training_prompts]
        losses, counts = zip(*(stock_loss(trained, tokenizer, *p) for p in pairs), strict=True)
        (sum(losses) / sum(counts)).backward()
        optimiser.step()
        optimiser.zero_grad()
    assert edit.weights.keys() == dict(model.named_parameters()).keys()
    asked = (tokenizer, FACTS[0].paraphrases[0], f" {FACTS[0].target_new}")
    ours, expected, base = (
        plain.loglikelihood(one, *asked) for one in (plain.merged(model, edit), trained, model)
    )
    assert ours == pytest.approx(expected, abs=0.01) and ours > base + 0.5


def test_by_default_one_matrix_moves_and_stays_within_its_bound():
    model = tiny.model()
    ((name, weight),) = fitted(model, layer=1, bound=0.02, lr=0.01, epochs=8).weights.items()
    assert name == "model.layers.1.mlp.down_proj.weight"
    start = model.get_parameter(name)
    limit = 0.02 * start.square().mean().sqrt().item()
    assert (weight - start).abs().max().item() == pytest.approx(limit, rel=1e-3)


def test_in_sequence_each_fact_starts_from_the_weights_so_far():
    model = tiny.model()
    editor = make_editor("ft", Architecture.of(model.config), tiny.FT)
    expected = model
    for fact in FACTS:
        with tiny.decoder(expected) as decoder:
            (edit,) = editor.fit(decoder, [fact])
        expected = plain.merged(expected, edit)
    ((name, weight),) = fitted(model, "sequential", **tiny.FT).weights.items()
    torch.testing.assert_close(weight, expected.get_parameter(name), atol=1e-4, rtol=0)


def test_a_layer_with_all_weights_is_refused():
    with pytest.raises(InputError, match=r"Leave editor\.layer out"):
        fitted(tiny.model(), weights="all", layer=1)
