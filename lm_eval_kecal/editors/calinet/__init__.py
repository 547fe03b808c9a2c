"""CaliNet (Dong et al. 2022): extra key-value slots beside one frozen MLP."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.cka import held_wrongly
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.calinet import stored
from lm_eval_kecal.editors.calinet.examples import (
    Example,
    Silence,
    decoy_texts,
    read,
    training_texts,
)
from lm_eval_kecal.editors.calinet.settings import CaliNetSettings
from lm_eval_kecal.editors.calinet.training import Trainer
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.tokens import Text
from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts import Fact, Statement
from lm_eval_kecal.files import replacing, stamp
from lm_eval_kecal.progress import progress_bar, without_progress_bars
from lm_eval_kecal.scoring import Probe, score

VALIDATED_FACTS = 100
FACTS_READ_AT_ONCE = 32
# For each fact. In a batch, the facts are also each other's.
MIN_DECOYS, MAX_DECOYS = 2, 16


class CaliNet(Editor[CaliNetSettings]):
    name = "calinet"
    settings_type = CaliNetSettings
    changes_weights = True
    edits_hold = "slots"
    fills_blanks_too = True

    def __init__(self, settings: CaliNetSettings, architecture: Architecture) -> None:
        if "layer" in settings.model_fields_set:
            settings = settings.model_copy(update={"layer": settings.layer_in(architecture)})
        self._path = None if settings.path is None else Path(settings.path).expanduser()
        if self._path is not None:
            header = stored.Header.read(stored.FORMAT, self._path)
            settings = header.settings_for(self._path, settings, architecture)
            self.modes, self.facts_held = ("batch",), int(header.figures.get("facts", 0))
        self.layer = settings.layer_in(architecture)
        super().__init__(settings.model_copy(update={"layer": self.layer}), architecture)
        self.module = architecture.mlp_output(self.layer)
        self._ordinary: Silence | None = None
        # What further slots are to leave alone: facts that are held rightly, or were edited before.
        self._settled: list[Example] = []
        self._figures: dict[str, Any] = {}

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self._ordinary, self._settled, self._figures = None, [], {}

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        self.prepare(decoder, training)
        chosen, edits, seed = self._chosen(decoder, facts), {}, self.settings.seed
        with progress_bar("Editing with CaliNet", len(chosen)) as bar, without_progress_bars():
            for start in range(0, len(chosen), FACTS_READ_AT_ONCE):
                part = chosen[start : start + FACTS_READ_AT_ONCE]
                own = [training_texts(decoder, fact) for fact in part]
                decoys = [decoy_texts(decoder, f, MAX_DECOYS, {f.subject}, seed) for f in part]
                both = zip(part, self._read(decoder, own), self._read(decoder, decoys), strict=True)
                for fact, examples, others in both:
                    edits[fact] = self._train(decoder, examples, 1, others)
                    bar.update()
        # Each fact is scored with its own slots alone.
        self._figures |= {
            k: self._figures[k] // max(1, len(chosen)) for k in ("slots", "parameters")
        }
        return [edits.get(fact, NO_EDIT) for fact in facts]

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        if self._path is not None:
            adapter = stored.Adapter.load(self._path, decoder)
            adapter.check_holds(facts)
            self._figures = {"sha256": stamp(str(self._path)), **adapter.header.figures}
            return adapter.edit
        return self._fit_together(decoder, facts, self._chosen(decoder, facts))

    def describe_training(self) -> dict[str, Any] | None:
        return self._figures

    def recounted(self, trained: dict[str, Any], facts: int, edited: int) -> dict[str, Any]:
        sizes = {} if edited else {"slots": 0, "parameters": 0}
        return trained | {"facts": facts, "trained_facts": edited} | sizes

    def store(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact], output: Path | None
    ) -> Stored:
        assert output is not None
        with replacing(output) as partial:
            if not (chosen := self._chosen(decoder, facts)):
                raise InputError("The model holds none of the facts wrongly. Nothing was stored.")
            slots = self._fit_together(decoder, facts, chosen).slots[self.module]
            learned = [Statement(fact.prompt, fact.target_new) for fact in chosen]
            header = stored.Header.made_for(
                decoder, settings=self.settings, facts=learned, figures=self._figures
            )
            stored.write(partial, header, slots, facts)
        return Stored(output, ", ".join(f"{k} {round(v, 3):,}" for k, v in self._figures.items()))

    def _chosen(self, decoder: Decoder, facts: Sequence[Fact]) -> list[Fact]:
        chosen = list(facts)
        if self.settings.train_on == "wrong":
            if not all(fact.false_prompts for fact in facts):
                raise InputError(
                    "editor.train_on=wrong needs false templates, which only triples have. Give "
                    "facts= ParaRel's folder or demo_triples, or leave editor.train_on out."
                )
            chosen = list(compress(facts, held_wrongly(decoder, facts)))
        self._count(facts=len(facts), trained_facts=len(chosen), slots=0, parameters=0)
        return chosen

    def _fit_together(self, decoder: Decoder, facts: Sequence[Fact], chosen: list[Fact]) -> Edit:
        learning, subjects = dict.fromkeys(chosen), {fact.subject for fact in facts}
        own = self._read(decoder, [training_texts(decoder, fact) for fact in facts])
        examples, edit = dict(zip(facts, own, strict=True)), NO_EDIT
        self._settled += [
            one for fact in examples if fact not in learning for one in examples[fact]
        ]
        if learned := [one for fact in learning for one in examples[fact]]:
            count = max(MIN_DECOYS, MAX_DECOYS // len(learning))
            texts = [decoy_texts(decoder, f, count, subjects, self.settings.seed) for f in learning]
            decoys = [one for own in self._read(decoder, texts) for one in own]
            edit = self._train(decoder, learned, len(learning), decoys + self._settled)
            self._settled += learned
        if len(facts) == self._figures["facts"] > 1:
            self._validate(decoder, edit, chosen[:VALIDATED_FACTS])
        return edit

    def _read(self, decoder: Decoder, texts: Sequence[list[Text]]) -> list[list[Example]]:
        whole = self.layer < self.architecture.depth - 1
        examples = iter(read(decoder, self.layer, [one for own in texts for one in own], whole))
        return [list(islice(examples, len(own))) for own in texts]

    def _train(
        self, decoder: Decoder, examples: list[Example], facts: int, others: list[Example]
    ) -> Edit:
        settings, count = self.settings, self.settings.slots_for(facts)
        if self._ordinary is None:
            tokens = settings.silence_tokens_for(facts)
            gather = partial(Silence.in_ordinary_text, decoder, self.layer, tokens, settings.seed)
            self._ordinary = decoder.kept((self, tokens), gather)
        trainer = Trainer(decoder, self.layer, settings, examples, self._ordinary, others, facts)
        slots = trainer.train(settings.steps_for(facts))
        self._count(slots=count, parameters=count * (2 * self.architecture.width + 1))
        return Edit(slots={self.module: slots})

    def _validate(self, decoder: Decoder, edit: Edit, facts: Sequence[Fact]) -> None:
        """For choosing settings without a look at the test templates."""
        asked = ((prompt, fact) for fact in facts for prompt in fact.validation_prompts)
        if probes := [Probe(prompt, f" {fact.target_new}", edit) for prompt, fact in asked]:
            scores = score(decoder, probes, decode=False, label="Validating")
            self._figures["validation_acc"] = sum(s.is_greedy for s in scores) / len(scores)

    def _count(self, **counts: int) -> None:
        self._figures |= {name: self._figures.get(name, 0) + n for name, n in counts.items()}
