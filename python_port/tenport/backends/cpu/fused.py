"""Runs a plan on the CPU, as a program for the sequencer."""

import bisect
import functools
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tenport.backends.base import StepReport, Timed
from tenport.backends.cpu import sequencer
from tenport.backends.cpu.allocator import LINE, Heap, address, aligned
from tenport.backends.cpu.kernels.launching import Site
from tenport.backends.cpu.providers import PROVIDERS
from tenport.backends.cpu.reference import function_of
from tenport.backends.cpu.sequencer import Action, Launch
from tenport.backends.execution import interrupt
from tenport.backends.execution.planned import Binding, Faults, report, result_bytes
from tenport.backends.execution.profiling import Stopwatch
from tenport.compiler import expr as E
from tenport.compiler.plan import Body, KernelStep, LibraryStep, Place, Plan, Step, View
from tenport.compiler.roots import dense_view
from tenport.dtypes import Array
from tenport.errors import Spoiled, invalid
from tenport.graph import Graph, Node

if TYPE_CHECKING:
    from tenport.backends.cpu.jit import Jit


def _report(faults: Faults, record: Array, *_: object) -> None:
    faults.raise_if_set(record)


def _fail(message: str, flag: Array, *_: object) -> None:
    if flag[0]:
        raise invalid(message)


def _array(view: View, memory: Array, offset: int) -> Array:
    dtype, raw = view.base.dtype, memory.reshape(-1).view(np.uint8)
    strides = [stride * dtype.size for stride in view.strides]
    return np.ndarray(view.shape, dtype.numpy, raw, offset + view.offset * dtype.size, strides)


def _retyped(array: Array, node: Node) -> Array:
    if array.shape == node.shape and array.dtype == node.dtype.numpy:
        return array
    return array.reshape(-1).view(node.dtype.numpy).reshape(node.shape)


def _empty(node: Node) -> Array:
    shape, dtype = node.shape, node.dtype.numpy
    return aligned(shape, dtype) if node.op == "packed" else np.empty(shape, dtype)


class _Rows(NamedTuple):
    """Where a step lies in the program."""

    begin: int
    end: int
    # Of a region.
    flag: Place | None = None
    bodies: Sequence[Sequence["_Rows"]] = ()


class Fused:
    def __init__(self, graph: Graph, plan: Plan, jit: "Jit", heap: Heap) -> None:
        self.result_bytes = result_bytes(plan)
        self.arena_bytes = self.working_bytes = plan.arena_bytes
        self._graph, self._plan, self._jit, self._heap = graph, plan, jit, heap
        self._binding, self._faults = Binding(graph, plan), Faults(plan)
        self._record = np.zeros(2 * len(self._faults.messages), np.int64)
        # Wherever a kernel reports a failure.
        self._flags = [self._record]
        self._program = sequencer.Program(jit.pool, jit.threads)
        self._rows = [self._add(step, plan) for step in plan.steps]
        self._end = len(self._program)
        # The rows that follow are run only to undo a step.
        self._undo: dict[KernelStep, int] = {}
        for step in plan.undo.values():
            self._undo[step] = len(self._program)
            self._program.kernel(self._kernel(step, plan))
        self._program.close()
        self._sequencer = jit.sequencer

    def _add(self, step: Step, body: Body) -> _Rows:
        program, top = self._program, len(self._program)
        if isinstance(step, LibraryStep):
            self._library(step, body)
        elif isinstance(step, KernelStep):
            program.kernel(self._kernel(step, body))
            for site in range(len(step.checks)):
                at = address(self._record) + self._faults.offset(step) + site * Faults.BYTES
                program.host_if_set(at, functools.partial(_report, self._faults, self._record))
        else:
            flag, sides = body.places[step.flag], step.bodies
            skip = program.jump_if_zero(flag)
            bodies = [[self._add(inner, sides[0]) for inner in sides[0].steps]]
            leave = program.jump(top)
            program.land(skip)
            if not step.is_loop:
                bodies.append([self._add(inner, sides[1]) for inner in sides[1].steps])
                program.land(leave)
            return _Rows(top, len(program), flag, bodies)
        return _Rows(top, len(program))

    def _kernel(self, step: KernelStep, body: Body) -> Launch:
        code, kernel = self._jit.load(step.kernel), step.kernel
        places = [tuple(body.places[node]) for node in (*step.inputs, *step.outputs)]
        if step.checks:
            places.append((self._plan.arena_word + 1, self._faults.offset(step)))
        operations = sum(1 for _ in E.walk(store.value for store in kernel.stores))
        cost = kernel.rows * kernel.columns * (operations + 8) / 100
        return Launch(code.address, np.array(places, np.int64), code.tasks, cost, code)

    def _library(self, step: LibraryStep, body: Body) -> None:
        # Scratch memory follows the arena.
        free = self._plan.arena_bytes

        def scratch(size: int) -> Place:
            nonlocal free
            start, free = free, free + size + -size % LINE
            return Place(self._plan.arena_word, start)

        if build := PROVIDERS.candidates(step)[0].build:
            for launch in build(site := Site(self._jit, step, body.places, scratch, [], {})):
                self._program.kernel(launch)
            for message, flag in site.checks.items():
                self._program.host_if_set(address(flag), functools.partial(_fail, message, flag))
            self._flags += site.checks.values()
            self.working_bytes = max(self.working_bytes, free)
        else:
            self._program.host(self._through_numpy(step, body))

    def _through_numpy(self, step: LibraryStep, body: Body) -> Action:
        function, count = function_of(step.node), len(step.views)
        views = (*step.views, *(dense_view(node, node.shape) for node in step.outputs))
        placed = [(view, body.places[view.base]) for view in views]

        def action(memory: list[Any], _: int) -> None:
            arrays = [_array(view, memory[word], at) for view, (word, at) in placed]
            step.deliver(function(*arrays[:count]), arrays[count:])

        return action

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Any], Array]:
        tensors, scalars = self._binding.tensors(arguments), self._binding.scalars(arguments)
        made = [self._heap.count(_empty(x)) for x in self._plan.fresh]
        made += [self._heap.arena(self.working_bytes), self._record]
        words = np.array([*map(address, tensors), *scalars, *map(address, made)], np.uint64)
        return [*tensors, *[None] * len(scalars), *made], words

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        memory, words = self._bind(arguments)
        results = [_retyped(memory[w], y) for w, y in zip(self._plan.results, self._graph.outputs)]
        self._execute(memory, address(words), 0, self._end)
        return results

    def _execute(self, memory: list[Any], words: int, at: int, end: int) -> None:
        program, plan = self._program, self._plan
        try:
            while (at := self._sequencer(program.address, words, at, end)) < end:
                interrupt.check()
                at = program.serve(at, memory, words)
        except Exception as error:
            # A step that reports a failed check has run.
            done = bisect.bisect_right(self._rows, program.past_checks(at), key=lambda x: x.end)
            if done > plan.commit:
                raise Spoiled(error) from error
            for step in plan.rollback(done):
                self._sequencer(program.address, words, self._undo[step], self._undo[step] + 1)
            for flags in self._flags:
                flags[:] = 0
            raise

    def start(self, arguments: Sequence[Any]) -> tuple[list[Array], None]:
        return self.run(arguments), None

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        memory, words = self._bind(arguments)

        def seconds(rows: _Rows) -> float:
            start = time.perf_counter()
            self._execute(memory, address(words), rows.begin, rows.end)
            return time.perf_counter() - start

        def is_set(region: Any) -> bool:
            return bool(memory[region.flag.word].reshape(-1).view(np.uint8)[region.flag.offset])

        stopwatch = Stopwatch(lambda steps: list(map(seconds, steps)), is_set)
        return stopwatch.time(self._plan.steps, self._rows)
