"""The model that answers in scope: the base model with an adapter, reading the stored fact."""

import random
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers.pytorch_utils import Conv1D

from lm_eval_kecal.edit import Edit, LowRank
from lm_eval_kecal.editors.serac.settings import SeracSettings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.progress import progress_bar
from lm_eval_kecal.scoring import Probe, score

Adapter = Mapping[str, LowRank]
WARM_UP_STEPS = 5
# Keeps float16 gradients off zero.
LOSS_SCALE = 256
# The share of examples that put a fact's answer into two wordings of some relation.
REWORDED = 0.6
MAX_DRAWS = 100


def answering(fact: Fact, adapter: Adapter) -> Edit:
    return Edit(adapter, prefix=f"{fact.prompt} {fact.target_new}\n")


def matrices(decoder: Decoder, settings: SeracSettings) -> Iterator[tuple[str, int, int]]:
    """The name, input width and output width of each linear module in the last blocks."""
    blocks = decoder.parts.blocks[-settings.blocks_in(decoder.architecture) :]
    within = {module for block in blocks for module in block.modules()}
    for name, module in decoder.model.named_modules():
        if module in within and isinstance(module, Conv1D):
            yield name, module.nx, module.nf
        elif module in within and isinstance(module, nn.Linear):
            yield name, module.in_features, module.out_features


def train_adapter(
    decoder: Decoder,
    facts: Sequence[Fact],
    wordings: Sequence[Sequence[str]],
    settings: SeracSettings,
) -> Adapter:
    chance, generator = random.Random(settings.seed), torch.Generator().manual_seed(settings.seed)
    adapter = {}
    for name, inputs, outputs in matrices(decoder, settings):
        keys = torch.randn(settings.rank, inputs, generator=generator) / inputs**0.5
        sides = keys, torch.zeros(settings.rank, outputs)
        adapter[name] = LowRank(*(side.to(decoder.device).requires_grad_() for side in sides))
    parameters = [side for delta in adapter.values() for side in (delta.keys, delta.values)]
    optimiser = torch.optim.Adam(parameters, settings.lr, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / settings.steps)
    )
    finite = torch.tensor(True, device=decoder.device)
    with progress_bar("Training SERAC", settings.steps, "step") as bar, torch.enable_grad():
        for _ in range(settings.steps):
            texts = [_example(decoder, facts, wordings, chance) for _ in range(settings.examples)]
            tokens = sum(len(text.answer) for text in texts)
            for batch in decoder.budget("fit").batches(texts, lambda text: len(text.tokens)):
                (_summed_loss(decoder, batch, Edit(adapter)) * LOSS_SCALE / tokens).backward()
            finite &= torch.nn.utils.clip_grad_norm_(parameters, LOSS_SCALE).isfinite()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
            bar.update()
    if not finite:
        raise NumericsError("SERAC's gradient in training")
    return {name: LowRank(d.keys.detach(), d.values.detach()) for name, d in adapter.items()}


def token_accuracy(decoder: Decoder, facts: Sequence[Fact], adapter: Adapter) -> dict[str, float]:
    """On the facts' own prompts, where the window holds any."""
    probes = [
        Probe(fact.prompt, f" {fact.target_new}", answering(fact, adapter))
        for fact in facts
        if decoder.holds(_text(decoder, fact, fact.prompt))
    ]
    scores = score(decoder, probes, decode=False, label="Validating")
    return {"token_acc": fmean(one.token_accuracy for one in scores)} if scores else {}


def _summed_loss(decoder: Decoder, texts: Sequence[Text], edit: Edit) -> Tensor:
    pack = decoder.pack(texts)
    hidden = decoder.hidden(pack, [edit] * len(texts))[pack.last(len(t.answer) for t in texts)]
    answers = torch.tensor([token for t in texts for token in t.answer], device=decoder.device)
    return cross_entropy(decoder.logits(hidden), answers, reduction="sum")


def _example(
    decoder: Decoder,
    facts: Sequence[Fact],
    wordings: Sequence[Sequence[str]],
    chance: random.Random,
) -> Text:
    for _ in range(MAX_DRAWS):
        fact = chance.choice(facts)
        query = chance.choice((fact.prompt, *fact.paraphrases))
        if chance.random() < REWORDED:
            # A made-up name: about a real subject, another relation may be under test.
            name = f"{chance.choice(facts).subject.split()[0]} {fact.subject.split()[-1]}"
            templates = chance.choices(chance.choice(wordings), k=2)
            prompt, query = (template.replace("{}", name) for template in templates)
            fact = Fact(name, prompt, fact.target_new)
        if decoder.holds(text := _text(decoder, fact, query)):
            return text
    raise InputError(
        f"SERAC states a fact before its prompt, and the model's window of {decoder.max_length} "
        "tokens holds too few training facts that way. Raise max_length, or shorten train_facts."
    )


def _text(decoder: Decoder, fact: Fact, query: str) -> Text:
    # With the line break, it also learns where an answer ends.
    return decoder.tokenise(answering(fact, {}).prefix + query, f" {fact.target_new}\n")
