"""The scope classifier: is a query about a stored fact's subject, and does it ask the same?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from lm_eval_kecal.editors.serac.mentions import Likeness, Mention, find, words_of
from lm_eval_kecal.facts import Fact
from lm_eval_kecal.facts.words import wording
from lm_eval_kecal.progress import without_progress_bars

Embed = Callable[[Sequence[str]], Tensor]
# Those of `Likeness`, and whether the query states the new answer.
FEATURES = len(Likeness._fields) + 1
MAX_KEPT_FRAMES = 20_000


@dataclass(frozen=True, eq=False)
class Entry:
    """A stored fact, as the classifier reads it."""

    subject: tuple[str, ...]
    frame: str
    answer: str

    @classmethod
    def of(cls, fact: Fact) -> "Entry":
        subject = words_of(fact.subject)
        mention = find(subject, fact.prompt)
        return cls(subject, mention.frame if mention else fact.prompt, wording(fact.target_new))

    def features(self, mention: Mention) -> list[float]:
        asked, own = (f" {self.answer} " in f" {wording(x)} " for x in (mention.frame, self.frame))
        return [*map(float, Likeness.of(self.subject, mention.words)), float(asked and not own)]


class Heads(nn.Module):
    """All that is trained of it. Each head gives a logit."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.subject_weights = nn.Parameter(torch.zeros(FEATURES))
        self.subject_bias = nn.Parameter(torch.zeros(()))
        # Added to the identity, so that it starts as the encoder's own measure.
        self.metric = nn.Parameter(torch.zeros(width, width))
        self.slope = nn.Parameter(torch.tensor(10.0))
        self.boundary = nn.Parameter(torch.tensor(0.6))

    def same_subject(self, features: Tensor) -> Tensor:
        return features @ self.subject_weights + self.subject_bias

    def placed(self, embeddings: Tensor) -> Tensor:
        return normalize(embeddings + embeddings @ self.metric)

    def same_relation(self, cosines: Tensor) -> Tensor:
        return self.slope * (cosines - self.boundary)


class Classifier:
    def __init__(self, heads: Heads, embed: Embed) -> None:
        self.heads, self.embed = heads, embed
        # Most queries share their frame with many others.
        self._places: dict[str, Tensor] = {}

    @torch.no_grad()
    def chances(self, pairs: Sequence[tuple[Entry, Mention]], floor: float = 0) -> list[float]:
        """That each is in scope. It is 0 where the subject alone puts it under `floor`."""
        features = torch.tensor([entry.features(mention) for entry, mention in pairs])
        # In float64, so that two near-certain facts can still be told apart.
        subject = self.heads.same_subject(features.view(-1, FEATURES)).double().sigmoid()
        relation = torch.zeros_like(subject)
        if open_ones := (subject >= floor).nonzero()[:, 0].tolist():
            stored = self._placed([pairs[index][0].frame for index in open_ones])
            asked = self._placed([pairs[index][1].frame for index in open_ones])
            logits = self.heads.same_relation(torch.linalg.vecdot(stored, asked))
            relation[open_ones] = logits.double().sigmoid()
        return (subject * relation).tolist()

    def _placed(self, frames: list[str]) -> Tensor:
        if len(self._places) > MAX_KEPT_FRAMES:
            self._places.clear()
        if new := sorted(set(frames) - self._places.keys()):
            with without_progress_bars():
                self._places |= zip(new, self.heads.placed(self.embed(new)), strict=True)
        return torch.stack([self._places[frame] for frame in frames])
