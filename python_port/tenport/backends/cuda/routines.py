"""The library steps that are neither products nor cuDNN's: scatter, running sums and sorting."""

import math
from collections.abc import Sequence
from typing import Any

import cupy

from tenport.backends.cuda import driver
from tenport.backends.cuda.context import Context
from tenport.dtypes import f32
from tenport.graph import Node

_SCATTER = """
extern "C" __global__
void kernel({t}* out, const {i}* rows, const {t}* updates, u64 width, u64 n) {{
  u64 at = (u64)blockIdx.x * blockDim.x + threadIdx.x;
  if (at < n) {atomic}(out + (u64)rows[at / width] * width + at % width, updates[at]);
}}
"""


class Scatter:
    capturable = True

    def __init__(self, context: Context, node: Node) -> None:
        _, indices, updates = node.inputs
        adds = node.attrs["fn"] == "sum"
        # There is no signed 64-bit atomic sum, and the unsigned one gives the same bits.
        dtype = "u64" if adds and node.dtype.name == "s64" else node.dtype
        source = _SCATTER.format(
            t=dtype, i=indices.dtype, atomic="atomicAdd" if adds else "atomicMax"
        )
        blocks = -(-updates.size // 256)
        self._launch = driver.Launch(context.module(source), blocks, 256, 5, context.stream, False)
        self._context, self._bytes = context, node.nbytes
        self._sizes = [math.prod(node.shape[1:]), updates.size]

    def __call__(self, addresses: Sequence[int]) -> None:
        source, rows, updates, result = addresses
        self._context.copy(result, source, self._bytes)
        self._launch.values[:] = [result, rows, updates, *self._sizes]
        self._launch.start()


class ThroughCupy:
    """CuPy allocates as it goes, so these steps stay out of recordings."""

    capturable = False

    def __init__(self, node: Node) -> None:
        self._node = node

    def __call__(self, addresses: Sequence[int]) -> None:
        node = self._node
        x, result = (_array(*pair) for pair in zip(addresses, (node.inputs[0], node)))
        if node.op == "argsort":
            result[...] = cupy.argsort(x, axis=-1)
        else:
            result[...] = cupy.cumsum(x, -1, cupy.float64 if node.dtype is f32 else x.dtype)


def _array(address: int, node: Node) -> Any:
    memory = cupy.cuda.UnownedMemory(address, node.nbytes, None, cupy.cuda.Device().id)
    return cupy.ndarray(node.shape, node.dtype.numpy, cupy.cuda.MemoryPointer(memory, 0))
