"""Who may still read a tensor's data. A call overwrites only what has no owner but its argument.

Whatever keeps data past the request that named it holds a share: a tensor, a buffer, a captured or
folded constant, a read that is under way. A share ends with its holder, on whatever thread.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from numpy import ndarray

from tenport.backends.base import Data


class Share(weakref.ref[Any]):
    """The data's own list of weak references is the list of its owners."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


_lent: set[Share] = set()


def _whole(data: Data) -> Data:
    """A NumPy view lies in the memory of its base."""
    return base if type(data) is ndarray and isinstance(base := data.base, ndarray) else data


def share(data: Data | None) -> Share | None:
    return None if data is None else Share(_whole(data) if type(data) is ndarray else data)


def lend(data: Data) -> None:
    """A plugin may keep its array for good, so this share lasts as long as the data."""
    if _lent.isdisjoint(_shares(whole := _whole(data))):
        _lent.add(Share(whole, _lent.discard))


def while_shared(held: Share | None, pieces: Iterator[memoryview]) -> Iterator[memoryview]:
    """The pieces of a read. Its share lasts until they have been taken, or dropped."""
    yield from pieces
    del held


def has_one_owner(data: Data) -> bool:
    """Data with a `base` is part of another array, or belongs to another library."""
    if getattr(data, "base", None) is not None:
        return False
    found = weakref.getweakrefs(data)
    return type(found[0]) is Share if len(found) == 1 else len(_shares(data)) == 1


def _shares(data: Data) -> list[Share]:
    return [x for x in weakref.getweakrefs(data) if type(x) is Share]
