"""Which training facts go with the facts under test."""

from lm_eval_kecal.facts import Fact, FactSet, held_apart, load_train_facts


class TrainingFacts:
    """Reads and sifts them once for each set of facts under test."""

    def __init__(self, source: str | None) -> None:
        """`source` is what `train_facts=` gave."""
        self._source = source
        self._whole: dict[FactSet, FactSet] = {}
        self._apart: dict[FactSet, list[Fact]] = {}

    def whole(self, under_test: FactSet) -> FactSet:
        if under_test not in self._whole:
            self._whole[under_test] = load_train_facts(self._source, under_test)
        return self._whole[under_test]

    def apart_from(self, under_test: FactSet) -> list[Fact]:
        # From the whole file, so that --limit does not change what is shown.
        if under_test not in self._apart:
            self._apart[under_test] = held_apart(self.whole(under_test), under_test)
        return list(self._apart[under_test])
