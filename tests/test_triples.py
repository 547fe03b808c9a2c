"""ParaRel's files, the templates, and the text for lm_ppl."""

import json
import shutil
import tomllib

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.facts.prose import Prose, default_prose, read_prose
from lm_eval_kecal.facts.triples import PATTERNS, TEMPLATES, TRIPLES, relation

OWN = tomllib.loads(TEMPLATES.read_text())
TRIPLE = {"sub_label": "Ada Lovelace", "obj_label": "London"}


def letters(template):
    words = template.lower().replace("{}", " X ").split()
    small = ("a", "an", "the", "is", "was", "which", "who", "that")
    return "".join(filter(str.isalnum, "".join(w for w in words if w not in small)))


def check_disjoint(one):
    assert (len(one.test), len(one.validation), len(one.false)) == (3, 2, 3)
    held, training = [*one.validation, *one.test, *one.false], set(map(letters, one.training))
    assert len(training) >= 7 and len(training | set(map(letters, held))) == len(training) + 8
    every = [*one.training, *held]
    assert all(template.count("{}") == 1 and "[" not in template for template in every)


@pytest.fixture
def clone(tmp_path):
    def write(*triples, patterns=("[X] was born in [Y].",), name="P19"):
        rows = {TRIPLES: triples, PATTERNS: [{"pattern": pattern} for pattern in patterns]}
        for part, own in rows.items():
            (tmp_path / "data" / part).mkdir(parents=True, exist_ok=True)
            lines = (row if isinstance(row, str) else json.dumps(row) for row in own)
            (tmp_path / "data" / part / f"{name}.jsonl").write_text("\n".join(lines))
        return str(tmp_path / "data")

    return write


@pytest.mark.parametrize("name", OWN)
def test_our_own_templates_alone_fill_every_split(name):
    check_disjoint(relation(name, ()))


@given(st.lists(st.sampled_from([*OWN["P19"]["true"], *OWN["P19"]["false"], "{} Comes, From"])))
def test_no_patterns_make_two_splits_overlap(templates):
    patterns = [f"{template.replace('{}', '[X]')} [Y] ." for template in templates]
    check_disjoint(relation("P19", patterns))
    assert relation("P19", patterns[::-1]) == relation("P19", patterns)


def test_pararel_is_read_whole_in_a_fixed_order(pararel):
    facts = load_facts(str(pararel)).facts
    expected = {
        (path.stem, row["sub_label"].strip(), row["obj_label"])
        for path in (pararel / TRIPLES).iterdir()
        for row in map(json.loads, path.read_text().splitlines())
    }
    assert sorted((f.relation.name, f.subject, f.target_new) for f in facts) == sorted(expected)
    assert len({fact.relation.name for fact in facts[:100]}) > 25
    assert load_facts(str(pararel.parent)).facts == facts
    for one in {fact.relation for fact in facts}:
        check_disjoint(one)
    born = next(fact.relation for fact in facts if fact.relation.name == "P19")
    theirs = (pararel / PATTERNS / "P19.jsonl").read_text()
    assert all(f"{template.replace('{}', '[X]')} [Y]" in theirs for template in born.test)


def test_the_order_and_the_hash_ignore_how_the_files_are_laid_out(clone):
    triples = [{"sub_label": f"Person {n}", "obj_label": "Rome"} for n in range(9)]
    clean = load_facts(clone(*triples))
    untidy = ["\ufeff" + json.dumps(triples[0]) + "\r", "", *triples[::-1]]
    again = load_facts(clone(*untidy))
    assert (again.facts, again.sha256) == (clean.facts, clean.sha256)
    assert load_facts(clone(*triples, patterns=["[X] hatched in [Y]"])).sha256 != clean.sha256


def test_a_near_copy_of_a_test_template_is_not_trained_on():
    copies = ["[X] was hatched in [Y]", "[X], who hatches in [Y].", "[X] hatched in [Y] ."]
    one = relation("P19", copies)
    assert "hatch" in one.test[0] and "hatch" not in str(
        [one.test[1:], one.validation, one.training]
    )


def test_true_and_false_templates_end_in_the_same_article():
    one = relation("P106", ["[X] toils as [Y].", "[X]'s calling is an [Y]."])
    assert set(one.test[:2]) == {"{} toils as a", "{}'s calling is a"}
    assert all(template.endswith(" a") for template in one.false)


def test_only_patterns_that_end_in_the_object_are_used():
    patterns = ["[Y] bore [X].", "[X] is a [Y]-born person.", "[X]  hatched in [Y] ."]
    assert relation("P19", patterns).test[0] == "{} hatched in"
    assert relation("P19", patterns[:2]) == relation("P19", [])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"sub_label": "A"}', "Line 2 of .*P19.jsonl lacks a field"),
        ('{"sub_label": "A", "obj', "line 2 of .*P19.jsonl"),
        ('{"sub_label": "A", "obj_label": " "}', "Line 2 .* obj_label is empty"),
        ("[1]", "Line 2 of"),
    ],
)
def test_a_broken_line_is_named(clone, line, message):
    with pytest.raises(InputError, match=message):
        load_facts(clone(TRIPLE, line))


def test_a_folder_that_is_not_pararel_is_refused(clone, tmp_path):
    with pytest.raises(InputError, match="Unknown relation 'P9999'"):
        load_facts(clone(TRIPLE, name="P9999"))
    (tmp_path / "data" / TRIPLES / "P9999.jsonl").unlink()
    with pytest.raises(InputError, match=r"P19\.jsonl holds no pattern"):
        load_facts(clone(TRIPLE, patterns=[]))
    shutil.rmtree(tmp_path / "data" / PATTERNS)
    with pytest.raises(InputError, match="has no pattern_data/graphs_json"):
        load_facts(str(tmp_path))


def test_a_paraphrase_cannot_be_both_trained_on_and_tested(facts_file):
    own = {"rephrase": "{} is governed from", "train_paraphrases": ["The seat of {} is"]}
    (fact,) = load_facts(facts_file(own)).facts
    assert fact.training_prompts == ("The capital of Peru is", "The seat of Peru is")
    with pytest.raises(InputError, match="both to train on and to test with"):
        load_facts(facts_file(own | {"train_paraphrases": "peru is governed from:"}))


@given(st.integers(32, 20_000))
def test_passages_never_overlap_and_span_the_text(count):
    passages = Prose.of("text", " ".join(map(str, range(count)))).passages
    used = [int(word) for passage in passages for word in passage]
    assert len(used) == len(set(used)) == 32 * min(400, count // 32)
    assert count - used[-1] <= 64


def test_text_is_the_same_however_it_is_wrapped_or_saved(tmp_path):
    words, path = [f"wörd{n}" for n in range(70)], tmp_path / "text.txt"
    path.write_bytes(("\r\n".join(words)).encode("utf-8-sig"))
    assert read_prose(str(path)).passages == Prose.of("", " ".join(words)).passages
    for content, message in [
        (" ".join(words).encode("latin-1"), "Save it as plain text in UTF-8"),
        (("word " * 40).encode("utf-16-le"), "holds the character"),
        (b"too short", "has 2 words"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InputError, match=message):
            read_prose(str(path))


def test_wikitext_comes_from_the_hub_or_the_error_names_text(monkeypatch, tmp_path, wikitext):
    def download(repository, file, repo_type):
        assert (repository, repo_type) == ("Salesforce/wikitext", "dataset")
        (tmp_path / "test.parquet").stat()
        return tmp_path / "test.parquet"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(InputError, match=r"Cannot download .* text=FILE"):
        default_prose.__wrapped__(demo=False)
    lines = wikitext.read_text().splitlines(keepends=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": lines}), tmp_path / "test.parquet")
    assert default_prose.__wrapped__(demo=False).passages == read_prose(str(wikitext)).passages
