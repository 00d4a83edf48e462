"""Calls of compiled functions. All that comes before a call's first kernel is paid on each one."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from tenport import background, limits
from tenport.backends.base import Completion
from tenport.errors import Spoiled, TenportError, invalid
from tenport.handlers.callers import clock
from tenport.handlers.functions import Compiled
from tenport.handlers.registry import Items, request, request_once
from tenport.handlers.session import Session
from tenport.handlers.tensor import scan
from tenport.runtime.function import Function, data_of
from tenport.runtime.values import Tensor

# Makes a reply from the function, its results, and the donated operands that were spared.
Reply = Callable[[Function, list[Tensor], list[int]], object]

# How many scalars a reply may bring.
_MOST_READ = 4


def _types(target: Function, _results: list[Tensor], _spared: list[int]) -> object:
    return target.described


def _spared(_target: Function, _results: list[Tensor], spared: list[int]) -> object:
    return spared


def _spared_and_scalars(target: Function, results: list[Tensor], spared: list[int]) -> object:
    backend, found = target.backend, []
    try:
        for i in target.scalars[:_MOST_READ] if backend.pending(None) is None else ():
            if (x := results[i]).data is not None:
                (piece,) = map(bytes, backend.read(x.data, x.type.nbytes, limits.CHUNK_BYTES))
                found.append((i, piece))
    except (MemoryError, TenportError):
        # The client asks for the rest, and hears why then.
        pass
    return spared, found


@request
def run(session: Session, first: int, count: int, function: int, operands: Items) -> Any:
    return _call(session, first, count, function, operands, True, _types)


@request
def consume(
    session: Session, first: int, count: int, function: int, operands: Items, now: bool
) -> Any:
    """As `run`. The reply has the donated operands that must be spared."""
    return _call(session, first, count, function, operands, now, _spared)


@request
def consume_and_read(
    session: Session, first: int, count: int, function: int, operands: Items
) -> Any:
    """As `consume`, in place. After a short run, the reply has its first few scalars too."""
    return _call(session, first, count, function, operands, True, _spared_and_scalars)


@request_once
def consume_by(
    session: Session, first: int, count: int, function: int, operands: Items, latest: int
) -> Any:
    """As `consume`, in place. It declines if it cannot tell that the caller will see its end."""
    compiled = session.get(function, Compiled)
    compiled.build(session)
    target = compiled.function
    if target.calls_plugin or target.has_open_loop:
        return None

    def begin() -> Any:
        # In this order, a run that begins has told its caller so by `latest`.
        session.tell_begun()
        if clock() > latest:
            return None
        return session.retrying(_call, session, first, count, function, operands, True, _spared)

    # A run with checks waits for them, and so for all the work that is queued ahead of it.
    return background.after(target.backend.pending(None) if target.is_checked else None, begin)


def _call(
    session: Session,
    first: int,
    count: int,
    function: int,
    operands: Items,
    donates: bool,
    reply: Reply,
) -> Any:
    """Nothing may fail once the function has run, since its donated operands are then gone."""
    compiled = session.get(function, Compiled)
    target, (kinds, arguments, plain) = compiled.function, scan(session, operands)
    compiled.check(kinds)
    if count != len(target.types):
        raise invalid(f"gives {len(target.types)} results, but {count} handles were named")
    if first < 0 or not session.handles.keys().isdisjoint(range(first, first + count)):
        raise invalid(f"handles from {first} are in use, or negative")
    if not compiled.is_built:
        compiled.build(session)
    if not (plain and donates and compiled.is_plain):
        return _apply(session, first, compiled, operands, donates, reply)
    if compiled.captured:
        arguments += data_of(compiled.hidden())
    given = target.donated and [*map(operands.__getitem__, target.donated)]
    try:
        results, completion = target.start(arguments)
    except Spoiled:
        session.drop(given)
        raise
    if completion is None:
        session.drop(given)
        session.handles.update(enumerate(results, first))
        return reply(target, results, [])
    # Short runs that nobody waits for are queued one behind the other.
    if not (given or session.is_answered() or target.backend.pending(None)):
        return session.put_unchecked(first, results, completion)
    finish = functools.partial(_finish, session, first, target, given, results, completion, reply)
    return background.after(completion, finish)


def _finish(
    session: Session,
    first: int,
    target: Function,
    given: Iterable[int],
    results: list[Tensor],
    completion: Completion,
    reply: Reply,
) -> object:
    """A run that leaves its checks for later has overwritten nothing."""
    completion.verify()
    session.drop(given)
    session.put(first, results)
    return reply(target, results, [])


def _apply(
    session: Session, first: int, compiled: Compiled, operands: Items, donates: bool, reply: Reply
) -> object:
    """For operands that are tracked or traced, or that must be kept. It overwrites none."""
    target, tensors = compiled.function, compiled.operands(session, operands)
    given = [operands[i] for i in target.donated]
    traced = any(isinstance(x, Tensor) and x.data is None for x in tensors)
    spared = [h for h in given if traced or _is_watched(session.get(h, Tensor))]
    results = target.apply(tensors)
    if donates:
        session.drop({*given}.difference(spared))
    session.put(first, results)
    return reply(target, results, spared)


def _is_watched(tensor: Tensor) -> bool:
    """Such a tensor belongs to a `value_and_grad`, which has yet to take its gradient."""
    return tensor.node is not None and tensor.node.op == "watch"
