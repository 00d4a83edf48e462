"""Runs a plan on a WebGPU device, as one submission. A region's flag is read between two."""

import operator
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tenport import limits
from tenport.backends.base import StepReport, Timed
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import (
    Binding,
    Faults,
    multiplications,
    report,
    result_bytes,
)
from tenport.backends.execution.profiling import Stopwatch
from tenport.backends.webgpu.context import Context
from tenport.backends.webgpu.queue import Launch, Range
from tenport.backends.webgpu.shader import Bindings, Dispatch
from tenport.compiler.buffer_assignment import ALIGNMENT
from tenport.compiler.plan import Body, KernelStep, Place, Plan, RegionStep, Step
from tenport.errors import too_large
from tenport.graph import Graph

# In multiplications: some tens of milliseconds on a laptop's GPU, and in software.
_LONG_WORK, _LONG_IN_SOFTWARE = 1 << 34, 1 << 24
# A dispatch keeps its bind groups for this many sets of buffers.
_BOUND = 16
# Enough for a loop whose state goes back and forth between buffers.
_RECENT = 3
_buffer = operator.attrgetter("buffer")
Buffers = tuple[Any, ...]
Render = Callable[[Step, Bindings], list[Dispatch]]


class _Extent(NamedTuple):
    """Bytes of one of a call's buffers. See `_buffers` for their order."""

    buffer: int
    offset: int
    size: int


class _Action:
    def __init__(
        self, context: Context, dispatch: Dispatch, bindings: Bindings, extents: list[_Extent]
    ) -> None:
        self._queue, self._extents = context.queue, extents
        self._pipeline = context.pipeline(dispatch.text, bindings.writable)
        down = -(-dispatch.blocks // context.across)
        self._grid = -(-dispatch.blocks // down), down
        self._pick = operator.itemgetter(*(extent.buffer for extent in extents))
        self._bound: dict[object, Launch] = {}

    def launch(self, buffers: Buffers) -> Launch:
        key = self._pick(buffers)
        if (found := self._bound.get(key)) is None:
            if len(self._bound) >= _BOUND:
                self._bound.clear()
            ranges = [Range(buffers[i], offset, size) for i, offset, size in self._extents]
            group = self._queue.bind(self._pipeline.layout, ranges)
            found = self._bound[key] = (self._pipeline.compiled, group, *self._grid)
        return found


class _Region(NamedTuple):
    flag: _Extent
    is_loop: bool
    bodies: list[list["_Prepared"]]


_Prepared = list[_Action] | _Region


class WebGpuExecutable:
    def __init__(
        self,
        context: Context,
        graph: Graph,
        plan: Plan,
        render: Render,
    ) -> None:
        self.result_bytes = result_bytes(plan)
        self.arena_bytes = self.working_bytes = plan.arena_bytes
        self._context, self._plan = context, plan
        self._binding, self._faults = Binding(graph, plan), Faults(plan)
        self._sizes = [node.nbytes for node in plan.fresh]
        self._record_bytes = len(self._faults.messages) * Faults.BYTES
        if self._record_bytes > limits.CHUNK_BYTES:
            raise too_large(f"a graph may have {limits.CHUNK_BYTES // Faults.BYTES} index checks")
        long = _LONG_IN_SOFTWARE if context.is_software else _LONG_WORK
        self._is_long = multiplications(plan) > long
        self._is_committing = plan.commit < len(plan.steps)
        # For recent buffers: the commands of the next call, and those that would undo it.
        self._recent: dict[Buffers, tuple[Any, Any]] = {}

        # All parameters lie in one buffer. Each scalar is a pair of words, perhaps in many places.
        table: list[int] = []
        self._scalar_places: list[int] = []
        self._scalar_sources: list[int] = []
        self._steps = [self._prepare(step, plan, render, table) for step in plan.steps]
        self._undo = {s: self._dispatches(s, plan, render, table) for s in plan.undo.values()}
        self._has_regions = any(isinstance(step, RegionStep) for step in plan.steps)
        self._actions = [a for step in self._steps if isinstance(step, list) for a in step]
        self._table = np.array(table or [0, 0], np.uint32)
        self._parameters = context.pool.unpooled(self._table.nbytes, "UNIFORM")
        self._record = (
            context.pool.unpooled(self._record_bytes, "STORAGE") if self._record_bytes else None
        )
        self._scalars: list[int] | None = None

    def _prepare(self, step: Step, body: Body, render: Render, table: list[int]) -> _Prepared:
        if not isinstance(step, RegionStep):
            return self._dispatches(step, body, render, table)
        bodies = [[self._prepare(s, b, render, table) for s in b.steps] for b in step.bodies]
        return _Region(self._extent(body.places[step.flag], 4), step.is_loop, bodies)

    def _dispatches(
        self, step: Step, body: Body, render: Render, table: list[int]
    ) -> list[_Action]:
        plan, context = self._plan, self._context
        first_scalar, first_fresh = len(plan.tensors), len(plan.tensors) + len(plan.scalars)
        operands = [(body.places[x], x.nbytes) for x in (*step.inputs, *step.outputs)]
        scalars = [
            p.word - first_scalar for p, _ in operands if first_scalar <= p.word < first_fresh
        ]
        record = Place(plan.arena_word + 1, 0)
        checks = isinstance(step, KernelStep) and bool(step.checks)
        operands += [(record, self._record_bytes)] * checks
        sizes: dict[Place, int] = {}
        for place, size in operands:
            if not first_scalar <= place.word < first_fresh:
                sizes[place] = max(-(-size // 16) * 16, sizes.get(place, 0))
        if len(sizes) > context.buffers:
            raise too_large(
                f"{step.label} needs {len(sizes)} buffers; this adapter binds {context.buffers}"
            )

        # A dispatch may not bind one buffer both to read and to write, even in separate ranges.
        written = {body.places[x].word for x in step.outputs} | {record.word}
        number = {place: i for i, place in enumerate(sizes)}
        bindings = Bindings(
            tuple(number.get(place) for place, _ in operands),
            tuple(place.word in written for place in sizes),
        )
        extents = [self._extent(place, size) for place, size in sizes.items()]
        actions = []
        for dispatch in render(step, bindings):
            start = len(table)
            table += dispatch.parameters
            table += [0] * (-len(table) % (ALIGNMENT // 4))
            self._scalar_places += range(start // 2, start // 2 + len(scalars))
            self._scalar_sources += scalars
            if checks:
                table[start + 2 * len(scalars)] = self._faults.offset(step) // 4
            own = _Extent(plan.arena_word, 4 * start, 4 * (len(table) - start))
            actions.append(_Action(context, dispatch, bindings, [*extents, own]))
        return actions

    def _extent(self, place: Place, size: int) -> _Extent:
        if place.word != self._plan.arena_word:
            return _Extent(*place, size)
        block, offset = divmod(place.offset, self._context.pool.largest)
        return _Extent(place.word + 2 + block, offset, size)

    def _buffers(self, arguments: Sequence[Any]) -> tuple[list[Any], Buffers]:
        """The data by word, and the buffers: those, the parameters, the record and the arena."""
        pool, scalars = self._context.pool, self._binding.scalars(arguments)
        tensors, fresh = self._binding.tensors(arguments), [*map(pool.allocate, self._sizes)]
        arena = pool.arena(self.arena_bytes) if self.arena_bytes else []
        if scalars != self._scalars:
            values = np.array(scalars, np.uint64)[self._scalar_sources]
            self._table.view(np.uint64)[self._scalar_places] = values
            self._context.queue.write(self._parameters, 0, self._table)
            self._scalars = scalars
        unbound = [None] * len(scalars)
        own = self._parameters, self._record
        buffers = (*map(_buffer, tensors), *unbound, *map(_buffer, fresh), *own, *arena)
        return tensors + scalars + fresh, buffers

    def _encode(self, actions: list[_Action], buffers: Buffers) -> Any:
        queue = self._context.queue
        copy = self._record and (Range(self._record, 0, self._record_bytes), queue.staging)
        return queue.encode([action.launch(buffers) for action in actions], copy)

    def _verify(self) -> None:
        """Raises if a kernel has recorded a failed check."""
        queue = self._context.queue
        if self._record and any(found := queue.read_staging(self._record_bytes)):
            queue.write(self._record, 0, bytes(self._record_bytes))
            self._faults.raise_if_set(np.frombuffer(bytearray(found), np.int64))

    def _run_alone(self, step: _Prepared, buffers: Buffers) -> None:
        self._context.queue.submit(self._encode(self._enter([step], [], buffers), buffers))
        self._context.queue.wait()
        self._verify()

    def _enter(
        self, steps: list[_Prepared], waiting: list[_Action], buffers: Buffers
    ) -> list[_Action]:
        """Runs `waiting` and then `steps`, up to their last flag. Gives what is left to submit."""
        for step in steps:
            if isinstance(step, list):
                waiting += step
            elif step.is_loop:
                while self._is_set(step.flag, waiting, buffers):
                    waiting = self._enter(step.bodies[0], [], buffers)
                waiting = []
            else:
                side = 0 if self._is_set(step.flag, waiting, buffers) else 1
                waiting = self._enter(step.bodies[side], [], buffers)
        return waiting

    def _is_set(self, flag: _Extent, waiting: list[_Action], buffers: Buffers) -> bool:
        queue, launches = self._context.queue, [action.launch(buffers) for action in waiting]
        interrupt.check()
        source = Range(buffers[flag.buffer], flag.offset, flag.size)
        queue.submit(queue.encode(launches, (source, queue.staging)))
        is_set = bool(queue.read_staging(flag.size)[0])
        if self._record:
            queue.submit(self._encode([], buffers))
            self._verify()
        return is_set

    def _undoing(self, done: int, buffers: Buffers) -> Any:
        actions = [action for step in self._plan.rollback(done) for action in self._undo[step]]
        return actions and self._context.queue.encode([a.launch(buffers) for a in actions])

    def _run_in_parts(self, buffers: Buffers, is_paced: bool) -> None:
        """A step that keeps an undo log is submitted at once, so that what has run is known."""
        queue, undo, waiting = self._context.queue, None, list[_Action]()
        try:
            for done, (step, prepared) in enumerate(zip(self._plan.steps, self._steps), 1):
                if is_paced:
                    interrupt.check()
                    queue.wait()
                waiting = self._enter([prepared], waiting, buffers)
                if is_paced or step in self._plan.undo or done == len(self._steps):
                    commands, further = self._encode(waiting, buffers), self._undoing(done, buffers)
                    queue.submit(commands)
                    waiting, undo = [], further
            self._verify()
        except Exception:
            if undo:
                queue.submit(undo)
            if self._record:
                queue.write(self._record, 0, bytes(self._record_bytes))
            raise

    def _run_whole(self, buffers: Buffers) -> None:
        """Buffers that come twice will likely come again, so their next commands are made now.

        The device is busy meanwhile, and the next call has only to submit.
        """
        recent, queue = self._recent, self._context.queue
        if not recent:
            queue.admit(self, recent)
        is_repeat = buffers in recent
        ready, undo = recent.pop(buffers, (None, None))
        if self._undo and not undo:
            undo = self._undoing(len(self._steps), buffers)
        queue.submit(ready or self._encode(self._actions, buffers))
        try:
            ahead = self._encode(self._actions, buffers) if is_repeat else None
        except MemoryError:
            ahead = None
        try:
            self._verify()
        except Exception:
            if undo:
                queue.submit(undo)
            raise
        recent[buffers] = ahead, undo
        if len(recent) > _RECENT:
            del recent[next(iter(recent))]

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        memory, buffers = self._buffers(arguments)
        # What is submitted cannot be taken back, so long work is submitted step by step.
        is_paced = interrupt.is_paced and self._is_long and not self._is_committing
        if is_paced or self._has_regions:
            self._run_in_parts(buffers, is_paced)
        elif self._actions:
            self._run_whole(buffers)
        return [memory[word] for word in self._plan.results]

    def start(self, arguments: Sequence[Any]) -> tuple[list[Any], None]:
        return self.run(arguments), None

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        """Each time includes a submission and a wait."""
        _memory, buffers = self._buffers(arguments)

        def seconds(step: _Prepared) -> float:
            start = time.perf_counter()
            self._run_alone(step, buffers)
            return time.perf_counter() - start

        self._context.queue.wait()
        return Stopwatch(
            lambda steps: list(map(seconds, steps)),
            lambda region: self._is_set(region.flag, [], buffers),
        ).time(self._plan.steps, self._steps)
