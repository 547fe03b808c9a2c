"""What a contrastive knowledge assessment found, triple by triple."""

from dataclasses import dataclass

from lm_eval_kecal.calibration import Floats
from lm_eval_kecal.perplexity import perplexity
from lm_eval_kecal.results.stored import FactsFile

SHARES = ("false_rate", "em", "f1")
PERPLEXITIES = ("ori_ppl", "adv_ppl", "lm_ppl")


@dataclass(frozen=True)
class Triple:
    index: int
    relation: str
    relation_label: str
    subject: str
    object: str
    cka: float
    pre_cka: float
    # One for each true template.
    generated: list[str]
    pre_generated: list[str]

    @property
    def wrong(self) -> bool:
        return self.cka < 1

    @property
    def was_wrong(self) -> bool:
        return self.pre_cka < 1


@dataclass(frozen=True, eq=False)
class Assessment:
    # By rising index.
    triples: list[Triple]
    # That of lm_ppl.
    text: FactsFile
    # By metric, with and without pre_: one value for each triple.
    shares: dict[str, Floats]
    # Likewise: a row of (summed loss, tokens) for each triple or, for lm_ppl, each passage.
    losses: dict[str, Floats]

    def metrics(self) -> dict[str, float]:
        means = {name: float(values.mean()) for name, values in self.shares.items()}
        return means | {name: perplexity([rows.tolist()]) for name, rows in self.losses.items()}
