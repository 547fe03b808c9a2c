"""Fitted edits, kept between runs under all that decides them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from lm_eval_kecal.cache import cache_folder, cache_key, edits_limit
from lm_eval_kecal.cache_contents import cached_files
from lm_eval_kecal.edit_cache.keys import Unkeyable, key_of_run, random_states, source_at_first
from lm_eval_kecal.edit_cache.records import Fitted, Record, as_fitted, as_record
from lm_eval_kecal.edit_cache.shelves import Shelf, Store
from lm_eval_kecal.editors.base import Editor, NoEditor
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.facts import Fact, FactSet

# The record of what an editor made of its settings, such as the contexts that ROME sampled.
SETTLED = "settings"


class KeptEdits:
    """The edits of one editor on one model, by name. This one keeps none."""

    def load(self, names: Sequence[str], joint: bool = False) -> dict[str, Fitted]:
        return {}

    def load_unfinished(self, name: str) -> Fitted | None:
        """Unlike `load`, for use while the editor fits."""
        return None

    def store(self, fitted: Mapping[str, Fitted]) -> None:
        """All of them, or none."""

    def discard(self, prefix: str) -> None:
        """All whose names start with it."""


class EditCache:
    def __init__(self, editor: Editor[Any], limit: int) -> None:
        self._editor, self._store = editor, Store(cache_folder() / "edits", limit)
        # Now, while the files are still those that were imported.
        with suppress(Unkeyable):
            source_at_first(type(editor))

    @classmethod
    def for_run(cls, editor: Editor[Any]) -> "EditCache | None":
        """As the environment sets it."""
        limit = edits_limit()
        wanted = limit and editor.cacheable and not isinstance(editor, NoEditor)
        return cls(editor, limit) if wanted else None

    def opened(
        self, decoder: Decoder, under_test: FactSet, training: Sequence[Fact], mode: str
    ) -> KeptEdits:
        """It holds while the decoder's `with` lasts."""
        try:
            key = key_of_run(self._editor, decoder, training, mode)
        except Unkeyable as reason:
            self._store.warn_once(f"Edits are not cached, because {reason}.")
            return KeptEdits()
        return _Shelved(self._store, key, self._editor, decoder, under_test)


class _Shelved(KeptEdits):
    """Edits lie under the settings that `fit` left, to which those that it was given lead."""

    def __init__(
        self, store: Store, key: str, editor: Editor[Any], decoder: Decoder, under_test: FactSet
    ) -> None:
        self._store, self._key, self._editor, self._decoder = store, key, editor, decoder
        self._under_test = under_test
        self._shelves: dict[str, Shelf] = {}
        self._random = random_states(editor)
        if settled := self._shelf.read([SETTLED]).get(SETTLED):
            with suppress(ValidationError):
                given, left = editor.settings, type(editor.settings).model_validate(settled.text)
                # Only these: a default of 200 comes back as 200.0, which has another key.
                changed = {name: own for name, own in left if own != dict(given).get(name)}
                editor.settings = given.model_copy(update=changed)
        self._before_fit = self._shelf

    @property
    def _shelf(self) -> Shelf:
        key = cache_key([self._key, dict(self._editor.settings)])
        return self._shelves.setdefault(key, Shelf(self._store, key))

    def load(self, names: Sequence[str], joint: bool = False) -> dict[str, Fitted]:
        self._before_fit = self._shelf
        return self._read(names, joint)

    def load_unfinished(self, name: str) -> Fitted | None:
        return self._read([name], joint=True).get(name)

    def _read(self, names: Sequence[str], joint: bool) -> dict[str, Fitted]:
        records = self._shelf.read(names, self._is_current)
        # Facts that shared an edit still do.
        made = {own: as_fitted(own, self._decoder, joint) for own in set(records.values())}
        return {name: made[record] for name, record in records.items()}

    def store(self, fitted: Mapping[str, Fitted]) -> None:
        editor = self._editor
        if random_states(editor) != self._random:
            self._store.warn_once(
                f"Edits are not cached, because editor={editor.name} draws on a global random "
                "generator, and so depends on the run's seed."
            )
            return
        from_file = any("sha256" in (own.trained or {}) for own in fitted.values())
        trained = self._trained_editors() if from_file else []
        records: dict[Any, Record] = {}
        for own in fitted.values():
            if (record := as_record(own, editors=trained)) is None:
                return
            records[own.edit] = record
        if self._shelf is not self._before_fit:
            self._before_fit.write({SETTLED: Record(editor.settings.model_dump(mode="json"), {})})
            self._before_fit = self._shelf
        self._shelf.write({name: records[own.edit] for name, own in fitted.items()})

    def discard(self, prefix: str) -> None:
        self._shelf.discard(prefix)

    def _is_current(self, records: Sequence[Record]) -> bool:
        then = {stamp for record in records for stamp in record.text["editors"]}
        return not then or then <= {*self._trained_editors()}

    def _trained_editors(self) -> list[str]:
        """One that is trained anew, or apart from other facts, need not come out the same."""
        files = cached_files(self._store.folder.with_name("editors"))
        finished = (file for file in files if file.whole and file.path.suffix == ".safetensors")
        stamps = (f"{file.path.name} {file.size} {file.modified_ns}" for file in finished)
        return [self._under_test.sha256, *stamps]
