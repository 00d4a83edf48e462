"""Runs a graph one NumPy call at a time, with nothing to compile."""

import functools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenport.backends.base import StepReport, Timed
from tenport.backends.cpu.allocator import LINE, Heap
from tenport.backends.cpu.reference import ArrayFunction, function_of
from tenport.backends.execution import interrupt
from tenport.compiler.patterns import past_reshapes
from tenport.dtypes import Array
from tenport.graph import Graph, Node, describe
from tenport.ops.primitives import PRIMITIVES
from tenport.regions import regions_of


class Interpreter:
    result_bytes: int
    working_bytes: int

    def __init__(self, graph: Graph, heap: Heap) -> None:
        self._count = heap.count
        self._regions: list[Interpreter] = []
        slots = {node: i for i, node in enumerate(graph.inputs)}
        self._blank: list[Any] = []
        self._nodes: list[Node] = []
        calls: list[tuple[ArrayFunction, list[int], int]] = []

        def reserve(value: Any = None) -> int:
            self._blank.append(value)
            return len(graph.inputs) + len(self._blank) - 1

        raw = dict(slots)
        fixed: dict[Node, Any] = {}
        implicit = _implicit_broadcasts(graph)
        for node in graph.nodes:
            if node.op == "input":
                continue
            if node in implicit:
                slots[node] = slots[node.inputs[0]]
                continue
            if node.op == "literal":
                fixed[node] = np.asarray(node.dtype.scalar(node.attrs["value"]))
                fixed[node].flags.writeable = False
            elif node.op == "constant":
                fixed[node] = node.attrs["data"]
            elif node.op == "reshape" and node.inputs[0] in fixed:
                fixed[node] = fixed[node.inputs[0]].reshape(node.shape)
            slot = reserve(fixed.get(node))
            if node.op in ("number", "scalar"):
                calls.append((node.dtype.scalar, [raw[(*node.inputs, node)[0]]], slot))
            elif node not in fixed:
                calls.append((self._function(node, heap), [slots[x] for x in node.inputs], slot))
            if node not in fixed:
                self._nodes.append(node)
            slots[node] = slot

        self._outputs = [slots[node] for node in graph.outputs]
        last = {i: when for when, (_, reads, _) in enumerate(calls) for i in reads}
        # A number that is only ever converted must not be held to the range of its default dtype.
        live = [slot in last or slot in self._outputs for _, _, slot in calls]
        self._nodes = [node for node, keep in zip(self._nodes, live) if keep]
        self._calls = [
            (f, reads, slot, [i for i in reads if last[i] == when and i not in self._outputs])
            for when, (f, reads, slot) in enumerate(calls)
            if live[when]
        ]
        held = {slots[n]: n.nbytes for n in self._nodes if PRIMITIVES[n.op].kind != "view"}
        self.arena_bytes = alive = 0
        for _, _, slot, dead in self._calls:
            alive += 0 if slot in self._outputs else held.get(slot, 0)
            self.arena_bytes = max(self.arena_bytes, alive)
            alive -= sum(held.get(i, 0) for i in set(dead))
        inner = [region.result_bytes + region.working_bytes for region in self._regions]
        self.working_bytes = self.arena_bytes + max(inner, default=0)
        made = {past_reshapes(node) for node in graph.outputs}
        self.result_bytes = sum(x.nbytes for x in made if x.op not in ("input", "constant"))
        # Most eager ops are one NumPy call on the arguments as they are.
        self._direct: ArrayFunction | None = None
        if len(self._calls) == 1 and graph.outputs == tuple(self._nodes) and graph.outputs[0].rank:
            function, reads, _, _ = self._calls[0]
            is_map = PRIMITIVES[graph.outputs[0].op].kind == "map"
            self._direct = function if is_map and reads == list(range(len(graph.inputs))) else None

    def _function(self, node: Node, heap: Heap) -> ArrayFunction:
        if regions := [Interpreter(region, heap) for region in regions_of(node)]:
            self._regions += regions
            return functools.partial(_loop if node.op == "loop" else _branch, regions)
        return function_of(node)

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        if self._direct:
            return [self._count(self._direct(*arguments))]
        values = [*arguments, *self._blank]
        for function, reads, slot, dead in self._calls:
            if interrupt.is_paced:
                interrupt.check()
            values[slot] = function(*[values[i] for i in reads])
            for i in dead:
                values[i] = None
        return [self._count(_dense(values[i])) for i in self._outputs]

    def start(self, arguments: Sequence[Any]) -> tuple[list[Array], None]:
        return self.run(arguments), None

    def steps(self) -> list[StepReport]:
        return [
            StepReport(
                n.attrs.get("name", n.op),
                [describe(n.shape, n.dtype)],
                sum(x.nbytes for x in (n, *n.inputs)),
            )
            for n in self._nodes
        ]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        values, seconds = [*arguments, *self._blank], []
        for function, reads, slot, _ in self._calls:
            start = time.perf_counter()
            values[slot] = function(*[values[i] for i in reads])
            seconds.append(time.perf_counter() - start)
        return list(zip(self.steps(), seconds))


def _loop(regions: list[Interpreter], *inputs: Array) -> list[Array]:
    values = list(inputs)
    while values[0]:
        interrupt.check()
        state = regions[0].run(values)
        values[: len(state)] = state
    return values


def _branch(regions: list[Interpreter], *inputs: Array) -> list[Array]:
    return regions[0 if inputs[0] else 1].run(inputs)


def _implicit_broadcasts(graph: Graph) -> set[Node]:
    """Broadcasts that NumPy does itself, because each user has another operand of full size."""
    found = {node for node in graph.nodes if node.op == "broadcast"} - set(graph.outputs)
    for node in graph.nodes:
        spreads = PRIMITIVES[node.op].kind == "map" and node.op != "check"
        if not (spreads and any(x.op != "broadcast" for x in node.inputs)):
            found.difference_update(node.inputs)
    return found


def _dense(value: Any) -> Array:
    """A result that is contiguous, and is neither part of a larger array nor a literal."""
    if type(value) is np.ndarray and value.flags.c_contiguous and value.flags.writeable:
        base = value.base
        if base is None or getattr(base, "nbytes", None) in (value.nbytes, value.nbytes + LINE):
            return value
    return np.array(value, order="C")
