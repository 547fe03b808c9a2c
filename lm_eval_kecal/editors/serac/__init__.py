"""SERAC (Mitchell et al. 2022): stored facts, a scope classifier, and a model that answers."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lm_eval_kecal.architectures import Architecture
from lm_eval_kecal.edit import NO_EDIT, Edit
from lm_eval_kecal.editors.base import Editor
from lm_eval_kecal.editors.retrieval import Encoder
from lm_eval_kecal.editors.serac import lessons, stored
from lm_eval_kecal.editors.serac.answering import answering, token_accuracy, train_adapter
from lm_eval_kecal.editors.serac.memory import Memory
from lm_eval_kecal.editors.serac.scope import Classifier
from lm_eval_kecal.editors.serac.scope_training import rates, train_heads
from lm_eval_kecal.editors.serac.settings import SeracSettings
from lm_eval_kecal.editors.serac.wordings import wordings
from lm_eval_kecal.editors.stored import Stored
from lm_eval_kecal.editors.trained import cached_file, check_unseen, copied
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact


class Serac(Editor[SeracSettings]):
    name = "serac"
    settings_type = SeracSettings
    edits_hold = "router"

    def __init__(self, settings: SeracSettings, architecture: Architecture) -> None:
        self._path = None if settings.path is None else Path(settings.path).expanduser()
        if self._path:
            header = stored.Header.read(stored.FORMAT, self._path)
            settings = header.settings_for(self._path, settings, architecture)
        super().__init__(settings, architecture)
        settings.blocks_in(architecture)  # Refuses too many before any weights load.
        self.needs_training_facts = self._path is None
        self._encoder: Encoder | None = None
        self._used: dict[str, Any] | None = None

    def fit(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> list[Edit]:
        trained = self._trained_apart_from(facts, decoder, training)
        return [_holding([fact], trained) for fact in facts]

    def fit_together(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact] = ()
    ) -> Edit:
        return _holding(facts, self._trained_apart_from(facts, decoder, training))

    def prepare(self, decoder: Decoder, training: Sequence[Fact]) -> None:
        self.trained(decoder, training)

    def describe_training(self) -> dict[str, Any] | None:
        return self._used

    def store(
        self, decoder: Decoder, facts: Sequence[Fact], training: Sequence[Fact], output: Path | None
    ) -> Stored:
        trained = self.trained(decoder, training)
        figures = (f"{name} {value:.4g}" for name, value in trained.header.figures.items())
        return Stored(copied(trained.path, output), ", ".join(figures))

    def trained(self, decoder: Decoder, training: Sequence[Fact]) -> stored.Trained:
        """The given editor, or the cache's, which is trained first if need be."""
        if self._encoder is None or self._encoder.model.device != decoder.device:
            self._encoder = Encoder(self.settings.retriever, decoder.device)
        path = self._path or self._cached(decoder, self._encoder, training)
        return stored.Trained.load(path, decoder, self._encoder)

    def _trained_apart_from(
        self, facts: Sequence[Fact], decoder: Decoder, training: Sequence[Fact]
    ) -> stored.Trained:
        trained = self.trained(decoder, training)
        check_unseen(facts, trained.seen, trained.path)
        self._used = {"sha256": trained.sha256, **trained.header.figures}
        return trained

    def _cached(self, decoder: Decoder, encoder: Encoder, training: Sequence[Fact]) -> Path:
        learning, validation = lessons.split(training, self.settings.max_facts, self.settings.seed)
        made_from = {
            "format_version": stored.FORMAT.version,
            "settings": self.settings.model_dump(mode="json"),
            "retriever": encoder.fingerprint,
            "wordings": wordings(),
            # Examples that it does not hold are left out.
            "window": decoder.max_length,
        }
        train = partial(self._train, decoder, encoder, learning, validation)
        return cached_file("SERAC", decoder, learning + validation, made_from, train)

    def _train(
        self,
        decoder: Decoder,
        encoder: Encoder,
        learning: list[Fact],
        validation: list[Fact],
        path: Path,
    ) -> None:
        settings = self.settings
        heads = train_heads(learning, wordings(), encoder, settings.scope_steps, settings.seed)
        adapter = train_adapter(decoder, learning, wordings(), settings)
        figures = {
            "training_facts": len(learning),
            "validation_facts": len(validation),
            **rates(validation, Classifier(heads, encoder)),
            **token_accuracy(decoder, validation, adapter),
        }
        header = stored.Header.made_for(
            decoder, settings=settings, retriever_fingerprint=encoder.fingerprint, figures=figures
        )
        stored.write(path, header, heads, adapter, learning + validation)


def _holding(facts: Sequence[Fact], trained: stored.Trained) -> Edit:
    memory, edits = Memory(facts, trained.classifier), dict[int, Edit]()

    def route(queries: Sequence[str]) -> list[Edit]:
        recalled = memory.recall(queries)
        # One edit a fact, so that its prompts share work; and none for a fact that is not asked.
        for index in recalled:
            if index is not None and index not in edits:
                edits[index] = answering(facts[index], trained.adapter)
        return [NO_EDIT if index is None else edits[index] for index in recalled]

    return Edit(router=route)
