"""Staying awake for the next request, as long as that pays. Waking takes longer than most ops."""

import os
import time
from collections.abc import Callable

# In seconds: how long it stays awake, and what that saves a request that comes meanwhile.
_LIMIT, _SAVING = 200e-6, 40e-6
# A wait in vain delays nobody. It only burns a little of a core.
_WASTE = 10e-6
# Past this debt, a loss is followed by a rest, which spreads it over requests at this much each.
_MOST_DEBT, _LOSS, _LONGEST_REST = 0.005, 4e-6, 4096


class Linger:
    """A busy host runs a sleeper as soon as it wakes, but one that yields only a slice later."""

    def __init__(
        self, has_input: Callable[[], object], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self._has_input, self._clock = has_input, clock
        self._debt, self._resting = 0.0, 0
        # How long the last wait took, and what it found. It is counted once its request has run.
        self._last: tuple[float, object] | None = None

    def __call__(self) -> None:
        if self._last:
            self._count(*self._last)
            self._last = None
        if self._resting:
            self._resting -= 1
            return
        has_input, clock = self._has_input, self._clock
        if has_input():
            return
        start = now = clock()
        found: object = False
        while not found and now - start < _LIMIT:
            os.sched_yield()
            found, now = has_input(), clock()
        self._last = now - start, found

    def _count(self, spent: float, found: object) -> None:
        # One stall alone brings no rest.
        loss = min(spent, _MOST_DEBT) if spent > 2 * _LIMIT else -_SAVING if found else _WASTE
        debt = self._debt + loss
        if debt > _MOST_DEBT:
            self._resting = min(int(spent / _LOSS), _LONGEST_REST)
        self._debt = min(max(debt, 0), _MOST_DEBT)
