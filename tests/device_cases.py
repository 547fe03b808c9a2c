"""The runs that are held to the CPU's, on pretended devices and on real ones.

The variable TINY_RETRIEVER names the folder of IKE's and SERAC's retriever.
"""

import os
from unittest.mock import patch

import tiny
from safetensors.torch import load_file

from lm_eval_kecal.edit import NO_EDIT, applied
from lm_eval_kecal.edit_cache import EditCache
from lm_eval_kecal.editors import make_editor
from lm_eval_kecal.experiment import Experiment, Question
from lm_eval_kecal.export.writing import write_export
from lm_eval_kecal.likelihoods import Continuation

# By a case's name: the editor, and its settings.
EDITORS = {
    "rome": ("rome", {"steps": 3}),
    "rome-text": ("rome", {"steps": 3, "covariance": "text", "context_lengths": [(4, 2)]}),
    "memit": ("memit", {"steps": 2, "layer": 2, "spread": 2}),
    "ike": ("ike", {"demonstrations": 2}),
    "mend": ("mend", tiny.MEND | {"max_facts": 16}),
    "instructedit": ("instructedit", tiny.MEND | {"max_facts": 24}),
    "calinet": ("calinet", tiny.CALINET),
    "ft": ("ft", tiny.FT),
    "ft-all": ("ft", tiny.FT | {"weights": "all"}),
    "kn": ("kn", {"steps": 2, "first_layer": 1}),
    "serac": ("serac", tiny.SERAC | {"max_facts": 16}),
}
T5_EDITORS = ("calinet", "ft", "ft-all")
FACTS = tiny.DEMO.facts[:2]


def experiment_for(decoder, name, mode, **changes):
    kind, settings = EDITORS[name]
    if kind in ("ike", "serac"):
        settings = settings | {"retriever": os.environ["TINY_RETRIEVER"]}
    editor = make_editor(kind, decoder.architecture, settings | changes)
    return Experiment(editor, tiny.DEMO, mode=mode, edit_count=len(FACTS))


def caching_in(folder):
    """Runs that share a cache would share their trained editors and statistics."""
    return patch.dict(os.environ, KECAL_CACHE=str(folder))


def scores(model, name, mode, folder, cache=None, decodings=("length", "free"), **options):
    """Of two facts and of a text without facts. `cache` is "cold", "warm" or None."""
    with caching_in(folder), tiny.decoder(model, **options) as decoder:
        experiment = experiment_for(decoder, name, mode)
        if cache:
            experiment.cache = EditCache(experiment.editor, 10**9)
        if cache == "warm":
            experiment.editor.fit = experiment.editor.fit_together = None
        questions = [
            Question(tiny.DEMO, fact, fact.prompt, f" {fact.target_new}", True, decoding=decoding)
            for fact, decoding in zip(FACTS, decodings, strict=True)
        ]
        found = [answer.score for answer in experiment.answer(decoder, questions)]
        numbers = [x for one in found for x in (one.loglikelihood, sum(one.said_log_probs))]
        if not decoder.architecture.fills_blanks:
            joint = experiment.joint_edit(decoder) if experiment.is_joint else NO_EDIT
            with applied(model, [NO_EDIT if joint.router else joint]):
                text = Continuation((5, 6, 7), 2)
                numbers.append(experiment.likelihoods(decoder, [text], True)[0][0])
        return numbers, [one.generated for one in found]


def exported(model, name, lora, folder):
    """The tensors that an export writes."""
    decoder, output = tiny.decoder(model), folder / f"{name}-{lora}"
    output.mkdir(parents=True)
    with caching_in(folder):
        experiment = experiment_for(decoder, name, "batch")
        write_export(output, experiment, decoder, {"name": "tiny", "revision": None}, lora)
    (file,) = output.glob("*.safetensors")
    return load_file(file)
