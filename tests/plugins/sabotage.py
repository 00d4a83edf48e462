"""Makes the server run out of memory at a chosen place, and measures what it really holds."""

import functools
import gc
import importlib
import tracemalloc
import weakref

import numpy as np

from tenport.backends.budget import Budget

__all__ = ["install", "arm", "disarm", "chill", "held"]  # noqa: RUF022

# Where each backend asks the system, the driver or a library for memory.
PLACES = {
    "cpu": ["cpu.allocator.Heap.arena", "cpu.jit.Jit.load"],
    "cuda": [
        "cuda.allocator.Pool.take",
        "cuda.driver.Recording.__init__",
        "cuda.context.Context.module",
        "cuda.workbench.Workbench._allocate",
        "cuda.routines.ThroughCupy.__call__",
    ],
    "webgpu": ["webgpu.allocator.Pool.allocate", "webgpu.queue.Queue.encode"],
}
state = {"countdown": None, "persists": False, "fired": False}


def failing(function):
    @functools.wraps(function)
    def wrapper(*arguments, **options):
        if state["countdown"] is not None:
            state["countdown"] -= 1
            if state["countdown"] == -1 or (state["persists"] and state["fired"]):
                state["fired"] = True
                raise MemoryError("injected")
        return function(*arguments, **options)

    return wrapper


def install(device):
    Budget.admit = failing(Budget.admit)
    for place in PLACES[device]:
        module, owner, name = place.rsplit(".", 2)
        owner = getattr(importlib.import_module(f"tenport.backends.{module}"), owner)
        setattr(owner, name, failing(getattr(owner, name)))
    for name in ("interpreter", "fused") if device == "cpu" else ():
        module = importlib.import_module(f"tenport.backends.cpu.{name}")
        module.function_of = functools.partial(allocating, module.function_of)


def allocating(function_of, node):
    return failing(function_of(node))


def arm(after, persists):
    """The request for memory that follows `after` others fails, and perhaps all later ones."""
    state.update(countdown=after, persists=persists, fired=False)


def disarm():
    state["countdown"] = None
    return state["fired"]


def chill():
    """Makes cuBLAS prepare its products again."""
    for item in gc.get_objects():
        if type(item).__name__ == "Cublas":
            item.__init__(item._bench)


@functools.cache
def _destroyed():
    """wgpu counts a buffer for as long as its object lives, though `destroy` frees its memory."""
    kind, found = importlib.import_module("wgpu.backends.wgpu_native").GPUBuffer, weakref.WeakSet()
    destroy = kind.destroy
    kind.destroy = lambda buffer: (destroy(buffer), found.add(buffer))[0]
    return found


def held(device):
    """The bytes that the device's own library has handed out."""
    if device == "cuda":
        return importlib.import_module("cupy").get_default_memory_pool().total_bytes()
    if device == "webgpu":
        counts = importlib.import_module("wgpu").diagnostics.object_counts.get_dict()
        return counts["Buffer"]["resource_mem"] - sum(buffer.size for buffer in _destroyed())
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    if not tracemalloc.is_tracing():
        tracemalloc.start()
    return sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
