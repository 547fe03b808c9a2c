"""The package's tiny models, and the settings that make our editors quick on them."""

from lm_eval_kecal.facts import load_facts
from lm_eval_kecal.testing.tiny import *  # noqa: F403

TRIPLES = load_facts("demo_triples")
MEND = {"steps": 3, "rank": 4, "examples": 4}
CALINET = {"steps": 3, "lr": 0.1, "silence_tokens": 100}
SERAC = {"steps": 3, "rank": 2, "examples": 2, "blocks": 2, "scope_steps": 3}
FT = {"epochs": 2}
