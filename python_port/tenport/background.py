"""How work leaves the request thread, so that one caller's wait is not everyone's.

A request that must wait raises `Blocked`, and is tried again from its start when it can go on. So
it must have changed nothing by then. With no `scheduler`, as for a client that has not named its
callers, all work is done on the spot.
"""

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, auto
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

# Setting a request aside and taking it up again costs about this much.
_SPIN_SECONDS = 50e-6
# A wait that keeps nothing else from running goes on for this long. Past it, that cost is slight.
_ALONE_SECONDS = 0.02
_LATELY_SECONDS = 60


class Lane(Enum):
    """Each has its own threads, so that a new small op does not queue behind a large model."""

    SMALL = auto()
    LARGE = auto()
    DEVICES = auto()


class Pending(Protocol):
    def is_done(self) -> bool: ...


class Blocked(Exception):
    def __init__(self, on: object, then: Callable[[], Any] | None = None) -> None:
        """If there is a `then`, it finishes the request, which is not tried again."""
        self.on, self.then = on, then


class Scheduler(Protocol):
    is_plugin_running: bool
    passed_at: float

    def has_other_work(self) -> bool: ...

    def result(self, key: Hashable, work: Callable[[], T], lane: Lane) -> T: ...

    def on_request_thread(self, work: Callable[[], T]) -> T: ...

    def plugin(self, is_in_graph: bool) -> AbstractContextManager[None]: ...


class _Thread(threading.local):
    is_worker = False


scheduler: Scheduler | None = None
thread = _Thread()
# What a request is blocked on until no plugin is running.
PLUGINS = object()


def result(work: Callable[[], T], key: Hashable = None, lane: Lane = Lane.SMALL) -> T:
    """The result of work that touches no device's queue. Requests with equal keys share it.

    A request may have one piece of work with no key, which is its own.
    """
    if scheduler is None or thread.is_worker:
        return work()
    return scheduler.result(key, work, lane)


def on_request_thread(work: Callable[[], T]) -> T:
    """For the part of background work that needs a device's queue, or its memory."""
    return scheduler.on_request_thread(work) if scheduler and thread.is_worker else work()


def after(pending: Pending | None, then: Callable[[], T]) -> T:
    """Ends a request with `then`, which waits for `pending` itself if it is not done."""
    if scheduler and pending:
        began = looked = time.perf_counter()
        while not pending.is_done():
            if (now := time.perf_counter()) > looked + _SPIN_SECONDS:
                if now > began + _ALONE_SECONDS or scheduler.has_other_work():
                    raise Blocked(pending, then)
                looked = now
    return then()


def wait_for(pending: Pending | None) -> None:
    if scheduler and pending:
        raise Blocked(pending)


def is_plugin_running() -> bool:
    return scheduler is not None and scheduler.is_plugin_running


def has_other_callers() -> bool:
    """Whether some caller's work has lately gone on while another's waited."""
    return scheduler is not None and time.monotonic() < scheduler.passed_at + _LATELY_SECONDS


def wait_for_plugins() -> None:
    """Plugins run one at a time. This comes before a request that may call one has any effect."""
    if is_plugin_running():
        raise Blocked(PLUGINS)


def plugin(is_in_graph: bool) -> AbstractContextManager[None]:
    """Goes around a plugin's code. If that takes long, another thread serves the requests."""
    return scheduler.plugin(is_in_graph) if scheduler else nullcontext()
