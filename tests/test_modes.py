"""Many edits in one model, and tasks without facts on that model."""

from dataclasses import replace

import plain
import pytest
import stock_tasks
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from peft import PromptTuningConfig, get_peft_model

from lm_eval_kecal.collapse import perplexity_ratios
from lm_eval_kecal.edit import Edit, LowRank, summed
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.editors.covariance import FACT_WEIGHT, key_covariances
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import demo_prose
from lm_eval_kecal.harness.lead import Lead
from lm_eval_kecal.harness.model import EditedLM
from lm_eval_kecal.joint import joint_edit
from lm_eval_kecal.likelihoods import Continuation, loglikelihoods
from lm_eval_kecal.scoring import Probe, score

FACTS, TRAINING = tiny.DEMO.facts[:3], tiny.DEMO_TRAINING.facts
ORIGINAL = "counterfact_original"
# Its edits take nothing from each other but the model that they are fitted on.
PLAIN_ROME = {"editor.variant": "r-rome"}
TOKENIZER = tiny.tokenizer("pieces")
STOCK = [stock_tasks.generation(), stock_tasks.task(), stock_tasks.perplexity(demo_prose()[:900])]


def fit(model, name, facts, mode=None, **settings):
    settings = {"rome": {"steps": 4, "variant": "r-rome"}, "mend": tiny.MEND}[name] | settings
    with tiny.decoder(model, "pieces") as decoder:
        editor = make_editor(name, decoder.architecture, settings)
        if mode is None:
            return editor.fit(decoder, facts, TRAINING)
        return joint_edit(editor, decoder, facts, TRAINING, mode)


def one_by_one(mode, facts=FACTS):
    """ROME with each edit merged into the weights."""
    base = model = tiny.model()
    for fact in facts:
        model = plain.merged(model, *fit(model if mode == "sequential" else base, "rome", [fact]))
    return model


def responses(results, task):
    return [sample["filtered_resps"] for sample in results["samples"][task]]


def numbers(results, task):
    flat = [response for sample in responses(results, task) for response in sample]
    return [response[0] if isinstance(response, tuple) else response for response in flat]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 6), st.integers(1, 6))
def test_a_sum_of_edits_is_the_sum_of_their_matrices_at_no_more_than_full_rank(ranks, wide, high):
    torch.manual_seed(0)
    deltas = [LowRank(torch.randn(rank, wide), torch.randn(rank, high)) for rank in ranks]
    total = summed([Edit({"m": delta}) for delta in deltas], torch.device("cpu"))["m"]
    torch.testing.assert_close(
        total.keys.T @ total.values, sum(d.keys.T @ d.values for d in deltas)
    )
    assert len(total.keys) == min(sum(ranks), wide, high)


@pytest.mark.parametrize("kind", ["gpt2", "opt/350m", "mistral", "mixtral"])
def test_sequences_that_share_beginnings_score_as_they_do_alone(kind):
    model = tiny.model(kind)
    sequences = st.tuples(st.lists(st.integers(5, 6), min_size=2, max_size=10), st.integers(1, 9))

    @given(st.lists(sequences, min_size=1, max_size=6), st.sampled_from([None, 1, 2]))
    def check(drawn, batch_size):
        asked = [Continuation(tuple(tokens), min(n, len(tokens) - 1)) for tokens, n in drawn]
        with tiny.decoder(model, batch_size=batch_size) as decoder:
            scores = loglikelihoods(decoder, asked)
        for one, (loglikelihood, greedy) in zip(asked, scores, strict=True):
            log_probs = plain.next_log_probs(model, list(one.tokens[:-1]))[-one.length :]
            own = torch.tensor(one.tokens[-one.length :])
            expected = log_probs.gather(1, own[:, None]).sum().item()
            assert loglikelihood == pytest.approx(expected, abs=1e-4)
            assert greedy == torch.equal(log_probs.argmax(-1), own)

    check()


@pytest.mark.parametrize("mode", ["batch", "sequential"])
def test_every_kind_of_task_runs_as_under_hf_on_the_merged_model(evaluate, task_manager, mode):
    window = {"max_length": 48}
    ours = evaluate(PLAIN_ROME | {"mode": mode, "edits": 3} | window, tasks=STOCK, limit=6)

    def stock(model):
        lm = HFLM(model, tokenizer=TOKENIZER, **window)
        options = {"task_manager": task_manager, "limit": 6, "metadata": {"calibration": True}}
        return simple_evaluate(lm, tasks=STOCK, **options)

    after, before = stock(one_by_one(mode)), stock(tiny.model())
    assert responses(ours, "generation") == responses(after, "generation")
    assert responses(ours, "generation") != responses(before, "generation")
    for task in ("capitals", "perplexity"):
        assert numbers(ours, task) == pytest.approx(numbers(after, task), rel=1e-3)
        assert numbers(ours, task) != pytest.approx(numbers(before, task), rel=1e-3)
    ours, after, before = (results["results"]["capitals"] for results in (ours, after, before))
    for name in ("acc", "conf", "ece", "ace", "mcs", "acc_norm", "ece_norm"):
        assert ours[f"{name},none"] == pytest.approx(after[f"{name},none"], abs=1e-3)
        assert ours[f"pre_{name},none"] == pytest.approx(before[f"{name},none"], abs=1e-5)
    assert ours["mcs_shift,none"] == pytest.approx(after["mcs,none"] - before["mcs,none"], abs=1e-3)


def test_the_two_modes_make_different_models():
    tokens = TOKENIZER.encode(FACTS[2].prompt)
    batch, sequential = (
        plain.next_log_probs(one_by_one(m), tokens) for m in ("batch", "sequential")
    )
    assert (batch - sequential).abs().max() > 0.01


def test_adding_facts_to_the_key_covariance_equals_inverting_it_anew():
    texts = [TOKENIZER.encode(fact.prompt) for fact in FACTS]
    with tiny.decoder(style="pieces") as decoder:
        (covariance,) = key_covariances(decoder, [1], seed=0, text=None)
        moment = torch.linalg.inv(covariance.inverse)
        for text in texts:
            covariance.add(decoder, [text])
            keys = decoder.trace(Pack([Span(text)], decoder.device), 1).keys[1:].double()
            moment += FACT_WEIGHT * keys.T @ keys
    torch.testing.assert_close(
        covariance.inverse @ moment, torch.eye(64).double(), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("kind", ["gpt2", "opt/350m", "llama"])
@pytest.mark.parametrize("mode", ["batch", "sequential"])
def test_an_earlier_edit_does_not_raise_a_later_ones_limit(kind, mode):
    fact, model = FACTS[0], tiny.model(kind)
    facts = [replace(fact, target_new=answer) for answer in ("the", "of", "sea")]
    (delta,) = fit(model, "rome", facts, mode, variant="guarded", lr=100).deltas.values()
    (alone,) = fit(model, "rome", facts[:1], variant="guarded", lr=100)[0].deltas.values()
    assert delta.values.norm(dim=1).tolist() == pytest.approx(
        [alone.values.norm().item()] * 3, 1e-4
    )


def test_ten_edits_in_a_row_hold_on_gpt2(real_decoder):
    facts = tiny.DEMO.facts[:10]
    with real_decoder("openai-community/gpt2") as decoder:
        edit = joint_edit(
            make_editor("rome", decoder.architecture), decoder, facts, (), "sequential"
        )
        scores = score(decoder, [Probe(f.prompt, f" {f.target_new}", edit) for f in facts], False)
        assert sum(one.is_greedy for one in scores) >= 8
        assert perplexity_ratios(decoder, [edit])[0] < 2


def test_sequential_mend_reads_each_gradient_on_the_edited_model():
    model = tiny.model()
    joint = fit(model, "mend", FACTS[:2], "sequential")
    with tiny.decoder(model, "pieces") as decoder:
        editor = make_editor("mend", decoder.architecture, tiny.MEND)
        state = editor.trained(decoder, TRAINING).network.state_dict()
        (first,) = editor.fit(decoder, FACTS[:1], TRAINING)
    factors = plain.mend_factors(
        plain.merged(model, first), TOKENIZER, FACTS[1], editor.site.modules
    )
    for name, second in plain.mend_updates(state, factors).items():
        whole, earlier = (e.deltas[name].keys.T @ e.deltas[name].values for e in (joint, first))
        torch.testing.assert_close(whole, earlier + second, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "options", "edited", "scored"),
    [
        ({}, {"limit": 3}, [0, 1, 2], [0, 1, 2]),
        ({}, {"samples": {ORIGINAL: [4, 1]}}, [1, 4], [1, 4]),
        ({"edits": 3}, {"limit": 1}, [0, 1, 2], [0]),
        ({"edits": 2}, {"limit": None}, [0, 1], [0, 1]),
    ],
)
def test_facts_are_scored_after_the_last_edit(evaluate, arguments, options, edited, scored):
    tasks = [stock_tasks.generation(), ORIGINAL]
    results = evaluate(PLAIN_ROME | {"mode": "sequential"} | arguments, tasks=tasks, **options)
    model = one_by_one("sequential", [tiny.DEMO.facts[index] for index in edited])
    expected = [
        plain.loglikelihood(model, TOKENIZER, fact.prompt, f" {fact.target_new}")
        for fact in (tiny.DEMO.facts[index] for index in scored)
    ]
    assert [r[0][0] for r in responses(results, ORIGINAL)] == pytest.approx(expected, abs=0.01)
    for config in results["configs"].values():
        record = config["metadata"]["kecal"]
        assert (record["mode"], record["edits"]) == ("sequential", len(edited))


def test_ike_states_every_fact_before_every_kind_of_request(evaluate):
    window, model = 200, tiny.model()
    arguments = {"editor": "ike", "editor.demonstrations": 0, "mode": "batch", "max_length": window}
    results = evaluate(arguments, tasks=[*STOCK, ORIGINAL], limit=2)
    text = "".join(f"New Fact: {f.prompt} {f.target_new}\n" for f in FACTS[:2]) + "Prompt:"
    lead = TOKENIZER.encode(text + "\n")

    def after_lead(tokens, length):
        log_probs = plain.next_log_probs(model, lead + tokens[:-1])[-length:]
        return log_probs.gather(1, torch.tensor(tokens[-length:])[:, None]).sum().item()

    for index, fact in enumerate(FACTS[:2]):
        own = plain.loglikelihood(model, TOKENIZER, f"{text} {fact.prompt}", f" {fact.target_new}")
        assert responses(results, ORIGINAL)[index][0][0] == pytest.approx(own, abs=1e-3)
        context, answer = plain.split(TOKENIZER, fact.prompt, f" {fact.ground_truth}")
        first_choice = responses(results, "capitals")[index][0][0]
        assert first_choice == pytest.approx(
            after_lead(context[1:] + answer, len(answer)), abs=1e-3
        )
        said = TOKENIZER.decode(plain.greedy(model, lead + context[1:], 5)[0])
        assert responses(results, "generation")[index] == [said]
    # The text is longer than the window, and each piece has the whole lead.
    tokens, room = TOKENIZER.encode(demo_prose()[:900]), window - len(lead)
    pieces = [after_lead(tokens[1:room], room - 1)]
    for start in range(room, len(tokens), room):
        end = min(start + room, len(tokens))
        pieces.append(after_lead(tokens[end - room - 1 : end], end - start))
    assert len(pieces) > 2
    assert numbers(results, "perplexity") == pytest.approx([sum(pieces)], rel=1e-4)


def test_a_chat_templates_first_token_stays_if_the_lead_has_no_bos():
    decoder, edit = tiny.decoder(style="bytes"), Edit(prefix="New Fact: x\nPrompt: ")
    lead, bos = Lead.of(edit, decoder), decoder.tokenizer.backend.bos_token_id
    assert lead.before([bos, 7]) == (*lead.tokens, bos, 7)


def test_an_adapter_that_the_decoder_would_drop_is_kept_or_refused(evaluate, task_manager):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    adapted = {"pretrained": get_peft_model(tiny.model(), config), "tokenizer": TOKENIZER}
    ours = evaluate(adapted | {"editor": "none"}, tasks=[stock_tasks.task()])
    options = {"tasks": [stock_tasks.task()], "task_manager": task_manager, "limit": 4}
    stock = simple_evaluate(HFLM(**adapted), **options)
    assert numbers(ours, "capitals") == pytest.approx(numbers(stock, "capitals"), abs=1e-4)
    with pytest.raises(InputError, match="acts outside the model's modules"):
        evaluate(adapted)


def test_perplexity_does_not_probe_a_gpus_memory_with_the_stock_forward_pass(tiny_folder):
    lm = EditedLM(tiny_folder, device="cpu", editor="none")
    with lm._packed():
        lm._device = torch.device("cuda")
        assert lm._detect_batch_size() == lm.max_batch_size


def test_one_long_context_does_not_widen_the_short_ones():
    spans = [Span([1], range(length)) for length in [20] * 100 + [3000]]
    assert len(Pack(spans, torch.device("cpu"))._past_slots) == 100 * 21 + 3001


def test_bins_in_the_metadata_are_used_or_refused(evaluate):
    options = {"metadata": {"bins": 3}}
    results = evaluate({"editor": "none"}, tasks=[stock_tasks.task()], **options)
    assert results["configs"]["capitals"]["metadata"]["kecal_choices"]["bins"] == 3
    with pytest.raises(InputError, match="Give --model_args bins=N"):
        evaluate(**options)


def test_a_sample_past_the_edits_is_refused(evaluate):
    with pytest.raises(InputError, match="asks for fact 5"):
        evaluate({"mode": "batch", "edits": 2}, tasks=[ORIGINAL], samples={ORIGINAL: [5]})


def test_the_edit_leaves_with_the_run(evaluate, tiny_folder):
    model = tiny.model()
    evaluate(
        {"pretrained": model, "tokenizer": TOKENIZER, "mode": "batch", "edits": 2}, tasks=STOCK
    )
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "mode=single it would score the unedited model.*mode=batch or mode=sequential"),
        ({"mode": "batch", "facts": None}, "Give it with facts="),
        ({"mode": "batch", "edits": 65}, "demo has 64 facts"),
        ({"mode": "batch", "edits": 0}, "must be a number of facts"),
        ({"edits": 2}, "goes with mode=batch"),
        ({"mode": "batch", "editor": "ike", "editor.demonstrations": 0}, "Edit fewer with edits=N"),
    ],
)
def test_a_run_that_would_mislead_is_refused(evaluate, arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(arguments, tasks=[stock_tasks.task()])
