"""Folds rows of updates into a copy of a table, with atomics."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cuda.bindings import driver as api

from tenport.backends.cuda import driver
from tenport.backends.cuda.actions import Launcher
from tenport.backends.cuda.render import template
from tenport.compiler.plan import LibraryStep
from tenport.dtypes import f32
from tenport.graph import Node

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context

_KERNEL = """
extern "C" __global__
void kernel(T* out, const ROW* rows, const Lanes<T, LANES>* updates, INDEX count) {
  const INDEX at = (INDEX)blockIdx.x * 256 + threadIdx.x;
  if (at >= count) return;
  T* to = out + ((u64)rows[at / WIDTH] * WIDTH + at % WIDTH) * LANES;
  const Lanes<T, LANES> x = updates[at];
#if LANES == 4
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :: "l"(to), "f"(x.at[0]), "f"(x.at[1]), "f"(x.at[2]), "f"(x.at[3]) : "memory");
#else
  ATOMIC(to, x.at[0]);
#endif
}
"""


def render(node: Node, capability: int) -> tuple[str, int]:
    """The kernel, and how many threads it takes."""
    (_, indices, updates), width = node.inputs, math.prod(node.shape[1:])
    adds = node.attrs["fn"] == "sum"
    lanes = 4 if adds and node.dtype is f32 and width % 4 == 0 and capability >= 90 else 1
    names = {
        # There is no signed 64-bit atomic sum, and the unsigned one gives the same bits.
        "T": "u64" if adds and node.dtype.name == "s64" else node.dtype,
        **{"ROW": indices.dtype, "INDEX": "u64" if updates.size >> 31 else "u32"},
        **{"LANES": lanes, "WIDTH": width // lanes, "ATOMIC": "atomicAdd" if adds else "atomicMax"},
    }
    return template(names) + _KERNEL, updates.size // lanes


class Scatter(Launcher):
    def __init__(self, context: "Context", step: LibraryStep, stream: driver.Handle) -> None:
        text, self._count = render(step.node, context.capability)
        blocks = -(-self._count // 256)
        self._launch = driver.Launch(context.module(text), blocks, 256, 4, stream, False)
        self._stream, self._bytes = stream, step.node.nbytes

    def __call__(self, addresses: Sequence[int], _scratch: int) -> None:
        source, rows, updates, result = addresses
        driver.call(api.cuMemcpyAsync, result, source, self._bytes, self._stream)
        self._launch.values[:] = [result, rows, updates, self._count]
        self._launch.start()
