"""Ways to ask for common relations. Training facts seldom come with any."""

import tomllib
from functools import cache
from pathlib import Path

from lm_eval_kecal.facts import triples


@cache
def wordings() -> tuple[tuple[str, ...], ...]:
    """Each relation's templates, in which {} is the subject. None is in two relations."""
    own, trex = (
        tomllib.loads(path.read_text(encoding="utf-8"))
        for path in (Path(__file__).with_suffix(".toml"), triples.TEMPLATES)
    )
    relations: dict[str, str] = {}
    for name, words in own["relations"].items():
        named = (form.replace("NOUN", noun) for noun in words["nouns"] for form in own["patterns"])
        relations |= dict.fromkeys([*named, *words["phrases"]], name)
    for name in trex:
        for template in triples.relation(name, ()).training:
            relations.setdefault(template, name)
    templates: dict[str, list[str]] = {}
    for template, name in relations.items():
        if template not in own["held_out"]:
            templates.setdefault(name, []).append(template)
    return tuple(map(tuple, templates.values()))
