"""A WebGPU device. Its data is a block from its pool."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tenport import background, limits
from tenport.backends.base import Executable
from tenport.backends.budget import Budget
from tenport.backends.providers import Provider, Providers
from tenport.backends.webgpu import adapters, attention, matmul, ordering, render, scatter
from tenport.backends.webgpu.allocator import Block
from tenport.backends.webgpu.context import Context
from tenport.backends.webgpu.decompose import without_libraries
from tenport.backends.webgpu.executable import WebGpuExecutable
from tenport.backends.webgpu.queue import Range
from tenport.backends.webgpu.shader import Bindings, Dispatch
from tenport.compiler.buffer_assignment import ALIGNMENT
from tenport.compiler.passes import make_plan
from tenport.compiler.plan import KernelStep, LibraryStep, Step, Target, all_steps
from tenport.dtypes import Array, DType, f64, s32
from tenport.errors import too_large, unsupported
from tenport.graph import Graph, Node, Shape, describe
from tenport.lru import Lru
from tenport.regions import all_nodes, everywhere, regions_of

Build = Callable[[LibraryStep, Bindings], list[Dispatch]]


def _table(context: Context) -> list[Provider[Build]]:
    """The first row that suits a node runs it."""
    return [
        Provider("tiled product", ["matmul"], matmul.render, matmul.suits, matmul.reads),
        Provider("attention", ["attention"], attention.render, attention.suits, attention.reads),
        Provider("merge sort", ["argsort"], ordering.render, ordering.is_round),
        Provider(
            "scatter",
            ["scatter"],
            functools.partial(scatter.render, float_atomics=context.float_atomics),
        ),
    ]


def _allocates(node: Node) -> bool:
    """The commands of a region are made as it runs."""
    return bool(regions_of(node))


class WebGpuBackend:
    def __init__(self, name: str, adapter: Any, budget: Budget) -> None:
        self.name, self.budget, self._adapter = name, budget, adapter
        self._context = Context(adapter, budget)
        self._pool, self._queue = self._context.pool, self._context.queue
        # One buffer is left for the record of failed checks.
        buffers, block = self._context.buffers - 1, self._pool.largest
        self._providers = Providers(_table(self._context))
        self._target = Target(
            self._providers.keeps,
            self._providers.reads,
            render.split,
            True,
            buffers,
            block,
            _allocates,
            late_checks=True,
            unroll=8,
        )
        self._dispatches: Lru[Dispatch] = Lru(1024)

    def info(self) -> dict[str, Any]:
        return {"device": self.name, **adapters.describe(self._adapter)}

    def _check(self, shape: Shape, dtype: DType) -> int:
        if dtype is f64:
            raise unsupported(f'device "{self.name}" has no f64; use f32, or another device')
        if (size := math.prod(shape) * dtype.size) > self._pool.largest:
            raise too_large(
                f'{describe(shape, dtype)} takes {size} bytes, and device "{self.name}" binds at'
                f" most {self._pool.largest} at once"
            )
        return size

    def _constant(self, value: int) -> Node:
        """It is part of a program, like its parameters, and so lies outside the pool."""
        data = Block(self._pool, self._pool.unpooled(ALIGNMENT, "STORAGE"), [], 0)
        content = np.array([value], np.int32)
        background.on_request_thread(lambda: self._queue.write(data.buffer, 0, content))
        return Node("constant", (), (), s32, {"data": data})

    def pack_weights(self, graph: Graph) -> Graph:
        return graph

    def compile(self, graph: Graph, donated: frozenset[int]) -> Executable:
        for node in all_nodes(graph):
            self._check((), node.dtype)
            if node.op == "custom":
                name = node.attrs["name"]
                raise unsupported(f'device "{self.name}" cannot run the custom op {name}')
        count = functools.cache(self._constant)
        graph = everywhere(lambda region: without_libraries(region, count))(graph)
        plan = make_plan(graph, self._target, donated)
        for node in (x for step in all_steps(plan.steps) for x in step.outputs):
            self._check(node.shape, node.dtype)
        return WebGpuExecutable(self._context, graph, plan, self._render)

    def _render(self, step: Step, bindings: Bindings) -> list[Dispatch]:
        if isinstance(step, KernelStep):
            key = step.kernel, bindings
            return [self._dispatches.fetch(key, lambda: render.render(*key))]
        assert isinstance(step, LibraryStep)
        return self._providers.candidates(step)[0].build(step, bindings)

    def allocate(self, shape: Shape, dtype: DType) -> Block:
        self.budget.admit(size := self._check(shape, dtype))
        return self._pool.allocate(size)

    def write(self, data: Block, offset: int, payload: memoryview) -> None:
        """A buffer is written in whole words, so a word that two pieces share is written twice."""
        if payload:
            tail = b""
            if offset % 4 or len(payload) % 4:
                joined = data.tail + payload
                tail = joined[len(joined) // 4 * 4 :]
                payload = memoryview(joined + bytes(-len(joined) % 4))
            self._queue.write(data.buffer, offset // 4 * 4, payload)
            data.tail = tail

    def pending(self, data: Block) -> None:
        return None

    def read(self, data: Block, size: int, chunk: int) -> Iterator[memoryview]:
        for at in range(0, size or 1, chunk):
            count = min(chunk, size - at)
            yield memoryview(self._queue.read(Range(data.buffer, at, _words(count))))[:count]

    def copy(self, data: Block, size: int) -> Block:
        self.budget.admit(size)
        copy = self._pool.allocate(size)
        source = Range(data.buffer, 0, _words(size))
        self._queue.submit(self._queue.encode(copy=(source, copy.buffer)))
        return copy

    def export(self, data: Block, shape: Shape, dtype: DType) -> Array:
        """No array library can see a WebGPU buffer, so this is a copy on the host."""
        pieces = self.read(data, math.prod(shape) * dtype.size, limits.CHUNK_BYTES)
        return np.frombuffer(b"".join(pieces), dtype.numpy).reshape(shape)

    def adopt(self, array: object) -> None:
        return None

    def synchronize(self) -> None:
        self._queue.check()
        self._queue.wait()


def _words(size: int) -> int:
    return max(4, -(-size // 4) * 4)
