"""What other packages add, through pluggy hooks in the entry-point group `kecal`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pluggy

from lm_eval_kecal.errors import InputError

if TYPE_CHECKING:
    from lm_eval_kecal.editors.base import Editor
    from lm_eval_kecal.facts import Fact

GROUP = "kecal"
hookimpl = pluggy.HookimplMarker(GROUP)
_hookspec = pluggy.HookspecMarker(GROUP)

logger = logging.getLogger(__name__)


class Hooks:
    @_hookspec
    def kecal_editors(self) -> Iterable[type[Editor[Any]]] | None:
        """Editor classes. `editor=` takes their names."""

    @_hookspec
    def kecal_readers(self) -> Mapping[str, Callable[[Path], Iterable[Fact]]] | None:
        """Readers of facts files, by suffix, such as ".toml"."""

    @_hookspec
    def kecal_data_sets(self) -> Mapping[str, Mapping[str, Path | Callable[[], Path]]] | None:
        """By name, the file of the split "test" and, if there is one, of "train"."""


@dataclass(frozen=True)
class Origin:
    package: str
    version: str

    def __str__(self) -> str:
        return f"{self.package} {self.version}"


@dataclass(frozen=True)
class Offer:
    name: str
    value: Any
    origin: Origin


@dataclass(frozen=True)
class Offers:
    """What the installed plugins give for one hook. A fault stops only the runs that it touches."""

    offers: list[Offer]
    failures: list[str]

    @classmethod
    def of(cls, hook: str, named: Callable[[Any], Iterable[tuple[str, Any]]]) -> Offers:
        """`named` checks one plugin's answer, and gives its parts by name."""
        found = cls([], [])
        for entry in _entries():
            assert entry.dist is not None
            origin = Origin(entry.dist.name, entry.dist.version)
            # One manager each, so that a fault is its own plugin's alone.
            manager = pluggy.PluginManager(GROUP)
            manager.add_hookspecs(Hooks)
            try:
                manager.register(entry.load())
                manager.check_pending()
                if not any(caller.get_hookimpls() for caller in vars(manager.hook).values()):
                    raise TypeError(f"{entry.value} has no function marked @hookimpl")
                for answer in getattr(manager.hook, hook)():
                    found.offers.extend([Offer(*pair, origin) for pair in named(answer)])
            except (Exception, SystemExit) as error:
                found.failures.append(
                    f"The plugin {origin} failed to load ({type(error).__name__}: {error}). "
                    "Repair or uninstall it."
                )
                _warn_once(found.failures[-1])
        return found

    @property
    def names(self) -> list[str]:
        return [offer.name for offer in self.offers]

    def get(self, kind: str, name: str, built_in: Collection[str]) -> Offer | None:
        claims = [offer for offer in self.offers if offer.name == name]
        owners = ["lm-eval-kecal"] * (name in built_in) + [str(claim.origin) for claim in claims]
        if len(owners) > 1:
            raise InputError(
                f"The {kind} {name!r} is defined by {' and by '.join(owners)}. "
                "Rename it in a plugin, or uninstall that plugin."
            )
        return claims[0] if claims else None

    def explaining(self, missing: InputError) -> InputError:
        """What is missing may belong to a plugin that failed."""
        return InputError(" ".join([str(missing), *self.failures]))


@cache
def _entries() -> list[EntryPoint]:
    return sorted(entry_points(group=GROUP), key=lambda entry: entry.value)


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
