"""The facts that a model holds wrongly, by relation."""

from collections import defaultdict
from dataclasses import dataclass

from lm_eval_kecal.results import Assessment, Triple


@dataclass(frozen=True)
class Relation:
    name: str
    label: str
    facts: int
    # Wrong before or after. Those that still are come first, each kind by rising CKA.
    wrong: list[Triple]

    @property
    def title(self) -> str:
        return f"{self.label} ({self.name})" if self.label not in ("", self.name) else self.name

    @property
    def counts(self) -> dict[str, int]:
        return {
            "facts": self.facts,
            "wrong_before": sum(one.was_wrong for one in self.wrong),
            "wrong_after": sum(one.wrong for one in self.wrong),
            "repaired": sum(not one.wrong for one in self.wrong),
            "broken": sum(not one.was_wrong for one in self.wrong),
        }


def by_relation(assessment: Assessment) -> list[Relation]:
    """Those with the most wrong facts first."""
    found = defaultdict(list)
    for triple in assessment.triples:
        found[triple.relation].append(triple)
    relations = [
        Relation(
            name,
            own[0].relation_label,
            len(own),
            sorted((one for one in own if one.wrong or one.was_wrong), key=_worst_first),
        )
        for name, own in found.items()
    ]
    return sorted(relations, key=lambda r: (-r.counts["wrong_after"], -len(r.wrong), r.name))


def _worst_first(triple: Triple) -> tuple[bool, float]:
    return not triple.wrong, triple.cka if triple.wrong else triple.pre_cka
