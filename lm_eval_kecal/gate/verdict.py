"""What a check found."""

from dataclasses import dataclass, field

from lm_eval_kecal.intervals import Estimate
from lm_eval_kecal.results.runs import Question


@dataclass(frozen=True)
class Finding:
    task: str
    metric: str
    # For MCS, all three are of its absolute value.
    baseline: float
    now: float
    allowed: float
    # "failed", "improved" or "passed".
    status: str
    at_limit: bool
    # Now less baseline, paired. Only for a failure.
    change: Estimate | None = None


@dataclass(frozen=True)
class Move:
    task: str
    question: Question
    before_editing: bool
    # Each is (correct, confidence).
    was: tuple[bool, float]
    now: tuple[bool, float]


@dataclass
class Verdict:
    baseline: str
    # What was not measured.
    missing: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Why some of the run's tasks, such as those of generation, cannot be judged.
    ungated: list[str] = field(default_factory=list)
    updated: bool = False

    @property
    def passed(self) -> bool:
        return bool(self.findings) and not self.missing and not self.having("failed")

    def having(self, status: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]
