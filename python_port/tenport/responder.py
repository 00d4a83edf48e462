"""Runs one request or command, and sends what comes of it."""

import logging
import os
import traceback
from collections.abc import Callable
from typing import Any

from tenport import limits
from tenport.backends.execution import interrupt
from tenport.background import Blocked
from tenport.errors import TenportError, invalid, show
from tenport.handlers.pipeline import Command
from tenport.handlers.registry import HANDLERS, Items
from tenport.handlers.session import Failed, Inherited, Later, Session, Stream
from tenport.wire import frames

log = logging.getLogger(__name__)


class Responder:
    def __init__(
        self,
        session: Session,
        write: Callable[[bytes, frames.Bytes], None],
        make_room: Callable[[], bool],
    ) -> None:
        """`make_room` says whether a request that ran out of memory may try once more."""
        self._session, self._write, self._make_room = session, write, make_room
        # The types of the tags that get a reply.
        self.answered: set[type] = {int, bytes}

    def send(self, message: list[Any]) -> None:
        self._write(frames.encode(message), b"")

    def answer(self, message: Items, then: Callable[[], Any] | None = None) -> None:
        """`then` stands in for the handler. `Blocked` passes through, here and in `run`."""
        tag, name, arguments = message[0], message[1], message[2:]
        handler = HANDLERS.get(name)
        try:
            if handler is None:
                raise invalid(f"unknown request {show(name)}")
            if tuple(map(type, arguments)) not in handler.signatures:
                raise handler.complaint(arguments)
            if self._session.unchecked and name not in ("run", "release"):
                self._session.settle()
            if then:
                result = then()
            elif handler.retries:
                result = self.retrying(handler.function, self._session, *arguments)
            else:
                result = handler.function(self._session, *arguments)
            if type(tag) in self.answered:
                self.reply(tag, result)
        except (BrokenPipeError, Blocked):
            raise
        except Exception as error:
            named = name == "op" and len(arguments) > 2 and type(arguments[2]) is str
            failure = self._survive(error)
            if handler is not None:
                failure = failure.within(arguments[2][:80] if named else name)
            self._fail(tag, failure, arguments if handler and handler.makes else (), name)

    def run(self, command: Command) -> None:
        work = command.work
        if work is None or not command.start():
            return
        try:
            with interrupt.when(lambda: command.is_cancelling):
                interrupt.check()
                self.retrying(work)
        except Blocked:
            raise
        except Exception as error:
            command.finish(self._survive(error))
        else:
            command.finish(None)

    def retrying(self, work: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return work(*arguments)
        except (MemoryError, TenportError) as error:
            if isinstance(error, TenportError) and error.code != "out_of_memory":
                raise
            failure = _as_failure(error)
        if not self._make_room():
            raise failure
        return work(*arguments)

    def reply(self, tag: object, result: Any) -> None:
        if type(result) is Stream:
            left = result.size
            for piece in result.pieces:
                left -= len(piece)
                self._write(frames.encode_head([tag, "data", left], len(piece)), piece)
        elif type(result) is Later:
            result.subscribe(
                lambda e: self.send([tag, "error", e.code, e.message] if e else [tag, "ok", None])
            )
        else:
            self.send([tag, "ok", result])

    def _survive(self, error: Exception) -> TenportError:
        """A device fault spoils the whole process, so it ends, and the client starts another."""
        failure = _as_failure(error)
        # A traceback in a cycle would hold the request's data until Python next looks for cycles.
        traceback.clear_frames(error.__traceback__)
        if failure.code in ("internal", "plugin_error") and (why := self._session.devices.fault()):
            self.send([None, "fatal", why])
            os._exit(70)
        return failure

    def _fail(self, tag: object, failure: TenportError, made: Items, name: str) -> None:
        if type(tag) in self.answered:
            self.send([tag, "error", failure.code, failure.message])
        elif made and type(first := made[0]) is int:
            count = made[1] if name in ("op", "run") and len(made) > 1 else 1
            mark = Failed(failure.code, failure.message)
            for i in range(min(count, limits.CALL_RESULTS) if type(count) is int else 1):
                self._session.handles.setdefault(first + i, mark)
        else:
            log.debug("a request with no reply failed: %s", failure.message)


def _as_failure(error: Exception) -> TenportError:
    if isinstance(error, TenportError):
        return (Inherited if isinstance(error, Inherited) else TenportError)(
            error.code, error.message
        )
    if isinstance(error, MemoryError):
        return TenportError("out_of_memory", str(error) or "out of memory")
    return TenportError("internal", "".join(traceback.format_exception(error)))
