"""Frames in and replies out. It does no I/O, so any transport can drive it."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from tenport import background, limits
from tenport.backends.execution import interrupt
from tenport.background import Blocked
from tenport.errors import TenportError, too_large, unsupported
from tenport.handlers.callers import abandoned_by
from tenport.handlers.device import return_memory
from tenport.handlers.pipeline import Command
from tenport.handlers.registry import HANDLERS, Items
from tenport.handlers.session import Session
from tenport.responder import Responder
from tenport.scheduling import claims
from tenport.scheduling.deadline import Deadline
from tenport.scheduling.scheduler import Errand, Item, Scheduler
from tenport.wire import frames

_PROMPT = frozenset({"submit", "poll", "wait", "cancel"})
# Until these have run, what a later `submit` or `poll` names is not settled.
_SETTLING = _PROMPT | {"pipeline_add"}
# These may make waiting work needless.
_ENDING = frozenset({"abandon", "abandon_range", "release", "release_range", "free"})
_NOTED = _SETTLING | _ENDING


class _Early(threading.local):
    # The request that this thread is answering ahead of its turn.
    message: Items = ()


class Dispatcher:
    """`admit` may run on a second thread while `drain` runs on the first."""

    def __init__(
        self,
        session: Session,
        write: Callable[[bytes, frames.Bytes], None],
        deadline: float | None = None,
    ) -> None:
        """`write` takes the start of a frame, and its payload.

        `deadline` is the seconds that one request may take, after which the process is killed.
        """
        self.queue: deque[Item] = deque()
        # Lets a client that collects garbage say what it has dropped.
        self.await_collection: Callable[[], None] = lambda: None
        # Whether the transport can send a reply at any time, and not only after a request.
        self.can_wait = False
        self._session = session
        self._responder = Responder(session, write, self._make_room)
        self.scheduler = Scheduler(session, self.queue, self._perform, Deadline(deadline))
        self.send = self._responder.send
        session.schedule, session.retrying = self._schedule, self._responder.retrying
        session.notify = lambda *event: self.send([None, *event])
        session.name_callers, session.abandon = self._name_callers, self.scheduler.abandon
        session.on_cancel = lambda: self.scheduler.post(self.scheduler.drop_cancelled)
        session.is_answered, session.tell_begun = self._is_answered, self._tell_begun
        self._early = _Early()
        # How many settling requests were queued, and how many have run. Each has one writer.
        self._unsettled = self._settled = 0

    def admit(self, body: frames.Bytes) -> None:
        try:
            if type(body) is frames.Oversized:
                raise too_large(f"a frame is past the limit of {limits.FRAME_BYTES} bytes")
            message = frames.decode(body)
        except TenportError as error:
            tag = frames.tag_of(body)
            tag = tag if type(tag) in self._responder.answered else None
            self.send([tag, "error", error.code, error.message])
            return
        if message[1] not in _NOTED:
            self.queue.append(message)
        elif message[1] in _ENDING:
            self._note_ending(message)
        elif not self._answered_early(message):
            self._unsettled += 1
            self.queue.append(message)

    def drain(self) -> None:
        """Runs all that can run. While nothing is set aside, that takes no bookkeeping."""
        queue, scheduler, answer = self.queue, self.scheduler, self._responder.answer
        tickets, posted, deadline = scheduler.order.tickets, scheduler.posted, scheduler.deadline
        callers, ranges = scheduler.abandoned.callers, scheduler.abandoned.ranges
        while True:
            if tickets or posted or callers or ranges or deadline.seconds:
                if not scheduler.step():
                    return
                continue
            if not queue:
                scheduler.current = ()
                return
            scheduler.current = item = queue.popleft()
            try:
                if type(item) is tuple and item[1] not in _SETTLING:
                    answer(item)
                else:
                    self._perform(item)
            except Blocked as blocked:
                scheduler.block(blocked)
            if scheduler.ticket:
                scheduler.finish()

    def _perform(self, item: Item, then: Callable[[], Any] | None = None) -> None:
        if isinstance(item, Command):
            self._responder.run(item)
        elif isinstance(item, Errand):
            item.run()
        else:
            self._responder.answer(item, then)
            self._settled += item[1] in _SETTLING

    def _name_callers(self) -> None:
        if not self.can_wait:
            raise unsupported("this transport answers each request before it takes the next")
        self._responder.answered.discard(int)
        background.scheduler, interrupt.is_wanted = self.scheduler, self.scheduler.is_unwanted

    def _is_answered(self) -> bool:
        message = self.scheduler.current
        return type(message) is tuple and type(message[0]) in self._responder.answered

    def _tell_begun(self) -> None:
        if type(message := self.scheduler.current) is tuple and self._is_answered():
            self.send([message[0], "begun"])

    def _schedule(self, command: Command) -> None:
        message = self._early.message or self.scheduler.current
        assert type(message) is tuple
        command.tag = message[0]
        self.queue.append(command)

    def _note_ending(self, message: Items) -> None:
        abandoned = self.scheduler.abandoned
        if background.scheduler and message[1].startswith("abandon"):
            with contextlib.suppress(TenportError):
                if given := claims.arguments_of(message):
                    abandoned.add(abandoned_by(**given))
        self.queue.append(message)
        abandoned.is_stale = True

    def _answered_early(self, message: Items) -> bool:
        """A request that fails here is queued, since what it names may exist by its turn."""
        handler, arguments = HANDLERS[message[1]], message[2:]
        blocked = message[1] == "submit" and self._unsettled != self._settled
        if message[1] not in _PROMPT or blocked:
            return False
        if tuple(map(type, arguments)) not in handler.signatures:
            return False
        self._early.message = message
        try:
            result = handler.function(self._session, *arguments)
        except Exception:
            return False
        finally:
            self._early.message = ()
        if type(message[0]) in self._responder.answered:
            self._responder.reply(message[0], result)
        return True

    def _make_room(self) -> bool:
        """Frees what the client has dropped, and what is pooled. A request gets this once."""
        scheduler, session = self.scheduler, self._session
        ticket = scheduler.own_ticket()
        if ticket.is_last_try:
            return False
        ticket.has_made_room = True
        if session.client_collects:
            self.await_collection()
        # Releases run ahead of their turn, except where a request before them names the handle.
        named: set[object] = {*scheduler.order.handles()}
        released: list[object] = []
        for message in (scheduler.current, *self.queue.copy()):
            if type(message) is tuple and message:
                own = claims.of_message(session, message)
                if message[1] == "release":
                    released += own.writes
                else:
                    named.update(own.reads, own.writes)
        session.drop(h for h in released if type(h) is int and h not in named)
        return_memory(session)
        return True
