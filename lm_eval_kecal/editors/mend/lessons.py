"""Training facts as MEND learns from them, with all that stays constant computed once."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from lm_eval_kecal.edit import Edit
from lm_eval_kecal.editors.mend.factors import Cue, Factors, Passage, Site, read, read_cues
from lm_eval_kecal.engine.decoder import Decoder
from lm_eval_kecal.engine.read_back import read_back
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.apart import split_by_subject
from lm_eval_kecal.progress import progress_bar

# Of each kind, for each fact. Training draws a fact too few times to use more.
MAX_PROBES = 2


@dataclass(frozen=True, eq=False)
class Lesson:
    subject: str
    own: Passage
    rewordings: list[Passage]
    unrelated: list[Passage]


class Example(NamedTuple):
    """Edit by `lesson`; then `asked` is to give the new answer, and `unrelated` to stay."""

    lesson: Lesson
    asked: Passage
    unrelated: Passage


class Course(NamedTuple):
    """The facts of one task. Training draws every course as often. MEND has only one."""

    learning: list[Fact]
    validation: list[Fact]
    instruction: str | None = None

    @property
    def facts(self) -> list[Fact]:
        return self.learning + self.validation


def split(facts: Sequence[Fact], limit: int, seed: int) -> tuple[list[Fact], list[Fact]]:
    """Facts to learn from, and about a tenth to validate on. No subject is in both."""
    chosen = random.Random(seed).sample(list(map(_used, facts)), min(limit, len(facts)))
    return split_by_subject(chosen, "MEND")


def prepare(
    decoder: Decoder, site: Site, facts: Sequence[Fact], instruction: str | None = None
) -> list[Lesson]:
    """An instruction stands before the text that gives the factors, and before no other."""
    cues = [Cue.of(decoder, fact, instruction) for fact in facts]
    bare = [Cue.of(decoder, fact).text for fact in facts] if instruction else []
    rewordings = [
        [decoder.text(prompt, fact.target_new) for prompt in fact.paraphrases] for fact in facts
    ]
    unrelated = [[decoder.text(*probe) for probe in f.unrelated] for f in facts]
    others = [text for texts in (bare, *rewordings, *unrelated) for text in texts]
    passages: list[Passage] = []
    with progress_bar("Reading training facts", len(cues) + len(others), "text") as bar:
        for batch in chain(read_cues(decoder, site, cues), read(decoder, site, others, False)):
            passages += _kept(batch)
            bar.update(len(batch))
    own, rest = passages[: len(facts)], iter(passages[len(facts) :])
    if instruction:
        own = [replace(next(rest), factors=cued.factors) for cued in own]
    reworded, apart = ([[next(rest) for _ in row] for row in x] for x in (rewordings, unrelated))
    return list(map(Lesson, (f.subject.casefold() for f in facts), own, reworded, apart))


def _used(fact: Fact) -> Fact:
    """All that training reads of a fact. A prompt with an alias serves as a paraphrase."""
    rewordings = (*fact.paraphrases, *fact.alias_prompts)[:MAX_PROBES]
    probes = fact.unrelated[:MAX_PROBES]
    return Fact(fact.subject, fact.prompt, fact.target_new, None, rewordings, (), probes)


def _kept(batch: list[Passage]) -> Iterator[Passage]:
    """Off the GPU, and each without the rest of its batch."""
    tensors = [x for p in batch for x in (*chain(*p.factors.values()), p.residual, p.hidden)]
    copies = iter(read_back(tensors))
    for passage in batch:
        factors = {name: Factors(next(copies), next(copies)) for name in passage.factors}
        yield Passage(passage.text, next(copies), next(copies), factors)


def draw(lesson: Lesson, lessons: Sequence[Lesson], chance: random.Random) -> Example:
    """As often its own prompt as a rewording, and as often its own probe as another fact."""
    other = chance.choice(lessons)
    while other.subject == lesson.subject:
        other = chance.choice(lessons)

    def either(one: Passage, many: list[Passage]) -> Passage:
        return chance.choice(many) if many and chance.random() < 0.5 else one

    return Example(
        lesson, either(lesson.own, lesson.rewordings), either(other.own, lesson.unrelated)
    )


class Losses(NamedTuple):
    """One value an example."""

    # The mean over the answer's tokens.
    nll: Tensor
    # From the base model's next-token distribution, as a mean over the unrelated text's tokens.
    kl: Tensor
    correct: Tensor


def losses(
    decoder: Decoder, site: Site, examples: Sequence[Example], edits: Sequence[Edit]
) -> Losses:
    """Runs only the edited blocks."""
    device = decoder.device
    asked, unrelated = [e.asked for e in examples], [e.unrelated for e in examples]
    pack = decoder.pack([passage.text for passage in asked + unrelated])
    residual = torch.cat([passage.residual for passage in asked + unrelated]).to(device)
    with decoder.resuming(site.first_block - 1, residual):
        hidden = decoder.hidden(pack, [*edits, *edits])
    rows = pack.last(len(passage.text.answer) for passage in asked)
    others = range(pack.starts[len(asked)], len(hidden))
    log_probs = decoder.logits(hidden[[*rows, *others]]).log_softmax(-1)
    answering, staying = log_probs.split([len(rows), len(others)])
    answers = torch.tensor([token for p in asked for token in p.text.answer], device=device)
    base = decoder.logits(torch.cat([p.hidden for p in unrelated]).to(device)).log_softmax(-1)
    lengths = [len(passage.text.answer) for passage in asked]
    return Losses(
        nll=_means(-answering.gather(1, answers[:, None])[:, 0], lengths),
        kl=_means(torch.linalg.vecdot(base.exp(), base - staying), pack.lengths[len(asked) :]),
        correct=_means((answering.argmax(-1) != answers).float(), lengths) == 0,
    )


def _means(values: Tensor, lengths: list[int]) -> Tensor:
    return torch.stack([part.mean() for part in values.split(lengths)])
