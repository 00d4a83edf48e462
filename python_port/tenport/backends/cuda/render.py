"""A kernel as CUDA C++.

Its parameters are the operands, then the fault record if it has checks, the number of rows, and
whether it may run beside the kernels ahead of it. Because the rows are a parameter, one
compiled kernel serves many batch sizes.
"""

import functools
from collections.abc import Mapping
from importlib import resources
from typing import NamedTuple

from tenport.backends.codegen.kernel_writer import KernelWriter
from tenport.backends.codegen.tiling import choose
from tenport.backends.cuda import gelu, scalar_ops
from tenport.backends.cuda.tensor_maps import Boxes, Pixels
from tenport.compiler import expr as E
from tenport.compiler.expr import Expr
from tenport.compiler.lower import register_dtype
from tenport.compiler.plan import Kernel
from tenport.dtypes import DType, bf16, f32

# A block may declare 48 KiB. Totals that take more than this cross between warps in several rounds.
_SHARED_BYTES = 32 << 10


class Source(NamedTuple):
    text: str
    blocks: int
    threads: int
    # The parameters that come after the addresses, and before `independent`.
    sizes: tuple[int, ...]
    shared_bytes: int = 0
    # The first addresses are passed inside these.
    maps: tuple[Boxes | Pixels, ...] = ()


def template(names: Mapping[str, object], *files: str) -> str:
    """Hand-written source, under a macro for each of `names`."""
    macros = [f"#define {name} {value}\n" for name, value in names.items()]
    return "".join([*macros, *map(_text_of, files)])


@functools.cache
def _text_of(file: str) -> str:
    return resources.files(__package__).joinpath(file).read_text()


def render(kernel: Kernel, backward: bool = False) -> Source:
    """If `backward`, it takes its rows from the last to the first."""
    tiling = choose(kernel, 1024)
    writer = Writer(kernel, tiling, [])
    blocks = writer.write()
    return Source(writer.text(backward), blocks, tiling.threads, (kernel.rows,))


class Writer(KernelWriter):
    # In shared memory: where the next totals go, and how far any have gone.
    _shared_end = _shared_size = 0

    def _declare(self, dtype: DType | None, name: str, text: str, changes: bool = False) -> str:
        return f"{dtype or 'index'} {name} = {text}"

    def _either(self, condition: str, yes: str, no: str) -> str:
        return f"{condition} ? {yes} : {no}"

    def _apply(self, op: str, dtype: DType, args: list[str]) -> str:
        return scalar_ops.apply(op, dtype, args)

    def _read(self, slot: int, at: str, count: int, guard: str | None) -> list[str]:
        dtype, name = self._kernel.operands[slot].dtype, f"v{len(self._lines)}"
        lanes = f"Lanes<{dtype}, {count}>"
        read = f"*(const {lanes}*)(p{slot} + {at})"
        start = f"{{}}; if ({guard}) {name} = {read}" if guard else read
        self._lines.append(f"{lanes} {name} = {start};")
        return [scalar_ops.from_memory(f"{name}.at[{lane}]", dtype) for lane in range(count)]

    def _write(self, slot: int, at: str, values: list[str]) -> str:
        dtype = self._kernel.operands[slot].dtype
        lanes = f"Lanes<{dtype}, {len(values)}>"
        items = ", ".join(scalar_ops.to_memory(value, dtype) for value in values)
        return f"*({lanes}*)(p{slot} + {at}) = {lanes}{{{{{items}}}}};"

    def _text(self, expr: Expr, args: list[str]) -> str:
        if expr.op == "scalar":
            return f"p{expr.attr}"
        if expr.op == "check":
            return f"checked<{expr.dtype}>({', '.join(args)}, faults + {2 * expr.attr})"
        if expr.op == "round_to" and expr.attr is bf16 and (x := gelu.argument(expr.args[0])):
            return f"round_bf16(gelu_for_bf16({self._names[x]}))"
        if found := gelu.gradient_arguments(expr):
            return f"{self._names[found[0]]} * gelu_slope({self._names[found[1]]})"
        if expr.op == "add" and expr.dtype is f32:
            for term, other in (expr.args, expr.args[::-1]):
                if term.op == "erf" and other is E.constant(1.0, f32):
                    return f"erf_beside_one({self._names[term.args[0]]}) + 1.0f"
        return scalar_ops.render(expr, args)

    def _combine(self, totals: dict[Expr, str]) -> None:
        x, y = self._tiling.x, self._tiling.y
        for reduction, total in totals.items():
            distance = x
            while distance < min(32, x * y):
                other = self._let(reduction.dtype, f"__shfl_xor_sync(~0u, {total}, {distance})")
                self._lines.append(self._step(reduction, total, other))
                distance *= 2
        if x * y <= 32:
            return
        waiting: dict[Expr, str] = {}
        for reduction, total in totals.items():
            assert reduction.dtype is not None
            size = -(-x * y // 32 * x * reduction.dtype.size // 8) * 8
            if self._shared_end + size > _SHARED_BYTES:
                self._gather(waiting)
                self._lines.append("__syncthreads();")
                waiting, self._shared_end = {}, 0
            mine = f"{total}s[threadIdx.x / 32][threadIdx.x % 32]"
            self._lines += [
                f"auto {total}s = ({reduction.dtype} (*)[{x}])(shared + {self._shared_end});",
                f"if (threadIdx.x % 32 < {x}) {mine} = {total};",
            ]
            waiting[reduction] = total
            self._shared_end += size
            self._shared_size = max(self._shared_size, self._shared_end)
        self._gather(waiting)

    def _gather(self, totals: dict[Expr, str]) -> None:
        """Folds what each warp has left in shared memory."""
        x, warps = self._tiling.x, self._tiling.x * self._tiling.y // 32
        if totals:
            self._lines.append("__syncthreads();")
        for reduction, total in totals.items():
            step = self._step(reduction, total, f"{total}s[w][threadIdx.x % {x}]")
            self._lines += [
                f"{total} = {total}s[0][threadIdx.x % {x}];",
                f"for (int w = 1; w < {warps}; w++) {step}",
            ]

    def parameters(self) -> list[str]:
        written = {store.slot for store in self._kernel.stores}
        return [
            f"{register_dtype(operand.dtype)} p{slot}"
            if operand.by_value
            else f"{'' if slot in written else 'const '}{operand.dtype}* p{slot}"
            for slot, operand in enumerate(self._kernel.operands)
        ]

    def index_type(self) -> str:
        kernel = self._kernel
        reach = [part.high for part in E.walk(store.value for store in kernel.stores)]
        wide = max(kernel.rows * kernel.columns, *reach, *(o.size for o in kernel.operands)) >> 31
        return f"typedef {'u64' if wide else 'u32'} index;"

    def own_parameters(self) -> list[str]:
        return [*self.parameters(), *["s64* faults"] * bool(self._kernel.checks), "index rows"]

    def body(self) -> str:
        shared = [f"__shared__ __align__(16) u8 shared[{self._shared_size}];"]
        return "\n  ".join(shared * bool(self._shared_size) + self._lines)

    def text(self, backward: bool) -> str:
        block = "opaque(gridDim.x - 1 - blockIdx.x)" if backward else "blockIdx.x"
        return (
            f"{self.index_type()}\n"
            f'extern "C" __global__ void __launch_bounds__({self._tiling.threads})\n'
            f"kernel({', '.join(self.own_parameters())}, bool independent) {{\n"
            f"  const index block = {block}, thread = threadIdx.x;\n"
            f"  await_predecessor(independent);\n  {self.body()}\n"
            "  finish_in_order(independent);\n}\n"
        )
