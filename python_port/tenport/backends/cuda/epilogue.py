"""What follows a product, as CUDA C++ that takes the product from a tile in shared memory.

It defines `epilogue`, in which a thread keeps to one vector of eight columns, and takes every
`STRIDE`-th row. `OPERANDS` declares the step's words after the first two, and `ARGUMENTS` passes
them on.

With `SUMS`, the thread also adds up a value for each column. The product's kernel adds the threads'
totals for its tile, and `STORE_SUM` stores those.
"""

from collections.abc import Callable, Sequence

from tenport.backends.codegen.tiling import TILE_ROWS, Tiling
from tenport.backends.cuda.render import Writer
from tenport.backends.providers import Declined
from tenport.compiler import expr as E
from tenport.compiler.aliasing import copy_of
from tenport.compiler.expr import Expr
from tenport.compiler.plan import Kernel, LibraryStep, Operand, Store
from tenport.dtypes import f32
from tenport.ops.primitives import PRIMITIVES

_LANES = 8
# The most values that are worked out once for a thread's columns, and so held in registers.
_MOST_HOISTED = 32


class Epilogue:
    def __init__(self, step: LibraryStep) -> None:
        node, self._columns = step.node, step.node.shape[-1]
        joined = step.epilogue or copy_of(node)
        kernel, self._slot = joined.kernel, joined.inputs.index(node)
        self._node, self._rows = node, node.size // self._columns
        self.sums = kernel.columns > 1
        operands = list(kernel.operands)
        self._stores = _by_element(kernel, self._columns) if self.sums else list(kernel.stores)
        self._summed = next((s.slot for s in kernel.stores if self.sums and s.per_row), None)

        def more(size: int) -> int:
            operands.append(Operand(node.dtype, size, False))
            return len(operands) - 1

        # The node's own bias and residual.
        self._added = [more(x.size) for x in node.inputs[2:]]
        self._slots = [*self._added, *(i for i in range(len(joined.inputs)) if i != self._slot)]
        if step.epilogue and step.results[0]:
            row, slot = E.var("r", node.size), more(node.size)
            self._stores.append(Store(slot, row, _load(self._slot, row, operands), True))
            self._slots.append(slot)
        self._slots += range(len(joined.inputs), len(kernel.operands))
        self._kernel = kernel._replace(operands=tuple(operands), stores=tuple(self._stores))
        self._vector = E.var("vector", self._columns // _LANES)

    def stays_within(self, width: int) -> bool:
        """Whether each result reads the product only in its own row, and its own run of columns."""
        row = E.var("row", self._rows)
        loads = [e for e in self._expressions() if e.op == "load" and e.attr[0] == self._slot]
        for lane in range(_LANES):
            column = E.linear([(self._vector, _LANES)], lane)
            at = E.Substitution({"r": E.linear([(row, self._columns), (column, 1)])})
            for load in loads:
                read = E.linear([(at(load.args[0]), 1), (row, -self._columns)])
                if not read.free <= {"vector"} or read.low < 0:
                    return False
                if E.div(read, width) is not E.div(column, width):
                    return False
        return True

    @property
    def operations(self) -> int:
        """About how many instructions an element takes."""
        parts = [e for e in self._expressions() if e.dtype and e.op != "const"]
        costs = (PRIMITIVES[e.op].cost if e.op in PRIMITIVES else 1 for e in parts)
        return 4 + 2 * len(self._added) + sum(costs)

    def _expressions(self) -> list[Expr]:
        return list(E.walk(store.value for store in self._stores))

    def text(self, stride: int, unroll: int, is_rounded: bool) -> str:
        """`is_rounded` says whether the tile holds the node's dtype, or sums in f32."""
        lines: list[str] = []
        writer = _TileWriter(self._kernel, Tiling(1, 1, 1, _LANES, 1, True), lines)
        rows = [E.var(f"row{turn}", self._rows) for turn in range(unroll)]
        turns = [self._stores_of(turn, row, is_rounded) for turn, row in enumerate(rows)]
        writer.loop(self._vector, rows, turns, self._summed)

        whole = E.var("r", self._node.size)
        streamed = {e.attr[0] for e in self._expressions() if e.op == "load" and e.args[0] is whole}
        streamed |= {s for s in self._added if self._kernel.operands[s].size > self._columns}
        prefetches = [
            f"prefetch_line(p{slot} + at);"
            for slot in sorted(streamed - {self._slot})
            if self._kernel.operands[slot].dtype.size > 1
        ]
        declared, body = writer.parameters(), "\n  ".join(lines)
        return (
            f"{writer.index_type()}\n#define STRIDE {stride}\n#define SUMS {int(self.sums)}\n"
            f"#define STORE_SUM(at, sum) p{self._summed}[at] = sum\n"
            f"#define OPERANDS {', '.join(declared[slot] for slot in self._slots)}\n"
            f"#define ARGUMENTS {', '.join(f'p{slot}' for slot in self._slots)}\n"
            "INLINE void prefetch_operands(OPERANDS, u32 at) {\n"
            f"  {' '.join(prefetches)}\n}}\n"
            "template <class Tile> INLINE\n"
            "void epilogue(OPERANDS, const Tile& tile, index vector, u32 first, u32 end"
            f"{', f32 (&totals)[8]' * self.sums}) {{\n"
            f"  {body}\n}}\n"
        )

    def _stores_of(self, turn: int, row: Expr, is_rounded: bool) -> list[Store]:
        node, operands = self._node, self._kernel.operands

        def product(at: Expr) -> Expr:
            column = E.linear([(at, 1), (row, -self._columns)])
            value = E.make("load", (column,), f32, (_TILE - turn, node.dtype))
            for slot in self._added:
                term = _load(slot, at if operands[slot].size == node.size else column, operands)
                value = E.make("add", (value, term), f32)
            if self._added or not is_rounded:
                value = E.make("round_to", (value,), f32, node.dtype)
            return E.make("relu", (value,), f32) if node.attrs.get("relu") else value

        places = [
            E.linear([(row, self._columns), (self._vector, _LANES)], n) for n in range(_LANES)
        ]
        changes = [_Replacing({"r": place}, self._slot, product) for place in places]
        return [store.through(change) for store in self._stores for change in changes]


# The slot from which the first row of a turn is read. The other rows' count down from it.
_TILE = -1


def _by_element(kernel: Kernel, columns: int) -> list[Store]:
    """The stores of a kernel that sums each tile's rows, in terms of the product's elements.

    The sum's store has the terms in its place.
    """
    sums = [store.value for store in kernel.stores if store.per_row]
    is_one_sum = [(x.op, x.attr, x.dtype, x.stage) for x in sums] == [("reduce", "sum", f32, 1)]
    is_stored_whole = all(kernel.operands[s.slot].dtype is f32 for s in kernel.stores if s.per_row)
    is_read = any(store.value.stage for store in kernel.stores if not store.per_row)
    if kernel.columns != TILE_ROWS or not (is_one_sum and is_stored_whole) or is_read:
        raise Declined
    element = E.var("r", kernel.rows * kernel.columns)
    tile, row, column = E.unflatten(element, (kernel.rows // columns, TILE_ROWS, columns))
    change = E.Substitution({"r": E.linear([(tile, columns), (column, 1)]), "c": row})
    return [
        (store._replace(value=store.value.args[0]) if store.per_row else store).through(change)
        for store in kernel.stores
    ]


def _load(slot: int, at: Expr, operands: Sequence[Operand]) -> Expr:
    return E.make("load", (at,), f32, (slot, operands[slot].dtype))


class _Replacing(E.Substitution):
    """It also replaces the loads from one slot."""

    def __init__(self, values: dict[str, Expr], slot: int, by: Callable[[Expr], Expr]) -> None:
        super().__init__(values)
        self._slot, self._by = slot, by

    def _rebuild(self, expr: Expr) -> Expr:
        new = super()._rebuild(expr)
        return self._by(new.args[0]) if new.op == "load" and new.attr[0] == self._slot else new


class _TileWriter(Writer):
    def loop(
        self, vector: Expr, rows: list[Expr], turns: list[list[Store]], summed: int | None
    ) -> None:
        values = [store.value for stores in turns for store in stores]
        self._names[vector] = "vector"
        self._compute(_invariants(values))
        self._lines += ["tile.wait();", "#pragma unroll 1"]
        with self._block(f"for (u32 at = first; at < end; at += {len(rows)} * STRIDE)"):
            for turn, row in enumerate(rows):
                self._lines.append(f"const u32 line{turn} = min(at + {turn} * STRIDE, end - 1);")
                if row.op == "var":
                    self._names[row] = self._let(None, f"tile.top + line{turn}")
            self._load(self._ready_loads(values))
            for turn, stores in enumerate(turns):
                exists = f"at + {turn} * STRIDE < end" if turn else "true"
                self._store([store for store in stores if store.slot != summed], exists)
                terms = self._compute([store.value for store in stores if store.slot == summed])
                self._lines += [f"if ({exists}) totals[{i}] += {x};" for i, x in enumerate(terms)]

    def _read(self, slot: int, at: str, count: int, guard: str | None) -> list[str]:
        if slot > _TILE:
            return super()._read(slot, at, count, guard)
        name = f"v{len(self._lines)}"
        self._lines.append(f"auto {name} = tile.template read<{count}>(line{_TILE - slot}, {at});")
        return [f"{name}.at[{lane}]" for lane in range(count)]


def _invariants(values: list[Expr]) -> list[Expr]:
    """The largest parts that are the same in every row, unless they are too many to hold."""
    varying: set[Expr] = set()
    found: dict[Expr, None] = {}
    for part in E.walk(values):
        is_own = part.free - {"vector"} or (part.op == "load" and part.attr[0] <= _TILE)
        if is_own or not varying.isdisjoint(part.args):
            varying.add(part)
            found |= {arg: None for arg in part.args if arg not in varying and arg.dtype}
    return list(found) if sum(bool(part.free) for part in found) <= _MOST_HOISTED else []
