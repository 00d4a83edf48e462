"""Device memory, from CuPy's pool, and when each block of it was last written."""

import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from tenport.backends.budget import Budget, out_of_memory
from tenport.backends.cuda import driver
from tenport.backends.cuda.echo import Echo

_IDLE_BYTES = 128 << 20
_WORKSPACE_BYTES = 32 << 20


class Epoch:
    """A stretch of the stream's work. One ends before a long run, and another with it."""

    # None while it lasts, or if the stream was idle when it ended.
    end: driver.Event | None = None

    def is_done(self) -> bool:
        return self.end is None or self.end.is_done()

    def verify(self) -> None:
        if self.end:
            self.end.wait()


class Block:
    """A tensor's data. The pool hands memory out in stream order, so it may die while in use."""

    __slots__ = ("__weakref__", "_memory", "_pool", "_size", "epoch", "ptr")

    def __init__(self, pool: "Pool", memory: Any, size: int) -> None:
        self._pool, self._memory, self._size = pool, memory, size
        self.ptr: int = memory.ptr
        # When it was last written.
        self.epoch = pool.epoch or pool.begin_epoch()
        pool.live += size
        pool.budget.live += size

    def __del__(self) -> None:
        self._pool.live -= self._size
        self._pool.budget.live -= self._size
        self._pool.note_idle_block(self._size)


class Pool:
    def __init__(
        self, budget: Budget, stream: driver.Handle, enter: Callable[[], None], echo: Echo
    ) -> None:
        """`enter` makes the GPU current."""
        self.budget, self._enter, self.live = budget, enter, 0
        self._stream, self.echo = stream, echo
        # The epoch that lasts, if anything has been written in it, the one before, and that of the
        # last long run.
        self.epoch: Epoch | None = None
        self._ended: Epoch | None = None
        self._heavy: Epoch | None = None
        self._pool = cupy.get_default_memory_pool()
        # This also holds to the limit what CuPy's own routines take.
        self._pool.set_limit(size=budget.limit or 0)
        # A memory checker can see an access out of bounds only between separate allocations.
        self._is_pooled = os.environ.get("TENPORT_CUDA_POOL") != "off"
        self._arena: Any = None
        self._arena_bytes = self._total = self._idle_after_release = 0
        # The least size of a block that must not be split, and the largest such that is idle.
        self._large_bytes, self._large_idle = (budget.limit or math.inf) / 4, 0
        # What a library may ask for to run a faster algorithm.
        self.workspace_bytes = min(_WORKSPACE_BYTES, (budget.limit or 1 << 40) >> 12 << 8)
        budget.allocators.append(self)

    def allocate(self, size: int) -> Block:
        block = Block(self, self.take(size), size)
        self._follow_growth()
        return block

    def blocks(self, taken: Iterable[Any], sizes: Iterable[int]) -> list[Block]:
        """Counts memory from `take`. This cannot fail, so it may come after a kernel's launch."""
        blocks = [*map(Block, itertools.repeat(self), taken, sizes)]
        self._follow_growth()
        return blocks

    def begin_epoch(self) -> Epoch:
        self.epoch = Epoch()
        return self.epoch

    def rewritten(self, blocks: Iterable[Any]) -> None:
        self.echo.blocks = ()
        for block in blocks:
            block.epoch = self.epoch or self.begin_epoch()

    def end_epoch(self, is_heavy: bool = False) -> None:
        if self.epoch:
            self.epoch.end = driver.Event().record(self._stream)
            self._heavy = self.epoch if is_heavy else self._heavy
            self._ended, self.epoch = self.epoch, None

    def note_idle(self) -> None:
        self.epoch = self._ended = self._heavy = None

    def is_busy(self) -> bool:
        """Whether a long run is under way. Any thread may ask."""
        return (heavy := self._heavy) is not None and not heavy.is_done()

    def pending(self, epoch: Epoch | None) -> Epoch | None:
        """The epoch, or else all work so far, if a long run is keeping it from its end."""
        if not self.is_busy():
            return None
        epoch = epoch or self.epoch or self._ended
        if epoch is self.epoch:
            self.end_epoch()
        return epoch if epoch and not epoch.is_done() else None

    def note_idle_block(self, size: int) -> None:
        if size >= self._large_bytes:
            self._large_idle = max(self._large_idle, size)

    def take(self, size: int) -> Any:
        if self._large_idle > 2 * size:
            # A small piece of it would keep the whole, and so much of the limit, in use.
            self._large_idle = 0
            self._pool.free_all_blocks()
        try:
            if not self._is_pooled:
                return cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
            return self._pool.malloc(size)
        except cupy.cuda.memory.OutOfMemoryError:
            free, total = cupy.cuda.Device().mem_info
            if limit := self._pool.get_limit():
                free, total = min(free, limit - self._pool.used_bytes()), min(total, limit)
            raise out_of_memory(size, free, f"the GPU's {total}") from None

    def _follow_growth(self) -> None:
        if self._pool.total_bytes() > self._total:
            # No idle block was large enough. With sizes that keep growing, none ever will be.
            used = self.live + self._arena_bytes
            idle = self._pool.total_bytes() - used
            if idle - self._idle_after_release > max(_IDLE_BYTES, used):
                self._pool.free_all_blocks()
                self._idle_after_release = self._pool.total_bytes() - used
            self._total = self._pool.total_bytes()

    def arena(self, size: int) -> int:
        """One arena serves every plan, since the stream runs one at a time."""
        if size > self._arena_bytes:
            self.note_idle_block(self._arena_bytes)
            self._arena, self._arena_bytes = None, 0
            self._arena, self._arena_bytes = self.take(size), size
            self._follow_growth()
        return self._arena.ptr if self._arena else 0

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        held, self._arena, self._arena_bytes = (self._arena, self._arena_bytes), None, 0
        try:
            yield
        finally:
            self._arena, self._arena_bytes = held

    def pooled_bytes(self) -> int:
        self._enter()
        return int(self._pool.total_bytes()) - self.live if self._is_pooled else self._arena_bytes

    def trim(self, arena: int = 0) -> None:
        self._enter()
        if self._arena_bytes > arena:
            self._arena, self._arena_bytes = None, 0
        cupy.fft.config.get_plan_cache().clear()
        self._pool.free_all_blocks()
        self._total, self._idle_after_release = self._pool.total_bytes(), 0
