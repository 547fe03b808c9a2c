from collections import Counter
from dataclasses import replace
from statistics import mean

import plain
import pytest
import tiny
import torch

from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.retrieval import embed
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, FactSet, Statement, held_apart, load_facts, load_train_facts
from lm_eval_kecal.scoring import Probe, score

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FACT = Fact("Peru", "The capital of Peru is", "Oslo", "Lima", ("Peru is governed from",))


def edit_of(training, **settings):
    decoder = tiny.decoder()
    return make_editor("ike", decoder.architecture, settings).fit(decoder, [FACT], training)[0]


def test_demonstrations_have_the_papers_form_and_the_nearest_is_last():
    training = [
        Fact("Hamlet", "Hamlet was written by", "Verdi"),
        Fact("Chile", "The capital of Chile is", "Bern", unrelated=(Statement("Snow is", "cold"),)),
        Fact("Japan", "The currency of Japan is", "euro", paraphrases=("Japan pays in",)),
    ]
    edit = edit_of(training, demonstrations=3, copy_weight=3, update_weight=4, retain_weight=5)
    assert edit.demonstrations == (
        "New Fact: Hamlet was written by Verdi\nPrompt: Hamlet was written by Verdi\n\n",
        "New Fact: The currency of Japan is euro\nPrompt: Japan pays in euro\n\n",
        "New Fact: The capital of Chile is Bern\nPrompt: Snow is cold\n\n",
    )
    assert edit.prefix == "New Fact: The capital of Peru is Oslo\nPrompt: "
    assert not edit.deltas


def test_32_demonstrations_are_mixed_as_in_the_paper(tiny_retriever):
    training = [
        Fact(
            "s", f"s {n} copy", "a", paraphrases=("update",), unrelated=(Statement("retain", "b"),)
        )
        for n in range(40)
    ]
    shown = edit_of(training, demonstrations=32, retriever=tiny_retriever).demonstrations
    assert Counter(text.split()[-2] for text in shown) == {"copy": 4, "update": 12, "retain": 16}


def test_embeddings_are_those_of_sentence_transformers():
    texts = ["A cat.", "A much longer sentence about the capital of a country far away."]
    measured = torch.tensor([[0.06185, 0.03988, 0.00391], [0.13173, 0.11845, 0.04539]])
    ours = embed(texts, MINILM, torch.device("cpu"))
    torch.testing.assert_close(ours[:, :3], measured, atol=2e-5, rtol=0)


def test_no_demonstration_gives_away_a_fact_under_test():
    harmless = Fact("Chile", "The capital of Chile is", "Bern")
    training = (
        FACT,
        Fact("Peru", "the capital of  Peru is:", "Bonn"),
        Fact("Peru", "Peru is governed from", "Bonn"),
        Fact("Peru", "Peru's chief city is", "Oslo"),
        Fact("PE", "The capital of PE is", "Bonn", alias_prompts=(FACT.prompt,)),
        replace(harmless, unrelated=(Statement(FACT.prompt, "Lima"),)),
    )
    under_test = FactSet("test", "1", (FACT,))
    assert held_apart(FactSet("train", "2", training), under_test) == [harmless]
    with pytest.raises(InputError, match="also under test"):
        held_apart(under_test, under_test)


def test_a_short_window_drops_the_farthest_demonstrations_never_the_fact(tiny_retriever):
    edit = edit_of(tiny.DEMO_TRAINING.facts, demonstrations=5, retriever=tiny_retriever)
    model, tokenizer, probe = tiny.model(), tiny.tokenizer(), Probe(FACT.prompt, " Oslo", edit)
    for kept in (2, 0):
        text = "".join(edit.demonstrations[5 - kept :]) + edit.prefix + FACT.prompt
        window = len(tokenizer.encode(f"{text} Oslo")) - 1
        with tiny.decoder(model, max_length=window) as decoder:
            (result,) = score(decoder, [probe])
        expected = plain.loglikelihood(model, tokenizer, text, " Oslo")
        assert result.loglikelihood == pytest.approx(expected, abs=1e-4)
    with tiny.decoder(max_length=window - 1) as decoder, pytest.raises(InputError, match="Peru"):
        score(decoder, [probe])


def test_the_prefix_is_computed_once_a_fact(tiny_retriever):
    edit = edit_of(tiny.DEMO_TRAINING.facts, demonstrations=8, retriever=tiny_retriever)
    model, computed = tiny.model(), []
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: computed.append(x[0].numel()))
    with tiny.decoder(model, batch_size=1) as decoder:
        score(decoder, [Probe(query, " Oslo", edit) for query in (FACT.prompt, *FACT.paraphrases)])
    prefix = len(tiny.tokenizer().encode("".join(edit.demonstrations) + edit.prefix))
    assert prefix < sum(computed) < 1.2 * prefix


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_the_default_edits_real_models(real_decoder, knowedit, name):
    test = load_facts("counterfact")
    facts = test.facts[::84]
    with real_decoder(name) as decoder:
        ike = make_editor("ike", decoder.architecture)
        edits = ike.fit(decoder, facts, held_apart(load_train_facts(None, test), test)[::5])
        probes = [Probe(f.prompt, f" {f.target_new}", e) for f, e in zip(facts, edits, strict=True)]
        assert mean(result.is_greedy for result in score(decoder, probes)) >= 0.9
