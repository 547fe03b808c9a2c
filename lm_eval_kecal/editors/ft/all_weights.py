"""Continued pretraining: Adafactor on a copy of every weight."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.ft.adafactor import Adafactor
from lm_eval_kecal.editors.ft.examples import training_texts
from lm_eval_kecal.editors.ft.settings import FineTuningSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.swapping import with_weights
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar


def train_all_weights(
    decoder: Decoder, facts: Sequence[Fact], settings: FineTuningSettings
) -> Edit:
    start = dict(decoder.model.named_parameters())
    if any(weight.is_meta or not weight.is_floating_point() for weight in start.values()):
        raise InputError(
            "editor.weights=all cannot train weights that are quantised or offloaded. Load the "
            "model whole, or use editor.weights=mlp."
        )
    texts = training_texts(decoder, facts)
    weights = {k: w.to(torch.float32, copy=True).requires_grad_() for k, w in start.items()}
    limits = {k: settings.limit * w.detach().square().mean().sqrt() for k, w in weights.items()}
    # As in CaliNet's paper. It keeps no state of a weight's size, and scales its steps to each.
    optimiser = Adafactor(weights.values(), settings.rate)
    with progress_bar("Fine-tuning", settings.epochs * len(texts), "example") as bar:
        for epoch in settings.schedule(texts):
            loss = torch.zeros((), device=decoder.device)
            for batch in epoch:
                loss += _backward(decoder, weights, batch) * len(batch) / len(texts)
                optimiser.step()
                for name, weight in weights.items():
                    weight.sub_(start[name]).clamp_(-limits[name], limits[name])
                    weight.add_(start[name])
                bar.update(len(batch))
            if not math.isfinite(mean := loss.item()):
                raise NumericsError(f"The fine-tuning loss of {facts[0]}")
            if mean < settings.stop_loss:
                break
    return Edit(weights={k: w.detach().to(start[k].dtype) for k, w in weights.items()})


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
