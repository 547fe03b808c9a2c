"""Changes that last for one `with` block."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any


@contextmanager
def updated(table: MutableMapping[str, Any], entries: Mapping[str, Any]) -> Iterator[None]:
    earlier = {name: table[name] for name in entries if name in table}
    table.update(entries)
    try:
        yield
    finally:
        for name in entries.keys() - earlier.keys():
            del table[name]
        table.update(earlier)


def overridden(owner: Any, **attributes: Any) -> AbstractContextManager[None]:
    return updated(vars(owner), attributes)


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
