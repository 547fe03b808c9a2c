"""Knowledge Neurons (Dai et al. 2022): the old answer's neurons are made to write the new one."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import Edit, LowRank, summed
from lm_eval_kecal.editors.attribution import Attribution, Prediction, attribute, traces
from lm_eval_kecal.editors.base import Editor, Settings
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.memory import Memory
from lm_eval_kecal.engine.packing import Pack, Span
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError, NumericsError
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.prose import ordinary_passages
from lm_eval_kecal.progress import progress_bar

# Of each passage of ordinary text.
ORDINARY_TOKENS = 16


class KnSettings(Settings):
    first_layer: int = Field(ge=0)
    steps: int = Field(8, ge=1, le=256)
    threshold: float = Field(0.02, gt=0, le=1)
    share: float = Field(0.7, ge=0, lt=1)
    selectivity: float = Field(3, ge=0)
    strength: float = Field(0.2, gt=0)
    # The paper's λ1 over its λ2.
    erase: float = Field(0.125, ge=0)


class Swap(NamedTuple):
    """The token `new` is to take the place of `old`, after each wording of a prompt."""

    spans: list[Span]
    old: int
    new: int


class KnowledgeNeurons(Editor[KnSettings]):
    name = "kn"
    settings_type = KnSettings
    changes_weights = True
    edits_hold = "deltas"
    # An edit holds a key for each token of the answer in each layer.
    facts_at_once = 256
    easyedit_names: ClassVar[Mapping[str, str]] = {"adaptive_threshold": "threshold", "p": "share"}
    easyedit_other_keys = frozenset({"refine", "batch_size", "lr_scale", "n_toks"})

    def __init__(self, settings: KnSettings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        layers = range(settings.first_layer, architecture.depth)
        if not layers:
            raise InputError(
                f"editor.first_layer={settings.first_layer} does not exist. "
                f"Choose from 0 to {architecture.depth - 1}."
            )
        self.modules = [architecture.mlp_output(layer) for layer in layers]
        self._usual: Tensor | None = None

    @classmethod
    def defaults(cls, architecture: Architecture) -> dict[str, Any]:
        return {"first_layer": architecture.depth // 2}

    @staticmethod
    def implied_by_easyedit(
        hparams: Mapping[str, Any], architecture: Architecture
    ) -> dict[str, Any]:
        if not isinstance(refine := hparams.get("refine", True), bool):
            raise InputError(f"refine is {refine!r:.80}. Make it true or false.")
        return {} if refine else {"share": 0}

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        worded = [(fact, self._wordings(decoder, fact)) for fact in facts]
        batches = decoder.budget("score").batches(worded, lambda x: sum(t.size for t in x[1]))
        edits = []
        with progress_bar("Editing knowledge neurons", len(facts)) as bar:
            usual = self._usual
            if usual is None:
                gather = partial(usual_activations, decoder, self.settings.first_layer)
                usual = decoder.kept(self, gather)
            for batch in batches:
                for edit in self._edits(decoder, batch, usual):
                    edits.append(edit)
                    bar.update()
        return edits

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._usual = usual_activations(decoder, self.settings.first_layer)

    def sequence_state(self) -> dict[str, Tensor]:
        return {}

    def _wordings(self, decoder: Decoder, fact: Fact) -> list[Text]:
        """The fact's own prompt first. The others only sift its neurons."""
        prompts = fact.training_prompts if self.settings.share else [fact.prompt]
        texts = [decoder.text(prompt, fact.target_new) for prompt in prompts]
        return [text for text in texts if text.answer == texts[0].answer]

    def _edits(
        self, decoder: Decoder, batch: list[tuple[Fact, list[Text]]], usual: Tensor
    ) -> Iterator[Edit]:
        settings, memory = self.settings, Memory()
        by_fact = _swaps(decoder, batch, memory)
        swaps = [swap for own in by_fact for swap in own]
        predictions = [Prediction(span, swap.old) for swap in swaps for span in swap.spans]
        attributions = attribute(decoder, memory, predictions, settings.first_layer, settings.steps)
        directions = _directions(decoder, swaps, settings.erase)
        for (fact, _), own in zip(batch, by_fact, strict=True):
            parts = []
            for swap in own:
                found = list(islice(attributions, len(swap.spans)))
                if not all(x.isfinite().all() for x in (usual, *(one.scores for one in found))):
                    raise NumericsError(f"The attribution of the fact {fact}")
                neurons = knowledge_neurons(found, usual, settings)
                parts.append(self._moved(neurons, found[0], next(directions)))
            yield Edit(summed(parts, torch.device("cpu")))

    def _moved(self, neurons: Tensor, found: Attribution, direction: Tensor) -> Edit:
        """Each neuron's value moves equally far: backwards, if it fires below zero."""
        length = self.settings.strength * found.stream_norm / found.activations[neurons].abs().sum()
        keys = neurons * found.activations.sign()
        return Edit(
            {
                module: LowRank(key[None], length * direction[None])
                for module, key in zip(self.modules, keys, strict=True)
                if key.any()
            }
        )


def knowledge_neurons(found: Sequence[Attribution], usual: Tensor, settings: KnSettings) -> Tensor:
    """Which neurons matter to the first wording and to most others: (layers, neurons)."""
    coarse = []
    for one in found:
        scores = one.scores * (one.activations.abs() >= settings.selectivity * usual)
        coarse.append((scores > 0) & (scores >= settings.threshold * scores.max()))
    votes = torch.stack(coarse).sum(0) * coarse[0]
    # Where no neuron is shared that widely, the most shared ones stand in.
    return coarse[0] & ((votes.double() / len(found) > settings.share) | (votes == votes.max()))


def usual_activations(decoder: Decoder, first_layer: int) -> Tensor:
    """Each neuron's root mean square over ordinary text: (layers, neurons)."""
    length = min(ORDINARY_TOKENS, decoder.max_length)
    spans = [Span(decoder.tokenizer.encode(line)[:length]) for line in ordinary_passages()]
    pack = Pack(spans, decoder.device)
    # A text's first token has activations unlike any other's.
    rows = pack.last(length - 1 for length in pack.lengths)
    keys = (trace.keys[rows].float() for _, trace in traces(decoder, pack, first_layer))
    return torch.stack([own.square().mean(0).sqrt() for own in keys]).cpu()


def _swaps(
    decoder: Decoder, batch: list[tuple[Fact, list[Text]]], memory: Memory
) -> list[list[Swap]]:
    """For each fact, the tokens of its new answer that have a rival. Fills `memory`."""
    spans = [Span(text.tokens) for _, texts in batch for text in texts]
    pack = Pack(spans, decoder.device, memory, remember=True)
    hidden, by_fact, first = decoder.hidden(pack), [], 0
    rows = pack.last(len(t.answer) * (t is texts[0]) for _, texts in batch for t in texts)
    readings = iter(decoder.read(hidden, rows, [0] * len(rows)))
    for fact, texts in batch:
        answer = texts[0].answer
        rivals = [token for _, token, _ in islice(readings, len(answer))]
        if fact.ground_truth:
            stated = decoder.tokenise(fact.prompt, f" {fact.ground_truth}").answer
            # The old answer counts where the two part. Elsewhere the model's own choice does.
            for place, (old, new) in enumerate(zip(stated, answer, strict=False)):
                if old != new:
                    rivals[place] = old
                    break
        pairs = list(zip(texts, pack.slots[first : first + len(texts)], strict=True))
        by_fact.append(
            [
                Swap([Span([text.tokens[at]], slots[:at]) for text, slots in pairs], old, new)
                for at, old, new in zip(range(-len(answer), 0), rivals, answer, strict=True)
                if old != new
            ]
        )
        first += len(texts)
    return by_fact


def _directions(decoder: Decoder, swaps: Sequence[Swap], erase: float) -> Iterator[Tensor]:
    """Unit vectors toward each new token's output embedding, and away from the old one's."""
    for start in range(0, len(swaps), decoder.head_rows):
        pairs = [(swap.new, swap.old) for swap in swaps[start : start + decoder.head_rows]]
        size = len(pairs), decoder.architecture.width
        origin = torch.zeros(size, device=decoder.device, dtype=decoder.model.dtype)
        # As a gradient, which also reads a head that is offloaded or lies behind a projection.
        with torch.enable_grad():
            states = origin.requires_grad_()
            for part in decoder.parts.closing:
                states = part(states) if isinstance(part, nn.Linear) else states
            new, old = decoder.logits(states).gather(1, torch.tensor(pairs).to(origin.device)).T
            (gradient,) = torch.autograd.grad((new - erase * old).sum(), origin)
        yield from nn.functional.normalize(gradient.float()).cpu()
