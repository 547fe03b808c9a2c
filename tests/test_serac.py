"""SERAC: which prompts are in scope, who answers them, and the trained editor's file."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import plain
import pytest
import stock_tasks
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel

from lm_eval_kecal.edit import NO_EDIT, Edit, LowRank, applied, routed
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.base import NoEditor, Settings
from lm_eval_kecal.editors.retrieval import RETRIEVER, Encoder
from lm_eval_kecal.editors.serac import lessons, stored
from lm_eval_kecal.editors.serac.answering import answering, train_adapter
from lm_eval_kecal.editors.serac.memory import Memory
from lm_eval_kecal.editors.serac.mentions import find, words_of
from lm_eval_kecal.editors.serac.scope import Classifier
from lm_eval_kecal.editors.serac.scope_training import train_heads
from lm_eval_kecal.editors.serac.settings import SeracSettings
from lm_eval_kecal.editors.serac.wordings import wordings
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, demo_prose, load_facts, load_train_facts
from lm_eval_kecal.facts.triples import _core
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score

FACTS, TRAINING = tiny.DEMO.facts[:3], tiny.DEMO_TRAINING.facts
TOKENIZER = tiny.tokenizer("pieces")
ELSEWHERE = "The opposite of hot is"


@pytest.fixture(scope="module")
def settings(tiny_retriever):
    # A rate at which three steps show in every score.
    return tiny.SERAC | {"retriever": tiny_retriever, "lr": 0.05}


@pytest.fixture(scope="module")
def model_args(settings):
    return {"editor": "serac"} | {f"editor.{name}": value for name, value in settings.items()}


@pytest.fixture(scope="module")
def trained(settings):
    with tiny.decoder(style="pieces") as decoder:
        return make_editor("serac", decoder.architecture, settings).trained(decoder, TRAINING)


def fit(settings, facts=FACTS, model=None, training=TRAINING, **options):
    with tiny.decoder(model, "pieces", **options) as decoder:
        return make_editor("serac", decoder.architecture, settings).fit(decoder, facts, training)


@pytest.mark.parametrize(
    ("subject", "text", "frame"),
    [
        ("Peru", "Peru's capital is", "X's capital is"),
        ("Martín Solares", "The job of MARTIN SOLARES is", "The job of X is"),
        ("Ray Wietecha", "Did Raymond Walter Wietecha die in", "Did X die in"),
        ("canton of Ax", "The capital of canton of Ax is", "The capital of X is"),
        ("Heat (film)", "It rained. Heat (film) was made by", "X was made by"),
        ("C++", "Unlike C, C++ was made by", "Unlike C, X was made by"),
        ("Peru", "The capital of Chile is", None),
        ("?!", "The author of ?! is", None),
    ],
)
def test_the_subject_is_blanked_in_any_spelling(subject, text, frame):
    mention = find(words_of(subject), text)
    assert (mention and mention.frame) == frame


def test_it_tells_rewordings_from_other_relations_and_other_subjects(knowedit):
    encoder = Encoder(RETRIEVER, torch.device("cpu"))
    learning, _ = lessons.split(load_train_facts("counterfact", tiny.DEMO).facts, 500, seed=0)
    classifier = Classifier(train_heads(learning, wordings(), encoder, 100, seed=0), encoder)
    facts = [
        Fact("Ada Quill", "The name of the father of Ada Quill is", "Tom Reed"),
        Fact("Ada Quill", "The place of birth of Ada Quill is", "Oslo"),
        Fact("1990 Harbour Cup", "1990 Harbour Cup is followed by", "Lent"),
    ]
    expected = {
        "Ada Quill's dad was a man called": 0,
        "The name of the father of Ada M. Quill is": 0,
        "In which town was Ada Quill born?": 1,
        "The capital of Peru is Lima\n\nAda Quill's birthplace is": 1,
        "1990 Harbour Cup had as its successor": 2,
        "The name of the mother of Ada Quill is": None,
        "The place of death of Ada Quill is": None,
        "The place of birth of Ada Quill, which is not Oslo, is": None,
        "The place of birth of Ada Quill is Rome\n\nThe capital of Peru is": None,
        "The place of birth of Bruno Quill is": None,
        "1990 Harbour Cup follows": None,
        "1991 Harbour Cup is followed by": None,
    }
    crowd = [Fact(f"Club {n}", f"The founder of Club {n} is", "Eve") for n in range(10_000)]
    expected["Who founded Club 7312?"] = len(facts) + 7312
    recalled = Memory(facts + crowd, classifier).recall([*expected])
    assert dict(zip(expected, recalled, strict=True)) == expected


def test_many_facts_take_a_query_if_and_only_if_one_would_alone(trained):
    words = st.lists(st.sampled_from(["Ada", "Adam", "Quill", "7", "é", "?", "of"]), max_size=3)
    names = words.map(" ".join).filter(bool)
    facts = st.builds(
        lambda name, end: Fact(name, name + end, "x"), names, st.text(" is", max_size=3)
    )
    queries = st.tuples(names, st.text(max_size=4)).map(" ".join)

    @given(st.lists(facts, min_size=1, max_size=5, unique_by=lambda f: f.prompt), queries)
    def check(held, query):
        own, recalled = Memory(held, trained.classifier).recall([held[0].prompt, query])
        alone = [
            i for i, f in enumerate(held) if Memory([f], trained.classifier).recall([query]) == [0]
        ]
        assert own == 0
        assert recalled in (alone or [None])

    check()


@pytest.mark.parametrize("mode", ["batch", "sequential"])
def test_the_latest_stored_fact_answers_and_all_else_is_the_base_models(settings, trained, mode):
    facts = [*FACTS, replace(FACTS[0], target_new="the sea")]
    with tiny.decoder(style="pieces") as decoder:
        editor = make_editor("serac", decoder.architecture, settings)
        edit = joint_edit(editor, decoder, facts, TRAINING, mode)
        outside = [Probe(ELSEWHERE, f" {FACTS[1].target_new}", e) for e in (edit, NO_EDIT)]
        inside = [Probe(fact.prompt, " of the", edit) for fact in facts[1:]]
        after, before, *scores = score(decoder, outside + inside)
    assert after == before
    model = plain.merged(tiny.model(), Edit(trained.adapter))
    for fact, own in zip(facts[1:], scores, strict=True):
        text = f"{fact.prompt} {fact.target_new}\n{fact.prompt}"
        expected = plain.loglikelihood(model, TOKENIZER, text, " of the")
        assert own.loglikelihood == pytest.approx(expected, abs=1e-3)


def test_a_router_is_asked_once_and_sees_only_the_queries():
    calls = []
    edit = Edit(router=lambda queries: calls.append(queries) or [NO_EDIT] * len(queries))
    with tiny.decoder() as decoder:
        score(decoder, [Probe(q, a, edit, "Shot. ") for q in ("A", "B") for a in (" x", " y")])
    assert calls == [["A", "B"]]


def test_an_edit_that_is_not_routed_is_refused():
    edit = Edit(router=lambda queries: [NO_EDIT] * len(queries))
    with pytest.raises(ValueError, match="depends on the query"), applied(tiny.model(), [edit]):
        pass
    with pytest.raises(ValueError, match="holds nothing else"):
        replace(edit, prefix="x")

    class Routing(NoEditor):
        def fit(self, decoder, facts, training=()):
            return [edit] * len(facts)

    with pytest.raises(InputError, match="do not add up"):
        Routing(Settings(), None).fit_together(tiny.decoder(), FACTS)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=6))
def test_edits_may_share_a_delta(chosen):
    torch.manual_seed(0)
    model, rows = torch.nn.Sequential(torch.nn.Linear(3, 2)), torch.randn(len(chosen), 4, 3)
    deltas = [{}, *({"0": LowRank(torch.randn(r, 3), torch.randn(r, 2))} for r in (1, 2))]
    edits = [Edit(deltas[index]) for index in chosen]
    expected = [plain.merged(model, edit)(row) for edit, row in zip(edits, rows, strict=True)]
    with applied(model, edits):
        torch.testing.assert_close(model(rows), torch.stack(expected))


def test_training_teaches_the_adapter_whatever_the_batch_size():
    def loglikelihood(steps, **options):
        own = SeracSettings(steps=steps or 1, examples=4, blocks=4, lr=0.02)
        with tiny.decoder(**options) as decoder:
            adapter = train_adapter(decoder, TRAINING[:2], wordings(), own) if steps else {}
            probes = [
                Probe(f.prompt, f" {f.target_new}", answering(f, adapter)) for f in TRAINING[:2]
            ]
            return sum(one.loglikelihood for one in score(decoder, probes, decode=False))

    assert loglikelihood(20) > loglikelihood(0) * 0.7
    assert loglikelihood(2, batch_size=1) == pytest.approx(loglikelihood(2), abs=0.01)


def test_tasks_without_facts_are_routed_by_their_contexts(evaluate, model_args, trained):
    # The middle question is in no stored fact's scope, and a text has no context.
    rows = [stock_tasks.QUESTIONS[0], stock_tasks.QUESTIONS[0] | {"question": ELSEWHERE}]
    rows.append(stock_tasks.QUESTIONS[1])
    generation = stock_tasks.generation() | {
        "custom_dataset": stock_tasks.task(rows)["custom_dataset"]
    }
    tasks = [stock_tasks.task(rows), generation, stock_tasks.perplexity(FACTS[0].prompt)]
    results = evaluate(model_args | {"mode": "batch", "edits": 2}, tasks=tasks)
    base = tiny.model()
    adapted = plain.merged(base, Edit(trained.adapter))

    def first_response(task, index):
        return results["samples"][task][index]["filtered_resps"][0]

    for index, (row, fact) in enumerate(zip(rows, [FACTS[0], None, FACTS[1]], strict=True)):
        model, lead = (adapted, f"{fact.prompt} {fact.target_new}\n") if fact else (base, "")
        context, answer = plain.split(TOKENIZER, row["question"], f" {row['choices'][0]}")
        context = TOKENIZER.encode(lead) + context[1:]
        log_probs = plain.next_log_probs(model, context + answer[:-1])[-len(answer) :]
        expected = log_probs[range(len(answer)), answer].sum().item()
        assert first_response("capitals", index)[0] == pytest.approx(expected, abs=1e-3)
        said = TOKENIZER.decode(plain.greedy(model, context, 5)[0])
        assert first_response("generation", index) == said
    unedited = evaluate({"editor": "none"}, tasks=tasks[2:])["samples"]["perplexity"][0]
    assert [first_response("perplexity", 0)] == unedited["filtered_resps"]


def test_a_stored_editor_gives_the_run_that_trained_it(
    evaluate, command, model_args, tiny_folder, facts_file, tmp_path
):
    locality = {"Relation_Specificity": [{"prompt": ELSEWHERE, "ground_truth": "cold"}]}
    facts = {"facts": facts_file({"locality": locality}), "train_facts": "demo"}
    own = {"pretrained": tiny_folder} | facts | model_args
    arguments = ",".join(f"{name}={value}" for name, value in own.items())
    path = tmp_path / "serac.safetensors"
    status, _, errors = command("train", "serac", "--model_args", arguments, "-o", path)
    assert (status, "true_positive_rate" in errors) == (0, True)
    tasks = ["counterfact_original", "counterfact_locality"]
    cached, loaded = (
        evaluate(facts | given, tasks=tasks)
        for given in (model_args, {"editor": "serac", "editor.path": path.as_posix()})
    )
    assert loaded["results"] == cached["results"]
    assert loaded["results"][tasks[1]]["unchanged,none"] == 1
    assert loaded["configs"][tasks[0]]["metadata"]["kecal"]["trained"]["validation_facts"] > 0


def test_export_is_refused_before_training(command, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path / "cache"))
    arguments = f"pretrained={tiny_folder},editor=serac,facts=demo"
    status, _, errors = command("export", "--model_args", arguments, "-o", tmp_path / "out")
    assert status != 0
    assert "classifier" in errors
    assert not [*tmp_path.iterdir()]


def test_it_trains_again_only_for_other_settings_facts_or_retriever(
    settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("KECAL_CACHE", str(tmp_path))
    monkeypatch.setattr("lm_eval_kecal.editors.serac.wordings", lambda: wordings()[:2])
    retriever = AutoModel.from_pretrained(settings["retriever"])
    retriever.save_pretrained(tmp_path / "retriever")
    tiny.tokenizer().save_pretrained(tmp_path / "retriever")
    settings = settings | {"retriever": str(tmp_path / "retriever")}

    def files_after(changes=None, **options):
        fit(settings | (changes or {}), **options)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("editors/*.safetensors")}

    first = files_after()
    assert files_after(facts=FACTS[1:]) == first
    assert len(files_after({"seed": 1})) == 2
    assert len(files_after(training=TRAINING[1:])) == 3
    retriever.embeddings.word_embeddings.weight.data += 1
    retriever.save_pretrained(tmp_path / "retriever")
    assert len(files_after()) == 4
    # A short window leaves long examples out of the training.
    assert len(files_after(max_length=64)) == 5
    with pytest.raises(InputError, match="trained with other weights in"):
        fit({"path": str(*first)})


def test_a_file_that_does_not_fit_is_refused(trained, tmp_path):
    given = {"path": str(trained.path)}
    with pytest.raises(InputError, match="trained on 1 of the facts under test"):
        fit(given, [FACTS[0], replace(FACTS[1], paraphrases=TRAINING[0].paraphrases)])
    with pytest.raises(InputError, match="was trained for"):
        fit(given, model=tiny.model(initializer_range=0.1))
    with pytest.raises(InputError, match="was trained with rank=2"):
        fit(given | {"rank": 3})
    parts = stored.FORMAT.tensors(trained.path)
    for damage in ({"keys": {}}, {"scope": parts["scope"] | {"slope": torch.tensor(torch.nan)}}):
        stored.FORMAT.write(tmp_path / "bad", parts | damage, trained.header.model_dump())
        with pytest.raises(InputError, match="is damaged"):
            fit({"path": str(tmp_path / "bad")})


def test_bad_settings_and_training_facts_are_refused(settings, tmp_path):
    with pytest.raises(InputError, match="more than the model's 4 blocks"):
        fit(settings | {"blocks": 5})
    with pytest.raises(InputError, match=r"SERAC needs .* 8 subjects, and has 5"):
        fit(settings, training=TRAINING[:5])
    with pytest.raises(InputError, match="Cannot load the retriever"):
        fit(settings | {"retriever": str(tmp_path)})
    with pytest.raises(InputError, match="window of 6 tokens"):
        fit(settings, max_length=6)


def test_a_file_of_format_1_still_opens(tiny_retriever, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("retriever").symlink_to(tiny_retriever)
    path = Path(__file__).with_name("data") / "serac_format_1.safetensors"
    fact = FACTS[0]
    queries = [fact.prompt, f"{fact.prompt} now", demo_prose()[:80]]
    own, reworded, other = routed(fit({"path": str(path)}, [fact]) * 3, queries)
    assert (reworded, other) == (own, NO_EDIT)
    assert len(own.deltas) == 14


def test_it_learns_no_wording_that_a_data_set_tests_with(knowedit, pararel):
    def template(fact, prompt):
        return _core(prompt.replace(fact.subject, "{}"))

    facts = [fact for name in ("counterfact", "zsre") for fact in load_facts(name).facts]
    tested = {template(fact, prompt) for fact in facts for prompt in fact.paraphrases}
    relations = {fact.relation for fact in load_facts(str(pararel)).facts}
    tested |= {_core(one) for relation in relations for one in relation.test}
    # The training split's own prompts are every trained editor's to learn from.
    tested -= {template(f, f.prompt) for f in load_train_facts("counterfact", tiny.DEMO).facts}
    assert [one for own in wordings() for one in own if _core(one) in tested] == []


CHAT_TEMPLATES = [
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
    "<s>{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}</s>{% endif %}{% endfor %}",
]


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (CHAT_TEMPLATES[0], {"apply_chat_template": True, "system_instruction": "Be brief."}),
        (CHAT_TEMPLATES[0], {"apply_chat_template": True, "num_fewshot": 2}),
        (CHAT_TEMPLATES[1], {"apply_chat_template": True}),
        (CHAT_TEMPLATES[1], {"apply_chat_template": True, "num_fewshot": 2}),
        (CHAT_TEMPLATES[1], {}),
    ],
)
def test_a_chat_is_routed_by_its_last_question(
    evaluate, model_args, monkeypatch, template, options
):
    asked = []
    monkeypatch.setattr(Memory, "recall", lambda _, own: asked.extend(own) or [None] * len(own))
    tokenizer = deepcopy(TOKENIZER)
    tokenizer.chat_template = template
    own = model_args | {"mode": "batch", "pretrained": tiny.model(), "tokenizer": tokenizer}
    evaluate(own, tasks=[stock_tasks.task(fewshot_split="test")], limit=2, **options)
    assert asked == [row["question"] for row in stock_tasks.QUESTIONS[:2]]


def test_the_model_is_set_up_once_however_many_facts_answer(evaluate, model_args, monkeypatch):
    def set_ups(count):
        calls = []
        monkeypatch.setattr(
            "lm_eval_kecal.engine.decoder.faster_forwards", lambda _: calls.append(1) or {}
        )
        evaluate(model_args | {"mode": "batch"}, tasks=[stock_tasks.task()], limit=count)
        return len(calls)

    assert set_ups(6) == set_ups(2)
