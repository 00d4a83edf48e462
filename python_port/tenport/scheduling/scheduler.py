"""Sets aside the requests that must wait, and lets the others pass.

Results are always those of running the requests one by one, in an order that keeps each caller's
own, and that of any two where one changes what the other names.
"""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

from tenport.backends.execution import interrupt
from tenport.background import Blocked, Lane
from tenport.errors import TenportError
from tenport.handlers.pipeline import Command
from tenport.handlers.registry import Items
from tenport.handlers.session import Session
from tenport.scheduling import claims
from tenport.scheduling.abandoned import Abandoned, is_droppable
from tenport.scheduling.claims import Claims, caller_of
from tenport.scheduling.deadline import Deadline
from tenport.scheduling.order import Order, Ticket
from tenport.scheduling.waits import Waits

T = TypeVar("T")

# What a waiting request holds besides its payload.
_TICKET_BYTES = 1024
# A request that wants more than this many jobs is losing them from a cache, and does its own.
_MOST_JOBS = 16
_OUT_OF_TURN = frozenset({"abandon", "abandon_range", "collected"})


class Errand(NamedTuple):
    """What a background job needs done on the request thread."""

    work: Callable[[], Any]
    outcome: Future[Any]

    def run(self) -> None:
        try:
            self.outcome.set_result(self.work())
        except Blocked:
            raise
        except Exception as error:
            self.outcome.set_exception(error)


Item = Items | Command | Errand


class Scheduler:
    def __init__(
        self, session: Session, queue: deque[Item], perform: Callable[..., None], deadline: Deadline
    ) -> None:
        """`perform` runs an item, or a function in place of its handler."""
        self._session, self._queue, self._perform, self.deadline = session, queue, perform, deadline
        self.order, self.abandoned = Order(), Abandoned(session)
        self.waits = Waits(self.order, deadline, self.post)
        # Calls that other threads have asked for.
        self.posted: deque[Callable[[], None]] = deque()
        # What is running, and its ticket if it has needed one.
        self.current: Item = ()
        self.ticket: Ticket | None = None
        # The tickets of callers that have gone.
        self._orphans: set[Ticket] = set()
        self.is_plugin_running = self._is_in_graph = False
        # When some work last passed a request that was set aside.
        self.passed_at = -math.inf
        # The server's. They rouse the request thread, look at the pipe, and find a deputy.
        self.wake: Callable[[], None] = lambda: None
        self.has_input: Callable[[], object] = lambda: True
        self.step_aside: Callable[[], AbstractContextManager[None]] = nullcontext

    def post(self, call: Callable[[], None]) -> None:
        self.posted.append(call)
        self.wake()

    def step(self) -> bool:
        """Runs or sets aside one request. False if none can go on."""
        while self.posted:
            self.posted.popleft()()
        if self.abandoned.is_due():
            self._find_unneeded()
        self.waits.look_at_devices()
        ticket = self.order.pop_ready()
        if ticket is None and self.waits.at_plugins and not self.is_plugin_running:
            ticket = self.waits.at_plugins.popleft()
            ticket.on = None
        if ticket:
            self._try(ticket.item, ticket)
        elif not self._queue:
            if not self.abandoned.is_stale:
                return False
            self._find_unneeded()
        elif (item := self._in_order(self._queue.popleft())) is not None:
            self._try(item, None)
        return True

    def _in_order(self, item: Item) -> Item | None:
        """What of it can run now. The rest is set aside."""
        order = self.order
        if not order.tickets:
            return item
        if type(item) is tuple:
            if item[1] in _OUT_OF_TURN:
                return item
            if item[0] is None and item[1] in ("release", "free"):
                return self._unclaimed(item)
        own = self._claims(item)
        is_marker = type(item) is Command and not item.stages and item.status == "pending"
        if blockers := set(order.tickets) if is_marker else order.blockers(own):
            order.add(Ticket(item), own, _size(item), blockers)
            return None
        if type(item) is tuple and "operands" in claims.arguments_of(item):
            self.passed_at = time.monotonic()
        return item

    def _unclaimed(self, message: Items) -> Items:
        """Each handle goes as soon as the requests before it are done with it."""
        name, given = message[1], claims.arguments_of(message)
        if not given or not all(type(handle) is int for handle in given["handles"]):
            return message
        now = []
        for handle in given["handles"]:
            if self.order.is_claimed(handle):
                own = Claims(set(), {handle})
                self.order.add(Ticket((None, name, (handle,))), own, 0, self.order.blockers(own))
            else:
                now.append(handle)
        return None, name, tuple(now)

    def _claims(self, item: Item) -> Claims:
        if type(item) is not tuple:
            return claims.of_command(item) if isinstance(item, Command) else Claims(set(), set())
        own = claims.of_message(self._session, item)
        if item[1] == "release_range" and (given := claims.arguments_of(item)):
            own.writes.update(
                h for h in self.order.handles() if given["start"] <= h < given["stop"]
            )
        return own

    def _try(self, item: Item, ticket: Ticket | None) -> None:
        self.current, self.ticket = item, ticket
        then = ticket.then if ticket else None
        if self.abandoned.unneeded.pop(id(item), None) or (not then and self.is_unwanted()):
            then = _refuse
        self.deadline.start(key := threading.get_ident())
        try:
            self._perform(item, then)
        except Blocked as blocked:
            self.block(blocked)
        else:
            self.finish()
        finally:
            self.deadline.stop(key)

    def block(self, blocked: Blocked) -> None:
        """Sets the current request aside."""
        ticket = self._enter()
        ticket.then, ticket.is_last_try = blocked.then, ticket.has_made_room
        ticket.has_begun = ticket.then is not None
        self.waits.add(ticket, blocked.on)
        self.current, self.ticket = (), None
        if type(ticket.item) is Command and ticket.item.is_cancelling:
            self.waits.withdraw(ticket)

    def finish(self) -> None:
        if self.ticket:
            self.order.remove(self.ticket)
            self._orphans.discard(self.ticket)
        self.current, self.ticket = (), None

    def own_ticket(self) -> Ticket:
        self.ticket = self.ticket or Ticket(self.current)
        return self.ticket

    def _enter(self) -> Ticket:
        """Makes later requests mind the current one. No earlier one is in its way."""
        if (ticket := self.own_ticket()).claims is None:
            self.order.add(ticket, self._claims(ticket.item), _size(ticket.item), set())
        return ticket

    # Work that nobody wants.

    def is_unwanted(self) -> bool:
        """Whether the current request's caller has gone, and nothing else needs it."""
        item, ticket = self.current, self.ticket
        if not (ticket or self.abandoned.callers or self.abandoned.ranges):
            return False
        if type(item) is not tuple or not is_droppable(item):
            return False
        return ticket in self._orphans or caller_of(item[0]) in self.abandoned

    def abandon(self, callers: Collection[int]) -> None:
        """All that these callers sent has had its turn by now."""
        for ticket in self.order.tickets:
            caller = caller_of(ticket.item[0]) if type(ticket.item) is tuple else None
            if caller is not None and caller in callers:
                self._orphans.add(ticket)
                self.abandoned.is_stale = True
                if is_droppable(ticket.item):
                    self.waits.withdraw(ticket)
        self.abandoned.remove(callers)

    def _find_unneeded(self) -> None:
        self.abandoned.is_stale = False
        if not (self._orphans or self.abandoned.callers or self.abandoned.ranges):
            return
        tickets = [ticket for ticket in self.order.tickets if not ticket.has_begun]
        parked = {id(ticket.item) for ticket in self._orphans}
        self.abandoned.search([*(ticket.item for ticket in tickets), *self._queue.copy()], parked)
        for ticket in self._orphans:
            if id(ticket.item) in self.abandoned.unneeded:
                self.waits.withdraw(ticket)

    def drop_cancelled(self) -> None:
        for ticket in self.order.tickets:
            if type(ticket.item) is Command and ticket.item.is_cancelling:
                self.waits.withdraw(ticket)

    # What `background` offers.

    def has_other_work(self) -> bool:
        is_busy = self._queue or self.posted or self.order.tickets or self.waits.jobs
        return bool(is_busy or self.is_plugin_running or self.has_input())

    def result(self, key: Hashable, work: Callable[[], T], lane: Lane) -> T:
        ticket = self.own_ticket()
        key = ticket.serial if key is None else key
        if len(ticket.jobs) >= _MOST_JOBS and key not in ticket.jobs and key not in self.waits.jobs:
            return work()
        found: T = self.waits.result(ticket, key, work, lane)
        return found

    def on_request_thread(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        with self.deadline.paused():
            self.post(functools.partial(self._try, Errand(work, outcome), None))
            return outcome.result()

    @contextmanager
    def plugin(self, is_in_graph: bool) -> Iterator[None]:
        assert not self.is_plugin_running, "wait_for_plugins must come first"
        self.is_plugin_running, self._is_in_graph = True, is_in_graph
        try:
            with self.step_aside():
                yield
        finally:
            self.is_plugin_running = False

    @contextmanager
    def deputising(self) -> Iterator[None]:
        """Lets other requests run while the current one is inside a plugin."""
        ticket = self._enter()
        ticket.has_begun = True
        with ExitStack() as stack:
            stack.enter_context(interrupt.when(self.is_unwanted, paced=False))
            for allocator in self._session.budget.allocators if self._is_in_graph else ():
                stack.enter_context(allocator.set_aside())
            self.current, self.ticket = (), None
            try:
                yield
            finally:
                self.current, self.ticket = ticket.item, ticket


def _refuse() -> None:
    raise TenportError("cancelled", "its caller has gone, so it was not run")


def _size(item: Item) -> int:
    """A caller that waits can add nothing more, so only its payload counts."""
    if type(item) is not tuple:
        return _TICKET_BYTES
    payload = len(item[-1]) if type(item[-1]) is memoryview else 0
    return payload + _TICKET_BYTES * (type(item[0]) is not bytes)
