"""What a run's report lacks, and why."""

from collections import defaultdict
from pathlib import Path


class Omissions:
    """Tasks with one reason share a line."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: dict[tuple[str, str], list[str]] = defaultdict(list)

    def add(self, name: str, reason: str, suffix: str = "") -> None:
        what = "No length-normalised calibration for" if suffix else "No calibration for"
        self._names[what, reason].append(name)

    def differs(self, name: str, metric: str) -> None:
        reason = "its definition gives that metric other bins or another aggregation"
        self._names[f"This report's {metric} is not the harness's for", reason].append(name)

    def lines(self) -> list[str]:
        return [
            f"{what} {'each of ' * (len(names) > 1)}{', '.join(names)}: {reason} ({self._path})."
            for (what, reason), names in self._names.items()
        ]
