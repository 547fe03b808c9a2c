"""The stored facts, and which of them a query falls under."""

from collections.abc import Iterator, Sequence

from lm_eval_kecal.editors.serac.mentions import Mention, Subjects, find
from lm_eval_kecal.editors.serac.scope import Classifier, Entry
from lm_eval_kecal.engine.batching import Budget
from lm_eval_kecal.facts import Fact

THRESHOLD = 0.5
SUBJECTS_PER_QUERY = 8
PAIRS_AT_ONCE = 4096
# Of a query's end, in characters.
MAX_READ = 1000


class Memory:
    def __init__(self, facts: Sequence[Fact], classifier: Classifier) -> None:
        self._classifier = classifier
        self._entries = list(map(Entry.of, facts))
        # A fact's own prompt is always in its scope. Of two facts with one prompt, the later holds.
        self._by_prompt = {fact.prompt: index for index, fact in enumerate(facts)}
        self._by_subject: dict[tuple[str, ...], list[int]] = {}
        for index in self._by_prompt.values():
            self._by_subject.setdefault(self._entries[index].subject, []).append(index)
        self._subjects = Subjects(self._by_subject)

    def recall(self, queries: Sequence[str]) -> list[int | None]:
        """The index of each query's likeliest fact, the later of equals. None is out of scope."""
        recalled: dict[str, int | None] = {q: self._by_prompt.get(q) for q in queries}
        near = ((q, dict(self._candidates(q))) for q in [*recalled] if recalled[q] is None)
        for batch in Budget(PAIRS_AT_ONCE).batches(near, lambda one: len(one[1])):
            pairs = [(self._entries[i], mention) for _, own in batch for i, mention in own.items()]
            chances = iter(self._classifier.chances(pairs, THRESHOLD))
            for query, own in batch:
                chance, index = max(((next(chances), index) for index in own), default=(0, None))
                recalled[query] = index if chance >= THRESHOLD else None
        return [recalled[query] for query in queries]

    def _candidates(self, query: str) -> Iterator[tuple[int, Mention]]:
        # Few-shot examples and a task's description end in a blank line.
        question = query.rstrip().rpartition("\n\n")[2][-MAX_READ:]
        for subject in self._subjects.nearest(question, SUBJECTS_PER_QUERY):
            if mention := find(subject, question):
                yield from ((index, mention) for index in self._by_subject[subject])
