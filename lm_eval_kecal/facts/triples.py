"""T-REx triples as facts, worded by ParaRel's patterns and by our own templates."""

import hashlib
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from lm_eval_kecal.errors import InputError, unknown
from lm_eval_kecal.facts.fact import Fact, FactSet, Relation
from lm_eval_kecal.facts.json_files import parse_json
from lm_eval_kecal.facts.reading import MAX_FILE_MIB
from lm_eval_kecal.facts.records import field_text
from lm_eval_kecal.facts.words import ARTICLES, gist
from lm_eval_kecal.files import read_bytes

TEMPLATES = Path(__file__).parent / "relations.toml"
TRIPLES, PATTERNS = "trex_lms_vocab", "pattern_data/graphs_json"
WITHOUT_PATTERNS = ("P31", "P527")
TEST_TEMPLATES, VALIDATION_TEMPLATES, TRAINING_WORDINGS = 3, 2, 12
# Templates that differ only in these, in case, in punctuation or in endings are one wording.
SMALL_WORDS = ("is", "was", "are", "were", "has", "have", "s", "that", "which", "who", "whose")
# A causal model cannot read what follows the object, and every model is to be asked the same.
ENDS_IN_OBJECT = re.compile(r"(.*\[X\].*?)\s+\[Y\][\s.,]*")
GET_PARAREL = "Give facts= the data folder of a clone of github.com/yanaiela/pararel"


def read_pararel(folder: Path, name: str) -> FactSet:
    """`folder` is ParaRel's `data`, or the clone that holds it."""
    if (folder / "data" / TRIPLES).is_dir():
        folder /= "data"
    for part in (TRIPLES, PATTERNS):
        if not (folder / part).is_dir():
            raise InputError(f"The folder {folder} has no {part}. {GET_PARAREL}, or a facts file.")
    triples, patterns = {}, {}
    for path in sorted((folder / TRIPLES).glob("[!.]*.jsonl")):
        if path.stem not in _own_templates():
            raise InputError(f"{path}: {unknown('relation', path.stem, _own_templates())}")
        triples[path.stem] = list(_lines(path, "sub_label", "obj_label"))
        own = folder / PATTERNS / path.name
        if own.exists() or path.stem not in WITHOUT_PATTERNS:
            patterns[path.stem] = [pattern for (pattern,) in _lines(own, "pattern")]
            if not patterns[path.stem]:
                raise InputError(f"{own} holds no pattern. Restore it from ParaRel.")
    if not any(triples.values()):
        raise InputError(f"{folder / TRIPLES} holds no triples. {GET_PARAREL}.")
    return fact_set_of(name, triples, patterns)


def fact_set_of(
    name: str, triples: Mapping[str, Sequence[Sequence[str]]], patterns: Mapping[str, Sequence[str]]
) -> FactSet:
    """Both are by relation. The facts come in an order that is shuffled, and always the same."""
    relations = {own: relation(own, patterns.get(own, ())) for own in sorted(triples)}
    ordered = sorted(
        (_digest(own, subject, answer), own, subject, answer)
        for own in relations
        for subject, answer in set(map(tuple, triples[own]))
    )
    facts = tuple(
        _fact(relations[own], subject, answer, digest[-1])
        for digest, own, subject, answer in ordered
    )
    # Of what was read and not of the files, so that it also follows our templates.
    content = b"".join([repr(relations).encode(), *(digest for digest, *_ in ordered)])
    return FactSet(name, hashlib.sha256(content).hexdigest(), facts)


def relation(name: str, patterns: Sequence[str]) -> Relation:
    """ParaRel's patterns go to the test first. Ours come in only where they run out."""
    own, held = _own_templates()[name], TEST_TEMPLATES + VALIDATION_TEMPLATES
    theirs, ours = (
        sorted(templates, key=lambda template: _digest(name, template))
        for templates in (set(_usable(patterns, own)), own["true"])
    )
    false, groups = set(map(_core, own["false"])), dict[tuple[str, ...], list[str]]()
    for template in (*theirs, *ours):
        wanted = template in theirs or len(groups) < held + TRAINING_WORDINGS
        if wanted and _core(template) not in false:
            groups.setdefault(_core(template), []).append(template)
    # A wording that is held out takes its near-copies with it.
    chosen = [first for first, *_ in groups.values()]
    training = dict.fromkeys(one for group in [*groups.values()][held:] for one in group)
    splits = training, chosen[TEST_TEMPLATES:held], chosen[:TEST_TEMPLATES], own["false"]
    return Relation(name, own["label"], *map(tuple, splits))


def _usable(patterns: Sequence[str], own: Mapping[str, Any]) -> Iterator[str]:
    for found in filter(None, map(ENDS_IN_OBJECT.fullmatch, patterns)):
        words = found[1].replace("[X]", "{}").split()
        if article := own.get("article"):
            words = [*(words[:-1] if words[-1] in ARTICLES else words), article]
        if (template := " ".join(words)) not in own.get("unfit", ()):
            yield template


def _core(template: str) -> tuple[str, ...]:
    """The same for "{} was formed in", "{} forms in" and "{}, which formed in"."""
    words = (word for word in gist(template.replace("{}", " _ ")) if word not in SMALL_WORDS)
    return tuple(re.sub(r"(ing|ed|es|e|s)$", "", word) for word in words)


def _fact(relation: Relation, subject: str, answer: str, turn: int) -> Fact:
    # Calibration is measured on a fact's first paraphrase, so the templates take turns there.
    first = turn % len(relation.test)
    templates = (relation.training[0], *relation.test[first:], *relation.test[:first])
    prompt, *paraphrases = (template.replace("{}", subject) for template in templates)
    return Fact(subject, prompt, answer, answer, tuple(paraphrases), relation=relation)


def _lines(path: Path, *fields: str) -> Iterator[list[str]]:
    layout = f"one JSON object a line, with {' and '.join(fields)}"
    for number, line in enumerate(read_bytes(path, MAX_FILE_MIB).splitlines(), 1):
        if not line.strip():
            continue
        record = parse_json(line, f"line {number} of {path}", layout)
        try:
            texts = [field_text(record[field], field) for field in fields]
            if not all(texts):
                raise InputError(f"Its {fields[texts.index('')]} is empty. Fill it in.")
        except (KeyError, TypeError):
            raise InputError(f"Line {number} of {path} lacks a field. Write {layout}.") from None
        except InputError as error:
            raise InputError(f"Line {number} of {path}: {error}") from None
        yield texts


def _digest(*texts: str) -> bytes:
    return hashlib.sha256("\n".join(texts).encode()).digest()


@cache
def _own_templates() -> dict[str, Any]:
    return tomllib.loads(TEMPLATES.read_text(encoding="utf-8"))
