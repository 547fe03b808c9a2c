"""Makes a fact of one record of a file, whatever the file's format."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import PROBE_GROUPS, Fact, FactProbe, Statement
from lm_eval_kecal.facts.layouts import LIST_FIELDS, PROBE_NAMES, REQUIRED_FIELDS, Layout

MAX_NESTING = 32
# The kinds of probe whose answers are the fact's own, new or old.
RESTATING_KINDS = ("subject_aliasing", "forgetfulness")
# For probes that come without a kind, the one that EasyEdit's scripts give them.
DEFAULT_KINDS = {"portability": "one_hop", "locality": "neighborhood"}
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")

Fields = dict[str, Any]
# Each right answer, by all of its names.
Answers = tuple[tuple[str, ...], ...]


class Unreadable(NamedTuple):
    """A value that is an error only if a fact needs it."""

    # Follows "Its target_new".
    problem: str


class Record(NamedTuple):
    # Such as "row 7".
    where: str
    layout: Layout
    values: Sequence[Any]


def fact_of(record: Record) -> Fact | None:
    """None for a record of MEND's without a new answer, which its authors leave out too."""
    fields = _fields(record)
    subject, prompt, target_new = (
        field_text(_unwrapped(fields[name]), name) for name in REQUIRED_FIELDS
    )
    if not target_new and record.layout.has_alt:
        return None

    def filled(text: str) -> str:
        return text if "{}" in subject else text.replace("{}", subject)

    def prompts(name: str) -> tuple[str, ...]:
        if name not in fields:
            return ()
        own = zip(record.layout.places[name], fields[name], strict=True)
        names = record.layout.names
        return tuple(filled(text) for at, value in own for text in _texts(value, names[at]))

    old_answers = _answers(_unwrapped(fields.get("ground_truth")))
    own = _Probing.of(fields, old_answers)
    restated = (names for p in own.probes if p.kind in RESTATING_KINDS for names in p.answers)
    return Fact(
        subject=subject,
        prompt=filled(prompt),
        target_new=target_new,
        ground_truth=old_answers[0][0] if old_answers else None,
        paraphrases=prompts("paraphrases"),
        alias_prompts=tuple(filled(p.prompt) for p in own.aliased),
        unrelated=tuple(Statement(filled(p.prompt), p.answers[0][0]) for p in own.unrelated),
        train_paraphrases=prompts("train_paraphrases"),
        probes=tuple(FactProbe(p.group, p.kind, filled(p.prompt), p.answers) for p in own.probes),
        unread=tuple(own.unread),
        synonyms=tuple(dict.fromkeys((*old_answers, *restated))),
    )


class _Probing(NamedTuple):
    probes: list[FactProbe]
    # Those of them that an editor may learn from.
    aliased: list[FactProbe]
    unrelated: list[FactProbe]
    unread: list[tuple[str, str]]

    @classmethod
    def of(cls, fields: Fields, old_answers: Answers) -> "_Probing":
        own = cls([], [], [], [])
        if fields.keys().isdisjoint(PROBE_NAMES):
            return own
        if not fields.keys().isdisjoint(PROBE_GROUPS):
            own.aliased.extend(_probes(fields, "portability", "subject_aliasing"))
            own.unrelated.extend(_probes(fields, "locality", "relation_specificity"))
            for group in PROBE_GROUPS:
                for kind in fields.get(group) or {}:
                    found = own.add(group, partial(_probes, fields, group, kind))
                    if (group, kind) == ("locality", DEFAULT_KINDS["locality"]):
                        own.unrelated.extend(found)
        own.add("portability", partial(_paired, fields, "portability"))
        own.unrelated.extend(own.add("locality", partial(_paired, fields, "locality")))
        if "neighborhood_prompts" in fields:
            own.unrelated.extend(own.add("locality", partial(_neighbours, fields, old_answers)))
        return own

    def add(self, group: str, read: Callable[[], list[FactProbe]]) -> list[FactProbe]:
        try:
            self.probes.extend(found := read())
        except InputError as error:
            self.unread.append((group, str(error)))
            return []
        return found


def _fields(record: Record) -> Fields:
    if missing := record.layout.missing:
        raise InputError(
            f"It lacks {', '.join(missing)}, and has {', '.join(record.layout.names):.200}. "
            'Give each fact a "subject", a "prompt" and a "target_new".'
        )
    fields: Fields = {}
    for field, places in record.layout.places.items():
        values = []
        for at in places:
            if isinstance(value := record.values[at], Unreadable):
                raise InputError(f"Its {record.layout.names[at]} {value.problem}")
            values.append(value)
        if field not in LIST_FIELDS and values.count(values[0]) < len(values):
            raise InputError(f"It has two values for {field}: {values!r:.160}. Keep one.")
        fields[field] = values if field in LIST_FIELDS else values[0]
    # EasyEdit's zsRE with one question of portability.
    if isinstance(one := fields.get("portability"), dict) and "new question" in one:
        probe = {"prompt": one["new question"], "ground_truth": one.get("new answer")}
        fields["portability"] = {DEFAULT_KINDS["portability"]: [probe]}
    return fields


def _unwrapped(answer: Any) -> Any:
    """ROME's answers are objects, with the text under "str"."""
    return answer.get("str", answer) if isinstance(answer, dict) else answer


def field_text(value: Any, field: str) -> str:
    if not isinstance(value, str):
        if value is None:
            return ""
        raise InputError(f"Its {field} is {value!r:.80}. Write it as one text, in quotes.")
    # A pasted no-break space, or an accent apart from its letter, looks the same but is other
    # tokens to a model.
    text = unicodedata.normalize("NFC", value.replace("\N{NO-BREAK SPACE}", " ").strip())
    if hidden := CONTROL_CHARACTER.search(text):
        raise InputError(f"Its {field} {text!r:.80} holds the character {hidden[0]!r}. Remove it.")
    return text


def _texts(value: Any, field: str, depth: int = 1) -> list[str]:
    """One text, a list of them, or lists of aliases."""
    if not isinstance(value, list):
        return [text] if (text := field_text(value, field)) else []
    if depth > MAX_NESTING:
        raise InputError(f"Its {field} is nested past the limit of {MAX_NESTING}. Flatten it.")
    return [text for item in value for text in _texts(item, field, depth + 1)]


def _answers(value: Any, field: str = "ground_truth") -> Answers:
    """A flat list holds the names of one answer."""
    if isinstance(value, list) and any(isinstance(item, list) for item in value):
        return tuple(filter(None, (tuple(_texts(item, field)) for item in value)))
    return (tuple(names),) if (names := _texts(value, field)) else ()


def _probes(fields: Fields, group: str, kind: str) -> list[FactProbe]:
    try:
        probes = [
            FactProbe(
                group, kind, field_text(p["prompt"], "prompt"), _answers(p.get("ground_truth"))
            )
            for p in (fields.get(group) or {}).get(kind) or []
        ]
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f'Write its {group} as {{"{kind}": [{{"prompt": ..., "ground_truth": ...}}]}}.'
        ) from None
    return [probe for probe in probes if probe.prompt and probe.answers]


def _paired(fields: Fields, group: str) -> list[FactProbe]:
    """A probe whose prompt and answer are fields of their own, or two lists of these."""
    asking, answering = f"{group}_prompt", f"{group}_ground_truth"
    prompts, given = _texts(fields.get(asking), asking), fields.get(answering)
    if not prompts and not given:
        return []
    if len(prompts) == 1 and (only := _answers(given, answering)):
        return [FactProbe(group, DEFAULT_KINDS[group], prompts[0], only)]
    each = given if len(prompts) > 1 and isinstance(given, list) else [given]
    answers = [own for one in each if (own := _answers(one, answering))]
    if len(answers) != len(prompts):
        raise InputError(
            f"It has {len(prompts)} {asking} and {len(answers)} {answering}. "
            "Give each prompt one answer."
        )
    pairs = zip(prompts, answers, strict=True)
    return [FactProbe(group, DEFAULT_KINDS[group], *pair) for pair in pairs]


def _neighbours(fields: Fields, old_answers: Answers) -> list[FactProbe]:
    """ROME's: other subjects, for which the old answer stays right."""
    prompts = _texts(fields.get("neighborhood_prompts"), "neighborhood_prompts")
    if prompts and not old_answers:
        raise InputError("Its neighborhood_prompts ask for the old answer. Give it a target_true.")
    return [FactProbe("locality", DEFAULT_KINDS["locality"], one, old_answers) for one in prompts]
