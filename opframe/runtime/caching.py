"""Caches of plans. All are emptied when an op, a rule or a kernel is defined, or the number of threads changes."""

import weakref
from collections.abc import Callable, Hashable
from typing import TypeVar

from opframe.schema import catalog

T = TypeVar("T")

_caches: "weakref.WeakValueDictionary[int, dict[Hashable, object]]" = weakref.WeakValueDictionary()
_changes = 0


def _outdate() -> None:
    global _changes
    _changes += 1  # first, so that whoever stores after the clearing below sees it
    for reference in _caches.valuerefs():
        if (cache := reference()) is not None:
            cache.clear()


catalog.change_listeners.append(_outdate)


def generation() -> int:
    """The number of times that the caches have been emptied."""
    return _changes


class PlanCache(dict[Hashable, T]):
    """A dict that keeps its `most` newest entries. It is a plain dict so that a lookup costs no Python code."""

    def __init__(self, most: int) -> None:
        self._most = most
        _caches[id(self)] = self  # type: ignore[assignment]

    def get_or_build(self, key: Hashable, build: Callable[[], T]) -> T:
        """The entry for `key`, which is built if it is missing.

        Nothing is stored for the key `None`, nor if another thread emptied the caches during the build.
        """
        if (found := self.get(key)) is not None:
            return found
        before, built = _changes, build()
        if key is not None and _changes == before:
            self[key] = built
            if _changes != before:  # a lock would close this gap too, but would deadlock in a signal handler
                self.pop(key, None)
            for oldest in list(self)[: -self._most]:
                self.pop(oldest, None)
        return built
