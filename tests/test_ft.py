"""Fine-tuning, held to training a copy of the model with stock transformers."""

import copy
import random

import plain
import pytest
import tiny
import torch

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.joint import joint_edit

FACTS = tiny.TRIPLES.facts[:2]


def fitted(model, mode="batch", **settings):
    editor = make_editor("ft", Architecture.of(model.config), settings)
    with tiny.decoder(model) as decoder:
        return joint_edit(editor, decoder, FACTS, (), mode)


def fitted_singly(model, facts, batch_size=None, **settings):
    with tiny.decoder(model, batch_size=batch_size) as decoder:
        return make_editor("ft", decoder.architecture, settings).fit(decoder, facts)


def change_of(edit):
    (delta,) = edit.deltas.values()
    return delta.values.T @ delta.keys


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


def dense_descent(model, facts, layer, lr, bound, epochs, examples=32, stop_loss=0.05):
    """A copy of the model, whose whole matrix is trained as docs/ft.md says."""
    tokenizer, model = tiny.decoder(model).tokenizer.backend, copy.deepcopy(model)
    module = model.get_submodule(Architecture.of(model.config).mlp_output(layer))
    weight, start = module.weight, module.weight.detach().clone()
    pairs = [(prompt, f.target_new) for f in facts for prompt in f.training_prompts]
    keys = []
    with module.register_forward_pre_hook(lambda _, x: keys.append(x[0].flatten(0, -2))):
        tokens = sum(stock_loss(model, tokenizer, *pair)[1] for pair in pairs)
    # A causal model's last token predicts nothing.
    read = keys if model.config.is_encoder_decoder else [own[:-1] for own in keys]
    squares = torch.cat(read).detach().square().mean(0)
    scale = (squares + 0.01 * squares.mean()).rsqrt()
    scale = scale if isinstance(module, torch.nn.Linear) else scale[:, None]
    chance = random.Random(0)
    for _ in range(epochs):
        chance.shuffle(pairs)
        total = 0
        for first in range(0, len(pairs), examples):
            loss = sum(stock_loss(model, tokenizer, *p)[0] for p in pairs[first:][:examples])
            total += loss.item()
            if first + examples >= len(pairs) and total / tokens < stop_loss:
                return model
            (gradient,) = torch.autograd.grad(loss, weight)
            with torch.no_grad():
                step = gradient * scale * loss / (gradient.square() * scale).sum()
                change = weight - start - step * min(1, lr * start.norm() / step.norm())
                weight.copy_(start + change * min(1, bound * start.norm() / change.norm()))
    return model


def assert_same_change(model, edit, trained):
    (name,) = edit.deltas
    start, ours, expected = (
        one.get_submodule(name).weight for one in (model, plain.merged(model, edit), trained)
    )
    assert (ours - expected).norm() < 2e-3 * (expected - start).norm()


@pytest.mark.parametrize("kind", ["gpt2", "llama", "opt/350m", "t5"])
@pytest.mark.parametrize("later_blocks", [0, 2])
def test_each_facts_edit_equals_training_the_whole_matrix(kind, later_blocks):
    model, facts = tiny.model(kind), tiny.DEMO.facts[:3]
    layer = Architecture.of(model.config).depth - 1 - later_blocks
    settings = {"layer": layer, "lr": 0.05, "bound": 0.12, "epochs": 4}
    for fact, edit in zip(facts, fitted_singly(model, facts, **settings), strict=True):
        assert_same_change(model, edit, dense_descent(model, [fact], **settings))


def test_facts_stop_on_their_own_and_waiting_ones_take_their_places():
    model, facts = tiny.model(), tiny.DEMO.facts[:5]
    # Steps this long are cut short by the loss, not by `lr`.
    settings = {"layer": 1, "lr": 2, "bound": 9, "epochs": 7, "stop_loss": 3}
    edits = fitted_singly(model, facts, batch_size=2, **settings)
    unstopped = fitted_singly(model, facts, **settings | {"stop_loss": 0})
    for fact, edit in zip(facts, edits, strict=True):
        assert_same_change(model, edit, dense_descent(model, [fact], **settings))
    pairs = zip(edits, unstopped, strict=True)
    assert any(not torch.allclose(*map(change_of, two), atol=1e-2) for two in pairs)


@pytest.mark.parametrize(("kind", "layer"), [("gpt2", 1), ("llama", 3), ("t5", 0)])
def test_a_batch_in_several_steps_an_epoch_equals_training_the_whole_matrix(kind, layer):
    model = tiny.model(kind)
    settings = {"layer": layer, "lr": 0.05, "bound": 0.15, "epochs": 2, "examples": 7}
    edit = fitted(model, **settings)
    assert_same_change(model, edit, dense_descent(model, FACTS, **settings))
    assert len(*(delta.keys for delta in edit.deltas.values())) <= model.config.hidden_size


def test_by_default_the_third_last_matrix_gets_a_row_a_token_and_stays_within_its_bound():
    model, fact = tiny.model(), tiny.DEMO.facts[0]
    (edit,) = fitted_singly(model, [fact], bound=0.02)
    ((name, delta),) = edit.deltas.items()
    assert name == "model.layers.1.mlp.down_proj" and not edit.weights
    assert len(delta.keys) == len(tiny.tokenizer().encode(f"{fact.prompt} {fact.target_new}")) - 1
    limit = 0.02 * model.get_submodule(name).weight.norm().item()
    assert change_of(edit).norm().item() == pytest.approx(limit, rel=1e-4)


def test_in_sequence_each_fact_starts_from_the_weights_so_far():
    model = tiny.model()
    edit = fitted(model, "sequential", layer=1, lr=0.05, epochs=2)
    trained, norms = model, []
    for fact in FACTS:
        # Steps and the bound are measured by the base model's matrix.
        norms.append(trained.model.layers[1].mlp.down_proj.weight.norm().item())
        share = norms[0] / norms[-1]
        trained = dense_descent(trained, [fact], 1, 0.05 * share, 0.2 * share, 2)
    assert_same_change(model, edit, trained)


class Quantised(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.unit, self.bias = linear.weight.abs().max().item() / 127, linear.bias
        self.weight = torch.nn.Parameter((linear.weight / self.unit).to(torch.int8), False)

    def forward(self, x):
        return torch.nn.functional.linear(x, self.weight * self.unit, self.bias)


def test_a_quantised_matrix_is_trained_as_the_weights_that_it_stands_for():
    model, rounded = tiny.model("phi"), tiny.model("phi")
    matrix = model.model.layers[1].mlp.fc2 = Quantised(model.model.layers[1].mlp.fc2)
    rounded.model.layers[1].mlp.fc2.weight.data = matrix.weight * matrix.unit
    ours, expected = (change_of(fitted(one, epochs=2)) for one in (model, rounded))
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
    with pytest.raises(InputError, match=r"quantised.*editor\.weights=mlp"):
        fitted(model, weights="all")


def test_dead_keys_give_no_change_and_broken_weights_an_error():
    model = tiny.model()
    model.model.layers[1].mlp.up_proj.weight.data.zero_()
    assert not change_of(fitted(model, epochs=2)).any()
    model.model.norm.weight.data.fill_(torch.nan)
    with pytest.raises(NumericsError, match="fine-tuning loss"):
        fitted(model)


def test_easyedits_file_is_sent_to_easyedit(tmp_path):
    file, architecture = tmp_path / "ft.yaml", Architecture("gpt2", 12, 768)
    file.write_text("alg_name: FT\nlayers: [0]\nnum_steps: 25\nlr: 5e-4\nnorm_constraint: false")
    with pytest.raises(InputError, match=r"ft\.yaml.*editor=easyedit"):
        make_editor("ft", architecture, hparams=file)
    file.write_text("layer: last\nlr: 0.02")
    settings = make_editor("ft", architecture, hparams=file).settings
    assert (settings.layer, settings.lr) == (11, 0.02)


def test_a_layer_with_all_weights_is_refused():
    with pytest.raises(InputError, match=r"Leave editor\.layer out"):
        fitted(tiny.model(), weights="all", layer=1)
