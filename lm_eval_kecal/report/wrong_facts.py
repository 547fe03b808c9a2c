"""Lays out the facts that each run's model holds wrongly."""

from statistics import mode

from lm_eval_kecal.report.content import Report
from lm_eval_kecal.report.document import Cells, Number, Section, Table
from lm_eval_kecal.report.relations import Relation
from lm_eval_kecal.report.text import magnitude
from lm_eval_kecal.results import Triple

# The most facts listed for one relation, and for all runs together.
IN_TERMINAL, ON_PAGE = (3, 150), (50, 2000)
LONGEST_ANSWER = 32


def wrong_facts_section(report: Report, brief: bool) -> Section:
    assessed = [(e, m) for e in report.entries for m in e.tasks.values() if m.relations]
    lists = sum(bool(relation.wrong) for _, measures in assessed for relation in measures.relations)
    each, in_all = IN_TERMINAL if brief else ON_PAGE
    shown = min(each, max(1, in_all // max(1, lists)))
    blocks = []
    for entry, measures in assessed:
        title, edited = f"{entry.name}, {measures.task.name}", measures.task.edited
        blocks.append(_counts(f"{title}: counts", measures.relations, edited))
        if wrong := [relation for relation in measures.relations if relation.wrong]:
            blocks.append(_facts(f"{title}: facts", wrong, edited, shown))
    lead = (
        "A fact is held wrongly if its CKA is below 1. Those that still are after editing come "
        "first, the lowest first. 'said' is what the model generated most often under the true "
        "templates."
    )
    return Section("wrong", "Wrong facts by relation", lead, blocks, detail=not brief)


def _counts(title: str, relations: list[Relation], edited: bool) -> Table:
    def cells(name: str, counts: dict[str, int]) -> Cells:
        if not edited:
            counts = {"facts": counts["facts"], "wrong": counts["wrong_after"]}
        return {"relation": name} | {
            k.replace("_", " "): Number(f"{n:,}") for k, n in counts.items()
        }

    each = [relation.counts for relation in relations]
    total = {key: sum(own[key] for own in each) for key in each[0]}
    rows = [cells(relation.title, own) for relation, own in zip(relations, each, strict=True)]
    return Table(title, {"": [cells("all", total), *rows]})


def _facts(title: str, relations: list[Relation], edited: bool, shown: int) -> Table:
    groups = {r.title: [_fact(one, edited) for one in r.wrong[:shown]] for r in relations}
    listed, count = sum(map(len, groups.values())), sum(len(r.wrong) for r in relations)
    cut = (
        f"{listed:,} of {count:,} facts: the worst {shown} of each relation. "
        "The JSON report (-o FILE.json) has them all."
    )
    return Table(title, groups, [cut] if listed < count else [])


def _fact(triple: Triple, edited: bool) -> Cells:
    sides = {"": (triple.cka, triple.generated)}
    if edited:
        sides = {" before": (triple.pre_cka, triple.pre_generated), " after": sides[""]}
    return {
        "subject": triple.subject,
        "object": triple.object,
        **{f"CKA{when}": _cka(cka) for when, (cka, _) in sides.items()},
        **{f"said{when}": _clipped(mode(said)) for when, (_, said) in sides.items()},
    }


def _cka(value: float) -> Number:
    # Rounding must not make a wrong fact look right.
    return Number(magnitude(min(value, 0.999) if value < 1 else value))


def _clipped(said: str) -> str:
    return said if len(said) <= LONGEST_ANSWER else f"{said[: LONGEST_ANSWER - 3]}..."
