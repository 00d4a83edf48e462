"""A stand-in for the CUDA driver, which runs kernels on the CPU.

It keeps the driver's rules. Work waits in a stream until someone synchronises. A launch copies its
parameters, a recording keeps those copies, and a capture may neither wait nor hold another.
"""

import ctypes
import functools
from collections import defaultdict

import numpy as np

from tenport.backends.cpu.jit import Jit
from tenport.backends.cpu.reference import function_of
from tenport.backends.cuda.actions import DECIDE, Launcher
from tenport.backends.cuda.executable import CudaExecutable, Provided
from tenport.backends.cuda.recording import COPY
from tenport.backends.cuda.render import Source
from tenport.compiler.passes import make_plan
from tenport.compiler.plan import Target
from tenport.compiler.roots import dense_view

jit = functools.cache(lambda: Jit(1))


class Stream:
    def __init__(self):
        self.queued, self.capture = [], None
        self.launches = self.replays = self.recordings = 0
        # The request for memory that follows this many others fails.
        self.countdown = None

    def put(self, work):
        """A node is a list that holds the work, so that the work can be replaced."""
        (self.queued if self.capture is None else self.capture).append([work])

    def take_memory(self):
        if self.countdown is not None:
            self.countdown -= 1
            if self.countdown == -1:
                raise MemoryError("injected")

    def synchronize(self):
        assert self.capture is None, "a capture cannot wait"
        self.run(len(self.queued))

    def run(self, count):
        for _ in range(count):
            self.queued.pop(0)[0]()


class Event:
    def record(self, stream):
        self._stream, self._is_done = stream, False
        stream.put(functools.partial(setattr, self, "_is_done", True))
        return self

    def is_done(self):
        return self._is_done

    def wait(self):
        while not self._is_done:
            self._stream.run(1)


def byte_at(address):
    return ctypes.c_uint8.from_address(address).value


class Launch:
    def __init__(self, device, source, count, _stream=None):
        self._device, self._text, self.values = device, source.text, (ctypes.c_uint64 * count)()
        self._code = None if isinstance(source.text, str) else jit().load(source.text)

    def _work(self):
        values, code = list(self.values), self._code
        if self._text == COPY:
            return lambda: ctypes.memmove(values[1], values[0], values[2])
        if self._text == DECIDE:
            return functools.partial(self._decide, *values[:5])
        words = np.array(values, np.uint64)
        table = np.array([(i, 0) for i in range(len(words))], np.int64)
        return lambda: code.function(words.ctypes.data, table.ctypes.data, 0, code.tasks)

    def _decide(self, flag, record, sites, yes, no):
        halts = any(byte_at(record + 16 * site) for site in range(sites))
        self._device.conditions[no] = not byte_at(flag)
        self._device.conditions[yes] = byte_at(flag) and not halts

    def start(self):
        self._device.stream.launches += self._device.stream.capture is None
        self._device.stream.put(self._work())

    def update(self, recording, node):
        assert any(node is own for own in recording.nodes)
        node[0] = self._work()


class Recording:
    def __init__(self, device, work):
        assert device.stream.capture is None, "captures do not nest"
        self._stream, self._conditions, self.nodes = device.stream, device.conditions, []
        self._bodies = [(self.nodes, work)]
        try:
            while self._bodies:
                self._stream.capture, work = self._bodies.pop()
                work(self)
        finally:
            self._stream.capture = None
        self._stream.take_memory()
        self._stream.recordings += 1

    def last_node(self):
        return self._stream.capture[-1]

    def condition(self):
        self._conditions.append(False)
        return len(self._conditions) - 1

    def conditional(self, condition, repeats, work):
        def run():
            while self._conditions[condition]:
                for (inner,) in body:
                    inner()
                if not repeats:
                    break

        self._stream.put(run)
        self._bodies.append((body := [], work))

    def replay(self):
        self._stream.replays += 1
        for (work,) in self.nodes:
            self._stream.put(work)


def array_at(address, view):
    dtype = view.base.dtype
    raw = (ctypes.c_char * (view.base.nbytes - view.offset * dtype.size)).from_address(address)
    return np.ndarray(view.shape, dtype.numpy, raw, 0, [n * dtype.size for n in view.strides])


class Library(Launcher):
    """A product is queued, like cuBLAS's. The rest allocate and wait, like CuPy."""

    def __init__(self, stream, step):
        self._stream, self._step = stream, step
        self.capturable = step.node.op == "matmul"
        self.scratch_bytes = 512 * self.capturable

    def __call__(self, addresses, scratch):
        step, stream = self._step, self._stream
        if not self.capturable:
            stream.take_memory()
            stream.synchronize()
        views = [*step.views, *(dense_view(y, y.shape) for y in step.outputs)]
        arrays, count = list(map(array_at, addresses, views)), len(step.views)

        def work():
            ctypes.memset(scratch, 0xFF, self.scratch_bytes)
            with np.errstate(all="ignore"):
                step.deliver(function_of(step.node)(*arrays[:count]), arrays[count:])

        stream.launches += stream.capture is None
        stream.put(work) if self.capturable else work()


class Block:
    def __init__(self, memory, home):
        self.memory, self.ptr, self._home = memory, memory.ctypes.data, home

    def __del__(self):
        self._home.append(self.memory)


class Device:
    """A context, its pool, and as much of a backend as a function needs."""

    capability, name, heavy_runs = 90, "fake", 0

    def __init__(self, budget):
        self.budget, self.stream, self.pool = budget, Stream(), self
        self.synchronize, self.conditions = self.stream.synchronize, []
        self.launch, self.record = (functools.partial(kind, self) for kind in (Launch, Recording))
        self._idle, self._arenas, self._arena = defaultdict(list), [], np.empty(0, np.uint8)

    def enter(self, *_arguments, **_options):
        pass

    prepare = end_epoch = rewritten = enter

    def event(self):
        return Event()

    def read_flag(self, address):
        self.synchronize()
        return bool(byte_at(address))

    def pinned(self, size):
        return (ctypes.c_char * size)()

    def allocate(self, size):
        self.stream.take_memory()
        idle = self._idle[size]
        return Block(idle.pop() if idle else np.full(size, 0xFF, np.uint8), idle)

    def arena(self, size):
        if size > self._arena.size:
            self.stream.take_memory()
            self._arena = np.full(size, 0xFF, np.uint8)
            self._arenas.append(self._arena)
        return self._arena.ctypes.data

    def drop_arena(self):
        """Gives the old one, which nothing may write to any more."""
        self.synchronize()
        old, self._arena = self._arena, np.empty(0, np.uint8)
        old[:] = 0xFF
        return old

    def pack_weights(self, graph):
        return graph

    def compile(self, graph, donated):
        target = Target(
            keeps=lambda node: node.op == "matmul",
            reads=lambda *_: True,
            split=lambda *_: 1,
            allocates=lambda node: node.op not in ("matmul", "loop", "cond"),
        )

        def provide(step):
            routine = Library(self.stream, step)
            return Provided(routine, routine.capturable)

        plan = make_plan(graph, target, donated)
        return CudaExecutable(self, graph, plan, lambda kernel: Source(kernel, 1, 1, ()), provide)

    def upload(self, array):
        self.synchronize()
        block = self.allocate(array.nbytes)
        block.memory[:] = array.reshape(-1).view(np.uint8)
        return block

    def read(self, block, like):
        self.synchronize()
        return block.memory.view(like.dtype.numpy).reshape(like.shape).copy()
