"""Host copies of the last run's scalar results, such as a loss, which its kernel wrote itself.

Reading one then takes no transfer, whose launch would cost as much as the kernel's.
"""

import ctypes
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

SLOTS, SLOT_BYTES = 4, 8


class Echo:
    def __init__(self, pinned: "ctypes.Array[ctypes.c_char]") -> None:
        self.address, self._bytes = ctypes.addressof(pinned), memoryview(pinned).cast("B")
        # The block in each slot. Whatever writes to a tensor's data empties this.
        self.blocks: Sequence[weakref.ref[Any]] = ()

    def hold(self, blocks: Iterable[Any]) -> None:
        self.blocks = [*map(weakref.ref, blocks)]

    def find(self, block: Any, size: int) -> memoryview | None:
        """Its first bytes, which are there once the stream is idle."""
        for slot, held in enumerate(self.blocks):
            if held() is block:
                return self._bytes[slot * SLOT_BYTES :][:size]
        return None
