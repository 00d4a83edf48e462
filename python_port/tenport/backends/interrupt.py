"""Lets a running graph be stopped between two of its steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tenport.errors import TenportError

# Set while work that can be cancelled runs. An executable calls `check` between steps if it is.
is_wanted: Callable[[], bool] | None = None


def check() -> None:
    if is_wanted is not None and is_wanted():
        raise TenportError("cancelled", "the command was cancelled while it ran")


@contextmanager
def when(condition: Callable[[], bool]) -> Iterator[None]:
    global is_wanted
    is_wanted = condition
    try:
        yield
    finally:
        is_wanted = None
