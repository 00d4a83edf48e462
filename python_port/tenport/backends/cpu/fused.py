"""Runs a plan on the CPU: fused kernels from the JIT, and library steps through NumPy."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tenport.backends import interrupt
from tenport.backends.base import StepReport
from tenport.backends.cpu.reference import function_of
from tenport.backends.planned import Binding, Faults, report
from tenport.compiler.plan import KernelStep, LibraryStep, Plan, View
from tenport.compiler.roots import dense_view
from tenport.dtypes import Array
from tenport.graph import Graph, Node

if TYPE_CHECKING:
    from tenport.backends.cpu.jit import Jit

# Takes what each word stands for (an array, or None for a scalar), and the words' address.
Action = Callable[[list[Any], int], None]


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _array(view: View, memory: Array, offset: int) -> Array:
    dtype, raw = view.base.dtype, memory.reshape(-1).view(np.uint8)
    strides = [stride * dtype.size for stride in view.strides]
    return np.ndarray(view.shape, dtype.numpy, raw, offset + view.offset * dtype.size, strides)


def _retyped(array: Array, node: Node) -> Array:
    if array.shape == node.shape and array.dtype == node.dtype.numpy:
        return array
    return array.reshape(-1).view(node.dtype.numpy).reshape(node.shape)


class Fused:
    def __init__(self, graph: Graph, plan: Plan, jit: "Jit", arena: Callable[[int], Array]) -> None:
        self.arena_bytes = plan.arena_bytes
        self._graph, self._plan, self._jit, self._arena = graph, plan, jit, arena
        self._binding, self._faults = Binding(graph, plan), Faults(plan)
        self._record = np.zeros(2 * len(self._faults.messages), np.int64)
        self._actions = [
            self._kernel(step) if isinstance(step, KernelStep) else self._library(step)
            for step in plan.steps
        ]

    def _kernel(self, step: KernelStep) -> Action:
        code, elements = self._jit.load(step.kernel), step.kernel.rows * step.kernel.columns
        places = [tuple(self._plan.places[node]) for node in (*step.inputs, *step.outputs)]
        if step.checks:
            places.append((self._plan.arena_word + 1, self._faults.offset(step)))
        table = np.array(places, np.int64)
        run, faults, record = self._jit.run, self._faults, self._record

        def action(_: list[Any], words: int) -> None:
            run(code, words, address(table), elements)
            if step.checks:
                faults.raise_if_set(record)

        return action

    def _library(self, step: LibraryStep) -> Action:
        function, count = function_of(step.node), len(step.views)
        views = (*step.views, *(dense_view(node, node.shape) for node in step.outputs))
        placed = [(view, self._plan.places[view.base]) for view in views]

        def action(memory: list[Any], _: int) -> None:
            arrays = [_array(view, memory[word], at) for view, (word, at) in placed]
            if function is np.matmul:
                np.matmul(arrays[0], arrays[1], out=arrays[2])
            else:
                step.deliver(function(*arrays[:count]), arrays[count:])

        return action

    def _bind(self, arguments: Sequence[Any]) -> tuple[list[Any], Array]:
        tensors, scalars = self._binding.tensors(arguments), self._binding.scalars(arguments)
        made = [np.empty(node.shape, node.dtype.numpy) for node in self._plan.fresh]
        made += [self._arena(self.arena_bytes), self._record]
        words = np.array([*map(address, tensors), *scalars, *map(address, made)], np.uint64)
        return [*tensors, *[None] * len(scalars), *made], words

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        memory, words = self._bind(arguments)
        where = address(words)
        for action in self._actions:
            interrupt.check()
            action(memory, where)
        return [
            _retyped(memory[word], node)
            for word, node in zip(self._plan.results, self._graph.outputs)
        ]

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[float]:
        (memory, words), seconds = self._bind(arguments), []
        for action in self._actions:
            start = time.perf_counter()
            action(memory, address(words))
            seconds.append(time.perf_counter() - start)
        return seconds
