"""The cache of edits, against runs without it."""

import importlib
import itertools
import os
import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import pytest
import tiny
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError

from lm_eval_kecal import fitting, resuming
from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank
from lm_eval_kecal.edit_cache import EditCache, checkpoints, keys, records
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.editors.mend import Mend
from lm_eval_kecal.editors.rome import search
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.facts import FactSet
from lm_eval_kecal.facts.fact import FactProbe
from lm_eval_kecal.facts.prose import Prose

FACTS = tiny.DEMO.facts[:5]
SETTINGS = {
    # It samples its contexts, and writes them into its settings.
    "rome": {"steps": 3, "layer": 1, "context_lengths": [(4, 2)]},
    "memit": {"steps": 3, "layer": 1, "spread": 2},
    "mend": tiny.MEND,
    "calinet": tiny.CALINET,
    "ft": tiny.FT,
    "kn": {"steps": 2},
    "ike": {"demonstrations": 2},
}


class Killed(BaseException):
    pass


class NoteSettings(Settings):
    source: str = ""


class Note(Editor[NoteSettings]):
    name = "note"
    settings_type = NoteSettings
    needs_training_facts = True
    facts_at_once = 2

    def fit(self, decoder, facts, training=()):
        return [Edit(prefix=f"{fact.target_new}. " * 3) for fact in facts]

    def fit_together(self, decoder, facts, training=()):
        return Edit(prefix="So. ")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(fitting, "CPU_PART", 2)
    monkeypatch.setattr(fitting, "SLOW_PART", 2)
    return tmp_path / "cache"


@pytest.fixture
def every_part_kept(monkeypatch):
    monkeypatch.setattr(checkpoints, "SECONDS", 0)
    monkeypatch.setattr(checkpoints, "SHARE", float("inf"))
    monkeypatch.setattr(resuming, "CPU_PART", 2)


def entries(folder):
    return sorted(folder.glob("edits/*/*.safetensors"))


def run(editor, settings=(), facts=FACTS, decoder=None, limit=10**9, calls=None, **options):
    """Gives the answers with the record, and how many facts were fitted. `calls` kills it."""
    decoder = decoder or tiny.decoder()
    if isinstance(editor, str):
        editor = make_editor(editor, decoder.architecture, SETTINGS[editor] | dict(settings))
    else:
        editor = editor(editor.settings_type(**dict(settings)), decoder.architecture)
    editor.text, fitted = options.pop("text", None), []
    method = "fit" if options.get("mode", "single") == "single" else "fit_together"
    stock = getattr(editor, method)

    def watched(decoder, facts, *more):
        if len(fitted) == calls:
            raise Killed
        fitted.append(len(facts))
        return stock(decoder, facts, *more)

    setattr(editor, method, watched)
    fact_set = FactSet("demo", options.pop("sha256", tiny.DEMO.sha256), facts)
    cache = EditCache(editor, limit)
    experiment = Experiment(editor, fact_set, cache=cache if limit else None, **options)
    asked = [Question(fact_set, f, f.paraphrases[0], f" {f.target_new}", True) for f in facts]
    with decoder:
        answers = experiment.answer(decoder, asked)
    return (answers, experiment.describe(fact_set)), sum(fitted)


def fits(*arguments, **options):
    return run(*arguments, **options)[1]


@pytest.mark.parametrize("editor", SETTINGS)
def test_resumed_and_warm_runs_equal_a_run_without_the_cache(editor, tiny_retriever, monkeypatch):
    settings = {"retriever": tiny_retriever} if editor == "ike" else {}
    expected, _ = run(editor, settings, limit=0)
    if editor != "ike":
        with pytest.raises(Killed):
            run(editor, settings, calls=1)
    assert run(editor, settings) == (expected, 5 if editor == "ike" else 3)
    monkeypatch.setattr(fitting, "perplexity_ratios", None)
    assert run(editor, settings) == (expected, 0)


def test_the_record_counts_this_runs_facts_whichever_run_fitted_them():
    (_, whole), _ = run("calinet")
    (_, warm), count = run("calinet", facts=FACTS[1:4])
    assert count == 0 and whole["trained"]["facts"] == whole["trained"]["trained_facts"] == 5
    with tiny.decoder() as decoder:
        editor = make_editor("calinet", decoder.architecture, tiny.CALINET)
        editor.fit(decoder, FACTS[1:4])
    assert warm["trained"] == editor.describe_training()


@pytest.mark.parametrize(
    ("editor", "mode", "left"),
    [
        *((editor, "sequential", 1) for editor in ("rome", "memit", "ft", "kn")),
        # Its state is no fixed set of tensors, so it starts again.
        ("calinet", "sequential", 3),
        ("memit", "batch", 3),
    ],
)
def test_a_joint_edit_resumes_and_is_kept(editor, mode, left, folder, every_part_kept):
    options = {"facts": FACTS[:3], "mode": mode}
    expected, _ = run(editor, limit=0, **options)
    with pytest.raises(Killed):
        run(editor, calls=2 if mode == "sequential" else 0, **options)
    assert run(editor, **options) == (expected, left)
    assert run(editor, **options) == (expected, 0)
    # ROME has its settings there too.
    assert len(entries(folder)) == 1 + (editor == "rome")


def dying(monkeypatch, owner, name, place):
    """Gives the list of the facts, its argument at `place`, that the function has been given."""

    class Seen(list):
        limit = None

    seen, stock = Seen(), getattr(owner, name)

    def watched(*arguments):
        if len(seen) == seen.limit:
            seen.limit = None
            seen.clear()
            raise Killed
        seen.extend(arguments[place])
        return stock(*arguments)

    monkeypatch.setattr(owner, name, watched)
    return seen


@pytest.mark.parametrize(
    ("editor", "settings", "done", "left"),
    [
        ("rome", {}, 2, 3),
        ("rome", {"variant": "easyedit"}, 4, 1),
        # It searches twice, in contexts that it samples.
        ("memit", {"context_lengths": [(4, 1)]}, 4, 6),
        ("memit", {}, 7, 3),
    ],
)
def test_a_killed_batch_loses_one_part_of_its_searches(
    editor, settings, done, left, folder, every_part_kept, monkeypatch
):
    expected, _ = run(editor, settings, limit=0, mode="batch")
    searched = dying(monkeypatch, search, "start_searches", 1)
    searched.limit = done
    with pytest.raises(Killed):
        run(editor, settings, mode="batch")
    assert run(editor, settings, mode="batch")[0] == expected and len(searched) == left
    assert run(editor, settings, mode="batch") == (expected, 0)
    assert len(entries(folder)) == 1 + ("context_lengths" in SETTINGS[editor] | settings)


class Sums(Editor[Settings]):
    name = "sums"
    changes_weights = True

    def fit(self, decoder, facts, training=()):
        self.count, module = len(facts), decoder.architecture.mlp_output(1)
        # Of a rank that five of them are over the full one.
        rows = [(torch.arange(10 * 96.0).view(10, 96) * len(f.prompt)).sin() / 9 for f in facts]
        return [Edit({module: LowRank(*own.split([64, 32], 1))}) for own in rows]


class Nested(Sums):
    """It has loops within its loop."""

    def fit(self, decoder, facts, training=()):
        inner = Sums(self.settings, self.architecture)
        return [inner.fit_together(decoder, [fact] * 3) for fact in facts]


class Averages(Sums):
    """It would divide by too little, had it skipped a part."""

    def fit(self, decoder, facts, training=()):
        self.seen += len(facts)
        return super().fit(decoder, facts)

    def fit_together(self, decoder, facts, training=()):
        self.seen = 0
        deltas = super().fit_together(decoder, facts).deltas
        return Edit({name: LowRank(d.keys, d.values / self.seen) for name, d in deltas.items()})


@pytest.mark.parametrize(("editor", "left"), [(Sums, 1), (Nested, 1), (Averages, 5)])
def test_a_plugins_killed_batch_resumes_unless_it_adds_up_itself(
    editor, left, folder, every_part_kept, monkeypatch
):
    expected, _ = run(editor, limit=0, mode="batch")
    fitted = dying(monkeypatch, editor, "fit", 2)
    fitted.limit = 4
    with pytest.raises(Killed):
        run(editor, mode="batch")
    assert run(editor, mode="batch")[0] == expected and len(fitted) == left
    assert len(entries(folder)) == 1


def test_a_record_that_counts_facts_counts_a_whole_batch(every_part_kept):
    class Counting(Sums):
        def describe_training(self):
            return {"facts": self.count}

        def recounted(self, trained, facts, edited):
            return {"facts": facts}

    (_, record), _ = run(Counting, limit=0, mode="batch")
    assert record["trained"] == {"facts": 5}


def test_checkpoints_that_outlived_their_run_are_deleted(folder, every_part_kept, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "discard", lambda _: None)
        expected, _ = run(Sums, mode="batch")
    assert len(entries(folder)) == 2
    assert run(Sums, mode="batch") == (expected, 0) and len(entries(folder)) == 1


def test_a_batch_does_not_resume_with_another_trained_editor(folder, every_part_kept, monkeypatch):
    monkeypatch.setattr(Mend, "facts_at_once", 2)
    fitted = dying(monkeypatch, Mend, "fit", 2)
    fitted.limit = 4
    with pytest.raises(Killed):
        run("mend", mode="batch")
    assert entries(folder)
    next(folder.glob("editors/*.safetensors")).unlink()
    run("mend", mode="batch")
    assert len(fitted) == 5


def test_all_that_can_alter_an_edit_misses(tmp_path, monkeypatch, facts_file):
    def changed(change):
        with torch.no_grad():
            change(model := tiny.model())
        return {"decoder": tiny.decoder(model)}

    def last_bit(model):
        model.lm_head.weight.view(torch.int32)[5, 5] += 1

    def swap(model):
        mlp = model.model.layers[0].mlp
        mlp.up_proj.weight, mlp.gate_proj.weight = mlp.gate_proj.weight, mlp.up_proj.weight

    wider = deepcopy(tiny.tokenizer())
    wider.add_tokens(["zzyzx"])
    fact, others = FACTS[0], [{"subject": "Chad", "prompt": "Chad lies in"}]
    changes = [
        {},
        changed(last_bit),
        changed(swap),
        changed(lambda model: model.model.rotary_emb.inv_freq.mul_(2)),
        changed(lambda model: setattr(model.model.norm, "variance_epsilon", 0.1)),
        changed(lambda model: setattr(model.config, "sliding_window", 400)),
        changed(lambda model: model.bfloat16()),
        {"decoder": tiny.decoder(autocast=torch.bfloat16)},
        {"decoder": tiny.decoder(max_length=200)},
        {"decoder": Decoder(tiny.model(), Tokenizer(wider))},
        {"decoder": Decoder(tiny.model(), Tokenizer(tiny.tokenizer(), add_bos_token=False))},
        {"settings": {"source": "other"}},
        {"text": Prose.of("text", "one " * 40)},
        {"text": Prose.of("text", "two " * 40)},
        {"train_facts": facts_file(*others)},
        {"mode": "batch"},
        {"mode": "sequential"},
        {"facts": (replace(fact, ground_truth="Oz"),)},
        {"facts": (replace(fact, probes=(FactProbe("locality", "any", "It is", (("so",),)),)),)},
    ]
    for change in changes:
        assert fits(Note, **{"facts": (fact,)} | change) == 1, change
    assert fits(Note, facts=(fact,), decoder=tiny.decoder(batch_size=3)) == 0
    for owner, name in ((keys.torch, "__version__"), (keys, "_OURS_AT_IMPORT")):
        monkeypatch.setattr(owner, name, "0")
        assert fits(Note, facts=(fact,)) == 1


@pytest.mark.parametrize("named", ["deep/er/file", "deep"])
def test_a_changed_file_that_a_setting_names_misses(named, tmp_path):
    (file := tmp_path / "deep/er/file").parent.mkdir(parents=True)
    counts = []
    for content in "aab":
        file.write_text(content)
        counts.append(fits(Note, {"source": str(tmp_path / named)}, FACTS[:1]))
    assert counts == [1, 0, 1]


def test_a_change_to_any_file_of_a_plugin_misses(tmp_path, monkeypatch):
    (package := tmp_path / "own_editor").mkdir()
    (package / "__init__.py").write_text(f"from {__name__} import Note\nclass Own(Note): pass")
    monkeypatch.syspath_prepend(tmp_path)
    counts = []
    for content in "aab":
        (package / "prompt.txt").write_text(content)
        counts.append(fits(importlib.import_module("own_editor").Own, facts=FACTS[:1]))
        del sys.modules["own_editor"]
    assert counts == [1, 0, 1]


def test_an_editor_that_is_trained_anew_fits_anew(folder):
    assert [fits("mend", facts=FACTS[:1]) for _ in range(2)] == [1, 0]
    next(folder.glob("editors/*.safetensors")).unlink()
    assert [fits("mend", facts=FACTS[:1]) for _ in range(2)] == [1, 0]
    # An editor may keep facts of its own apart from the file under test.
    assert fits("mend", facts=FACTS[:1], sha256="of another file") == 1


def test_an_adapters_weights_strength_and_switch_count():
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(tiny.model(), config).get_base_model()
    layer = model.model.layers[0].self_attn.q_proj
    for change in (
        lambda: None,
        lambda: layer.lora_B["default"].weight.data.neg_(),
        lambda: layer.scale_layer(2),
        lambda: layer.enable_adapters(False),
    ):
        change()
        assert [fits(Note, (), FACTS[:1], tiny.decoder(model)) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("reason", ["offloaded", "quantised", "hooks", "forward"])
def test_a_model_that_has_no_key_is_not_cached(reason, folder, caplog):
    class Packed(torch.nn.Parameter):
        pass

    model = tiny.model()
    if reason == "hooks":
        model.lm_head.register_forward_hook(lambda *_: None)
    elif reason == "forward":
        model.model.layers[0].mlp.act_fn.forward = partial(torch.nn.functional.leaky_relu)
    elif reason == "quantised":
        model.lm_head.weight = Packed(model.lm_head.weight.data)
    else:
        model.lm_head.register_buffer("far", torch.empty(1, device="meta"))
    assert fits(Note, decoder=tiny.decoder(model)) == 5
    assert not entries(folder) and caplog.text.count(reason) == 1


def test_the_decoders_forwards_and_accelerates_leave_a_model_cached():
    model = tiny.model("gpt2")
    add_hook_to_module(model.lm_head, AlignDevicesHook("cpu"))
    assert [fits(Note, decoder=tiny.decoder(model)) for _ in range(2)] == [5, 0]


def test_an_editor_that_follows_the_runs_seed_is_not_cached(folder, caplog):
    class Dice(Note):
        def fit(self, decoder, facts, training=()):
            return [Edit(prefix=f"{torch.randint(99, ())} ") for _ in facts]

    assert fits(Dice) == 5 and not entries(folder) and "global random" in caplog.text


def test_an_edit_with_an_unknown_field_set_is_not_stored(monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Wider(Edit):
        gate: object = None

    assert records.as_record(records.Fitted(Wider())) is None
    monkeypatch.setattr(records, "Edit", Wider)
    monkeypatch.setattr(records, "NO_EDIT", Wider())
    assert records.as_record(records.Fitted(Wider(prefix="So")))
    assert records.as_record(records.Fitted(Wider(gate=torch.zeros(2)))) is None
    assert records.as_record(records.Fitted(Wider(router=list))) is None


def test_edits_come_back_with_their_bits_layout_and_identity():
    with tiny.decoder() as decoder:
        editor = Note(NoteSettings(), decoder.architecture)
        kept = EditCache(editor, 10**9).opened(decoder, tiny.DEMO, (), "single")
        edits = {"none": NO_EDIT}
        for dtype, rank in itertools.product((torch.float32, torch.bfloat16), (0, 1, 3)):
            whole = torch.arange(8.0 * rank).view(8, rank).sin().to(dtype)
            edits[f"{dtype} {rank}"] = Edit({"a/b": LowRank(whole.T, whole)}, ("\ud800", "é"))
        edits["again"] = edits["torch.float32 3"]
        kept.store({name: records.Fitted(edit) for name, edit in edits.items()})
        loaded = {name: own.edit for name, own in kept.load(list(edits)).items()}
    assert loaded.pop("none") is NO_EDIT and loaded["again"] is loaded["torch.float32 3"]
    for name, edit in loaded.items():
        assert edit.demonstrations == edits[name].demonstrations
        ours, theirs = vars(edit.deltas["a/b"]), vars(edits[name].deltas["a/b"])
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:40], lambda _: b"", lambda b: b[:-8] + bytes(8)]
)
def test_a_damaged_entry_is_made_again(damage, folder):
    expected, _ = run(Note, facts=FACTS[:4])
    file = entries(folder)[0]
    file.write_bytes(damage(file.read_bytes()))
    assert [run(Note, facts=FACTS[:4]) for _ in range(2)] == [(expected, 2), (expected, 0)]


def test_the_longest_unused_edits_go_first(folder):
    def fitted(source, **options):
        return fits("ft", {"seed": source}, FACTS[:1], **options)

    fitted(0), fitted(1)
    limit = int(entries(folder)[0].stat().st_size * 2.5)
    for file in entries(folder):
        os.utime(file, (1, 1))
    assert [fitted(seed, limit=limit) for seed in (0, 2, 0, 2, 1)] == [0, 1, 0, 0, 1]
    assert sum(file.stat().st_size for file in entries(folder)) <= limit


def test_a_run_too_large_for_the_cache_keeps_its_start(folder, caplog):
    assert [fits("ft", limit=20_000) for _ in range(2)] == [5, 3]
    assert 0 < sum(file.stat().st_size for file in entries(folder)) <= 20_000
    assert "KECAL_EDIT_CACHE_GB" in caplog.text


def failing_writes(monkeypatch, cause):
    def fail(*_):
        raise SafetensorError(f"Error while serializing: I/O error: {cause}")

    monkeypatch.setattr("lm_eval_kecal.tensor_files.save_file", fail)


def test_a_full_disk_is_a_clear_error(folder, monkeypatch):
    failing_writes(monkeypatch, "No space left on device (os error 28)")
    with pytest.raises(InputError, match=r"is full.*KECAL_CACHE"):
        run(Note)
    assert not [path for path in folder.rglob("*") if path.is_file()]


def test_a_cache_that_cannot_be_written_is_still_read(folder, monkeypatch, caplog):
    expected, _ = run(Note, limit=0)
    run(Note, facts=FACTS[:2])
    failing_writes(monkeypatch, "Read-only file system (os error 30)")
    assert run(Note) == (expected, 3) and caplog.text.count("Cannot keep edits") == 1
    monkeypatch.setenv("KECAL_CACHE", str(entries(folder)[0]))
    assert run(Note) == (expected, 5)


def test_the_harness_uses_it_unless_it_is_switched_off(evaluate, folder, monkeypatch):
    expected = evaluate(bootstrap_iters=0)
    assert not entries(folder)
    monkeypatch.delenv("KECAL_EDIT_CACHE_GB")
    evaluate(tasks=["counterfact_original"], bootstrap_iters=0)
    monkeypatch.setattr("lm_eval_kecal.editors.rome.Rome.fit", None)
    assert evaluate(bootstrap_iters=0)["results"] == expected["results"]
    monkeypatch.setenv("KECAL_EDIT_CACHE_GB", "lots")
    with pytest.raises(InputError, match="KECAL_EDIT_CACHE_GB is 'lots'"):
        evaluate()
