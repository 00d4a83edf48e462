"""The request loop.

One thread reads and runs requests, because handing each to a worker would slow every round trip.
A second thread stands by. It reads only while the first is held up in long work, and then answers
the requests that must not wait for it.
"""

import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tenport import limits
from tenport.channel import Channel, Oversized
from tenport.errors import TenportError, invalid, show, too_large
from tenport.handlers.device import trim
from tenport.handlers.pipeline import Command
from tenport.handlers.registry import HANDLERS, Items
from tenport.handlers.session import Failed, Later, Session, Stream
from tenport.wire import frames

_PROMPT = frozenset({"submit", "poll", "wait", "cancel"})
# Until these have run, what a later `submit` or `poll` names is not settled.
_SETTLING = _PROMPT | {"pipeline_add"}
_TICK_SECONDS = 0.01
_LINGER_SECONDS = 200e-6
_DOZE_AFTER_TICKS = 100
# The standby thread stops reading at this much unanswered input, and the pipe then fills.
_BACKLOG_BYTES = 8 << 20
_COLLECT_SECONDS = 5.0

log = logging.getLogger(__name__)


class Server:
    def __init__(self, channel: Channel, session: Session) -> None:
        self._channel, self._session = channel, session
        self._queue: deque[Items | Command] = deque()
        session.schedule = self._queue.append
        self._reading = threading.Lock()
        self._batch = 0
        self._working = False
        self._backlog = 0
        # How many settling requests were queued, and how many have run. Each has one writer.
        self._unsettled = self._settled = 0
        self._dozing = False
        self._wake = threading.Event()

    def serve(self) -> None:
        """Returns when the client has closed its end, and all that it sent has run."""
        threading.Thread(target=self._stand_by, name="tenport-standby", daemon=True).start()
        queue = self._queue
        while True:
            with self._reading:
                if not queue:
                    self._backlog = 0
                    self._channel.linger(_LINGER_SECONDS)
                    try:
                        self._read()
                    except EOFError:
                        return
            self._batch += 1
            self._working = True
            if self._dozing:
                self._wake.set()
            while queue:
                item = queue.popleft()
                if isinstance(item, tuple):
                    self._answer(item)
                    if item[1] in _SETTLING:
                        self._settled += 1
                else:
                    self._run(item)
            self._working = False

    def _stand_by(self) -> None:
        quiet = 0
        while True:
            batch = self._batch
            time.sleep(_TICK_SECONDS)
            quiet = quiet + 1 if batch == self._batch else 0
            while self._working and batch == self._batch and self._backlog < _BACKLOG_BYTES:
                if self._channel.is_readable(_TICK_SECONDS) and self._reading.acquire(False):
                    try:
                        if self._channel.is_readable(0):
                            self._read()
                    except (EOFError, BrokenPipeError):
                        return
                    finally:
                        self._reading.release()
            if quiet > _DOZE_AFTER_TICKS:
                self._dozing = True
                if not self._working:
                    self._wake.wait()
                self._wake.clear()
                self._dozing, quiet = False, 0

    def _read(self) -> None:
        for body in self._channel.receive():
            self._backlog += len(body)
            try:
                if type(body) is Oversized:
                    raise too_large(f"a frame is past the limit of {limits.FRAME_BYTES} bytes")
                message = frames.decode(body)
            except TenportError as error:
                self._send([frames.tag_of(body), "error", error.code, error.message])
                continue
            if message[1] not in _SETTLING:
                self._queue.append(message)
            elif not self._answered_early(message):
                self._unsettled += 1
                self._queue.append(message)

    def _answered_early(self, message: Items) -> bool:
        """A request that fails here is queued, since what it names may exist by its turn."""
        handler, arguments = HANDLERS[message[1]], message[2:]
        blocked = message[1] == "submit" and self._unsettled != self._settled
        if (
            message[1] not in _PROMPT
            or blocked
            or tuple(map(type, arguments)) not in handler.signatures
        ):
            return False
        try:
            result = handler.function(self._session, *arguments)
        except Exception:
            return False
        self._reply(message[0], result)
        return True

    def _answer(self, message: Items) -> None:
        tag, name, arguments = message[0], message[1], message[2:]
        handler = HANDLERS.get(name)
        try:
            if handler is None:
                raise invalid(f"unknown request {show(name)}")
            if tuple(map(type, arguments)) not in handler.signatures:
                raise handler.complaint(arguments)
            try:
                result = handler.function(self._session, *arguments)
            except (MemoryError, TenportError) as error:
                self._make_room(error, message)
                result = handler.function(self._session, *arguments)
            if tag is not None:
                self._reply(tag, result)
        except BrokenPipeError:
            raise
        except Exception as error:
            named = name == "op" and len(arguments) > 2 and type(arguments[2]) is str
            failure = self._survive(error)
            if handler is not None:
                failure = failure.within(arguments[2][:80] if named else name)
            self._fail(tag, failure, arguments if handler and handler.makes else (), name)

    def _survive(self, error: Exception) -> TenportError:
        """A device fault spoils the whole process, so it ends, and the client starts another."""
        failure = _as_failure(error)
        if failure.code in ("internal", "plugin_error") and (why := self._session.devices.fault()):
            self._send([None, "fatal", why])
            os._exit(70)
        return failure

    def _fail(self, tag: object, failure: TenportError, made: Items, name: str) -> None:
        if tag is not None:
            self._send([tag, "error", failure.code, failure.message])
        elif made and type(first := made[0]) is int:
            count = made[1] if name in ("op", "run") and len(made) > 1 else 1
            mark = Failed(failure.code, failure.message)
            for i in range(min(count, limits.CALL_RESULTS) if type(count) is int else 1):
                self._session.handles.setdefault(first + i, mark)
        else:
            log.debug("a request with no reply failed: %s", failure.message)

    def _run(self, command: Command) -> None:
        work = command.work
        if work is None or not command.start():
            return
        try:
            try:
                work()
            except (MemoryError, TenportError) as error:
                self._make_room(error, ())
                work()
        except Exception as error:
            command.finish(self._survive(error))
        else:
            command.finish(None)

    def _make_room(self, error: Exception, current: Items) -> None:
        """After running out of memory, frees what the client has dropped. Raises other errors."""
        if isinstance(error, TenportError) and error.code != "out_of_memory":
            raise error
        traceback.clear_frames(error.__traceback__)
        if self._session.client_collects:
            self._await_collection()
        # Releases run ahead of their turn, except where a request before them names the handle.
        waiting = [item for item in list(self._queue) if isinstance(item, tuple)]
        named = {h for m in (current, *waiting) if m and m[1] != "release" for h in _named(m)}
        released = _integers(tuple(m[2:] for m in waiting if m[1] == "release"))
        self._session.drop(handle for handle in released if handle not in named)
        peak = self._session.peak_bytes
        trim(self._session)
        self._session.peak_bytes = peak

    def _await_collection(self) -> None:
        def answers() -> int:
            return sum(isinstance(m, tuple) and m[1] == "collected" for m in list(self._queue))

        before, deadline = answers(), time.monotonic() + _COLLECT_SECONDS
        self._send([None, "pressure"])
        with self._reading:
            while answers() == before and time.monotonic() < deadline:
                if self._channel.is_readable(_TICK_SECONDS):
                    self._read()

    def _reply(self, tag: object, result: Any) -> None:
        if tag is None:
            return
        if type(result) is Stream:
            left = result.size
            for piece in result.pieces:
                left -= len(piece)
                self._channel.send(frames.encode_head([tag, "data", left], len(piece)), piece)
        elif type(result) is Later:
            result.subscribe(
                lambda e: self._send([tag, "error", e.code, e.message] if e else [tag, "ok", None])
            )
        else:
            self._send([tag, "ok", result])

    def _send(self, message: list[Any]) -> None:
        self._channel.send(frames.encode(message))

    def log_handler(self) -> logging.Handler:
        return _Forwarder(self._send)


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[list[Any]], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self._send([None, "log", record.levelno, record.name, text])


def _as_failure(error: Exception) -> TenportError:
    if isinstance(error, TenportError):
        return type(error)(error.code, error.message)
    if isinstance(error, MemoryError):
        return TenportError("out_of_memory", str(error) or "out of memory")
    return TenportError("internal", "".join(traceback.format_exception(error)))


def _named(message: Items) -> Iterator[int]:
    """The handles that a request reads, and perhaps other integers too."""
    operands = {"op": message[6:7], "run": message[4:6]}.get(message[1])
    if operands is None:
        return _integers(message[2:])
    # A number is wrapped in an array of its own, so it is left out.
    flat = (x for part in operands for x in (part if isinstance(part, tuple) else (part,)))
    return (x for x in flat if isinstance(x, int))


def _integers(value: object) -> Iterator[int]:
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, int):
            yield item
        elif isinstance(item, tuple | dict):
            stack.extend(item.values() if isinstance(item, dict) else item)
