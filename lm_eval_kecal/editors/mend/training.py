"""Trains the hypernetwork, and keeps the state that did best on the validation facts."""

import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lm_eval_kecal.editors.mend.factors import Site
from lm_eval_kecal.editors.mend.lessons import Example, Lesson, Losses, draw, losses
from lm_eval_kecal.editors.mend.network import Hypernetwork
from lm_eval_kecal.editors.mend.settings import MendSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.read_back import read_back
from lm_eval_kecal.errors import NumericsError
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.tensor_files import TensorFormat

CHECKPOINT = TensorFormat("MEND checkpoint", 1)
GRADIENT_CLIP = 100
# Keeps float16 gradients off zero. Adam's steps do not depend on it.
LOSS_SCALE = 256
WARM_UP_STEPS = 10
# With lr=auto: about how far a step moves a layer's output through U, and the rates of the rest.
AUTO_LR = {"u": 0.7, "v": 0.03, "rest": 0.01, "gain": 0.05}


class Trainer:
    def __init__(
        self,
        decoder: Decoder,
        settings: MendSettings,
        lessons: Sequence[Lesson],
        validation: Sequence[Lesson],
        weights: Sequence[float] | None = None,
    ) -> None:
        """`weights` say how often each of the lessons is drawn. Without them, all are alike."""
        self.decoder, self.settings, self.lessons = decoder, settings, lessons
        self.weights = weights
        self.site = Site(decoder.architecture, settings.blocks)
        chance = random.Random(settings.seed)
        self.validation = [draw(lesson, validation, chance) for lesson in [*validation] * 2]
        factors = [lesson.own.factors for lesson in lessons]
        shapes = {name: [x.shape[1] for x in pair] for name, pair in factors[0].items()}
        self.network = Hypernetwork(shapes, settings.rank).to(decoder.device)
        self.network.start(
            factors, None if settings.rate == "auto" else settings.rate, settings.seed
        )
        self._groups = list(self._parameter_groups())
        self.optimiser = torch.optim.Adam([dict(group) for group in self._groups], fused=True)
        self.steps_done = 0
        # Of every gradient so far. Only validation reads it, so that no step waits for the GPU.
        self._finite = torch.tensor(True, device=decoder.device)
        self.best: dict[str, Tensor] = {}
        self.best_figures: dict[str, Any] = {}

    def train(
        self, checkpoint: Path, title: str = "MEND"
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The best state and its figures. Goes on from `checkpoint`, as if never stopped."""
        settings = self.settings
        if checkpoint.exists():
            self._resume(checkpoint)
        with progress_bar(f"Training {title}", settings.steps, "step", self.steps_done) as bar:
            while self.steps_done < settings.steps and not self._stalled():
                self.step()
                bar.update()
                last = self.steps_done == settings.steps
                if last or self.steps_done % settings.validate_every == 0:
                    figures = self.validate()
                    bar.set_postfix(figures, refresh=False)
                    self._save(checkpoint)
        return self.best, self.best_figures | {"steps_run": self.steps_done}

    def step(self) -> None:
        settings = self.settings
        # Seeded by the step, so a checkpoint needs no random state.
        chance = random.Random(f"{settings.seed} {self.steps_done}")
        chosen = chance.choices(self.lessons, self.weights, k=settings.examples)
        with torch.enable_grad():
            loss = self._total(self._losses([draw(one, self.lessons, chance) for one in chosen]))
            (loss * LOSS_SCALE).backward()
        norm = torch.nn.utils.clip_grad_norm_(self.network.parameters(), GRADIENT_CLIP * LOSS_SCALE)
        self._finite &= norm.isfinite()
        share = 1.0
        if settings.lr == "auto":
            share = min((self.steps_done + 1) / WARM_UP_STEPS, 1 - self.steps_done / settings.steps)
        for group, first in zip(self.optimiser.param_groups, self._groups, strict=True):
            group["lr"] = first["lr"] * share
        self.optimiser.step()
        self.optimiser.zero_grad()
        self.steps_done += 1

    def _losses(self, examples: Sequence[Example]) -> Losses:
        edits = self.network([example.lesson.own.factors for example in examples])
        return losses(self.decoder, self.site, examples, edits)

    def _total(self, each: Losses) -> Tensor:
        settings = self.settings
        return (settings.edit_weight * each.nll + settings.locality_weight * each.kl).mean()

    def _parameter_groups(self) -> Iterator[dict[str, Any]]:
        lr, rate_lr = self.settings.lr, self.settings.rate_lr
        for group in self.network.groups:
            for gain, first_rate in zip(group.gains, group.first_rate.tolist(), strict=True):
                own = AUTO_LR["gain"] if rate_lr == "auto" else rate_lr / first_rate
                yield {"params": [gain], "lr": own}
            for layer in group.layers:
                rank, width = layer.v.shape
                for parameters, auto in (
                    # V z has `rank` entries of about √width each.
                    ([layer.u], AUTO_LR["u"] / rank / math.sqrt(width)),
                    ([layer.v], AUTO_LR["v"]),
                    ([layer.bias, layer.scale, layer.shift], AUTO_LR["rest"]),
                ):
                    yield {"params": parameters, "lr": auto if lr == "auto" else lr}

    def validate(self) -> dict[str, float]:
        if not self._finite:
            raise NumericsError(f"MEND's gradient within {self.steps_done} training steps")
        size = self.settings.examples
        starts = range(0, len(self.validation), size)
        batches = [self._losses(self.validation[start : start + size]) for start in starts]
        each = Losses(*map(torch.cat, zip(*batches, strict=True)))
        figures = {
            "loss": self._total(each).item(),
            "acc": each.correct.float().mean().item(),
            "kl": each.kl.mean().item(),
        }
        if not math.isfinite(figures["loss"]):
            raise NumericsError(f"MEND's validation loss after {self.steps_done} steps")
        if figures["loss"] < self.best_figures.get("validation_loss", math.inf):
            state = self.network.state_dict()
            self.best = dict(zip(state, read_back(list(state.values())), strict=True))
            self.best_figures = {"steps": self.steps_done}
            self.best_figures |= {f"validation_{name}": x for name, x in figures.items()}
        return figures

    def _stalled(self) -> bool:
        settings = self.settings
        just_validated = self.steps_done > 0 and self.steps_done % settings.validate_every == 0
        return just_validated and self.steps_done - self.best_figures["steps"] >= settings.patience

    def _save(self, checkpoint: Path) -> None:
        parts = {"now": self.network.state_dict(), "best": self.best}
        parts |= {
            str(index): state for index, state in self.optimiser.state_dict()["state"].items()
        }
        CHECKPOINT.write(checkpoint, parts, {"steps": self.steps_done, "best": self.best_figures})

    def _resume(self, checkpoint: Path) -> None:
        header, parts = CHECKPOINT.header(checkpoint), CHECKPOINT.tensors(checkpoint)
        self.steps_done, self.best_figures = header["steps"], header["best"]
        self.network.load_state_dict(parts.pop("now"))
        self.best = parts.pop("best")
        state = {int(index): tensors for index, tensors in parts.items()}
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": state})
