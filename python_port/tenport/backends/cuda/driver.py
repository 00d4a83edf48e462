"""The CUDA driver, through cuda-bindings. A launch reuses structures that are built once."""

import ctypes
import functools
import gc
import itertools
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as api

from tenport.backends.cuda.tensor_maps import Boxes, Pixels

# A stream, or another of the driver's handles.
Handle = Any
Extent = int | tuple[int, int, int]

_RELAXED = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NOT_READY = api.CUresult.CUDA_ERROR_NOT_READY
# The bindings for CUDA 12 have these under the name of their version.
_capture_info = getattr(api, "cuStreamGetCaptureInfo_v3", api.cuStreamGetCaptureInfo)
_add_node = getattr(api, "cuGraphAddNode_v2", api.cuGraphAddNode)
_follow = getattr(
    api, "cuStreamUpdateCaptureDependencies_v2", api.cuStreamUpdateCaptureDependencies
)
# Held during a capture. No thread may wait for that stream meanwhile, nor for the whole device.
capturing = threading.RLock()


class CudaError(RuntimeError):
    pass


def check(name: str, status: Any) -> None:
    if status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{name} ran out of device memory")
    if status:
        raise CudaError(f"{name} failed with {status.name} ({status.value})")


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gives the function's one result, or all of them."""
    status, *results = function(*arguments)
    if status:
        check(function.__name__, status)
    return results[0] if len(results) == 1 else results


def count_devices() -> int:
    call(api.cuInit, 0)
    return int(call(api.cuDeviceGetCount))


class Owned:
    """A driver object that is destroyed with its last reference."""

    def __init__(self, handle: Handle, destroy: Callable[[Handle], object]) -> None:
        self.handle, self._destroy = handle, destroy

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._destroy(self.handle)


class Event(Owned):
    def __init__(self, timed: bool = False) -> None:
        self._has_passed = False
        flags = 0 if timed else api.CUevent_flags.CU_EVENT_DISABLE_TIMING
        super().__init__(call(api.cuEventCreate, flags), api.cuEventDestroy)

    def record(self, stream: Handle) -> "Event":
        self._has_passed = False
        if status := api.cuEventRecord(self.handle, stream)[0]:
            check("cuEventRecord", status)
        return self

    def is_done(self) -> bool:
        """After a fault of the device it is, and `wait` raises."""
        if not self._has_passed:
            (status,) = api.cuEventQuery(self.handle)
            self._has_passed = not status
            return bool(status != _NOT_READY)
        return True

    def wait(self) -> None:
        if not self._has_passed and (status := api.cuEventSynchronize(self.handle)[0]):
            check("cuEventSynchronize", status)

    def seconds_since(self, start: "Event") -> float:
        self.wait()
        return float(call(api.cuEventElapsedTime, start.handle, self.handle)) / 1000


class Module:
    """A loaded cubin with one kernel."""

    def __init__(self, cubin: bytes, stream: Handle, symbol: str = "kernel") -> None:
        def unload(handle: Handle, api: Any = api, lock: Any = capturing) -> None:
            with lock:
                api.cuStreamSynchronize(stream)
                api.cuModuleUnload(handle)

        self._module = Owned(call(api.cuModuleLoadData, cubin), unload)
        self.function = call(api.cuModuleGetFunction, self._module.handle, symbol.encode())

    def attribute(self, name: str) -> int:
        return int(call(api.cuFuncGetAttribute, _attribute(name), self.function))

    def set_attribute(self, name: str, value: int) -> None:
        call(api.cuFuncSetAttribute, self.function, _attribute(name), value)


def _attribute(name: str) -> Any:
    return getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")


def _words(values: Sequence[int]) -> list[Any]:
    return [*map(api.cuuint32_t, values)]


class TensorMap:
    """A kernel's parameter that holds a tensor's address and its layout."""

    def __init__(self, layout: Boxes | Pixels) -> None:
        rank, self._address = len(layout.sizes), 0
        self._rest: tuple[Any, ...]
        if isinstance(layout, Boxes):
            encode, strides = api.cuTensorMapEncodeTiled, layout.strides
            self._rest = _words(layout.box), _words([1] * rank)
        else:
            encode = api.cuTensorMapEncodeIm2col
            strides = tuple(itertools.accumulate(layout.sizes[:-1], operator.mul, initial=2))[1:]
            corners = list(layout.first), list(layout.last)
            self._rest = *corners, layout.channels, layout.pixels, _words([1, *layout.steps, 1])
        self._rest = (
            *([*map(api.cuuint64_t, sizes)] for sizes in (layout.sizes, strides)),
            *self._rest,
            api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            api.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        kind = api.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16
        self._encode = functools.partial(call, encode, kind, rank)
        self.bytes = ctypes.create_string_buffer(128)

    def point_at(self, address: int) -> None:
        if address != self._address:
            encoded = self._encode(address, *self._rest)
            ctypes.memmove(self.bytes, encoded.getPtr(), len(self.bytes))
            self._address = address


class Launch:
    """One kernel with its launch sizes. Its parameters are the 64-bit words in `values`."""

    def __init__(
        self,
        module: Module,
        blocks: Extent,
        threads: Extent,
        count: int,
        stream: Handle,
        early: bool,
        shared_bytes: int = 0,
        maps: Sequence[Boxes | Pixels] = (),
    ) -> None:
        """With `early`, the kernel may start before the last one has ended, and must wait."""
        self._module, self._function = module, module.function
        self.values: Any = (ctypes.c_uint64 * count)()
        start = ctypes.addressof(self.values)
        self._pointers = (ctypes.c_void_p * count)(*(start + 8 * i for i in range(count)))
        self._maps = [*map(TensorMap, maps)]
        self._pointers[: len(maps)] = [ctypes.addressof(each.bytes) for each in self._maps]
        self._parameters = ctypes.addressof(self._pointers)
        self._config, self._node = api.CUlaunchConfig(), api.CUDA_KERNEL_NODE_PARAMS()
        grid, block = ((n, 1, 1) if isinstance(n, int) else n for n in (blocks, threads))
        for sizes in (self._config, self._node):
            sizes.gridDimX, sizes.gridDimY, sizes.gridDimZ = grid
            sizes.blockDimX, sizes.blockDimY, sizes.blockDimZ = block
            sizes.sharedMemBytes = shared_bytes
        self._node.func, self._node.kernelParams = module.function, self._parameters
        self._config.hStream = stream
        if early:
            attribute, names = api.CUlaunchAttribute(), api.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self._config.attrs, self._config.numAttrs = [attribute], 1

    def _point_maps(self) -> None:
        for each, address in zip(self._maps, self.values):
            each.point_at(address)

    def start(self) -> None:
        if self._maps:
            self._point_maps()
        if status := api.cuLaunchKernelEx(self._config, self._function, self._parameters, 0)[0]:
            check("cuLaunchKernelEx", status)

    def update(self, graph: "Recording", node: Handle) -> None:
        """Gives this kernel's node in a recording the present `values`."""
        if self._maps:
            self._point_maps()
        if status := api.cuGraphExecKernelNodeSetParams(graph.handle, node, self._node)[0]:
            check("cuGraphExecKernelNodeSetParams", status)


class Recording:
    """A CUDA Graph of what `work` puts on the stream."""

    def __init__(self, stream: Handle, work: Callable[["Recording"], None]) -> None:
        self._stream = stream
        self._graph = Owned(call(api.cuGraphCreate, 0), api.cuGraphDestroy)
        # A stream captures one graph at a time, so the bodies of conditional nodes come afterwards.
        self._bodies = [(self._graph.handle, work)]
        # A finaliser may wait for the stream, which a capture forbids.
        with capturing:
            gc.disable()
            try:
                while self._bodies:
                    self._capture(*self._bodies.pop())
            finally:
                self._bodies.clear()
                gc.enable()
        self.handle = call(api.cuGraphInstantiate, self._graph.handle, 0)
        self._ready = Owned(self.handle, api.cuGraphExecDestroy)

    def _capture(self, graph: Handle, work: Callable[["Recording"], None]) -> None:
        call(api.cuStreamBeginCaptureToGraph, self._stream, graph, None, None, 0, _RELAXED)
        try:
            work(self)
        finally:
            status = api.cuStreamEndCapture(self._stream)[0]
        check("cuStreamEndCapture", status)

    def last_node(self) -> Handle:
        """That of the kernel that was just launched."""
        (node,) = call(_capture_info, self._stream)[3]
        return node

    def condition(self) -> int:
        """A new value that kernels can set, for a conditional node that follows them."""
        graph, context = call(_capture_info, self._stream)[2], call(api.cuCtxGetCurrent)
        return int(call(api.cuGraphConditionalHandleCreate, graph, context, 0, 0))

    def conditional(
        self, condition: int, repeats: bool, work: Callable[["Recording"], None]
    ) -> None:
        """Adds a node that runs `work` if the condition is set, or for as long as it is."""
        node, kinds = api.CUgraphNodeParams(), api.CUgraphConditionalNodeType
        node.type = api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.size = condition, 1
        node.conditional.type = (
            kinds.CU_GRAPH_COND_TYPE_WHILE if repeats else kinds.CU_GRAPH_COND_TYPE_IF
        )
        node.conditional.ctx = call(api.cuCtxGetCurrent)
        _, _, graph, before, _, count = call(_capture_info, self._stream)
        added = call(_add_node, graph, before, None, count, node)
        only = api.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        call(_follow, self._stream, [added], None, 1, only)
        self._bodies.append((node.conditional.phGraph_out[0], work))

    def replay(self) -> None:
        if status := api.cuGraphLaunch(self.handle, self._stream)[0]:
            check("cuGraphLaunch", status)
