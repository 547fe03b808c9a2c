"""A line of a fact task's samples file."""

from typing import Annotated

from pydantic import BaseModel, Field

from lm_eval_kecal.results.stored import Hit, Share

Ratio = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# Rounding can put the loss of a sure answer just below 0.
Loss = Annotated[float, Field(ge=-0.01, le=1e100, allow_inf_nan=False)]
Losses = list[tuple[Loss, Annotated[int, Field(ge=1, lt=2**31)]]]


class Answered(BaseModel):
    outcomes: dict[str, tuple[Share, bool]] = {}
    pre_outcomes: dict[str, tuple[Share, bool]] = {}


class Doc(Answered):
    index: int = Field(ge=0, lt=2**31)
    prompt: str
    paraphrase: str | None
    target: str
    subject: str | None = None
    target_new: str | None = None
    ground_truth: str | None = None
    said: str
    # In free generation: all that count as right.
    answers: list[str] = []
    pre_answers: list[str] = []


class Sample(BaseModel):
    doc: Doc
    acc: Hit
    conf: Share
    token_acc: Share | None = None
    token_unchanged: Share | None = None
    forced_acc: Hit | None = None
    collapsed: Hit | None = None
    pre_acc: Hit | None = None
    pre_conf: Share | None = None


class Probe(Answered):
    kind: str
    prompt: str
    said: str
    answers: list[str] = Field(min_length=1)
    shares: dict[str, Share]


class ProbedDoc(Doc):
    said: str = ""
    probes: list[Probe] = Field(min_length=1)


class ProbedSample(Sample):
    """Its figures are means over its probes."""

    doc: ProbedDoc
    acc: Share
    pre_acc: Share | None = None


class TripleDoc(Doc):
    subject: str
    relation: str
    relation_label: str
    cka: Ratio
    pre_cka: Ratio
    generated: list[str] = Field(min_length=1)
    pre_generated: list[str] = Field(min_length=1)


class TripleSample(Sample):
    doc: TripleDoc
    false_rate: Hit
    em: Share
    f1: Share
    ori_ppl: Losses = Field(min_length=1)
    adv_ppl: Losses = Field(min_length=1)
    # Empty once the passages have run out: they are dealt out among the facts.
    lm_ppl: Losses
    pre_false_rate: Hit
    pre_em: Share
    pre_f1: Share
    pre_ori_ppl: Losses = Field(min_length=1)
    pre_adv_ppl: Losses = Field(min_length=1)
    pre_lm_ppl: Losses
