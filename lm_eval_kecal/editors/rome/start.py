"""What ROME takes from the unedited model before its search: the key, and all that stays fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lm_eval_kecal.editors.rome.prompts import Prompts
from lm_eval_kecal.engine.decoder import Decoder, MlpTrace
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span

# Added to the key covariance's diagonal, as a share of the subject key's squared norm.
RIDGE = 0.01


@dataclass(eq=False)
class Search:
    """One fact's search. Its edit adds `delta` times each token's key projected on `direction`."""

    prompts: Prompts
    direction: Tensor
    # The live tokens of each prompt, from the subject's last one on, and their residual stream.
    spans: list[Span]
    residual: Tensor
    # How much of delta each live token gets.
    shares: Tensor
    value_norm: Tensor
    essence_log_probs: Tensor
    # Rows: delta, and Adam's two moments.
    state: Tensor
    step: int = 0

    @property
    def delta(self) -> Tensor:
        return self.state[0]


def start_searches(
    decoder: Decoder,
    facts: Sequence[Prompts],
    layer: int,
    variant: str,
    memory: Memory,
    inverse_covariance: Tensor | None,
) -> list[Search]:
    """Leaves the tokens before each subject's last in `memory`."""
    spans = [Span(row.tokens) for prompts in facts for row in prompts.rows]
    pack = Pack(spans, decoder.device, memory, remember=True)
    trace = decoder.trace(pack, layer, [prompts.under for prompts in facts for _ in prompts.rows])
    if variant == "guarded" and inverse_covariance is not None:
        # Without earlier edits, which `forward` skips. Or each would raise the next one's limit.
        matrix = decoder.model.get_submodule(decoder.architecture.mlp_output(layer))
        with decoder.autocast():
            weight = next(matrix.parameters())
            # An offloaded matrix fetches its weight, and moves its input there.
            keys = trace.keys if weight.is_meta else trace.keys.to(weight.device)
            trace = replace(trace, values=matrix.forward(keys).to(decoder.device))
    places = iter(zip(pack.starts, pack.slots, strict=False))
    by_fact = [[next(places) for _ in prompts.rows] for prompts in facts]
    last_tokens = [start + len(slots) - 1 for *_, (start, slots) in by_fact]
    essences = decoder.logits(trace.hidden[last_tokens]).log_softmax(-1)
    return [
        _start(prompts, own, essence, trace, variant, memory, inverse_covariance)
        for prompts, own, essence in zip(facts, by_fact, essences, strict=True)
    ]


def _start(
    prompts: Prompts,
    places: list[tuple[int, list[int]]],
    essence_log_probs: Tensor,
    trace: MlpTrace,
    variant: str,
    memory: Memory,
    inverse_covariance: Tensor | None,
) -> Search:
    spans, subjects = [], []
    earlier: list[int] = []
    live: list[int] = []
    for row, (start, slots) in zip(prompts.rows, places, strict=True):
        spans.append(Span(row.tokens[row.subject :], slots[: row.subject]))
        memory.release(slots[row.subject :])
        subjects.append(start + row.subject)
        live += range(subjects[-1], start + len(row.tokens))
        if row is not prompts.rows[-1]:
            earlier += range(start, subjects[-1])

    subject_keys = trace.keys[subjects[:-1]].float()
    key = subject_keys.mean(0)
    value_norms = trace.values[subjects[:-1]].float().norm(dim=-1)
    if variant == "guarded":
        u = _over_covariance(subject_keys, trace.keys[earlier], inverse_covariance)
        direction = u / (key @ u)
        # The search sees the edit as it will act, on the tokens after the subject too.
        shares = trace.keys[live].float() @ direction
        # A text's first token has outsized activations, and the subject may be that token.
        value_norm = value_norms.median()
    else:
        u = key if inverse_covariance is None else (inverse_covariance @ key.double()).float()
        direction = u / (u @ (subject_keys[0] if variant == "easyedit" else key))
        shares = key.new_tensor([token in subjects for token in live])
        value_norm = value_norms[0]
    if variant == "memit":
        # It moves the whole residual stream, and so is measured against that.
        value_norm = trace.residual[subjects[:-1]].float().norm(dim=-1).median()
    return Search(
        prompts=prompts,
        direction=direction,
        spans=spans,
        residual=trace.residual[live],
        shares=shares,
        value_norm=value_norm,
        essence_log_probs=essence_log_probs.clone(),
        state=key.new_zeros(3, trace.residual.shape[1]),
    )


def _over_covariance(subject_keys: Tensor, others: Tensor, inverse: Tensor | None) -> Tensor:
    """The paper's C⁻¹k up to scale, by Woodbury's identity.

    C is othersᵀ others + ridge · B, where B is the identity or has the given `inverse`.
    """
    own, others = subject_keys.double(), others.double()
    own_over, others_over = (x if inverse is None else x @ inverse for x in (own, others))
    gram = others_over @ others.T
    gram.diagonal().add_(RIDGE * (own_over * own).sum(1).median())
    weights = torch.linalg.solve_ex(gram, others_over @ own.mean(0)).result
    return (own_over.mean(0) - others_over.T @ weights).float()
