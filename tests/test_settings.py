import pytest
from transformers import BloomConfig

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.errors import InputError

GPT2 = Architecture("gpt2", 12, 768)
EASYEDIT = """
alg_name: "ROME"
model_name: ./hugging_cache/gpt2
device: 0
layers: [4]
fact_token: subject_last
v_num_grad_steps: 25
v_lr: 5e-1
v_weight_decay: 1e-3
clamp_norm_factor: 3
kl_factor: 0.1
mom2_adjustment: false
context_template_length_params: [[5, 10]]
rewrite_module_tmp: "transformer.h.{}.mlp.c_proj"
"""


@pytest.fixture
def from_file(tmp_path):
    def settings(text, editor="rome", encoding="utf-8", **single):
        (tmp_path / "hparams.yaml").write_text(text, encoding=encoding)
        return make_editor(editor, GPT2, single, tmp_path / "hparams.yaml").settings

    return settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_easyedits_names_are_understood(from_file, encoding):
    expected = {
        "variant": "easyedit",
        "layer": 4,
        "steps": 25,
        "lr": 0.5,
        "decay": 0.001,
        "clip": 3,
        "kl_weight": 0.1,
        "context_templates": None,
        "context_lengths": ((5, 10),),
    }
    assert from_file(EASYEDIT, encoding=encoding).model_dump(include=set(expected)) == expected
    ike = from_file("alg_name: IKE\nk: 5\nsentence_model_name: here\nresults_dir: x", "ike")
    assert (ike.demonstrations, ike.retriever) == (5, "here")


def test_single_settings_win_over_the_file_and_the_file_over_defaults(from_file):
    settings = from_file("alg_name: ROME\nlayer: 5\nsteps: 7", steps=9)
    assert (settings.layer, settings.steps, settings.variant) == (5, 9, "guarded")


def test_mom2_adjustment_asks_for_the_statistics_of_text(from_file):
    assert from_file(EASYEDIT).covariance is None
    assert from_file(EASYEDIT.replace("false", "true")).covariance == "text"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("layer: [", "Cannot read"),
        ("layer: !!python/object/apply:int ['3']", "Cannot read"),
        ("layer: 3\nlayer: 4", "sets layer twice"),
        ("layer: 3\nlayers: [4]", "same setting"),
        ("step: 3", "Did you mean 'steps'"),
        ("alg_name: MEMIT", "for MEMIT"),
        ("layers: [3, 4]", "one layer"),
        (EASYEDIT.replace("adjustment: false", "adjustment: maybe"), "true or false"),
        (EASYEDIT.replace("subject_last", "last"), "fact_token"),
        (EASYEDIT.replace("transformer.h", "model.layers"), "pretrained="),
        ("essence: A friend is", "once, for the subject"),
        ("context_templates: ['So. {}']", "first must be"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(from_file, text, message):
    with pytest.raises(InputError, match=message):
        from_file(text)


@pytest.mark.parametrize(
    ("editor", "settings", "message"),
    [
        ("grace", {}, "Valid: none, rome, ike"),
        ("rome", {"leyer": 1}, "Valid: layer, steps, lr"),
        ("none", {"layer": 1}, "editor=none: 'layer'"),
        ("rome", {"layer": 11}, "below 11"),
        ("rome", {"layer": True}, "layer=True"),
        ("rome", {"lr": float("nan")}, "lr=nan"),
        ("rome", {"variant": "new"}, "'r-rome'"),
        ("ike", {"copy_weight": 0, "update_weight": 0, "retain_weight": 0}, "above 0"),
    ],
)
def test_bad_settings_are_refused_with_the_valid_ones(editor, settings, message):
    with pytest.raises(InputError, match=message):
        make_editor(editor, GPT2, settings)


def test_a_seed_is_never_accepted_without_effect():
    assert make_editor("rome", GPT2, {"seed": 1}).settings.context_templates is None


def test_unsupported_models_are_refused_by_name():
    with pytest.raises(InputError, match=r"architecture 'bloom'.*gpt2, gpt_neox"):
        Architecture.of(BloomConfig())
    with pytest.raises(InputError, match="mixtral is a mixture-of-experts"):
        make_editor("rome", Architecture("mixtral", 32, 4096))


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        (Architecture("llama", 32, 4096), (5, 25, 0.5, 0.001)),
        (Architecture("gpt2", 48, 1600), (17, 20, 0.5, 0.5)),
        (Architecture("phi", 40, 2560), (8, 40, "auto", 0.5)),
        (Architecture("phi", 2, 16), (0, 40, "auto", 0.5)),
    ],
)
def test_defaults_are_published_or_follow_the_rule(architecture, expected):
    settings = make_editor("rome", architecture).settings
    assert (settings.layer, settings.steps, settings.lr, settings.decay) == expected
