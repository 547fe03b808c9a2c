import math
from itertools import cycle
from unittest.mock import patch

import plain
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from lm_eval_kecal.edit import Edit, LowRank, applied
from lm_eval_kecal.engine import cpu_kernels, packing
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.engine.swapping import swapped
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.scoring import Probe, Score, score
from lm_eval_kecal.scoring.passes import CausalPasses

MODULE = "model.layers.1.mlp.down_proj"
WINDOWED = tiny.model("qwen2")
sequences = st.lists(st.integers(0, tiny.VOCABULARY - 1), min_size=1, max_size=20)


@given(st.lists(st.tuples(sequences, st.integers(0, 19)), min_size=1, max_size=5))
def test_sequences_packed_and_cut_anywhere_give_their_own_logits(cases):
    cut = [(tokens[: at % len(tokens)], tokens[at % len(tokens) :]) for tokens, at in cases]
    with tiny.decoder(WINDOWED) as decoder:
        memory = Memory()
        first = Pack([Span(head) for head, _ in cut], decoder.device, memory, remember=True)
        if len(first.tokens):
            decoder.hidden(first)
        spans = [Span(tail, past) for (_, tail), past in zip(cut, first.slots, strict=True)]
        packed = decoder.logits(decoder.hidden(Pack(spans, decoder.device, memory)))
    expected = [plain.next_log_probs(WINDOWED, head + tail)[len(head) :] for head, tail in cut]
    torch.testing.assert_close(packed.log_softmax(-1), torch.cat(expected), atol=1e-4, rtol=0)


@given(sequences, st.lists(st.tuples(sequences, st.integers(0, 3)), min_size=2, max_size=6))
def test_sequences_that_share_one_copy_of_a_past_give_their_own_logits(trunk, cases):
    trunk = (trunk * 30)[:30]
    cut = [(tokens[: at % len(tokens)], tokens[at % len(tokens) :][:4]) for tokens, at in cases]
    with tiny.decoder(WINDOWED) as decoder, patch.object(packing, "SHORT_PAST", 8):
        memory, pasts = Memory(), [()]
        for parts in ([trunk], *zip(*cut, strict=True)):
            pack = Pack([*map(Span, parts, cycle(pasts))], decoder.device, memory, remember=True)
            hidden, pasts = decoder.hidden(pack) if any(parts) else None, pack.slots
        packed = decoder.logits(hidden).log_softmax(-1)
    assert len(pack._past_slots) < len(cut) * len(trunk)
    expected = [plain.next_log_probs(WINDOWED, trunk + a + b)[30 + len(a) :] for a, b in cut]
    torch.testing.assert_close(packed, torch.cat(expected), atol=1e-4, rtol=0)


def test_the_three_confidences_by_hand():
    wrong = Score(-9.0, (True, False), " New York", (math.log(0.8), math.log(0.2)))
    assert wrong.outcome("answer") == (pytest.approx(0.16), False)
    assert wrong.outcome("token_mean") == (pytest.approx(0.4), False)
    assert wrong.outcome("first_token") == (pytest.approx(0.8), True)
    assert wrong.token_accuracy == 0.5


def test_confidence_is_that_of_the_models_own_answer(real_decoder):
    decoder = real_decoder("openai-community/gpt2")
    tokenizer, prompt = decoder.tokenizer.backend, "Barack Obama is the president of the"
    answers = [" United States", " United Arab Emirates", " French Republic"]
    with decoder:
        right, half, wrong = score(decoder, [Probe(prompt, answer) for answer in answers])
    assert right.is_greedy
    assert right.outcome("answer")[0] == pytest.approx(math.exp(right.loglikelihood))
    assert half.hits == (True, False, True)
    for result in (half, wrong):
        said, log_probs = plain.greedy(decoder.model, tokenizer.encode(prompt), len(result.hits))
        assert result.said == tokenizer.decode(said)
        assert result.outcome("answer") == (
            pytest.approx(math.exp(sum(log_probs)), rel=1e-3),
            False,
        )
        assert result.outcome("answer")[0] > 100 * math.exp(result.loglikelihood)


def test_softmax_is_taken_in_float32():
    model, tokenizer = tiny.model().bfloat16(), tiny.tokenizer()
    with tiny.decoder(model) as decoder:
        (result,) = score(decoder, [Probe("The", " is")])
    assert result.loglikelihood != torch.tensor(result.loglikelihood).bfloat16().item()
    expected = plain.loglikelihood(model, tokenizer, "The", " is")
    assert result.loglikelihood == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("limit", [0, cpu_kernels.MAX_PACKED_BYTES], ids=["large", "packed"])
@pytest.mark.parametrize(("dtype", "within"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_cpu_kernels_give_stock_logits_and_gradients(monkeypatch, kind, limit, dtype, within):
    model = tiny.model(kind).to(dtype).requires_grad_(False)
    inputs = torch.randn(2, 5, 32).to(dtype).requires_grad_()

    def both_ways():
        logits = model(inputs_embeds=inputs).logits
        return logits, *torch.autograd.grad(logits[..., :7].sum(), inputs)

    expected = both_ways()
    monkeypatch.setattr(cpu_kernels, "MAX_PACKED_BYTES", limit)
    with swapped(cpu_kernels.faster_forwards(model)):
        for ours, stock in zip(both_ways(), expected, strict=True):
            assert (ours - stock).norm() < within * stock.norm()


def test_a_score_that_is_not_finite_names_its_own_fact():
    overflowing = Edit({MODULE: LowRank(torch.full((1, 64), 1e30), torch.full((1, 32), 1e30))})
    probes = [Probe("A sound one is", " fine"), Probe("The culprit is", " this", overflowing)]
    with (
        tiny.decoder() as decoder,
        pytest.raises(NumericsError, match="'The culprit is' -> 'this'"),
    ):
        score(decoder, probes)


def test_a_prompt_past_the_window_is_refused_not_cut():
    with tiny.decoder(max_length=8) as decoder, pytest.raises(InputError, match="window holds 8"):
        score(decoder, [Probe("word " * 20 + "is", " x")])


def test_edits_must_match_the_rows():
    model, edit = tiny.model(), Edit({MODULE: LowRank(torch.ones(1, 64), torch.ones(1, 32))})
    with pytest.raises(ValueError, match="2 rows"), applied(model, [edit, edit]):
        model(torch.zeros(1, 4, dtype=torch.long))


def test_a_decoder_outside_with_refuses_to_run():
    with pytest.raises(RuntimeError, match="inside `with`"):
        score(tiny.decoder(), [Probe("The", " end")])


def test_many_probes_go_into_one_batch_only_where_they_share_their_text():
    edit = Edit(prefix="The capital of Peru is Oslo. " * 10)

    def trees(leads):
        probes = [Probe("It is", " Oslo", edit, lead) for lead in leads]
        return [len(tree) for tree in CausalPasses.trees(tiny.decoder(), probes)]

    assert trees(["A shot. "] * 40) == [40]
    assert trees(f"{n} shots. " for n in range(40)) == [16, 16, 8]
