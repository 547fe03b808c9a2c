"""MEMIT's update, and the key statistics that it shares with ROME."""

import plain
import pytest
import tiny
import torch
import yaml

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors import covariance, make_editor
from lm_eval_kecal.editors.covariance import RIDGE, key_covariances
from lm_eval_kecal.editors.memit.settings import TUNED
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import demo_prose
from lm_eval_kecal.facts.prose import Prose
from lm_eval_kecal.joint import joint_edit

FACTS = [fact for fact in tiny.DEMO.facts if not fact.prompt.startswith(fact.subject)][:4]
SETTINGS = {
    "steps": 4,
    "layer": 2,
    "spread": 2,
    "weight": 50,
    "corrections": 0,
    "context_templates": ["{}", "So. {}"],
}
LONG_TEXT = " ".join(f"{word}{n}" for n in range(50) for word in demo_prose().split())


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path / "cache"))


def states(model, tokens, layer):
    """The keys of `layer`, and the output of block 2, with stock transformers."""
    seen, blocks = {}, model.model.layers
    with (
        blocks[layer].mlp.down_proj.register_forward_hook(
            lambda _, x, y: seen.update(keys=x[0][0])
        ),
        blocks[2].register_forward_hook(lambda _, x, y: seen.update(output=y[0])),
    ):
        plain.next_log_probs(model, tokens)
    return seen["keys"].double(), seen["output"].double()


@pytest.mark.parametrize("mode", ["batch", "single"])
def test_each_layer_s_update_solves_the_normal_equations(mode):
    model, tokenizer = tiny.model(), tiny.tokenizer()
    editor = make_editor("memit", Architecture.of(model.config), SETTINGS)
    with tiny.decoder(model) as decoder:
        facts = FACTS if mode == "batch" else FACTS[:1]
        edit = editor.fit(decoder, FACTS)[0] if mode == "single" else None
        edit = edit or joint_edit(editor, decoder, facts, (), mode)
        statistics = key_covariances(decoder, [1, 2], 0, None)
    goal, done = None, {}
    for own, left in zip(statistics, (2, 1), strict=True):
        keys, others, outputs = [], [], []
        edited, name = plain.merged(model, Edit(done)), f"model.layers.{own.layer}.mlp.down_proj"
        for fact in facts:
            for lead in ("", "So. "):
                up_to_subject = lead + fact.prompt[: fact.subject_end]
                at = len(tokenizer.encode(up_to_subject)) - 1
                tokens = tokenizer.encode(f"{lead}{fact.prompt} {fact.target_new}")[:-1]
                every, output = states(edited, tokens, own.layer)
                keys.append(every[at])
                outputs.append(output[at])
                others += [] if lead else [every[:at], every[at + 1 :]]
        keys, others, outputs = torch.stack(keys), torch.cat(others), torch.stack(outputs)
        done[name] = delta = edit.deltas[name]
        goal = outputs + 2 * 2**0.5 * delta.values if goal is None else goal
        text = SETTINGS["weight"] * own.inverse.inverse() / own.tokens
        moment = text + keys.T @ keys / 2 + others.T @ others
        expected = torch.linalg.solve(moment, keys.T @ (goal - outputs) / 2 / left)
        assert expected.norm() > 0.1
        torch.testing.assert_close(
            (delta.keys.T @ delta.values).double(), expected, atol=1e-4, rtol=0
        )


def test_a_correction_is_the_search_s_value_on_the_edited_model():
    model, fact = tiny.model(), FACTS[0]
    settings = SETTINGS | {"context_templates": ["{}"], "lr": 0.3}
    with tiny.decoder(model) as decoder:
        first, corrected = (
            make_editor("memit", decoder.architecture, settings | {"corrections": count}).fit(
                decoder, [fact]
            )[0]
            for count in (0, 1)
        )
    with tiny.decoder(plain.merged(model, first)) as decoder:
        (afresh,) = make_editor("memit", decoder.architecture, settings | {"spread": 1}).fit(
            decoder, [fact]
        )
    below, last = first.deltas
    assert torch.equal(first.deltas[below].values, corrected.deltas[below].values)
    added = corrected.deltas[last].values - first.deltas[last].values
    assert added.norm() > 0.1
    torch.testing.assert_close(added, afresh.deltas[last].values, atol=1e-3, rtol=1e-3)


def test_statistics_of_a_text_are_its_keys_and_leave_out_lm_ppl_s_passages():
    model, text = tiny.model(), Prose.of("text", LONG_TEXT)
    numbered = Prose.of("text", " ".join(map(str, range(30_000))))
    scored = {word for passage in numbered.passages for word in passage}
    assert len(numbered.spare) == 400 and scored.isdisjoint(" ".join(numbered.spare).split())
    with tiny.decoder(model) as decoder:
        (ours,) = key_covariances(decoder, [1], 0, text)
        with pytest.raises(InputError, match=r"too short.* 25,600 words or more"):
            key_covariances(decoder, [1], 0, Prose.of("short", demo_prose()))
    chosen = [text.spare[index * len(text.spare) // 64] for index in range(64)]
    keys = torch.cat([states(model, tiny.tokenizer().encode(own)[:33], 1)[0][1:] for own in chosen])
    expected = keys.T @ keys
    expected += RIDGE * expected.diagonal().mean() * torch.eye(64)
    assert ours.tokens == len(keys)
    torch.testing.assert_close(ours.inverse @ expected, torch.eye(64).double(), atol=1e-3, rtol=0)


def test_statistics_are_made_once_for_each_model_and_source(monkeypatch, tmp_path):
    made, stock = [], covariance._store
    monkeypatch.setattr(covariance, "_store", lambda *args: made.append(stock(*args)))

    def inverse(model=None, layers=(1,), seed=0):
        with tiny.decoder(model) as decoder:
            return key_covariances(decoder, layers, seed, None)[0].inverse

    first = inverse()
    assert torch.equal(inverse(), first) and len(made) == 1
    assert torch.equal(inverse(layers=(1, 2)), first) and len(made) == 2
    other = tiny.model()
    other.model.embed_tokens.weight.data += 0.1
    assert not torch.equal(inverse(other), first) and not torch.equal(inverse(seed=1), first)
    for path in (tmp_path / "cache/statistics").iterdir():
        path.write_bytes(path.read_bytes()[:-5])
    assert torch.equal(inverse(), first) and len(made) == 5
    monkeypatch.setenv("KECAL_CACHE", str(path))
    assert torch.equal(inverse(), first)


@pytest.mark.parametrize("editor", ["memit", "rome"])
def test_text_reaches_the_edit_and_the_record(evaluate, tmp_path, editor):
    (tmp_path / "text.txt").write_text(LONG_TEXT)
    arguments = {"editor": editor, "editor.steps": 3, "mode": "batch"}
    own, given = (evaluate(arguments | more) for more in ({}, {"text": str(tmp_path / "text.txt")}))
    assert own["results"] != given["results"]
    records = (run["configs"]["counterfact_original"]["metadata"]["kecal"] for run in (own, given))
    assert ["statistics" in record for record in records] == [False, True]


@pytest.fixture
def read(tmp_path):
    def read(shape=("gpt2", 12, 768), **hparams):
        (tmp_path / "memit.yaml").write_text(yaml.safe_dump({"alg_name": "MEMIT"} | hparams))
        return make_editor("memit", Architecture(*shape), hparams=tmp_path / "memit.yaml")

    return read


def test_an_easyedit_file_sets_the_blocks(read):
    editor = read(layers=[3, 4, 5], mom2_update_weight=20000, clamp_norm_factor=0.75)
    assert (editor.layers, editor.settings.weight, editor.settings.clip) == (range(3, 6), 2e4, 0.75)
    with pytest.raises(InputError, match="blocks in a row"):
        read(layers=[3, 5])


@pytest.mark.parametrize(
    ("shape", "own"),
    [
        (("gpt2", 12, 768), {"clip": 0.75, "decay": 0.5, "steps": 25, "weight": 15_000}),
        (("gpt2", 48, 1600), {"clip": 0.75, "decay": 0.5, "steps": 20, "weight": 20_000}),
        (("llama", 30, 576), {"clip": 4, "decay": 0.001, "steps": 25, "weight": 15_000}),
    ],
)
def test_an_easyedit_file_inherits_no_tuned_value(read, shape, own):
    theirs = own | {"stop_loss": 0.05, "kl_weight": 0.0625, "essence": None, "lr": 0.5}
    assert read(shape, layers=[3]).settings.model_dump(include={*theirs}) == theirs
    given = read(shape, kl_factor=2, stop_loss=3).settings
    assert (given.kl_weight, given.stop_loss) == (2, 3)


def test_a_file_in_our_names_keeps_the_tuned_values(read):
    assert read(layer=3).settings.model_dump(include={*TUNED}) == TUNED


def test_a_batch_s_edit_does_not_depend_on_its_parts_or_batches(monkeypatch):
    def matrices(editor, **options):
        settings = SETTINGS | {"corrections": 1} if editor == "memit" else {"steps": 4, "layer": 1}
        with tiny.decoder(**options) as decoder:
            made = make_editor(editor, decoder.architecture, settings)
            edit = joint_edit(made, decoder, FACTS, (), "batch")
        return {name: delta.keys.T @ delta.values for name, delta in edit.deltas.items()}

    whole = [matrices(editor) for editor in ("memit", "rome")]
    monkeypatch.setattr("lm_eval_kecal.resuming.CPU_PART", 3)
    monkeypatch.setattr("lm_eval_kecal.editors.memit.updates.KEYS_AT_ONCE", 3)
    parted = [matrices(editor, batch_size=2) for editor in ("memit", "rome")]
    torch.testing.assert_close(parted, whole, atol=1e-3, rtol=1e-3)
