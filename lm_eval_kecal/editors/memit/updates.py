"""One MLP's change by least squares: an edit for each fact, or one edit for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lm_eval_kecal.edit import Edit, LowRank, summed
from lm_eval_kecal.editors.covariance import KeyCovariance

KEYS_AT_ONCE = 512


class Update(ABC):
    """It takes every fact's keys, and then values for them as often as those change."""

    def __init__(self, module: str, covariance: KeyCovariance, weight: float) -> None:
        """`weight` tokens of ordinary text weigh as much as one fact."""
        self._module, self._covariance = module, covariance
        # In units of the covariance, which is a sum over its tokens.
        self._weight = covariance.tokens / weight
        self._keys: list[Tensor] = []

    @abstractmethod
    def add(self, keys: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """For some more facts: the keys that are to get values, and those that are to get none."""

    @abstractmethod
    def onto(self, edits: Sequence[Edit], values: Sequence[Tensor]) -> list[Edit]:
        """Each fact's edit, with this module's delta set."""

    def _with(self, edit: Edit, keys: Tensor, values: Tensor) -> Edit:
        own = Edit({self._module: LowRank(keys, values)})
        return Edit({**edit.deltas, **summed([own], values.device)})


class OneEach(Update):
    """It leaves the covariance as it is."""

    def add(self, keys: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        for own, rest in zip(keys, others, strict=True):
            weighed, gram = self._covariance.woodbury(torch.cat([own, rest]), self._weight)
            self._keys.append(torch.linalg.solve_ex(gram, weighed).result[: len(own)].float())

    def onto(self, edits: Sequence[Edit], values: Sequence[Tensor]) -> list[Edit]:
        return [self._with(*own) for own in zip(edits, self._keys, values, strict=True)]


class OneForAll(Update):
    """The covariance takes in the facts, so that later ones leave them alone."""

    def add(self, keys: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        for part in torch.cat([*keys, *others]).split(KEYS_AT_ONCE):
            self._covariance.add_keys(part, self._weight)
        self._keys.append(torch.cat([*keys]))

    def onto(self, edits: Sequence[Edit], values: Sequence[Tensor]) -> list[Edit]:
        (joint,) = set(edits)
        return [self._with(joint, self._solved, torch.cat([*values]))] * len(edits)

    @cached_property
    def _solved(self) -> Tensor:
        keys, self._keys = torch.cat(self._keys), []
        # In place and in parts: 10,000 facts' keys take gigabytes in float64.
        for part in keys.split(KEYS_AT_ONCE):
            part.copy_(self._weight * part.double() @ self._covariance.inverse)
        return keys
