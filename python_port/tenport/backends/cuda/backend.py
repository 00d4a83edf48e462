"""The CUDA device. Its data is a pointer from CuPy's pool."""

import functools
import math
from collections.abc import Iterator
from ctypes import addressof
from typing import Any

from tenport import limits
from tenport.backends.base import Completion, Executable
from tenport.backends.budget import Budget
from tenport.backends.codegen import tiling
from tenport.backends.cuda import driver, elimination, exchange, masks, providers, single_launch
from tenport.backends.cuda.allocator import Block
from tenport.backends.cuda.choice import Chooser
from tenport.backends.cuda.context import Context
from tenport.backends.cuda.executable import CudaExecutable
from tenport.backends.cuda.render import Source, render
from tenport.backends.cuda.routines import array_at
from tenport.backends.cuda.workbench import Workbench
from tenport.backends.providers import Declined, Providers
from tenport.compiler.passes import make_plan
from tenport.compiler.plan import Kernel, Plan, Target, all_steps
from tenport.compiler.rewrites import backward_in_bf16
from tenport.compiler.rewrites.projections import join_gradients
from tenport.dtypes import DType, of_numpy
from tenport.graph import Graph, Shape, placeholder
from tenport.lru import Lru
from tenport.regions import everywhere


class _Staging:
    """A pinned buffer, and the event after which the GPU is done with it."""

    def __init__(self, context: Context) -> None:
        self._memory = context.pinned(limits.CHUNK_BYTES)
        self.bytes = memoryview(self._memory).cast("B")
        self.address = addressof(self._memory)
        self.done = driver.Event()


class CudaBackend:
    def __init__(self, name: str, index: int, budget: Budget) -> None:
        self.name, self._index, self.budget = name, index, budget
        self._context = Context(index, budget)
        self._bench = Workbench(self._context)
        table = Providers(providers.table(self._context, self._bench, name))
        self._chooser = Chooser(self._context, self._bench, table, self._render)
        self._target = Target(
            *(table.keeps, table.reads, tiling.split, True),
            allocates=table.allocates,
            unroll=8,
            fused_in_loops=1 << 22,
            # Only data-centre cards run TF32 much faster than f32.
            fast_tf32=self._context.capability in (80, 90, 100, 103),
            channels_last=lambda node: node.dtype.is_half and table.keeps(node),
            anchors=self._chooser.anchors,
        )
        self._sources: Lru[Source] = Lru(1024)
        # Whether a plugin has had arrays since the device was last idle.
        self._is_lent = False
        # Two buffers, so that one crosses the bus while the other crosses the pipe.
        self._staging, self._reading = (
            [_Staging(self._context) for _ in range(2)] for _ in range(2)
        )

    def info(self) -> dict[str, Any]:
        properties = self._context.properties
        return {
            "device": self.name,
            "device_name": properties["name"].decode(),
            "device_type": "gpu",
            "total_memory": properties["totalGlobalMem"],
            "compute_units": properties["multiProcessorCount"],
        }

    def pack_weights(self, graph: Graph) -> Graph:
        return graph

    def compile(self, graph: Graph, donated: frozenset[int]) -> Executable:
        """It touches neither the stream nor the pool, so it may run beside other calls."""
        self._context.enter()
        if self._context.capability >= 80:
            graph = backward_in_bf16(graph)
        graph = everywhere(lambda region: masks.for_cudnn(region, self._context))(graph)
        graph = everywhere(lambda region: join_gradients(region, self._target.keeps))(graph)
        graph = everywhere(elimination.for_small_systems)(graph)
        while True:
            plan = make_plan(graph, self._target, donated)
            if sources := single_launch.sources_of(graph, plan, self._render):
                apart = functools.partial(self._step_by_step, graph, plan)
                return single_launch.SingleLaunch(self._context, graph, plan, sources, apart)
            try:
                self._chooser.prepare(all_steps(plan.steps))
                return self._step_by_step(graph, plan)
            except Declined:
                continue
            finally:
                self._bench.clear()

    def _step_by_step(self, graph: Graph, plan: Plan) -> Executable:
        self._context.enter()
        return CudaExecutable(self._context, graph, plan, self._render, self._chooser.provide)

    def _render(self, kernel: Kernel) -> Source:
        return self._sources.fetch(kernel, lambda: render(kernel))

    def allocate(self, shape: Shape, dtype: DType) -> Block:
        return self._allocate(math.prod(shape) * dtype.size)

    def _allocate(self, size: int) -> Block:
        self.budget.admit(size)
        self._context.enter()
        return self._context.pool.allocate(size)

    def write(self, data: Any, offset: int, payload: memoryview) -> None:
        context = self._context
        context.enter()
        for at in range(0, len(payload), limits.CHUNK_BYTES):
            piece = payload[at : at + limits.CHUNK_BYTES]
            self._staging.reverse()
            staging = self._staging[0]
            staging.done.wait()
            staging.bytes[: len(piece)] = piece
            context.copy(data.ptr + offset + at, staging.address, len(piece))
            staging.done.record(context.stream)
        context.pool.rewritten([data])

    def pending(self, data: Any) -> Completion | None:
        self._context.enter()
        return self._context.pool.pending(None if data is None else data.epoch)

    def read(self, data: Any, size: int, chunk: int) -> Iterator[memoryview]:
        """Data from before the latest long run is read on a stream of its own, past that run."""
        context = self._context
        context.enter()
        if (echoed := context.pool.echo.find(data, size)) is not None:
            context.synchronize()
            yield echoed
            return
        is_past = data.epoch is not context.pool.epoch
        stream = context.copy_stream if is_past else context.stream
        if is_past:
            data.epoch.verify()
        ready, coming = self._reading
        if size:
            context.copy(ready.address, data.ptr, min(chunk, size), stream)
        for at in range(0, size or 1, chunk):
            context.synchronize(stream)
            if (left := size - at - chunk) > 0:
                context.copy(coming.address, data.ptr + at + chunk, min(chunk, left), stream)
            yield ready.bytes[: min(chunk, size - at)]
            ready, coming = coming, ready

    def copy(self, data: Any, size: int) -> Any:
        copy = self._allocate(size)
        if size:
            self._context.copy(copy.ptr, data.ptr, size)
        return copy

    def export(self, data: Any, shape: Shape, dtype: DType) -> Any:
        self._context.enter()
        self._context.synchronize()
        self._is_lent = True
        return array_at(data.ptr, placeholder(shape, dtype), owner=data)

    def adopt(self, array: Any) -> tuple[Any, Shape, DType] | None:
        self._context.take_back()
        if (found := exchange.receive(array, self._index)) is None:
            return None
        dtype = of_numpy(found.dtype)
        # Kernels read in vectors, and cuBLAS chooses its own by this alignment.
        if found is not array and found.flags.c_contiguous and found.data.ptr % 256 == 0:
            self.budget.admit(found.nbytes)
            return exchange.Borrowed(found, self._context), found.shape, dtype
        data = self.allocate(found.shape, dtype)
        array_at(data.ptr, placeholder(found.shape, dtype))[...] = found
        self._context.synchronize()
        return data, found.shape, dtype

    def synchronize(self) -> None:
        self._context.enter()
        if self._is_lent:
            self._is_lent = False
            self._context.take_back()
        self._context.synchronize()
