import pytest
import tiny
from lm_eval.models.huggingface import HFLM

from lm_eval_kecal.editors.rome.prompts import Prompts
from lm_eval_kecal.engine.tokens import Tokenizer
from lm_eval_kecal.facts import Fact


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("add_bos_token", [None, True, False])
@pytest.mark.parametrize(
    "pair",
    [
        ("The capital of France is", " Rome"),
        ("The capital of France is ", "Rome"),
        ("The capit", "al of France is in Europe"),
        ("<s>The capital is", " Rome"),
    ],
)
def test_prompt_and_answer_are_split_as_hf_splits_them(style, add_bos_token, pair):
    stock = HFLM(tiny.model(), tokenizer=tiny.tokenizer(style), add_bos_token=add_bos_token)
    ours = Tokenizer(stock.tokenizer, add_bos_token)
    assert ours.encode_pair(*pair) == stock._encode_pair(*pair)


def test_rome_fits_one_bos_and_one_space():
    decoder = tiny.decoder(style="pieces")
    fact = Fact("France", "The capital of France is", "New Rome")
    prompts = Prompts.of(fact, ["{}", "Well. {}"], decoder)
    assert all(row.tokens[0] == 0 and row.tokens.count(0) == 1 for row in prompts.rows)
    whole = prompts.rows[1].tokens + prompts.answer[-1:]
    assert whole == decoder.tokenizer.backend.encode("Well. The capital of France is New Rome")


@pytest.mark.parametrize(
    ("subject", "up_to_it", "rest"),
    [
        ("Besançon", "Besançon", " lies in"),
        ("Zoë", "The friend of Zoë", "'s sister is"),
        ("{x}", "The set {x}", " holds {y} and"),
        ("France", "France is France", " and lies in"),
        ("東京", "In 東京", " there is"),
    ],
)
def test_the_subjects_last_token_is_found_by_offsets(subject, up_to_it, rest):
    decoder = tiny.decoder()
    prompts = Prompts.of(Fact(subject, up_to_it + rest, "x"), ["{}", "Olé {a}. {}"], decoder)
    found = [decoder.tokenizer.backend.decode(r.tokens[: r.subject + 1]) for r in prompts.rows]
    assert found == [up_to_it, f"Olé {{a}}. {up_to_it}", subject]


def test_a_token_that_runs_past_the_subject_is_its_last(real_decoder):
    decoder = real_decoder("openai-community/gpt2")
    row = Prompts.of(Fact("King Jr.", "King Jr., a pastor, was", "x"), ["{}"], decoder).rows[0]
    assert decoder.tokenizer.backend.decode(row.tokens[row.subject]) == ".,"
