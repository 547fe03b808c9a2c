"""What the figures mean, in words. A claim is made only where its interval leaves out 0."""

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.report.measures import Measures
from lm_eval_kecal.report.text import interval, number

LEANINGS = {1: "overconfident", -1: "underconfident", 0: "not measurably over- or underconfident"}
DIRECTIONS = {1: "overconfidence", -1: "underconfidence"}
VERDICTS = {
    1: "It is worse calibrated",
    -1: "It is better calibrated",
    0: "Whether it is better or worse calibrated cannot be told from noise",
}
DIFFERENCES = {1: "higher", -1: "lower", 0: "cannot be told from noise"}


def finding(measures: Measures) -> str | None:
    """None if nothing was edited: a shift of 0 by construction says nothing."""
    if not measures.task.edited:
        return None
    record = measures.task.record
    collapse = "The edits collapsed the model. " if record and record.collapsed else ""
    return collapse + _shift(measures)


def _shift(measures: Measures) -> str:
    if measures.before is None or measures.paired_mcs is None:
        mcs = measures.after.estimates["mcs"]
        lack = (
            f"The {measures.task.noun}s have no old answers"
            if measures.task.has_facts
            else "The unedited model was not scored"
        )
        return (
            f"{lack}, so there is no shift to measure. "
            f"The edited model is {LEANINGS[mcs.sign]} (MCS {_with_interval(mcs)})."
        )
    shift, ece = measures.shifts["mcs"], measures.shifts["ece"]
    start, end = measures.before.estimates["mcs"], measures.paired_mcs
    moved = (
        f"Editing shifts the model toward {DIRECTIONS[shift.sign]}"
        if shift.sign
        else "The shift cannot be told from noise"
    )
    path = (
        f"It is {LEANINGS[end.sign]} before and after"
        if start.sign == end.sign
        else f"It starts {LEANINGS[start.sign]} and ends {LEANINGS[end.sign]}"
    )
    sentences = [
        f"{moved} ({_with_interval(shift)}).",
        f"{path} (MCS {number(start.value, True)} to {number(end.value, True)}).",
        f"{VERDICTS[ece.sign]} (ECE {_with_interval(ece)}).",
    ]
    if ece.sign * measures.shifts["ace"].sign < 0:
        sentences.append(f"ACE says the opposite ({_with_interval(measures.shifts['ace'])}).")
    if shift.n < len(measures.task.after):
        sentences.append(
            f"Only {shift.n:,} of the {len(measures.task.after):,} facts have an old answer; "
            "these figures cover those."
        )
    return " ".join(sentences)


def _with_interval(estimate: Estimate) -> str:
    return f"{number(estimate.value, True)} {interval(estimate, True)}"
