"""ROME's search for a value, for many facts at once.

The vector being learned cannot change the blocks below it or the tokens before the subject's last,
so those are computed once. Each step runs the rest, for all unfinished facts, as one packed row.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lm_eval_kecal.editors.answer_loss import losses_and_gradients
from lm_eval_kecal.editors.rome.prompts import Prompts
from lm_eval_kecal.editors.rome.settings import SearchSettings
from lm_eval_kecal.editors.rome.start import Search, start_searches
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack
from lm_eval_kecal.engine.read_back import read_back
from lm_eval_kecal.errors import NumericsError

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8
# With lr="auto", Adam's first step covers this share of the longest delta allowed.
FIRST_STEP = 0.4
# An answer with more than half of the probability is the greedy one.
SURELY_GREEDY = math.log(2)


def search_values(
    decoder: Decoder,
    facts: Sequence[Prompts],
    settings: SearchSettings,
    variant: str,
    inverse_covariance: Tensor | None = None,
) -> Iterator[Search]:
    """Yield each fact's search as it ends. Its place in the batch goes to a waiting fact."""
    budget, start_budget = decoder.budget("fit"), decoder.budget("score")
    memory = Memory(first_layer=settings.layer + 1)
    waiting = deque(facts)
    ready: deque[Search] = deque()
    active: list[Search] = []
    batch = None
    while waiting or ready or active:
        tokens = sum(search.prompts.live_tokens for search in active)
        while waiting or ready:
            tokens += (ready[0].prompts if ready else waiting[0]).live_tokens
            if not budget.allows(len(active) + 1, tokens):
                break
            if not ready:
                arrivals = next(start_budget.batches(waiting, lambda prompts: prompts.all_tokens))
                ready += start_searches(
                    decoder,
                    [waiting.popleft() for _ in arrivals],
                    settings.layer,
                    variant,
                    memory,
                    inverse_covariance,
                )
            active.append(ready.popleft())
        if batch is None or batch.searches != active:
            batch = _Batch(decoder, list(active), settings, variant, memory)
        for search in batch.step():
            active.remove(search)
            memory.release(slot for span in search.spans for slot in span.past)
            yield search


class _Batch:
    """The searches that take their steps together, until one ends or joins."""

    def __init__(
        self,
        decoder: Decoder,
        searches: list[Search],
        settings: SearchSettings,
        variant: str,
        memory: Memory,
    ) -> None:
        self.decoder, self.searches, self.settings = decoder, searches, settings
        self.variant, device = variant, decoder.device
        self.pack = Pack([span for search in searches for span in search.spans], device, memory)
        self.residual = torch.cat([search.residual for search in searches])
        self.shares = torch.cat([search.shares for search in searches])[:, None]
        self.value_norms = torch.stack([search.value_norm for search in searches])
        self.essence_log_probs = torch.stack([search.essence_log_probs for search in searches])

        ends = iter(self.pack.starts[1:])
        owners, answer_rows, essence_rows, answers, weights = [], [], [], [], []
        for index, search in enumerate(searches):
            answer, contexts = search.prompts.answer, len(search.spans) - 1
            owners += [index] * len(search.shares)
            for _ in range(contexts):
                end = next(ends)
                answer_rows += list(range(end - len(answer), end))
            essence_rows.append(next(ends) - 1)
            answers += answer * contexts
            weights += [1 / (len(answer) * contexts)] * (len(answer) * contexts)
        self.owners, self.answer_rows, self.essence_rows, self.answers, self.weights = (
            torch.tensor(values, device=device)
            for values in (owners, answer_rows, essence_rows, answers, weights)
        )

    def step(self) -> list[Search]:
        """Take one step of Adam, and return the searches that are done."""
        state = torch.stack([search.state for search in self.searches], dim=1)
        token_losses, penalties, gradient = self._loss_and_gradient(state[0])
        steps = state.new_tensor([search.step + 1 for search in self.searches])
        moved = self._adam(state, gradient, steps[:, None])
        token_losses, *by_fact = read_back([token_losses, penalties, moved[0].isfinite().all(-1)])
        losses = iter(token_losses.tolist())
        checks = zip(*(column.tolist() for column in by_fact), strict=True)
        done = []
        for index, (search, (penalty, finite)) in enumerate(
            zip(self.searches, checks, strict=True)
        ):
            if not finite:
                raise NumericsError(f"The edit of the fact {search.prompts.fact}")
            by_context = [[next(losses) for _ in search.prompts.answer] for _ in search.spans[1:]]
            converged = self._has_converged(by_context, penalty)
            if not converged:
                search.state, search.step = moved[:, index], search.step + 1
            # The last of `steps` losses could change nothing, so it is not computed.
            if converged or search.step == self.settings.steps - 1:
                done.append(search)
        return done

    def _has_converged(self, losses: list[list[float]], penalty: float) -> bool:
        settings = self.settings
        answer_loss = sum(map(sum, losses)) / sum(map(len, losses))
        if self.variant in ("guarded", "memit"):
            return answer_loss < settings.stop_loss and sum(losses[0]) < SURELY_GREEDY
        return answer_loss + penalty < settings.stop_loss

    def _loss_and_gradient(self, delta: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each answer token's loss, each fact's penalty, and the gradient of each fact's sum."""
        decoder, settings = self.decoder, self.settings
        with torch.enable_grad():
            delta = delta.detach().requires_grad_()
            # Unlike indexing, embedding sums its gradient in a fixed order on every device.
            change = self.shares * torch.nn.functional.embedding(self.owners, delta)
            with decoder.resuming(settings.layer, (self.residual + change).to(self.residual.dtype)):
                hidden = decoder.hidden(self.pack)
            essence = decoder.logits(hidden.index_select(0, self.essence_rows)).log_softmax(-1)
            drift = (essence.exp() * (essence - self.essence_log_probs)).sum(-1)
            # Without a delta it is only rounding, which Adam would blow up to a whole step.
            drift = drift * delta.any(-1)
            size = delta.norm(dim=-1) / self.value_norms**2
            penalties = settings.kl_weight * drift + settings.decay * size
            states = hidden.index_select(0, self.answer_rows)
            token_losses, state_gradients = losses_and_gradients(decoder, states, self.answers)
            stand_in = (states * state_gradients * self.weights[:, None]).sum()
            (gradient,) = torch.autograd.grad(stand_in + penalties.sum(), delta)
        return token_losses, penalties.detach(), gradient

    def _adam(self, state: Tensor, gradient: Tensor, steps: Tensor) -> Tensor:
        """Written out because each fact is at its own step. Ends by clipping delta's norm."""
        delta, mean, square = state
        longest = self.settings.clip * self.value_norms[:, None]
        lr = self.settings.lr
        rate = FIRST_STEP * longest / math.sqrt(delta.shape[1]) if lr == "auto" else lr
        mean = mean.lerp(gradient, 1 - ADAM_BETAS[0])
        square = square.lerp(gradient.square(), 1 - ADAM_BETAS[1])
        spread = (square / (1 - ADAM_BETAS[1] ** steps)).sqrt() + ADAM_EPSILON
        delta = delta - rate * mean / (1 - ADAM_BETAS[0] ** steps) / spread
        shrink = (longest / delta.norm(dim=-1, keepdim=True)).clamp(max=1)
        return torch.stack([delta * shrink, mean, square])
