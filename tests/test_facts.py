import json

import huggingface_hub
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import DEMO, DEMO_TRAINING

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, held_apart, load_facts, load_train_facts, read_facts, reading

RECORD = {"subject": "Zoë", "prompt": "Zoë lives in", "target_new": "Oslo", "ground_truth": "Rome"}


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        (tmp_path / "facts.json").write_text(text, encoding=encoding)
        return read_facts(tmp_path / "facts.json").facts

    return write_and_read


def test_the_demo_has_its_own_training_split():
    assert len(DEMO.facts) >= 64
    assert all(fact.ground_truth and fact.paraphrases for fact in DEMO.facts)
    assert not {f.subject for f in DEMO.facts} & {f.subject for f in DEMO_TRAINING.facts}
    assert len(held_apart(DEMO_TRAINING, DEMO)) >= 60


def test_knowedit_is_read_whole(knowedit):
    test = load_facts("counterfact")
    assert (len(test.facts), test.sha256[:8]) == (839, "efc01ba3")
    assert sum(fact.prompt.startswith(fact.subject) for fact in test.facts) == 59
    assert sum(len(fact.unrelated) for fact in test.facts) > 5400
    train = load_train_facts(None, test).facts
    assert (len(train), sum(fact.ground_truth is None for fact in train)) == (1427, 1)
    zsre = load_facts("zsre")
    assert len(zsre.facts) == 1301
    assert all(fact.paraphrases and isinstance(fact.ground_truth, str) for fact in zsre.facts)
    assert load_train_facts(None, zsre).name == "counterfact"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_type_it_gives_the_clean_fact(read, encoding):
    typed = {"Subject ": " Zoë", "PROMPT": "{} lives\xa0in ", "target_new": " Oslo\n"}
    assert read([typed | {"ground_truth": ["Rome", "Roma"]}], encoding) == read([RECORD])


def test_numbers_stay_as_typed(read):
    (fact,) = read('[{"subject": 1984, "prompt": "1984 costs", "target_new": 1.50}]')
    assert (fact.subject, fact.target_new, fact.ground_truth) == ("1984", "1.50", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"subject": "Chloë"}, r"record 1 .*'Zoë lives in' -> 'Oslo'.*subject 'Chloë'"),
        ({"target_new": " "}, r"record 1 .*'Zoë lives in'.*empty target_new"),
        ({"target_new": None}, "empty target_new"),
        ({"subject": ""}, "empty subject"),
        ({"target_new": ["a", "b"]}, "target_new is.*one text"),
        ({"prompt": "Zoë is\0"}, "holds the character"),
        ({"rephrase": True}, "rephrase is True"),
        ({"locality": ["x"]}, "Write its locality as"),
        ({"Target_New": "Bergen"}, "two values for 'Target_New'"),
    ],
)
def test_a_bad_fact_is_named(read, change, message):
    with pytest.raises(InputError, match=message):
        read([RECORD, RECORD | change])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "Cannot read"),
        ("[]", "no list of facts"),
        ("[1]", "not an object"),
        ('[{"prompt": "a"}]', "lacks subject, target_new"),
        ("[" * 100_000, "Cannot read"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_a_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_FILE_MIB", 1)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read([RECORD] * 20_000)


@pytest.mark.parametrize(
    ("subject", "up_to_it", "rest"),
    [
        ("Paris", "Paris, yes Paris", " is in"),
        ("Man", "The Isle of Man", " is near Manchester, in"),
        ("a{b}(", "The set a{b}(", " has"),
        ("東京", "首都の東京", "は"),
    ],
)
def test_the_subject_is_its_last_mention_as_a_word(subject, up_to_it, rest):
    assert Fact(subject, up_to_it + rest, "x").subject_end == len(up_to_it)


@given(st.text(), st.text().filter(str.strip), st.text())
def test_subject_end_always_ends_the_subject(before, subject, after):
    fact = Fact(subject, before + subject + after, "x")
    assert fact.prompt[: fact.subject_end].endswith(subject)


def test_a_failed_download_names_the_ways_out(monkeypatch):
    asked = []

    def fail(*args, **kwargs):
        asked.append((args, kwargs))
        raise OSError("offline")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(InputError, match=r"KECAL_DATA.*facts=demo"):
        load_facts("counterfact")
    file = "benchmark/wiki_counterfact/test_cf.json"
    assert asked == [(("zjunlp/KnowEdit", file), {"repo_type": "dataset"})]


def test_a_wrong_data_folder_or_name_is_no_switch_to_other_data(monkeypatch, tmp_path):
    monkeypatch.setenv("KECAL_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"does not exist.*KECAL_DATA"):
        load_facts("counterfact")
    with pytest.raises(InputError, match="counterfact, zsre, recent"):
        load_facts("demmo")
