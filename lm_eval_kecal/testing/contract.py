"""What holds for every editor on every architecture. Subclass `EditorContract` in a test file."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import pytest
import torch

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit, applied, routed
from lm_eval_kecal.editors import editor_type, make_editor
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.scoring import Probe, score
from lm_eval_kecal.testing import plain, tiny

FACTS = tiny.DEMO.facts[:5]


class Case:
    def __init__(self, kind: str, name: str, settings: Mapping[str, Any]) -> None:
        self.model = tiny.model(kind)
        self.tokenizer = tiny.decoder(self.model).tokenizer.backend
        self.editor = make_editor(name, Architecture.of(self.model.config), settings)
        self.edits = self.fit(FACTS)
        self.probes = probes(FACTS, self.edits)

    def fit(self, facts: Sequence[Fact], **options: Any) -> list[Edit]:
        with tiny.decoder(self.model, **options) as decoder:
            return self.editor.fit(decoder, facts, tiny.DEMO_TRAINING.facts)

    def numbers(self, asked: Sequence[Probe], **options: Any) -> list[float]:
        with tiny.decoder(self.model, **options) as decoder:
            return [x for s in score(decoder, asked) for x in (s.loglikelihood, *s.said_log_probs)]


def probes(facts: Sequence[Fact], edits: Sequence[Edit]) -> list[Probe]:
    return [
        Probe(query, f" {fact.target_new}", edit)
        for fact, own in zip(facts, edits, strict=True)
        for query, edit in ((fact.prompt, own), (fact.paraphrases[0], own), (fact.prompt, NO_EDIT))
    ]


def state(model: Any) -> tuple[Any, ...]:
    return (
        [(len(m._forward_hooks), "forward" in vars(m), m.training) for m in model.modules()],
        [len(m._forward_pre_hooks) for m in model.modules()],
        [(id(p), p.requires_grad, p.grad) for p in model.parameters()],
        model.config._attn_implementation,
        torch.is_grad_enabled(),
    )


class EditorContract:
    editor: ClassVar[str]
    # For models of 4 layers, 32 wide. Override `editor_settings` if they need a fixture.
    settings: ClassVar[Mapping[str, Any]] = {}
    # Keys of tiny's tables. None is every one that the editor says it can edit.
    architectures: ClassVar[Sequence[str] | None] = None

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "case" in metafunc.fixturenames:
            editor = editor_type(self.editor)
            kinds = self.architectures or [
                *tiny.DENSE,
                *(() if editor.changes_weights else tiny.EXPERTS),
                *(tiny.BLANK_FILLERS if editor.fills_blanks_too else ()),
            ]
            metafunc.parametrize("case", kinds, indirect=True, scope="class")

    @pytest.fixture(scope="class")
    @classmethod
    def editor_settings(cls) -> Mapping[str, Any]:
        return cls.settings

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, request: pytest.FixtureRequest, editor_settings: Mapping[str, Any]) -> Case:
        return Case(request.param, cls.editor, editor_settings)

    def test_a_row_in_a_mixed_batch_scores_as_it_does_alone(self, case: Case) -> None:
        alone = [x for probe in case.probes for x in case.numbers([probe])]
        for batch_size in (2, None):
            assert case.numbers(case.probes, batch_size=batch_size) == pytest.approx(
                alone, abs=1e-4
            )

    def test_scores_are_those_of_stock_transformers_with_merged_weights(self, case: Case) -> None:
        expected = []
        for probe in case.probes:
            edit = plain.answering(probe.edit, probe.query)
            model = plain.merged(case.model, edit)
            text = "".join(edit.demonstrations) + edit.prefix + probe.query
            context, answer = plain.split(case.tokenizer, text, probe.answer)
            expected.append(plain.loglikelihood(model, case.tokenizer, text, probe.answer))
            expected += plain.greedy(model, context, len(answer))[1]
        assert case.numbers(case.probes) == pytest.approx(expected, abs=2e-4)

    @pytest.mark.parametrize("side", ["left", "right"])
    def test_the_overlay_on_padded_rows_equals_merged_weights(self, case: Case, side: str) -> None:
        tokenizer, texts = case.tokenizer, [fact.prompt for fact in FACTS]
        edits = routed([*case.edits[:-1], NO_EDIT], texts)
        if edits[0].weights:
            with pytest.raises(ValueError, match="shares a batch"), applied(case.model, edits):
                pass
            edits = edits[:1] * len(edits)
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        inputs, kept = [tokenizer.encode(text) for text in texts], batch.attention_mask.bool()
        more = {"position_ids": (batch.attention_mask.cumsum(-1) - 1).clamp(min=0)}
        if case.model.config.is_encoder_decoder:
            inputs, kept = [[tuple(tokens), 7] for tokens in inputs], [slice(None)] * len(texts)
            more = {"decoder_input_ids": torch.tensor([[0, 7]] * len(texts))}
        with applied(case.model, edits), torch.no_grad():
            rows = case.model(**batch, **more).logits.log_softmax(-1)
        for row, own, tokens, edit in zip(rows, kept, inputs, edits, strict=True):
            expected = plain.next_log_probs(plain.merged(case.model, edit), tokens)
            torch.testing.assert_close(row[own], expected, atol=2e-4, rtol=0)

    def test_an_edit_depends_on_no_other_fact_and_no_order(self, case: Case) -> None:
        expected = case.numbers(case.probes)
        alone = [case.fit([fact])[0] for fact in FACTS]
        backwards = case.fit(FACTS[::-1], batch_size=2)[::-1]
        for edits in (alone, backwards):
            assert case.numbers(probes(FACTS, edits)) == pytest.approx(expected, abs=2e-3)

    def test_an_edit_changes_the_score(self, case: Case) -> None:
        edited, base = case.numbers(case.probes[:1])[0], case.numbers(case.probes[2:3])[0]
        assert (edited == base) == (case.editor.name == "none")
        # Without the flag, a collapse goes unseen and a sequence ignores its earlier edits.
        if any(edit.deltas or edit.slots or edit.weights for edit in case.edits):
            assert case.editor.changes_weights, "Set changes_weights = True on the editor."

    @pytest.mark.parametrize("failing_pass", [None, 1, 2, 7])
    def test_the_model_is_left_as_it_was(self, case: Case, failing_pass: int | None) -> None:
        weights, before = copy.deepcopy(case.model.state_dict()), state(case.model)
        passes: list[None] = []

        def count(*_: Any) -> None:
            passes.append(None)
            if len(passes) == failing_pass:
                raise KeyboardInterrupt

        interrupted = False
        with tiny.decoder(case.model).parts.blocks[-1].register_forward_hook(count):
            try:
                case.numbers(probes(FACTS, case.fit(FACTS)), batch_size=1)
            except KeyboardInterrupt:
                interrupted = True
        assert interrupted == (failing_pass is not None)
        assert state(case.model) == before
        assert all(torch.equal(weights[name], now) for name, now in case.model.state_dict().items())

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_half_precision_gives_finite_edits_and_scores(
        self, case: Case, dtype: torch.dtype
    ) -> None:
        half = copy.copy(case)
        half.model = copy.deepcopy(case.model).to(dtype)
        edits = half.fit(FACTS[:2])
        answering = routed(edits, [fact.prompt for fact in FACTS[:2]])
        assert all(d.values.isfinite().all() for edit in answering for d in edit.deltas.values())
        assert torch.tensor(half.numbers(probes(FACTS[:2], edits))).isfinite().all()
