"""Fits the edit, checks its exported form, and writes that with its record."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.experiment import Experiment
from lm_eval_kecal.export import record
from lm_eval_kecal.export.agreement import verified
from lm_eval_kecal.export.lora import as_adapter, rank_of, serving_advice, write_adapter
from lm_eval_kecal.export.merged import merged, write_model
from lm_eval_kecal.export.refusals import check_edit

# Of a run's record, what is not about the edit.
NOT_RECORDED = ("format_version", "confidence", "bins")


def write_export(
    folder: Path, experiment: Experiment, decoder: Decoder, base: Mapping[str, Any], lora: bool
) -> str:
    """Gives a summary. `base` has the base model's `name` and `revision`. Use outside `with`."""
    fact_set = experiment.facts
    assert fact_set is not None
    facts = list(experiment.taken_from(fact_set))
    with decoder:
        # The edit that a run scores, in any mode. ROME fits a lone fact otherwise than a batch.
        ((fitted, collapsed),) = experiment.fitted(decoder, fact_set, facts)[1].items()
        check_edit(experiment.editor.name, fitted, lora)
        exported = as_adapter(fitted) if lora else merged(decoder, fitted)
        agreement = verified(decoder, facts, fitted, exported)
        origin = {"base": {**base, "fingerprint": decoder.fingerprint}}
    # Only now, when the model has its own attention again.
    try:
        if lora:
            write_adapter(folder, decoder, exported, base)
        else:
            write_model(folder, decoder, exported)
    except SafetensorError as error:
        raise OSError(None, str(error)) from error
    origin |= {k: v for k, v in experiment.describe(fact_set).items() if k not in NOT_RECORDED}
    edited = [
        {key: getattr(fact, key) for key in ("subject", "prompt", "target_new", "ground_truth")}
        | {"holds": holds}
        for fact, holds in zip(facts, agreement.holds, strict=True)
    ]
    held = sum(agreement.holds)
    content = {
        "kind": "lora" if lora else "model",
        "rank": rank_of(exported) if lora else None,
        "precision": decoder.precision,
        **record.without_paths(origin),
        "edits": len(facts),
        "collapsed": collapsed,
        "held": held,
        "gap": agreement.gap,
        "edited": edited,
    }
    record.write(folder, content)
    # safetensors lets only the owner read, and a server may run as another user.
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / record.NAME, path)
    lines = [
        f"{held} of {len(edited)} edits hold. In {decoder.precision}, the new answers' mean "
        f"log-probabilities are within {agreement.gap:.1g} of the fitted edit's."
    ]
    if collapsed:
        lines.append("The edits collapsed the model. Try fewer facts, or gentler settings.")
    if lora:
        lines.append(serving_advice(rank_of(exported)))
    return "\n".join(lines)
