"""One GPU: its stream, its pool and its compiled kernels.

Any thread may compile kernels and build launches. Only one uses the stream and the pool.
"""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import cupy
from cuda.bindings import driver as api
from cupy.cuda import nvrtc

from tenport import cores
from tenport.backends.budget import Budget
from tenport.backends.codegen.disk_cache import DiskCache
from tenport.backends.cuda import driver, support
from tenport.backends.cuda.allocator import Pool
from tenport.backends.cuda.echo import SLOT_BYTES, SLOTS, Echo
from tenport.backends.cuda.render import Source, template
from tenport.lru import Lru

_PRELUDE = template({}, "prelude.cuh")


class _Thread(threading.local):
    context: "Context | None" = None


_thread = _Thread()
# A module's finaliser waits for its stream, and may run after its context's.
_streams: list[object] = []


def refusal(index: int) -> str | None:
    """Why this card or its driver is too old, if one is. It asks only the driver."""
    card, names = driver.call(api.cuDeviceGet, index), api.CUdevice_attribute
    major, minor = (
        driver.call(api.cuDeviceGetAttribute, attribute, card)
        for attribute in (
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        )
    )
    name = driver.call(api.cuDeviceGetName, 256, card).partition(b"\0")[0].decode()
    version = driver.call(api.cuDriverGetVersion)
    return support.refusal(name, 10 * major + minor, version, nvrtc.getVersion()[0])


class Context:
    def __init__(self, index: int, budget: Budget) -> None:
        self.index = index
        self._device = cupy.cuda.Device(index)
        self._device.use()
        self.properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.capability: int = 10 * self.properties["major"] + self.properties["minor"]
        self.processors: int = self.properties["multiProcessorCount"]
        self.shared_bytes: int = self.properties["sharedMemPerBlockOptin"]
        card = self.properties["name"], self.processors, self.capability
        # All that a kernel's speed hangs on, but for its library.
        self.machine = repr((card, driver.call(api.cuDriverGetVersion), nvrtc.getVersion()))
        # How many runs have started that would upset a timing.
        self.heavy_runs = 0
        # Whether the last large kernel that ran alone took its rows from the last to the first.
        self.went_backward = False
        self._stream = cupy.cuda.Stream(non_blocking=True)
        _streams.append(self._stream)
        self._copies = cupy.cuda.Stream(non_blocking=True)
        self.stream, self.copy_stream = (api.CUstream(s.ptr) for s in (self._stream, self._copies))
        self.pool = Pool(budget, self.stream, self.enter, Echo(self.pinned(SLOTS * SLOT_BYTES)))
        self._modules: Lru[driver.Module] = Lru(1024)
        self._compiling: dict[str, Future[bytes]] = {}
        self._lock = threading.Lock()
        self._compilers = ThreadPoolExecutor(min(8, cores.usable()), "tenport-nvrtc")
        # With no fused multiply-add, a fused kernel rounds exactly as its separate ops would.
        architecture = f"sm_{self.capability}{'a' * (self.capability == 90)}"
        self._options = [f"-arch={architecture}", "-std=c++17", "--fmad=false", "-w"]
        self._disk = DiskCache("cuda")
        self._flag = self.pinned(1)
        _thread.context = None
        self.enter()

    def enter(self) -> None:
        """Makes this the device, and its stream the stream, of the calls that follow."""
        if _thread.context is not self:
            self._device.use()
            self._stream.use()
            _thread.context = self

    def synchronize(self, stream: driver.Handle = None) -> None:
        is_main = stream is None or stream is self.stream
        if status := api.cuStreamSynchronize(self.stream if is_main else stream)[0]:
            driver.check("a kernel", status)
        if is_main:
            self.pool.note_idle()

    def take_back(self) -> None:
        """Follows a plugin, which may have changed the device or left work on other streams."""
        _thread.context = None
        self.enter()
        with driver.capturing:
            driver.call(api.cuCtxSynchronize)

    def copy(self, target: int, source: int, size: int, stream: driver.Handle = None) -> None:
        stream = self.stream if stream is None else stream
        if status := api.cuMemcpyAsync(target, source, size, stream)[0]:
            driver.check("cuMemcpyAsync", status)

    def read_flag(self, address: int) -> bool:
        self.copy(ctypes.addressof(self._flag), address, 1)
        self.synchronize()
        return self._flag.raw != b"\0"

    def event(self, timed: bool = False) -> driver.Event:
        return driver.Event(timed)

    def record(self, work: Callable[[driver.Recording], None]) -> driver.Recording:
        return driver.Recording(self.stream, work)

    def launch(self, source: Source, count: int, stream: driver.Handle = None) -> driver.Launch:
        """The kernel may start before the last one has ended, so it calls `await_predecessor`."""
        module, early = self.module(source.text), self.capability >= 90
        stream = self.stream if stream is None else stream
        if source.shared_bytes:
            module.set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", source.shared_bytes)
        sizes = source.blocks, source.threads, count
        return driver.Launch(module, *sizes, stream, early, source.shared_bytes, source.maps)

    def pinned(self, size: int) -> "ctypes.Array[ctypes.c_char]":
        """Host memory that the device can reach at the same address."""
        memory = cupy.cuda.alloc_pinned_memory(size)
        return (ctypes.c_char * size).from_buffer(memory)

    def prepare(self, source: str) -> None:
        """Starts compiling, so that a plan's kernels compile side by side."""
        if self._modules.get(source) is None:
            self._cubin(source)

    def module(self, source: str) -> driver.Module:
        """Two threads that miss at once each load it, and neither waits for the other."""
        try:
            return self._modules.fetch(
                source, lambda: driver.Module(self._cubin(source).result(), self.stream)
            )
        finally:
            with self._lock:
                self._compiling.pop(source, None)

    def _cubin(self, source: str) -> Future[bytes]:
        with self._lock:
            if source not in self._compiling:
                key = f"{nvrtc.getVersion()} {self._options} {_PRELUDE}{source}"
                job = self._compilers.submit(self._disk.fetch, key, lambda: self._compile(source))
                self._compiling[source] = job
            return self._compiling[source]

    def _compile(self, source: str) -> bytes:
        program = nvrtc.createProgram(_PRELUDE + source, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, self._options)
            return bytes(nvrtc.getCUBIN(program))
        except nvrtc.NVRTCError as error:
            raise RuntimeError(f"{error}\n{nvrtc.getProgramLog(program)}\n{source}") from None
        finally:
            nvrtc.destroyProgram(program)
