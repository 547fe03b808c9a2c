"""Where an answer ends when nothing is known of the right one."""

import re
from collections.abc import Sequence

from lm_eval_kecal.facts.words import ARTICLES, gist, wording

MAX_TOKENS = 32
# A full stop counts once a space follows it, so that 3.5 stays whole.
END = re.compile(r"""\n|[.!?]+["')\]\u201d\u2019]*\s""")
GOES_ON = re.compile(r"(?<![\w.&-])([A-Z]|St|Mt|Dr|Mr|Mrs|Ms|Prof)\. $")


def first_sentence(text: str) -> tuple[str, bool]:
    """Without its closing marks, and whether it has ended. Nothing ends before its first word."""
    word = re.search(r"\w|\Z", text)
    ends = END.finditer(text, word.start() if word else 0)
    end = next((end.start() for end in ends if not GOES_ON.search(text[: end.end()])), None)
    return text[:end].rstrip().rstrip(".!?"), end is not None


def may_become(text: str, answers: Sequence[str]) -> bool:
    """False only if no continuation of `text` has the gist of one of `answers`."""
    *whole, last = wording(text).split() or [""]
    kept = [word for word in whole if word not in ARTICLES]
    # The last word may be unfinished.
    start = " ".join(kept if any(a.startswith(last) for a in ARTICLES) else [*kept, last])
    return any(" ".join(gist(answer)).startswith(start) for answer in answers)
