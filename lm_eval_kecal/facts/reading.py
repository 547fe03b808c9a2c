"""Reads facts from a JSON file in KnowEdit's layout."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from lm_eval_kecal.errors import InputError
from lm_eval_kecal.facts.fact import PROBE_GROUPS, Fact, FactProbe, FactSet, Statement
from lm_eval_kecal.files import read_bytes

MAX_FILE_MIB = 256
REQUIRED_FIELDS = ("subject", "prompt", "target_new")
PARAPHRASE_FIELDS = ("rephrase", "rephrase_prompt", "paraphrases")
TRAINING_FIELD = "train_paraphrases"
# The kinds of probe whose answers are the fact's own, new or old.
RESTATING_KINDS = ("subject_aliasing", "forgetfulness")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\ud800-\udfff]")
LAYOUT = 'a JSON list of objects with "subject", "prompt" and "target_new"'


def read_facts(path: Path, name: str | None = None) -> FactSet:
    content = read_bytes(path, MAX_FILE_MIB)
    records = parse_json(content, str(path), LAYOUT)
    if not isinstance(records, list) or not records:
        raise InputError(f"{path} holds no list of facts. Save it as {LAYOUT}.")
    facts = []
    for index, record in enumerate(records):
        try:
            facts.append(_fact(record))
        except InputError as error:
            raise InputError(f"{path}, record {index} (counting from 0): {error}") from None
    return FactSet(name or str(path), hashlib.sha256(content).hexdigest(), tuple(facts))


def parse_json(content: bytes, where: str, layout: str) -> Any:
    try:
        # Numbers stay as they were typed: 1.50 is an answer, not a quantity.
        return json.loads(content, parse_int=str, parse_float=str, object_pairs_hook=_object)
    except (ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {where}: {error}. Save it in UTF-8 as {layout}.") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key.strip().lower(), value) != value:
            raise ValueError(f"one object has two values for {key!r}, the second {value!r:.80}")
    return fields


def _fact(record: Any) -> Fact:
    if not isinstance(record, dict):
        raise InputError(f"{record!r:.80} is not an object. The file must be {LAYOUT}.")
    if missing := [name for name in REQUIRED_FIELDS if name not in record]:
        raise InputError(f"It lacks {', '.join(missing)}. The file must be {LAYOUT}.")
    subject, prompt, target_new = (field_text(record[name], name) for name in REQUIRED_FIELDS)
    paraphrases = [text for name in PARAPHRASE_FIELDS for text in _texts(record.get(name), name)]

    def filled(text: str) -> str:
        return text if "{}" in subject else text.replace("{}", subject)

    aliased = _probes(record, "portability", "subject_aliasing")
    unrelated = _probes(record, "locality", "relation_specificity")
    old_answers = _answers(record)
    probes: list[FactProbe] = []
    unread = []
    for group in PROBE_GROUPS:
        for kind in record.get(group) or {}:
            try:
                probes += _probes(record, group, kind)
            except InputError as error:
                unread.append((group, str(error)))
    restated = (names for p in probes if p.kind in RESTATING_KINDS for names in p.answers)
    return Fact(
        subject=subject,
        prompt=filled(prompt),
        target_new=target_new,
        ground_truth=old_answers[0][0] if old_answers else None,
        paraphrases=tuple(map(filled, paraphrases)),
        alias_prompts=tuple(p.prompt for p in aliased),
        unrelated=tuple(Statement(p.prompt, p.answers[0][0]) for p in unrelated),
        train_paraphrases=tuple(map(filled, _texts(record.get(TRAINING_FIELD), TRAINING_FIELD))),
        probes=tuple(p._replace(prompt=filled(p.prompt)) for p in probes),
        unread=tuple(unread),
        synonyms=tuple(dict.fromkeys((*old_answers, *restated))),
    )


def field_text(value: Any, field: str) -> str:
    if not isinstance(value, str | None):
        raise InputError(f"Its {field} is {value!r:.80}. Write it as one text, in quotes.")
    # A pasted no-break space looks like a space, but is other tokens to a model.
    text = (value or "").replace("\N{NO-BREAK SPACE}", " ").strip()
    if hidden := CONTROL_CHARACTER.search(text):
        raise InputError(f"Its {field} {text!r:.80} holds the character {hidden[0]!r}. Remove it.")
    return text


def _texts(value: Any, field: str) -> list[str]:
    """One text, a list of them, or lists of aliases."""
    if isinstance(value, list):
        return [text for item in value for text in _texts(item, field)]
    return [text] if (text := field_text(value, field)) else []


def _answers(record: dict[str, Any]) -> tuple[tuple[str, ...], ...]:
    """A flat list holds the names of one answer."""
    value: Any = record.get("ground_truth")
    nested = isinstance(value, list) and any(isinstance(item, list) for item in value)
    answers = (tuple(_texts(item, "ground_truth")) for item in (value if nested else [value]))
    return tuple(filter(None, answers))


def _probes(record: dict[str, Any], group: str, kind: str) -> list[FactProbe]:
    try:
        probes = [
            FactProbe(group, kind, field_text(p["prompt"], "prompt"), _answers(p))
            for p in (record.get(group) or {}).get(kind) or []
        ]
    except (AttributeError, KeyError, TypeError):
        raise InputError(
            f'Write its {group} as {{"{kind}": [{{"prompt": ..., "ground_truth": ...}}]}}.'
        ) from None
    return [probe for probe in probes if probe.prompt and probe.answers]
