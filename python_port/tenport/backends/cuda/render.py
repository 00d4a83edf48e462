"""A kernel as CUDA C++.

Its parameters are the operands, then the fault record if it has checks, the number of rows, and
whether it may run beside the kernels ahead of it. Because the rows are a parameter, one
compiled kernel serves many batch sizes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tenport.backends.cuda import scalar_ops
from tenport.backends.cuda.layout import choose
from tenport.compiler import expr as E
from tenport.compiler.expr import Expr
from tenport.compiler.lower import register_dtype
from tenport.compiler.plan import Kernel, Store
from tenport.dtypes import f32
from tenport.ops.build import identity

_COMBINE = {"sum": "add", "product": "multiply", "max": "max", "min": "min"}


class Source(NamedTuple):
    text: str
    blocks: int
    threads: int
    # The parameters that come after the addresses, and before `independent`.
    sizes: tuple[int, ...]


class _Chunk(NamedTuple):
    """Some columns of a row: how to substitute each lane, and whether they exist."""

    lanes: list[E.Substitution]
    valid: str


def render(kernel: Kernel) -> Source:
    writer = _Writer(kernel)
    groups = writer.elementwise() if kernel.columns == 1 else writer.reducing()
    layout = writer.layout
    blocks = -(-groups // (layout.x * layout.z))
    return Source(writer.text(), blocks, layout.threads, (kernel.rows,))


def _vectors(indices: Sequence[Expr], size: int) -> Iterator[list[Expr]]:
    """Groups indices into aligned runs of neighbours, each as wide as one access can be."""
    runs: defaultdict[tuple[object, ...], dict[int, Expr]] = defaultdict(dict)
    for index in indices:
        terms, offset = E.terms_of(index)
        runs[tuple(terms.items())][offset] = index
    for found in runs.values():
        weights = E.terms_of(next(iter(found.values())))[0].values()
        while found:
            first, width = min(found), 16 // size
            while any(n % width for n in (first, *weights)) or any(
                first + lane not in found for lane in range(width)
            ):
                width //= 2
            yield [found.pop(first + lane) for lane in range(width)]


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.layout = choose(kernel)
        self._lines: list[str] = []
        self._names: dict[Expr, str] = {}

    def _let(self, type_: object, text: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{type_} {name} = {text};")
        return name

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        outside = dict(self._names)
        self._lines.append(f"{head} {{")
        yield
        self._lines.append("}")
        self._names = outside

    def _var(self, name: str, size: int, text: str) -> Expr:
        variable = E.var(name, size)
        if size > 1:
            self._names[variable] = self._let("index", text)
        return variable

    def _compute(self, roots: Sequence[Expr]) -> list[str]:
        """Loads come first, so that they are all in flight before the first is needed."""
        while loads := self._ready_loads(roots):
            self._load(loads)
        for expr in E.walk(roots, self._names):
            self._names[expr] = self._let(expr.dtype or "index", self._text(expr))
        return [self._names[root] for root in roots]

    def _ready_loads(self, roots: Sequence[Expr]) -> list[Expr]:
        """The loads under `roots` whose addresses wait for no other load and no reduction."""
        waiting: set[Expr] = set()
        ready = []
        for expr in E.walk(roots, self._names, into_reductions=False):
            blocked = expr.op == "reduce" or not waiting.isdisjoint(expr.args)
            if expr.op == "load" and not blocked:
                ready.append(expr)
            if blocked or expr.op == "load":
                waiting.add(expr)
        return ready

    def _load(self, loads: list[Expr]) -> None:
        groups: defaultdict[tuple[object, ...], dict[Expr, Expr]] = defaultdict(dict)
        for load in loads:
            groups[load.attr, *load.args[1:]][load.args[0]] = load
        for by_index in groups.values():
            sample = next(iter(by_index.values()))
            slot, dtype = sample.attr
            for run in _vectors(list(by_index), dtype.size):
                at, *guard = self._compute([run[0], *sample.args[1:]])
                lanes = f"Lanes<{dtype}, {len(run)}>"
                read = f"*(const {lanes}*)(p{slot} + {at})"
                name = self._let(lanes, "{}" if guard else read)
                if guard:
                    self._lines.append(f"if ({guard[0]}) {name} = {read};")
                for lane, index in enumerate(run):
                    value = scalar_ops.from_memory(f"{name}.at[{lane}]", dtype)
                    self._names[by_index[index]] = value

    def _text(self, expr: Expr) -> str:
        args = [self._names[arg] for arg in expr.args]
        if expr.op == "scalar":
            return f"p{expr.attr}"
        if expr.op == "check":
            return f"checked<{expr.dtype}>({', '.join(args)}, faults + {2 * expr.attr})"
        if expr.op == "add" and expr.dtype is f32:
            for term, other in (expr.args, expr.args[::-1]):
                if term.op == "erf" and other is E.constant(1.0, f32):
                    return f"erf_beside_one({self._names[term.args[0]]}) + 1.0f"
        return scalar_ops.render(expr, args)

    def _store(self, stores: Sequence[Store], condition: str) -> None:
        by_slot: defaultdict[int, dict[Expr, str]] = defaultdict(dict)
        for store, value in zip(stores, self._compute([store.value for store in stores])):
            by_slot[store.slot][store.at] = value
        for slot, values in by_slot.items():
            dtype = self._kernel.operands[slot].dtype
            for run in _vectors(list(values), dtype.size):
                (at,), lanes = self._compute(run[:1]), f"Lanes<{dtype}, {len(run)}>"
                items = ", ".join(scalar_ops.to_memory(values[index], dtype) for index in run)
                write = f"*({lanes}*)(p{slot} + {at}) = {lanes}{{{{{items}}}}};"
                self._lines.append(f"if ({condition}) {write}")

    def _rows(self, group: Expr) -> Kernel:
        lanes = self.layout.row_lanes
        return self._kernel.with_rows(*(E.linear([(group, lanes)], n) for n in range(lanes)))

    def elementwise(self) -> int:
        rows, lanes = self._kernel.rows, self.layout.row_lanes
        thread = self._let("index", f"(index)blockIdx.x * {self.layout.x} + threadIdx.x")
        with self._block(f"if ({thread} < rows / {lanes})"):
            self._store(self._rows(self._var("g", rows // lanes, thread)).stores, "true")
        if rows % lanes:
            # What is left over after the whole vectors: one element a thread.
            row = f"{thread} + rows / {lanes} * {lanes - 1}"
            with self._block(f"else if ({row} < rows)"):
                self._var("r", rows, row)
                self._store(self._kernel.stores, "true")
        return rows // lanes + rows % lanes

    def reducing(self) -> int:
        x, y, z, row_lanes, lanes, resident = self.layout
        groups, chunks = self._kernel.rows // row_lanes, self._kernel.columns // lanes
        own = f"((index)blockIdx.x * {z} + threadIdx.x / {x * y}) * {x} + threadIdx.x % {x}"
        self._lines += [
            f"const index y = threadIdx.x / {x} % {y}, own = {own};",
            # A thread past the end repeats the last row, because its warp needs it to shuffle.
            f"const bool live = own < rows / {row_lanes};",
        ]
        kernel = self._rows(self._var("g", groups, f"live ? own : rows / {row_lanes} - 1"))

        def chunk(name: str, place: str, valid: str) -> _Chunk:
            safe = place if valid == "true" else f"{valid} ? {place} : {chunks - 1}"
            k = self._var(name, chunks, safe)
            columns = [E.linear([(k, lanes)], lane) for lane in range(lanes)]
            return _Chunk([E.Substitution({"c": column}) for column in columns], valid)

        held = [
            chunk(f"k{at}", f"y + {at}", f"y + {at} < {chunks}" if at + y > chunks else "true")
            for at in range(0, chunks if resident else 0, y)
        ]
        passes = kernel.passes()
        if resident and groups * y < 1 << 16:
            # With few rows the wait for memory is all the cost, so wait only once.
            roots = [
                e for rs, ss in passes for e in (*(r.args[0] for r in rs), *(s.value for s in ss))
            ]
            self._load(self._ready_loads([at(e) for c in held for at in c.lanes for e in roots]))
        for reductions, stores in passes:
            totals = {
                r: self._let(r.dtype, scalar_ops.number(identity(r.attr, r.dtype), r.dtype))
                for r in reductions
                if r.dtype
            }
            if resident:
                self._pass(totals, stores, held)
            else:
                self._looped_pass(totals, stores, chunks, chunk)
            self._combine(totals)
            self._names.update(totals)
        self._store([store for store in kernel.stores if store.per_row], "live && y == 0")
        return groups

    def _looped_pass(
        self,
        totals: dict[Expr, str],
        stores: list[Store],
        chunks: int,
        chunk: Callable[[str, str, str], _Chunk],
    ) -> None:
        y = self.layout.y
        # Unrolled by hand: the compiler will not move a load above a store that may alias it.
        unroll = next((n for n in (4, 2) if chunks % (n * y) == 0), 1)
        with self._block(f"for (index at = y; at < {chunks}; at += {unroll * y})"):
            self._pass(
                totals, stores, [chunk(f"k{n}", f"at + {n * y}", "true") for n in range(unroll)]
            )

    def _pass(self, totals: dict[Expr, str], stores: list[Store], chunks: list[_Chunk]) -> None:
        roots = [*(reduction.args[0] for reduction in totals), *(store.value for store in stores)]
        self._compute([at(root) for chunk in chunks for at in chunk.lanes for root in roots])
        for chunk in chunks:
            for reduction, total in totals.items():
                for at in chunk.lanes:
                    step = self._step(reduction, total, self._names[at(reduction.args[0])])
                    self._lines.append(f"if ({chunk.valid}) {step}")
            placed = [store.through(at) for store in stores for at in chunk.lanes]
            self._store(placed, f"live && {chunk.valid}")

    def _step(self, reduction: Expr, total: str, value: str) -> str:
        assert reduction.dtype is not None
        combined = scalar_ops.apply(_COMBINE[reduction.attr], reduction.dtype, [total, value])
        return f"{total} = {combined};"

    def _combine(self, totals: dict[Expr, str]) -> None:
        """Leaves each thread of a row with the total of all of them."""
        x, y = self.layout.x, self.layout.y
        for reduction, total in totals.items():
            distance = x
            while distance < min(32, x * y):
                other = self._let(reduction.dtype, f"__shfl_xor_sync(~0u, {total}, {distance})")
                self._lines.append(self._step(reduction, total, other))
                distance *= 2
        warps = x * y // 32
        if warps <= 1 or not totals:
            return
        for reduction, total in totals.items():
            mine = f"{total}s[threadIdx.x / 32][threadIdx.x % 32]"
            self._lines += [
                f"__shared__ {reduction.dtype} {total}s[{warps}][{x}];",
                f"if (threadIdx.x % 32 < {x}) {mine} = {total};",
            ]
        self._lines.append("__syncthreads();")
        for reduction, total in totals.items():
            step = self._step(reduction, total, f"{total}s[w][threadIdx.x % {x}]")
            self._lines += [
                f"{total} = {total}s[0][threadIdx.x % {x}];",
                f"for (int w = 1; w < {warps}; w++) {step}",
            ]

    def text(self) -> str:
        kernel = self._kernel
        written = {store.slot for store in kernel.stores}
        parameters = [
            f"{register_dtype(operand.dtype)} p{slot}"
            if operand.by_value
            else f"{'' if slot in written else 'const '}{operand.dtype}* p{slot}"
            for slot, operand in enumerate(kernel.operands)
        ]
        parameters += ["s64* faults"] * bool(kernel.checks) + ["index rows", "bool independent"]
        reach = [part.high for part in E.walk(store.value for store in kernel.stores)]
        wide = max(kernel.rows * kernel.columns, *reach, *(o.size for o in kernel.operands)) >> 31
        body = "\n  ".join(self._lines)
        return (
            f"typedef {'u64' if wide else 'u32'} index;\n"
            f'extern "C" __global__ void __launch_bounds__({self.layout.threads})\n'
            f"kernel({', '.join(parameters)}) {{\n"
            f"  begin_turn(independent);\n  {body}\n  end_turn(independent);\n}}\n"
        )
