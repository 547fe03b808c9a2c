"""The errors that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the fix."""


class NumericsError(ArithmeticError):
    """An edit or a score is not finite."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is not finite, so no metric is reported. Run with dtype=float32 or "
            "dtype=bfloat16, or with gentler editor settings."
        )


def unknown(kind: str, name: object, valid: Iterable[str]) -> InputError:
    choices = list(valid)
    hint = "".join(f" Did you mean {c!r}?" for c in get_close_matches(str(name), choices, n=1))
    return InputError(f"Unknown {kind} {name!r}.{hint} Valid: {', '.join(choices) or 'nothing'}.")
