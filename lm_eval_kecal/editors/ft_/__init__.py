"""Fine-tuning: gradient steps on a copy of one MLP's output matrix, or of all weights."""

import random
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import cross_entropy

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.base import Editor, LayerSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.swapping import with_weights
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar, without_progress_bars

Share = Annotated[float, Field(gt=0)] | Literal["auto"]
# What "auto" means, by `weights`. Both are shares of a tensor's root mean square.
RATES, BOUNDS = {"mlp": 0.01, "all": 0.001}, {"mlp": 0.2, "all": 1.0}


class FineTuningSettings(LayerSettings):
    weights: Literal["mlp", "all"] = "mlp"
    epochs: int = Field(25, ge=1)
    examples: int = Field(32, ge=1, le=4096)
    lr: Share = "auto"
    bound: Share = "auto"
    stop_loss: float = Field(0.05, ge=0)
    seed: int = Field(0, ge=0, lt=2**63)


class FineTuning(Editor[FineTuningSettings]):
    name = "ft"
    settings_type = FineTuningSettings
    changes_weights = True
    edits_hold = "weights"
    fills_blanks_too = True

    def __init__(self, settings: FineTuningSettings, architecture: Architecture) -> None:
        everything = settings.weights == "all"
        if everything and settings.layer != "last":
            raise InputError("editor.weights=all trains every layer. Leave editor.layer out.")
        layer = settings.layer_in(architecture)
        self.module = architecture.mlp_output(layer)
        self.lr = RATES[settings.weights] if settings.lr == "auto" else settings.lr
        self.bound = BOUNDS[settings.weights] if settings.bound == "auto" else settings.bound
        chosen = {"lr": self.lr, "bound": self.bound} | ({} if everything else {"layer": layer})
        super().__init__(settings.model_copy(update=chosen), architecture)
        # An edit is as large as the weights that it stands in for.
        self.facts_at_once = 1 if everything else 16
        self._parameters = 0

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        with without_progress_bars():
            return [self.fit_together(decoder, [fact]) for fact in facts]

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        settings, start = self.settings, self._trained_weights(decoder)
        texts = [decoder.text(p, fact.target_new) for fact in facts for p in fact.training_prompts]
        weights = {k: w.to(torch.float32, copy=True).requires_grad_() for k, w in start.items()}
        limits = {k: self.bound * w.detach().square().mean().sqrt() for k, w in weights.items()}
        # As in the paper. It keeps no state of a weight's size, and scales its steps to each.
        optimiser = torch.optim.Adafactor(weights.values(), self.lr, foreach=False)
        chance = random.Random(settings.seed)
        with progress_bar("Fine-tuning", settings.epochs * len(texts), "example") as bar:
            for _ in range(settings.epochs):
                chance.shuffle(texts)
                loss = torch.zeros((), device=decoder.device)
                for first in range(0, len(texts), settings.examples):
                    batch = texts[first : first + settings.examples]
                    loss += _backward(decoder, weights, batch) * len(batch) / len(texts)
                    optimiser.step()
                    optimiser.zero_grad()
                    for name, weight in weights.items():
                        weight.sub_(start[name]).clamp_(-limits[name], limits[name])
                        weight.add_(start[name])
                    bar.update(len(batch))
                if not loss.isfinite():
                    raise NumericsError(f"The fine-tuning loss of {facts[0]}")
                if loss < settings.stop_loss:
                    break
        self._parameters = sum(weight.numel() for weight in weights.values())
        return Edit(weights={k: w.detach().to(start[k].dtype) for k, w in weights.items()})

    def describe_training(self) -> dict[str, Any] | None:
        return {"parameters": self._parameters}

    def _trained_weights(self, decoder: Decoder) -> dict[str, Tensor]:
        weights: dict[str, Tensor] = dict(decoder.model.named_parameters())
        if self.settings.weights == "mlp":
            matrix = decoder.model.get_submodule(self.module).weight
            weights = {name: weight for name, weight in weights.items() if weight is matrix}
        if not weights or any(w.is_meta or not w.is_floating_point() for w in weights.values()):
            raise InputError(
                "editor=ft cannot train weights that are quantised or offloaded. Load the model "
                "whole, or use another editor."
            )
        return weights


@torch.enable_grad()
def _backward(decoder: Decoder, weights: dict[str, Tensor], texts: list[Text]) -> Tensor:
    """Leaves the gradient of the answers' mean loss on `weights`, and gives that loss."""
    count, total = sum(len(text.answer) for text in texts), torch.zeros((), device=decoder.device)
    by_shape = sorted(texts, key=lambda text: text.shape)
    for part in decoder.budget("fit").batches(by_shape, lambda text: text.size):
        with with_weights(decoder.model, weights):
            pack = decoder.pack(part)
            logits = decoder.logits(decoder.hidden(pack)[pack.last(len(t.answer) for t in part)])
        answers = torch.tensor([token for t in part for token in t.answer], device=logits.device)
        loss = cross_entropy(logits, answers, reduction="sum") / count
        loss.backward()
        total += loss.detach()
    return total
