"""Several small kernels as one. A single block runs them in turn, with a barrier after each.

Launching a kernel takes the host longer than such work takes one multiprocessor.
"""

from collections.abc import Sequence

from tenport.backends.codegen import tiling
from tenport.backends.cuda.echo import SLOT_BYTES
from tenport.backends.cuda.render import Source, Writer
from tenport.compiler import expr as E
from tenport.compiler.plan import Kernel
from tenport.dtypes import DType

_WARPS = 32
_MOST_KERNELS, _MOST_OPERANDS = 8, 128
# What a multiprocessor does in about the time of one launch: so many scalar operations, and so
# many turns of its warps, each of which waits for memory.
_OPERATIONS, _TURNS = 1 << 19, 4


def render(kernels: Sequence[Kernel], echoed: Sequence[DType] = ()) -> Source | None:
    """None if the kernels are better apart.

    Its addresses are those of each kernel in turn, of the scalars that it echoes, and of the echo.
    """
    count, operands = len(kernels), [o for kernel in kernels for o in kernel.operands]
    if (
        count > _MOST_KERNELS
        or len(operands) > _MOST_OPERANDS
        or any(o.size >> 31 for o in operands)
    ):
        return None
    if sum(map(_operations, kernels)) > count * _OPERATIONS:
        return None
    functions, addresses, calls, warps = [], [], [], []
    for i, kernel in enumerate(kernels):
        if (found := tiling.in_warps(kernel, 32 * _WARPS)) is None:
            return None
        writer = Writer(kernel, found, [])
        warps.append(writer.write())
        *own, rows = writer.own_parameters()
        functions.append(
            f"namespace step{i} {{\n{writer.index_type()}\n"
            f"INLINE void run({', '.join(own)}, {rows}, index block, index thread) {{\n"
            f"  {writer.body()}\n}}\n}}\n"
        )
        addresses += [f"{parameter}_{i}" for parameter in own]
        names = ", ".join(f"{parameter.split()[-1]}_{i}" for parameter in own)
        calls.append(
            "#pragma unroll 1\n"
            f"  for (u32 warp = threadIdx.x / 32; warp < warps{i}; warp += {_WARPS})\n"
            f"    step{i}::run({names}, rows{i}, warp, threadIdx.x % 32);\n"
        )
    if sum(-(-n // _WARPS) for n in warps) > count * _TURNS:
        return None
    if echoed:
        types = [f"u{dtype.bits}" for dtype in echoed]
        addresses += [*(f"const {t}* scalar{i}" for i, t in enumerate(types)), "u8* echo"]
        copies = (f"*({t}*)(echo + {i * SLOT_BYTES}) = *scalar{i};" for i, t in enumerate(types))
        calls.append(f"  if (threadIdx.x == 0) {{ {' '.join(copies)} }}\n")
    parameters = ", ".join([*addresses, *(f"u32 rows{i}, u32 warps{i}" for i in range(count))])
    text = (
        f'{"".join(functions)}extern "C" __global__ void __launch_bounds__({32 * _WARPS})\n'
        f"kernel({parameters}, bool independent) {{\n  await_predecessor(independent);\n"
        + "  __syncthreads();\n".join(calls)
        + "}\n"
    )
    sizes = tuple(n for kernel, own in zip(kernels, warps) for n in (kernel.rows, own))
    return Source(text, 1, 32 * min(max(warps), _WARPS), sizes)


def _operations(kernel: Kernel) -> int:
    return kernel.rows * kernel.columns * sum(1 for _ in E.walk(s.value for s in kernel.stores))
