"""The request loop.

One thread reads and runs requests, because handing each to a worker would slow every round trip.
A second thread stands by. It reads only while the first is held up in long work, so that the
requests which must not wait for that work are answered.

Plugins run on the first thread too, where they were imported. When one takes long, a deputy thread
runs the loop until it has returned.
"""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

import numpy as np

from tenport.dispatcher import Dispatcher
from tenport.handlers.session import Session
from tenport.wire.channel import Alarm, Channel
from tenport.wire.linger import Linger

_TICK_SECONDS = 0.01
_DOZE_AFTER_TICKS = 100
# The standby thread stops reading at this much unanswered input, and the pipe then fills.
_BACKLOG_BYTES = 4 << 20
# All reading stops while this much is set aside.
_SET_ASIDE_BYTES = 32 << 20
_COLLECT_SECONDS = 5.0
# A plugin that returns sooner than this needs no deputy.
_PLUGIN_SECONDS = 0.001


class Server:
    def __init__(
        self, channel: Channel, session: Session, deadline: float | None, busy_wait: bool
    ) -> None:
        self._linger = Linger(channel.has_input) if busy_wait else None
        self._channel, self._alarm = channel, Alarm(channel)
        self._dispatcher = Dispatcher(session, channel.send, deadline)
        self._dispatcher.await_collection, self._dispatcher.can_wait = self._await_collection, True
        self._scheduler = self._dispatcher.scheduler
        self._scheduler.wake, self._scheduler.step_aside = self._alarm.ring, self._step_aside
        self._scheduler.has_input = channel.has_input
        self._reading = threading.Lock()
        self._is_closed = False
        self._batch = 0
        self._working = False
        self._backlog = 0
        self._dozing = False
        self._wake = threading.Event()
        # Held by whichever thread runs requests.
        self._serving = threading.Lock()
        self._is_away, self._is_back = threading.Event(), threading.Event()

    def serve(self) -> None:
        """Returns when the client has closed its end, and all that it sent has run."""
        threading.Thread(target=self._stand_by, name="tenport-standby", daemon=True).start()
        threading.Thread(target=self._deputise, name="tenport-deputy", daemon=True).start()
        queue, scheduler = self._dispatcher.queue, self._scheduler
        tickets, jobs = scheduler.order.tickets, scheduler.waits.jobs
        self._serving.acquire()
        while True:
            with self._reading:
                if not queue:
                    self._backlog = 0
                    if tickets or jobs:
                        self._await_any()
                    else:
                        if self._linger:
                            self._linger()
                        try:
                            self._read()
                        except EOFError:
                            return
            self._batch += 1
            self._working = True
            if self._dozing:
                self._wake.set()
            self._dispatcher.drain()
            self._working = False

    def _read(self) -> None:
        for body in self._channel.receive():
            self._backlog += len(body)
            self._dispatcher.admit(body)

    def _has_room(self) -> bool:
        return self._scheduler.order.size < _SET_ASIDE_BYTES

    def _await_any(self) -> None:
        """Waits for input, or for a request that was set aside."""
        reads = not self._is_closed and self._has_room()
        if self._alarm.sleep(self._scheduler.waits.patience(), reads):
            try:
                self._read()
            except EOFError:
                self._is_closed = True

    @contextlib.contextmanager
    def _step_aside(self) -> Iterator[None]:
        self._is_back.clear()
        self._serving.release()
        self._is_away.set()
        try:
            yield
        finally:
            self._is_away.clear()
            self._is_back.set()
            if not self._serving.acquire(blocking=False):
                self._alarm.ring()
                with self._scheduler.deadline.paused():
                    self._serving.acquire()

    def _deputise(self) -> None:
        np.seterr(all="ignore")
        while self._is_away.wait():
            if self._is_back.wait(_PLUGIN_SECONDS) or not self._serving.acquire(blocking=False):
                continue
            try:
                if self._is_away.is_set():
                    with self._scheduler.deputising():
                        self._serve_until_back()
            except BaseException as error:
                # As on the first thread: nobody is reading, or else nothing can be trusted.
                logging.getLogger(__name__).exception("the request loop failed")
                os._exit(0 if isinstance(error, BrokenPipeError) else 1)
            finally:
                self._serving.release()

    def _serve_until_back(self) -> None:
        while not self._is_back.is_set():
            if self._scheduler.step():
                continue
            self._working = False
            with self._reading:
                if not self._dispatcher.queue:
                    self._backlog = 0
                    self._await_any()
            self._batch += 1
            self._working = True
            if self._dozing:
                self._wake.set()

    def _stand_by(self) -> None:
        quiet = 0
        while True:
            batch = self._batch
            time.sleep(_TICK_SECONDS)
            quiet = quiet + 1 if batch == self._batch else 0
            while self._working and batch == self._batch and self._backlog < _BACKLOG_BYTES:
                if not self._has_room():
                    break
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

    def _await_collection(self) -> None:
        def answers() -> int:
            queue = list(self._dispatcher.queue)
            return sum(type(item) is tuple and item[1] == "collected" for item in queue)

        before, deadline = answers(), time.monotonic() + _COLLECT_SECONDS
        self._dispatcher.send([None, "pressure"])
        with self._reading:
            while answers() == before and time.monotonic() < deadline:
                if self._channel.is_readable(_TICK_SECONDS):
                    self._read()


class LogForwarder(logging.Handler):
    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record).encode(errors="replace").decode()
        self._session.notify("log", record.levelno, record.name, text)
