"""Where a plan's kernels report failed checks, and how the host learns of them."""

import time
from ctypes import addressof
from typing import TYPE_CHECKING

import numpy as np

from tenport.backends.cuda.actions import Words
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import Faults

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context

# A wait that can be cancelled stays awake for this long, and then looks this often.
_AWAKE_SECONDS, _NAP_SECONDS = 0.05, 0.001


class Record:
    """One run's record, in host memory that the device can reach. It serves one run at a time.

    Its first site is set by the host, to stop a loop.
    """

    def __init__(self, context: "Context", faults: Faults, checks: "Checks") -> None:
        self._faults, self._checks, self._stream = faults, checks, context.stream
        # Its latest mark's place among those of all the plan's runs.
        self._number = 0
        self._pinned = context.pinned((1 + len(faults.messages)) * Faults.BYTES)
        self._sites, self._event = (
            np.frombuffer(memoryview(self._pinned), np.int64),
            context.event(),
        )
        self._pinned.raw = self._clear = bytes(len(self._pinned))
        self.address = addressof(self._pinned) + Faults.BYTES

    def mark(self) -> None:
        """Follows the last step that has a check."""
        self._event.record(self._stream)
        self._number = self._checks.marked = self._checks.marked + 1

    def is_done(self) -> bool:
        return self._event.is_done()

    def raise_if_set(self, may_stop: bool) -> None:
        """Waits for the mark."""
        awake_until = time.perf_counter() + _AWAKE_SECONDS
        while may_stop and interrupt.is_wanted and not self._event.is_done():
            self._sites[0] |= interrupt.is_wanted()
            time.sleep(0 if time.perf_counter() < awake_until else _NAP_SECONDS)
        self._event.wait()
        self._checks.passed = self._number
        if self._pinned.raw != self._clear:
            if self._sites[0]:
                raise interrupt.cancelled()
            self._faults.raise_if_set(self._sites[2:])

    def verify(self) -> None:
        """Once a later run's mark has passed, this asks nothing of the driver."""
        checks = self._checks
        if self._number <= checks.passed and self._pinned.raw == self._clear:
            checks.idle.append(self)
            return
        try:
            self.raise_if_set(may_stop=False)
        finally:
            self.release()

    def release(self) -> None:
        """No kernel may write to it any more."""
        self._pinned.raw = self._clear
        self._checks.idle.append(self)


class Checks:
    """Several runs of a plan may be queued, so each takes a record of its own."""

    def __init__(self, context: "Context", faults: Faults, may_stop: bool) -> None:
        self._context, self._faults, self._may_stop = context, faults, may_stop
        self.is_needed = may_stop or bool(faults.messages)
        self.idle: list[Record] = []
        # How many marks have been queued, and how many of those are known to have passed.
        self.marked = self.passed = 0
        self._by_address: dict[int, Record] = {}

    def take(self) -> Record:
        if self.idle:
            return self.idle.pop()
        record = Record(self._context, self._faults, self)
        return self._by_address.setdefault(record.address, record)

    def mark(self, words: Words) -> None:
        self._by_address[words[-1]].mark()

    def wait(self, words: Words) -> None:
        """Waits for all that has been queued, and raises if a check has failed."""
        if self.is_needed:
            record = self._by_address[words[-1]]
            record.mark()
            record.raise_if_set(self._may_stop)
