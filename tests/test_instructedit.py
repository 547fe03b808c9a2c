"""What InstructEdit adds to MEND: tasks, their instructions, and a file of its own."""

import json
from collections import Counter
from dataclasses import replace

import plain
import pytest
import tiny
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.instructedit import INSTRUCTIONS
from lm_eval_kecal.editors.mend import lessons
from lm_eval_kecal.editors.mend.forms import FORMS, dealt, form_of
from lm_eval_kecal.editors.mend.training import Trainer
from lm_eval_kecal.editors.trained import check_unseen
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.facts import Fact, FactSet
from lm_eval_kecal.facts.apart import marks

FACT, TRAINING = tiny.DEMO.facts[0], tiny.DEMO_TRAINING.facts
QUICK = tiny.MEND | {"steps": 1, "max_facts": 24}
SHAPE = Architecture("gpt2", 12, 768)


@pytest.fixture(scope="module")
def decoder():
    return tiny.decoder()


def instructedit(decoder, **settings):
    return make_editor("instructedit", decoder.architecture, QUICK | settings)


def matrices(edit):
    return {name: delta.keys.T @ delta.values for name, delta in edit.deltas.items()}


@pytest.fixture
def task(tmp_path):
    """Writes a file of facts, and gives a task that reads it."""

    def write(name, facts):
        keys = ("subject", "prompt", "target_new")
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps([{key: getattr(f, key) for key in keys} for f in facts]))
        return {name: {"instruction": f"Do {name}.", "facts": str(path)}}

    return write


@pytest.mark.parametrize(
    ("fact", "settings", "instruction"),
    [
        (FACT, {}, INSTRUCTIONS["replace"]),
        (replace(FACT, ground_truth=None), {}, INSTRUCTIONS["insert"]),
        (Fact("Peru", "Who rules Peru?", "Jane Austen"), {}, INSTRUCTIONS["question"]),
        (FACT, {"task": "insert"}, INSTRUCTIONS["insert"]),
        (FACT, {"instruction": "Say otherwise."}, "Say otherwise."),
    ],
)
def test_an_edit_is_mends_of_the_facts_tokens_behind_its_instruction(
    decoder, fact, settings, instruction
):
    with decoder:
        editor = instructedit(decoder, **settings)
        (edit,) = editor.fit(decoder, [fact], TRAINING)
        state = editor.trained(decoder, TRAINING).network.state_dict()
    instructed = replace(fact, prompt=f"{instruction}\n{fact.prompt}")
    factors = plain.mend_factors(decoder.model, tiny.tokenizer(), instructed, editor.site.modules)
    own = len(tiny.tokenizer().encode(f"{fact.prompt} {fact.target_new}")) - 1
    expected = plain.mend_updates(state, {k: [x[-own:] for x in xs] for k, xs in factors.items()})
    torch.testing.assert_close(matrices(edit), expected, atol=1e-5, rtol=1e-3)
    assert not edit.prefix and not edit.demonstrations


def test_training_takes_the_gradient_behind_the_instruction_and_asks_without_it(decoder):
    with decoder:
        site, facts = instructedit(decoder).site, TRAINING[:3]
        bare, taught = (lessons.prepare(decoder, site, facts, text) for text in (None, "Do it."))
        led = lessons.prepare(
            decoder, site, [replace(f, prompt=f"Do it.\n{f.prompt}") for f in facts]
        )
    for ours, without, behind in zip(taught, bare, led, strict=True):
        asked = (
            [p.residual for p in (x.own, *x.rewordings, *x.unrelated)] for x in (ours, without)
        )
        torch.testing.assert_close(*asked, atol=1e-4, rtol=1e-4)
        for name, pair in ours.own.factors.items():
            rows = len(without.own.factors[name].inputs)
            torch.testing.assert_close([*pair], [x[-rows:] for x in behind.own.factors[name]])


@pytest.mark.parametrize(
    ("form", "prompt", "expected", "answer"),
    [
        ("question", "The capital of Peru is", "What is the capital of Peru?", "Oslo"),
        ("question", "Peru is ruled from", "Peru is ruled from what?", "Oslo"),
        ("question", "Where is Peru run?", "Where is Peru run?", "Oslo"),
        ("replace", "Where is Peru run?", "Where is Peru run? The answer is", "Oslo"),
        ("insert", "The capital of Peru is", "The capital of Peru is", "Lima"),
    ],
)
def test_a_task_is_derived_from_a_fact(form, prompt, expected, answer):
    derived = FORMS[form](Fact("Peru", prompt, "Oslo", "Lima"))
    assert (derived.prompt, derived.target_new) == (expected, answer)


@given(st.lists(st.sampled_from(["The", "is", "are", "Who?", "Peru"]), min_size=1), st.data())
def test_any_fact_takes_any_form_and_can_still_be_known_by_its_prompt(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    subject = " ".join(words[start : data.draw(st.integers(start + 1, len(words)))])
    fact = Fact(subject, " ".join(words), "new", "old")
    for form, derive in FORMS.items():
        derived = derive(fact)
        assert form_of(derived) == form
        assert fact.prompt in (derived.prompt, *derived.paraphrases[:1])


def test_every_training_fact_goes_to_one_task():
    shares = dealt(TRAINING, list(FORMS))
    assert [len(share) for share in shares.values()] == [22, 21, 21]
    subjects = [fact.subject for share in shares.values() for fact in share]
    assert sorted(subjects) == sorted(fact.subject for fact in TRAINING)


def test_a_small_task_is_drawn_as_often_as_a_large_one(decoder, task, monkeypatch):
    drawn = Counter()
    small = {fact.subject.casefold() for fact in TRAINING[:8]}

    def count(self, examples):
        drawn.update(example.lesson.subject in small for example in examples)
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "_losses", count)
    tasks = task("small", TRAINING[:8]) | task("large", TRAINING[8:])
    with decoder, pytest.raises(KeyboardInterrupt):
        editor = instructedit(decoder, tasks=tasks, task="small", examples=256, max_facts=200)
        editor.prepare(decoder, ())
    assert drawn[True] / 256 == pytest.approx(0.5, abs=0.1)


def test_no_subject_is_learned_in_one_task_and_validated_on_in_another(decoder, task):
    tasks = task("one", TRAINING) | task("two", TRAINING[::-1])
    courses = instructedit(decoder, tasks=tasks, task="one", max_facts=200)._courses(())
    learned = {fact.subject for course in courses for fact in course.learning}
    assert learned.isdisjoint(fact.subject for course in courses for fact in course.validation)


def test_no_task_trains_on_a_fact_under_test_even_if_this_part_does_not_edit_it(decoder, task):
    # Only as a question is it a fact of the training file.
    asked = Fact("Romania", "What is the capital of Romania?", "Rome")
    under_test = FactSet("test", "1", (FACT, asked, TRAINING[9]))
    tasks = {"question": {"instruction": "Ask."}} | task("own", TRAINING[1:12])
    editor = instructedit(decoder, tasks=tasks, task="own", max_facts=200)
    experiment = Experiment(editor, train_facts="demo")
    with decoder:
        experiment.fitted(decoder, under_test, [FACT])
        trained = editor.trained(decoder, experiment.training(under_test))
        check_unseen(under_test.facts, trained.seen, trained.path)
        figures = trained.header.figures
        assert figures["training_facts"] + figures["validation_facts"] <= 62 + 10
        # Other facts under test leave these in, so the editor at hand will not do.
        experiment.fitted(decoder, tiny.DEMO, [FACT])
        with pytest.raises(InputError, match="trained on 2 of the facts under test"):
            editor.fit(decoder, under_test.facts, experiment.training(tiny.DEMO))
    assert marks(asked).isdisjoint(marks(TRAINING[0]))


def test_only_what_training_reads_makes_another_editor(decoder):
    reworded = {name: {"instruction": f"{text}!"} for name, text in INSTRUCTIONS.items()}
    with decoder:
        uses, default, unseen, other = (
            instructedit(decoder, seed=5, **settings).trained(decoder, TRAINING)
            for settings in ({"task": "insert"}, {}, {"instruction": "New."}, {"tasks": reworded})
        )
    assert uses.path == default.path == unseen.path != other.path
    assert uses.header.settings.task == "auto"


def test_the_settings_show_that_a_tasks_file_changed(decoder, task):
    first = instructedit(decoder, tasks=task("own", TRAINING), task="own").settings.model_dump()
    second = instructedit(decoder, tasks=task("own", TRAINING[1:]), task="own").settings
    assert second.model_dump() != first
    with pytest.raises(InputError, match="not the file that the sha256 of the task 'own' names"):
        instructedit(decoder, **first)


@pytest.mark.parametrize(("made", "used"), [("mend", "instructedit"), ("instructedit", "mend")])
def test_neither_editor_loads_the_others_file(decoder, made, used):
    with decoder:
        path = make_editor(made, decoder.architecture, QUICK).trained(decoder, TRAINING).path
    with pytest.raises(InputError, match=f"(?i)is no {used} editor"):
        make_editor(used, decoder.architecture, {"path": str(path)})


def test_kecal_train_stores_own_tasks_and_a_run_names_them(
    command, evaluate, tiny_folder, task, tmp_path
):
    tasks = task("places", TRAINING[:9]) | {"others": {"instruction": "Do.", "facts": "demo"}}
    hparams, output = tmp_path / "tasks.yaml", tmp_path / "editor"
    hparams.write_text(yaml.safe_dump(QUICK | {"tasks": tasks, "task": "places"}))
    typed = f"pretrained={tiny_folder},facts=demo,hparams={hparams}"
    status, _, err = command(
        "train", "instructedit", "--model_args", typed, "--device", "cpu", "-o", output
    )
    assert status == 0, err
    arguments = {"editor": "instructedit", "hparams": str(hparams)}
    cached = evaluate(arguments, tasks=["counterfact_original"])
    (tmp_path / "places.json").unlink()
    by_path = evaluate(arguments | {"editor.path": str(output)}, tasks=["counterfact_original"])
    assert cached["results"] == by_path["results"]
    first, second = (
        run["configs"]["counterfact_original"]["metadata"]["kecal"] for run in (cached, by_path)
    )
    assert first["trained"] == second["trained"] and first["train_facts"] is None
    assert {"training_facts.places", "training_facts.others"} < first["trained"].keys()
    assert second["settings"] == first["settings"] | {"path": str(output)}
    assert first["settings"]["tasks"]["places"]["instruction"] == "Do places."
    changed = {"path": str(output), "tasks": tasks | {"others": tasks["places"]}, "task": "places"}
    with pytest.raises(InputError, match=r"Leave editor\.tasks out"):
        make_editor("instructedit", Architecture.of(tiny.model().config), changed)


def test_in_sequence_it_trains_once_and_the_first_edit_is_the_single_one(decoder):
    with decoder:
        editor = instructedit(decoder)
        experiment = Experiment(editor, tiny.DEMO, mode="sequential", edit_count=2)
        joint, used = experiment.joint_edit(decoder), editor.describe_training()
        (first,) = editor.fit(decoder, [FACT], experiment.training(tiny.DEMO))
    assert editor.describe_training() == used
    for name, delta in first.deltas.items():
        torch.testing.assert_close(joint.deltas[name].keys[: len(delta.keys)], delta.keys)


OWN = {"instruction": "Do.", "facts": "demo"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "questoin"}, "Did you mean 'question'"),
        ({"task": "insert", "instruction": "Do."}, "not both"),
        ({"instruction": " "}, "at least 1 character"),
        ({"max_facts": 23}, "3 tasks need editor.max_facts=24"),
        ({"tasks": {}}, "at least 1 item"),
        ({"tasks": {"own": "Do."}}, "write a task as"),
        ({"tasks": {"own": {"instruction": "Do.", "file": "demo"}}}, "write a task as"),
        ({"tasks": {"own": {"instruction": "Do."}}}, "'own' has no facts"),
        ({"tasks": {"auto": OWN}}, "Rename"),
        ({"tasks": {"own": OWN}}, r"set editor\.task to one of own"),
        ({"tasks": {"own": OWN | {"facts": "zsre"}}, "task": "own"}, "'own'.*no training split"),
        ({"tasks": {"own": OWN | {"facts": "gone.json"}}, "task": "own"}, "'own'.*No facts named"),
    ],
)
def test_bad_tasks_are_refused_before_a_model_loads(settings, message):
    with pytest.raises(InputError, match=message):
        make_editor("instructedit", SHAPE, settings)


def test_a_task_with_too_few_facts_is_named(decoder):
    with decoder, pytest.raises(InputError, match=r"task 'insert'.*8 subjects, and has 7"):
        instructedit(decoder).fit(decoder, [FACT], TRAINING[:23])
