"""How far sequences start alike. Python 3.15 deprecates `os.path.commonprefix`."""

from collections.abc import Sequence


def shared_length(first: Sequence[int], *others: Sequence[int]) -> int:
    length = len(first)
    for other in others:
        if not length:
            break
        if first[:length] != other[:length]:
            alike = 0
            for ours, theirs in zip(first[:length], other, strict=False):
                if ours != theirs:
                    break
                alike += 1
            length = alike
    return length
