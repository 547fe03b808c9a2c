"""Confidence on a multiple-choice question, the same during a run and from its samples."""

import math
from collections.abc import Sequence

import numpy as np

# A metric's suffix, and the metric that tells whether that choice was right.
CORRECTNESS = {"": "acc", "_norm": "acc_norm"}
# The key in a task's metadata, and the version of what it holds.
RECORD, FORMAT_VERSION = "kecal_choices", 1

NOT_CHOICES = "it is not a multiple-choice task"
OWN_SCORING = "it scores its choices with code of its own, so its acc need not be the top choice's"
SEVERAL_RIGHT = "it allows several right answers, which would split the model's confidence"
UNLABELLED = "none of its questions names one of its choices as right"
PREDICTIONS_ONLY = "--predict_only scores nothing"
NOT_FINITE = "a question has no finite score for its top choice"


def reason_left_out(output_type: str, own_scoring: bool, several_right: bool) -> str | None:
    if output_type != "multiple_choice":
        return NOT_CHOICES
    return OWN_SCORING if own_scoring else SEVERAL_RIGHT if several_right else None


def choice_scores(
    loglikelihoods: Sequence[float], lengths: Sequence[int], suffix: str
) -> list[float]:
    """What the harness ranks the choices by. `lengths` are theirs, in characters."""
    # With acc_mutual_info, as many responses without a context follow.
    scores = np.array(loglikelihoods[: len(lengths)], dtype=np.float64)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (scores / lengths if suffix else scores).tolist()


def top_share(scores: Sequence[float]) -> float:
    """The top choice's softmax share, or NaN if there is none."""
    top = math.nan if any(map(math.isnan, scores)) else max(scores)
    return 1 / sum(math.exp(score - top) for score in scores) if math.isfinite(top) else math.nan
