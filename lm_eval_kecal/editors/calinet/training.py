"""Trains slots to give the facts' answers, and to stay silent elsewhere."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from lm_eval_kecal.edit import Slots
from lm_eval_kecal.editors.calinet.examples import Example, Silence
from lm_eval_kecal.editors.calinet.settings import CaliNetSettings
from lm_eval_kecal.engine.cpu_kernels import frozen_linear
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.errors import NumericsError
from lm_eval_kecal.progress import progress_bar

# Added to the inputs' covariance, as a share of its mean variance.
RIDGE = 0.05
# The deviation of noise on whitened inputs. It widens a fact to other wordings, and the silence
# to other texts.
FACT_NOISE, TEXT_NOISE = 0.5, 1.0
SILENT_TOKENS_A_STEP = 256
WARM_UP_STEPS, WEIGHT_DECAY = 20, 0.1
# The loss reads the answers' tokens and their likeliest rivals, which are sought this often in
# this many examples.
RIVALS, SEARCHES, SEARCHED_EXAMPLES = 8, 5, 1024


class Whitened(nn.Module):
    """Slots that see whitened inputs, in which one subject differs from the next as much as one
    wording does."""

    def __init__(self, inputs: Tensor, count: int, unit: Tensor, random: torch.Generator) -> None:
        super().__init__()
        self.mean, self.unit, self.random = inputs.mean(0), unit, random
        covariance = torch.cov(inputs.T, correction=0).double()
        covariance.diagonal().add_(RIDGE * covariance.diagonal().mean() + 1e-12)
        identity = torch.eye(len(covariance)).to(covariance)
        root = torch.linalg.cholesky_ex(covariance).L
        whitening = torch.linalg.solve_triangular(root, identity, upper=False).float()
        self.whitening = whitening / ((inputs - self.mean) @ whitening.T).std().clamp(min=1e-6)
        width = inputs.shape[1]
        self.keys = nn.Parameter(
            torch.randn(count, width, generator=random).to(inputs) / width**0.5
        )
        self.biases = nn.Parameter(inputs.new_zeros(count))
        self.values = nn.Parameter(inputs.new_zeros(count, width))

    def whiten(self, inputs: Tensor) -> Tensor:
        return (inputs.float() - self.mean) @ self.whitening.T

    def forward(self, whitened: Tensor, noise: float) -> Tensor:
        matches = torch.addmm(self.biases, whitened, self.keys.T)
        if noise:
            # What noise on the inputs does to each slot, drawn at the slots' smaller width.
            draws = torch.randn(matches.shape, generator=self.random).to(matches)
            matches = torch.addcmul(matches, draws, self.keys.norm(dim=1), value=noise)
        return matches.relu() @ self.values * self.unit

    def frozen(self, reads: str) -> Slots:
        keys = self.keys.detach() @ self.whitening
        biases, values = self.biases.detach() - keys @ self.mean, self.values.detach() * self.unit
        if not all(tensor.isfinite().all() for tensor in (keys, biases, values)):
            raise NumericsError("CaliNet's edit")
        return Slots(reads, keys, biases, values)


class Trainer:
    def __init__(
        self,
        decoder: Decoder,
        layer: int,
        settings: CaliNetSettings,
        examples: Sequence[Example],
        ordinary: Silence,
        other_facts: Sequence[Example],
        facts: int,
    ) -> None:
        self.decoder, self.layer, self.settings, self.examples = decoder, layer, settings, examples
        self.random = torch.Generator().manual_seed(settings.seed)
        inputs = torch.cat([example.inputs for example in examples]).float()
        norms = torch.cat([example.residual.float().norm(dim=1) for example in examples])
        unit = norms.median() / inputs.shape[1] ** 0.5
        self.slots = Whitened(
            torch.cat([inputs, ordinary.inputs]), settings.slots_for(facts), unit, self.random
        )
        silences = [(settings.silence, ordinary, TEXT_NOISE)]
        if other_facts:
            silences.append((settings.locality_for(facts), Silence.at(other_facts), FACT_NOISE))
        self._silences = [
            (weight, self.slots.whiten(own.inputs), own.squared_norms, noise)
            for weight, own, noise in silences
        ]
        self._whitened = self.slots.whiten(inputs)
        self._residual = torch.cat([example.residual for example in examples])
        self._starts = list(accumulate((len(example.inputs) for example in examples), initial=0))
        self._tokens = self._answers(range(len(examples))).unique()

    def train(self, steps: int) -> Slots:
        settings = self.settings
        optimiser = torch.optim.AdamW(
            self.slots.parameters(), settings.lr, (0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )
        with progress_bar("Training CaliNet", steps, "step") as bar:
            for step, batch in zip(range(steps), self._batches(), strict=False):
                if step % -(-steps // SEARCHES) == 0:
                    self._find_rivals()
                rate = min(1, (step + 1) / WARM_UP_STEPS) * (1 - step / steps)
                optimiser.param_groups[0]["lr"] = settings.lr * rate
                self._backward(batch)
                optimiser.step()
                optimiser.zero_grad()
                bar.update()
        return self.slots.frozen(self.decoder.parts.mlp_input(self.layer))

    def _batches(self) -> Iterator[list[int]]:
        while True:
            order = torch.randperm(len(self.examples), generator=self.random)
            parts = -(-len(order) // self.settings.examples)
            yield from (part.tolist() for part in order.tensor_split(parts))

    @torch.enable_grad()
    def _backward(self, batch: list[int]) -> None:
        count = sum(len(self.examples[index].text.answer) for index in batch)
        for part in self._fitting(batch):
            logits = self._head(self._hidden(part, FACT_NOISE)).float()
            answers = torch.searchsorted(self._tokens, self._answers(part))
            (cross_entropy(logits, answers, reduction="sum") / count).backward()
        for weight, whitened, squared_norms, noise in self._silences:
            count = min(len(whitened), SILENT_TOKENS_A_STEP)
            rows = torch.randint(len(whitened), (count,), generator=self.random)
            added = self.slots(whitened[rows], noise)
            # The norm and not its square, so that most tokens get nothing at all.
            shares = (added.square().sum(1) / squared_norms[rows] + 1e-4).sqrt()
            (weight * shares.mean()).backward()

    def _fitting(self, batch: list[int]) -> Iterator[list[int]]:
        if self.layer == self.decoder.architecture.depth - 1:
            return iter([batch])
        batch = sorted(batch, key=lambda index: self.examples[index].text.shape)
        return self.decoder.budget("fit").batches(batch, lambda i: len(self.examples[i].inputs))

    def _hidden(self, batch: list[int], noise: float) -> Tensor:
        """At the tokens that predict the answers."""
        decoder, starts = self.decoder, self._starts
        rows = torch.tensor([row for i in batch for row in range(starts[i], starts[i + 1])])
        residual = self._residual[rows]
        residual = (residual + self.slots(self._whitened[rows], noise)).to(residual.dtype)
        if self.layer == decoder.architecture.depth - 1:
            return decoder.closed(decoder.block_output(self.layer, residual))
        own = [self.examples[index] for index in batch]
        pack = decoder.pack([one.text for one in own], [one.encoded for one in own])
        with decoder.resuming(self.layer, residual, pack):
            return decoder.hidden(pack)[pack.last(len(one.text.answer) for one in own)]

    def _answers(self, batch: Sequence[int]) -> Tensor:
        tokens = [token for index in batch for token in self.examples[index].text.answer]
        return torch.tensor(tokens, device=self.decoder.device)

    def _find_rivals(self) -> None:
        """The whole vocabulary would be nine tenths of a step's arithmetic."""
        decoder, found = self.decoder, [self._tokens]
        sample = torch.randperm(len(self.examples), generator=self.random)[:SEARCHED_EXAMPLES]
        for part in self._fitting(sample.tolist()):
            for hidden in self._hidden(part, 0).split(decoder.head_rows):
                found.append(decoder.logits(hidden).topk(RIVALS).indices.flatten())
        self._tokens, head = torch.cat(found).unique(), decoder.parts.head
        if type(head) is nn.Linear and not head.weight.is_meta:
            rows = self._tokens.to(head.weight.device)
            weight = head.weight[rows].to(decoder.device, torch.float32)
            bias = None if head.bias is None else head.bias[rows].to(weight)
            product = frozen_linear(weight, bias)
            self._head = lambda hidden: product(hidden.to(weight))
        else:
            self._head = lambda hidden: decoder.logits(hidden)[:, self._tokens]
