"""editor=easyedit, on a stand-in package and, where it is on PYTHONPATH, on EasyEdit itself."""

import copy
import sys
from importlib.util import find_spec

import plain
import pytest
import tiny
import torch
import yaml

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.easyedit import clone
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score
from lm_eval_kecal.testing.contract import EditorContract, state

REAL = find_spec("easyeditor")
FACTS = tiny.DEMO.facts[:2]
# As EasyEdit's methods do, it writes in place, draws random numbers and keeps state in a global.
STAND_IN = """
import dataclasses, torch, yaml

CALLS = []

@dataclasses.dataclass
class FTHyperParams:
    alg_name: str
    device: str
    then: str = ""

    @classmethod
    def from_hparams(cls, path):
        with open(path) as file:
            return cls(**yaml.safe_load(file))

def apply_ft_to_model(model, tok, requests, hparams, **options):
    CALLS.append(None)
    assert model.config._attn_implementation == "sdpa"
    weight = [w for name, w in model.named_parameters() if "mlp" in name and w.ndim == 2][-1]
    texts = [f"{r['prompt']} {r['target_new']}" for r in requests]
    batch = tok(texts, padding=True, return_tensors="pt")
    model(**batch, labels=batch.input_ids).loss.backward()
    weight.data -= 0.1 * len(CALLS) * torch.rand(()) * weight.grad
    exec(hparams.then)
    return model, {}
"""


@pytest.fixture(scope="class")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    (folder / "easyeditor/models").mkdir(parents=True)
    (folder / "easyeditor/models/ft.py").write_text(STAND_IN)
    for package in ("easyeditor", "easyeditor/models"):
        (folder / package / "__init__.py").write_text("import a_vision_library")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield


def editor_for(model, **settings):
    return make_editor("easyedit", Architecture.of(model.config), settings)


class TestContract(EditorContract):
    editor, architectures = "easyedit", ("gpt2",)

    @pytest.fixture(scope="class")
    @classmethod
    def editor_settings(cls, stand_in):
        return {"alg_name": "FT"}


@pytest.mark.usefixtures("stand_in")
class TestStandIn:
    @pytest.mark.parametrize(
        ("then", "error", "words"),
        [
            ("raise KeyboardInterrupt", KeyboardInterrupt, None),
            ("torch.load('P.pt')", InputError, "pickle P.pt"),
            ("weight.data /= 0", NumericsError, "not finite"),
            ("model.lm_head.register_forward_hook(lambda m, x, y: 2 * y)", InputError, "more than"),
        ],
    )
    def test_a_failure_after_writing_leaves_the_model_as_it_was(self, then, error, words):
        model = tiny.model()
        weights, before = copy.deepcopy(model.state_dict()), state(model)
        with pytest.raises(error, match=words), tiny.decoder(model) as decoder:
            editor_for(model, alg_name="FT", then=then).fit(decoder, FACTS)
        assert state(model) == before
        assert all(torch.equal(weights[name], now) for name, now in model.state_dict().items())

    def test_a_sequence_builds_on_earlier_edits_and_keeps_the_methods_state(self):
        with tiny.decoder() as decoder:
            editor = editor_for(decoder.model, alg_name="FT", then="weight.data += len(CALLS)")
            edit = joint_edit(editor, decoder, FACTS, (), "sequential")
        ((name, weight),) = edit.weights.items()
        change = weight - decoder.model.get_parameter(name)
        assert change.mean().item() == pytest.approx(1 + 2, abs=0.1)

    def test_a_run_records_the_file_and_the_clone(self, evaluate, tmp_path):
        (tmp_path / "ft.yaml").write_text("alg_name: FT\ndevice: 3\nthen: pass")
        results = evaluate({"editor": "easyedit", "hparams": tmp_path / "ft.yaml"}, limit=2)
        record = results["configs"]["counterfact_original"]["metadata"]["kecal"]
        assert record["settings"] == {"alg_name": "FT", "random_seed": 0, "then": "pass"}
        assert record["editor_from"]["package"] == "easyeditor"

    @pytest.mark.parametrize(
        ("settings", "words"),
        [
            ({}, "needs hparams="),
            ({"alg_name": "GRACE"}, "does not run GRACE"),
            ({"alg_name": "MEND"}, "pickle"),
            ({"alg_name": "FT", "typo": 1}, "refuses these settings.*typo"),
            ({"alg_name": "ROME"}, "Cannot import models/rome"),
        ],
    )
    def test_refusals(self, settings, words):
        with pytest.raises(InputError, match=words):
            editor_for(tiny.model(), **settings)


def test_without_the_clone_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "easyeditor", None)
    with pytest.raises(InputError, match=r"git clone .*PYTHONPATH"):
        editor_for(tiny.model(), alg_name="ROME")


SEARCH = {"layers": [1], "v_loss_layer": 3, "v_num_grad_steps": 5}


@pytest.mark.skipif(REAL is None, reason="needs a clone of zjunlp/EasyEdit on PYTHONPATH")
@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("ROME/gpt2-xl", SEARCH),
        ("R-ROME/gpt2-xl", SEARCH),
        ("FT/gpt2-xl", {"num_steps": 5}),
        ("LoRA/llama-7b", {"num_steps": 5, "lora_type": "lora", "target_modules": ["c_attn"]}),
    ],
)
def test_scores_are_those_of_easyedits_own_edited_model(file, changes, tmp_path):
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer()
    values = yaml.safe_load((clone.find_clone().parent / f"hparams/{file}.yaml").read_text())
    values |= changes | {"device": "cpu"}
    (tmp_path / "hparams.yaml").write_text(yaml.safe_dump(values))
    editor = make_editor("easyedit", Architecture.of(model.config), {}, tmp_path / "hparams.yaml")
    with tiny.decoder(model) as decoder:
        pairs = zip(FACTS, editor.fit(decoder, FACTS), strict=True)
        scores = score(decoder, [Probe(f.prompt, f" {f.target_new}", edit) for f, edit in pairs])
    for fact, found in zip(FACTS, scores, strict=True):
        module = clone.fresh_import(editor.clone, editor.method)
        hparams = clone.their_hparams(module, editor.method, values)
        torch.manual_seed(0)
        apply = getattr(module, editor.method.function)
        theirs, _ = apply(copy.deepcopy(model), tokenizer, [dict(vars(fact))], hparams)
        text = tokenizer, fact.prompt, f" {fact.target_new}"
        expected = plain.loglikelihood(theirs.eval(), *text)
        assert found.loglikelihood == pytest.approx(expected, abs=1e-3)
        assert abs(expected - plain.loglikelihood(model, *text)) > 0.01
