"""How numbers and other people's text are spelled in every output."""

import re

from lm_eval_kecal.intervals import Estimate

# Control characters, line separators, marks that reorder text, and what UTF-8 cannot hold.
_INVISIBLE = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]",
)
METRIC_LABELS = {
    "ece": "ECE",
    "ace": "ACE",
    "mcs": "MCS",
    "abs_mcs": "|MCS|",
    "pooled_acc": "pooled acc",
}


def visible(text: str) -> str:
    """`text` on one line, with what would steer a terminal or a page written as an escape."""
    return _INVISIBLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def label(metric: str) -> str:
    return METRIC_LABELS.get(metric, metric)


def number(value: float, signed: bool = False) -> str:
    return f"{value:+.3f}" if signed else f"{value:.3f}"


def magnitude(value: float) -> str:
    """For a perplexity or a ratio, which has no upper bound."""
    if value >= 1e5:
        return f"{value:.1e}"
    return f"{value:.{3 if value < 10 else 1 if value < 1000 else 0}f}"


def interval(estimate: Estimate, signed: bool = False) -> str:
    return f"[{number(estimate.low, signed)}, {number(estimate.high, signed)}]"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
