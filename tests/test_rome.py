import json
from pathlib import Path

import plain
import pytest
import tiny
import torch

from lm_eval_kecal.collapse import PERPLEXITY_RATIO_LIMIT, perplexity_ratios
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.covariance import key_covariances
from lm_eval_kecal.editors.rome.prompts import OPENINGS, generate_templates
from lm_eval_kecal.editors.rome.start import RIDGE, _over_covariance
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact, load_facts
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.scoring import Probe, score

GPT2, SMOLLM = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"
FIRST_TOKEN_SUBJECT = Fact("Europe", "Europe is a part of", "Australia")


def fit(decoder, facts, hparams=None, **settings):
    return make_editor("rome", decoder.architecture, settings, hparams).fit(decoder, facts)


def scores(decoder, facts, edits, query=lambda fact: fact.prompt):
    pairs = zip(facts, edits, strict=True)
    return score(decoder, [Probe(query(f), f" {f.target_new}", e) for f, e in pairs], decode=False)


@pytest.mark.parametrize("kind", tiny.DENSE)
@pytest.mark.parametrize("variant", ["easyedit", "r-rome"])
def test_the_packed_search_makes_the_edit_of_the_plain_one(kind, variant):
    model, facts = tiny.model(kind), tiny.DEMO.facts[:2]
    settings = {"variant": variant, "layer": 1, "steps": 5, "lr": 0.3, "kl_weight": 2, "clip": 1.5}
    with tiny.decoder(model, "pieces") as decoder:
        rome = make_editor("rome", decoder.architecture, settings)
        edits = rome.fit(decoder, facts)
    for fact, edit in zip(facts, edits, strict=True):
        key, value = plain.rome(model, tiny.tokenizer("pieces"), fact, rome.settings, rome.module)
        torch.testing.assert_close(edit.deltas[rome.module].keys[0], key, atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(edit.deltas[rome.module].values[0], value, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("mode", ["single", "batch"])
def test_with_the_statistics_of_text_the_key_is_the_papers(mode):
    model, fact = tiny.model(), tiny.DEMO.facts[0]
    settings = {"variant": "r-rome", "covariance": "text", "layer": 1, "steps": 3, "lr": 0.3}
    with tiny.decoder(model, "pieces") as decoder:
        rome = make_editor("rome", decoder.architecture, settings)
        edit = joint_edit(rome, decoder, [fact], (), mode) if mode == "batch" else None
        delta = (edit or rome.fit(decoder, [fact])[0]).deltas[rome.module]
        (statistics,) = key_covariances(decoder, [1], 0, None)
    scaled, value = plain.rome(model, tiny.tokenizer("pieces"), fact, rome.settings, rome.module)
    key = scaled / scaled.square().sum()
    u = statistics.inverse.float() @ key
    torch.testing.assert_close(delta.keys[0], u / (u @ key), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(delta.values[0], value, atol=2e-3, rtol=1e-3)


def test_the_kl_term_keeps_what_follows_the_essence():
    fact, essence = tiny.DEMO.facts[0], "A friend of {} is"
    model, tokens = tiny.model(), tiny.tokenizer().encode(essence.format(fact.subject))
    before, drifts = plain.next_log_probs(model, tokens)[-1], []
    for text in (None, essence):
        with tiny.decoder(model) as decoder:
            (edit,) = fit(decoder, [fact], layer=1, steps=15, kl_weight=100, essence=text)
        after = plain.next_log_probs(plain.merged(model, edit), tokens)[-1]
        drifts.append((after.exp() * (after - before)).sum())
    assert drifts[1] < drifts[0] / 2


@pytest.mark.parametrize("background", [False, True])
def test_the_key_is_multiplied_by_the_inverse_covariance(background):
    torch.manual_seed(0)
    keys, others, text = (torch.randn(rows, 12).double() for rows in (3, 5, 40))
    base = text.T @ text if background else torch.eye(12).double()
    ridge = RIDGE * (keys @ base.inverse() * keys).sum(1).median()
    expected = ridge * torch.linalg.solve(others.T @ others + ridge * base, keys.mean(0))
    ours = _over_covariance(keys, others, base.inverse() if background else None)
    torch.testing.assert_close(ours, expected.float())


def test_an_easyedit_file_gives_easyedits_edit(real_decoder, knowedit, reference_hparams):
    measured = json.loads((Path(__file__).parent / "data/easyedit_rome_gpt2.json").read_text())
    everything = load_facts("counterfact")
    assert everything.sha256 == measured["facts_sha256"]
    records = measured["records"][::6]
    facts = [everything.facts[row["record"]] for row in records]
    with real_decoder(GPT2) as decoder:
        edits = fit(decoder, facts, reference_hparams)
        on_prompts = scores(decoder, facts, edits)
        on_paraphrases = scores(decoder, facts, edits, lambda fact: fact.paraphrases[0])
    assert len(facts) == 4
    for row, *ours in zip(records, on_prompts, on_paraphrases, strict=True):
        theirs = [row["prompt"], row["paraphrase"]]
        assert [s.loglikelihood for s in ours] == pytest.approx([t[0] for t in theirs], abs=0.05)
        assert [s.is_greedy for s in ours] == [t[1] for t in theirs]


@pytest.mark.parametrize("name", [GPT2, SMOLLM])
def test_the_default_edits_and_never_collapses(real_decoder, knowedit, name):
    everything = load_facts("counterfact").facts
    subject_first = [fact for fact in everything if fact.prompt.startswith(fact.subject)]
    facts = [FIRST_TOKEN_SUBJECT, *subject_first[::12]]
    usual = everything[::168]
    with real_decoder(name) as decoder:
        edits = fit(decoder, [*facts, *usual])
        assert max(perplexity_ratios(decoder, edits)) < 2
        results = scores(decoder, [*facts, *usual], edits)
    assert all(result.is_greedy for result in results[len(facts) :])


def test_the_published_code_collapses_where_the_default_does_not(real_decoder):
    with real_decoder(GPT2) as decoder:
        published = fit(
            decoder,
            [FIRST_TOKEN_SUBJECT],
            variant="easyedit",
            lr=0.5,
            steps=20,
            context_templates=None,
        )
        default = fit(decoder, [FIRST_TOKEN_SUBJECT])
        collapsed, sound = perplexity_ratios(decoder, published + default)
    assert sound < 2 < PERPLEXITY_RATIO_LIMIT < collapsed


def test_batch_size_changes_no_edit_of_a_real_model(real_decoder):
    facts = tiny.DEMO.facts[:6]
    with real_decoder(SMOLLM) as decoder:
        together = scores(decoder, facts, fit(decoder, facts), lambda fact: fact.paraphrases[0])
        edits = [fit(decoder, [fact])[0] for fact in facts]
        alone = scores(decoder, facts, edits, lambda fact: fact.paraphrases[0])
    expected = [result.loglikelihood for result in together]
    assert [result.loglikelihood for result in alone] == pytest.approx(expected, abs=0.01)


def test_generated_contexts_follow_the_seed():
    with tiny.decoder() as decoder:
        first, again, other = (generate_templates(decoder, [(5, 5), (9, 5)], s) for s in (0, 0, 1))
    assert first == again != other
    assert len(first) == 11
    assert first[0] == "{}"
    assert all(t.endswith(". {}") for t in first[1:])
    assert all(t.startswith(word) for t, word in zip(first[6:], OPENINGS, strict=True))


def test_a_loss_that_is_not_finite_names_the_fact():
    model = tiny.model()
    model.model.embed_tokens.weight.data[tiny.tokenizer().encode("~")] = torch.nan
    facts = [tiny.DEMO.facts[0], Fact("Rome", "~ Rome is in", "Peru")]
    with tiny.decoder(model) as decoder, pytest.raises(NumericsError, match="'~ Rome is in'"):
        fit(decoder, facts)


def test_a_fact_past_the_window_is_named():
    with tiny.decoder(max_length=10) as decoder, pytest.raises(InputError, match="capital"):
        fit(decoder, [Fact("France", "The capital of France is", "Rome")])
