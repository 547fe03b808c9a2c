"""What knowledge editing does to a language model's calibration.

PYTEST_DONT_REWRITE: this is imported at start-up, so pytest would warn that it comes too late.
"""

# Every Python start-up imports this file through lm_eval_kecal.pth, so it imports nothing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from lm_eval_kecal.calibration import ace, ece, mcs

__all__ = ["ace", "ece", "mcs"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from lm_eval_kecal import calibration

    return getattr(calibration, name)
