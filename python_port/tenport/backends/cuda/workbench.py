"""Where kernels are first loaded and timed, while another thread may be using the main stream.

It has a stream of its own, and makes up its operands in memory of its own.
"""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from ctypes import addressof

import cupy
from cuda.bindings import driver as api

from tenport.backends.cuda import driver
from tenport.backends.cuda.actions import IDLE, Launcher
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.render import Source
from tenport.backends.execution.planned import multiplications
from tenport.backends.tuning import Choices
from tenport.compiler.buffer_assignment import ALIGNMENT
from tenport.compiler.plan import Body, LibraryStep, View, by_value
from tenport.compiler.roots import dense_view

# No more rivals are tried for a problem once their times add up to this.
_TUNING_SECONDS = 0.02
# A later rival must be this much faster, since the order is a better guess than noise is.
_MARGIN = 0.99
_CYCLES_A_SECOND, _MOST_IDLE_SECONDS = 2e9, 0.005
# Each 16 bits are a float of modest size, and so are each 32 and 64.
_NOISE = """
extern "C" __global__ void kernel(u32* to, u64 count, bool independent) {
  await_predecessor(independent);
  for (u64 at = blockIdx.x * 256 + threadIdx.x; at < count; at += gridDim.x * 256) {
    u32 x = at * 0x9e3779b9u;
    to[at] = (x ^ x >> 15) * 0x2c1b3c6du & 0x83ff83ffu | 0x3c003c00u;
  }
}
"""


class Workbench:
    def __init__(self, context: Context) -> None:
        self._context, self._budget = context, context.pool.budget
        self.cupy_stream = cupy.cuda.Stream(non_blocking=True)
        self.stream = api.CUstream(self.cupy_stream.ptr)
        self.workspace_bytes = context.pool.workspace_bytes
        self._choices = Choices(context.machine)
        # Held while the memory is in use.
        self._lock = threading.Lock()
        self._memory = self._size = 0
        self._budget.allocators.append(self)

    def prepare(self) -> None:
        """Starts compiling the kernels that a trial needs."""
        self._context.prepare(_NOISE)
        self._context.prepare(IDLE)

    def choose(
        self, problem: object, step: LibraryStep, rivals: Mapping[str, Callable[[], Launcher]]
    ) -> str:
        """The name of the fastest, or of the first if there is no room to time them.

        Each rival gives a routine for this stream. The problem's `repr` says all that they hang on.
        """
        names = list(rivals)
        if found := names[0] if len(names) == 1 else self._choices.recall(problem, names):
            return found
        self.prepare()
        routines, pool = [build() for build in rivals.values()], self._context.pool
        scratch = max(routine.scratch_bytes for routine in routines)
        repeats = max(2, min(16, (1 << 35) // multiplications(Body((step,), {}))))
        with self._lock:
            if (addresses := self._operands(step, scratch, 0)) is None:
                return names[0]
            heavy_runs, is_fair = self._context.heavy_runs, not pool.is_busy()
            best, least, spent = names[0], float("inf"), 0.0
            for name, routine in zip(names, routines):
                seconds, is_queued = self._time(routine, addresses, repeats)
                if seconds < least * _MARGIN:
                    best, least = name, seconds
                is_fair &= is_queued
                if (spent := spent + seconds) > _TUNING_SECONDS:
                    break
        # Times that were taken beside other work serve this process only.
        is_fair &= self._context.heavy_runs == heavy_runs
        self._choices.keep(problem, names, best, on_disk=is_fair)
        return best

    def load(self, step: LibraryStep, routine: Launcher, integers: int = 0) -> None:
        """Calls a library once, so that no run has to load its kernels, which may fail."""
        with self._lock:
            if addresses := self._operands(step, routine.scratch_bytes, integers):
                routine(addresses[:-1], addresses[-1])
                self._context.synchronize(self.stream)
                return
        # With no room, it is recorded and never run, so any address will do.
        nowhere = self._context.pinned(ALIGNMENT)
        addresses = [addressof(nowhere)] * (len(step.views) + len(step.outputs))
        driver.Recording(self.stream, lambda _: routine(addresses, addressof(nowhere)))

    def _time(self, routine: Launcher, addresses: list[int], repeats: int) -> tuple[float, bool]:
        """The seconds on the device, and whether those leave out the time that the host took."""
        *operands, scratch = addresses
        routine(operands, scratch)
        timings, queueing = [], 0.0
        for _ in range(2):
            # The GPU idles while the calls queue up. A recording would do as well, but while one is
            # made no thread may wait for the whole device, as plugins do.
            cycles = int(min(2 * queueing, _MOST_IDLE_SECONDS) * _CYCLES_A_SECOND)
            self._start(Source(IDLE, 1, 1, (cycles,)))
            began, start = time.perf_counter(), driver.Event(timed=True).record(self.stream)
            for _ in range(repeats):
                routine(operands, scratch)
            end = driver.Event(timed=True).record(self.stream)
            queueing, is_queued = time.perf_counter() - began, not start.is_done()
            timings.append(end.seconds_since(start))
        return min(timings), is_queued or min(timings) > 2 * queueing

    def _start(self, source: Source) -> None:
        launch = self._context.launch(source, len(source.sizes) + 1, self.stream)
        launch.values[:-1] = source.sizes
        launch.start()

    def _operands(self, step: LibraryStep, scratch: int, integers: int) -> list[int] | None:
        """An address for each input and result, and one for the scratch memory.

        Integers that stand beside other inputs may be indices or lengths, and are all the same.
        Numbers are zero.
        """
        views = [
            *step.views,
            *(dense_view(x, x.shape) for x in (*step.later_inputs, *step.outputs)),
        ]
        spans, count = [*map(_span, views)], len(step.inputs)
        sizes = [-(-size // ALIGNMENT) * ALIGNMENT for _, size in spans]
        if not self._reserve(sum(sizes) + scratch):
            return None
        starts = [*itertools.accumulate(sizes, initial=self._memory)]
        words = sum(sizes[:count]) // 4
        self._start(Source(_NOISE, 1024, 256, (self._memory, words)))
        for view, start, size in zip(views[:count], starts, sizes):
            if not view.base.dtype.is_float and len(step.views) > 1:
                driver.call(api.cuMemsetD32Async, start, integers, size // 4, self.stream)
        numbers = by_value(step)
        addresses = [start + first for start, (first, _) in zip(starts, spans)]
        return [at * (view.base not in numbers) for at, view in zip(addresses, views)] + starts[-1:]

    def _reserve(self, size: int) -> bool:
        if size > self._size:
            self._free()
            # It is counted first, so that a request that comes meanwhile waits for it in `trim`.
            self._size, budget = size, self._budget
            try:
                if budget.limit is None or budget.has_room(budget.pooled()):
                    self._context.enter()
                    self._memory = self._allocate(size)
            except (MemoryError, driver.CudaError):
                # The card is full, or has no stream-ordered allocator.
                pass
            finally:
                self._size = size if self._memory else 0
        self._context.enter()
        return bool(self._memory)

    def _allocate(self, size: int) -> int:
        return int(driver.call(api.cuMemAllocAsync, size, self.stream))

    def _free(self) -> None:
        if memory := self._memory:
            self._context.enter()
            self._memory = self._size = 0
            driver.call(api.cuMemFreeAsync, memory, self.stream)
            self._context.synchronize(self.stream)

    def clear(self) -> None:
        """Follows each compile. A trial that is under way belongs to another, which will do it."""
        if self._lock.acquire(blocking=False):
            try:
                self._free()
            finally:
                self._lock.release()

    def set_aside(self) -> AbstractContextManager[None]:
        """It has no arena."""
        return nullcontext()

    def pooled_bytes(self) -> int:
        return self._size

    def trim(self, arena: int = 0) -> None:
        if self._size:
            with self._lock:
                self._free()


def _span(view: View) -> tuple[int, int]:
    """Where the view's first element lies in a copy with its alignment, and that copy's size."""
    size, reaches = view.base.dtype.size, [(n - 1) * s for n, s in zip(view.shape, view.strides)]
    back, ahead = (size * sum(max(sign * reach, 0) for reach in reaches) for sign in (-1, 1))
    first = back + (view.offset * size - back) % ALIGNMENT
    return first, first + ahead + size
