"""Facts to edit: the type, the file reader and the named data sets."""

from lm_eval_kecal.facts.apart import held_apart
from lm_eval_kecal.facts.fact import Fact, FactSet, Statement
from lm_eval_kecal.facts.reading import read_facts
from lm_eval_kecal.facts.sources import demo_prose, load_facts, load_train_facts

__all__ = [
    "Fact",
    "FactSet",
    "Statement",
    "demo_prose",
    "held_apart",
    "load_facts",
    "load_train_facts",
    "read_facts",
]
