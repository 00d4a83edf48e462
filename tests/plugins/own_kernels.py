"""Does without cuBLASLt and conditional graph nodes, under which racecheck ends the server.

`pytest --own-kernels` loads it, in its own process and in the server.
"""

from tenport.backends.cuda import cublas, scalar_ops
from tenport.backends.cuda.actions import Region
from tenport.backends.cuda.render import Source
from tenport.backends.cuda.workbench import Workbench
from tenport.compiler.lower import register_dtype

__all__ = []


def product(_library, step, _stream):
    node, dtype = step.node, step.node.dtype
    (rows, columns), inner = node.shape[-2:], step.views[0].shape[-1]
    extras = [name for name in ("bias", "residual") if name in node.attrs]

    def element(name, view, row, column):
        batch, (down, across) = cublas.matrix_of(view).batch_stride, view.strides[-2:]
        at = f"{name}[n * {batch} + {row} * {down} + {column} * {across}]"
        return scalar_ops.from_memory(at, dtype)

    terms = {"bias": "bias[j]", "residual": "residual[at]"}
    total = " + ".join(["sum", *(scalar_ops.from_memory(terms[name], dtype) for name in extras)])
    total = f"larger({total}, ({register_dtype(dtype)})0)" if "relu" in node.attrs else total
    total = f"round_{dtype}({total})" if dtype.is_half else total
    inputs = ", ".join(f"const {dtype}* {name}" for name in ("a", "b", *extras))
    text = f"""
    extern "C" __global__ void kernel({inputs}, {dtype}* y, bool independent) {{
      await_predecessor(false);
      const s64 at = (s64)blockIdx.x * 256 + threadIdx.x;
      if (at >= {node.size}) return;
      const s64 n = at / {rows * columns}, i = at / {columns} % {rows}, j = at % {columns};
      {register_dtype(dtype)} sum = 0;
      for (s64 k = 0; k < {inner}; k++)
        sum += {element("a", step.views[0], "i", "k")} * {element("b", step.views[1], "k", "j")};
      y[at] = {scalar_ops.to_memory(total, dtype)};
    }}"""
    return Source(text, -(-node.size // 256), 256, ())


def run_once(bench, routine, addresses, _repeats):
    """Every rival is checked, and the first wins."""
    routine(addresses[:-1], addresses[-1])
    bench._context.synchronize(bench.stream)
    return 1e-6, False


def on_host(region, *arguments, make=Region.__init__):
    make(region, *arguments)
    region.capturable = False


cublas.Cublas.build, Workbench._time, Region.__init__ = product, run_once, on_host
