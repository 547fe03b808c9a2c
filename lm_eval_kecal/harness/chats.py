"""What a request asks, without the chat that lm-eval has put around it."""

import re
from collections.abc import Callable, Sequence

SAMPLE = [
    {"role": "user", "content": "FIRST_QUESTION"},
    {"role": "assistant", "content": "FIRST_REPLY"},
    {"role": "user", "content": "LAST_QUESTION"},
]


def last_questions(
    contexts: Sequence[str], render: Callable[[list[dict[str, str]]], str]
) -> list[str]:
    """Of each chat, the user's last turn and the start of the reply. Other texts stay whole."""
    marks = re.split("|".join(turn["content"] for turn in SAMPLE), render(SAMPLE))
    if len(marks) != len(SAMPLE) + 1:
        return list(contexts)
    first, _, later, closing = marks
    # What comes before every turn of the user's, whether or not it is the first.
    opening = next(later[at:] for at in range(len(later) + 1) if first.endswith(later[at:]))

    def question(context: str) -> str:
        asked, closed, reply = context.rpartition(closing)
        if not closed:
            return context
        turn = asked.rpartition(opening)[2] if opening.strip() else asked
        return f"{turn}\n{reply}".strip()

    # Blank marks would also cut texts that are no chat.
    return list(map(question, contexts) if closing.strip() else contexts)
