"""How a kernel's rows and columns are spread over the threads of a GPU."""

import math
from typing import NamedTuple

from tenport.compiler import expr as E
from tenport.compiler.expr import Expr
from tenport.compiler.plan import Kernel

# About how many threads it takes to keep a large GPU busy.
_FULL = 1 << 17
# A thread holds at most this many elements of a row in registers. Longer rows are read each pass.
_RESIDENT = 32
# It takes fewer rows at once if they would have more running totals than this.
_TOTALS = 64
# One thread takes a whole row this short, or a whole window this small, if there are this many.
_SHORT_ROW, _SMALL_WINDOW, _MANY_ROWS = 16, 49, 1 << 12
# The height of a product's tile. Its epilogue can take a sum that is cut into parts of this length.
TILE_ROWS = 128


class Across(NamedTuple):
    """For a kernel that reads its input transposed: rows `stride` apart are neighbours there.

    A thread takes `lanes` of those, and so do `threads` neighbouring threads.
    """

    stride: int = 1
    lanes: int = 1
    threads: int = 1


class Tiling(NamedTuple):
    """A block is `z` by `y` by `x` threads, with `x` fastest.

    `x` and `z` run over rows. The `y` threads of a row share its columns. A thread takes
    `row_lanes` neighbouring rows or `column_lanes` neighbouring columns at once, so that it can
    move 16 bytes with one instruction.
    """

    x: int
    y: int
    z: int
    row_lanes: int
    column_lanes: int
    resident: bool
    across: Across = Across()

    @property
    def threads(self) -> int:
        return self.x * self.y * self.z


def _power_at_least(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def _lanes(kernel: Kernel, threads: int) -> int:
    """How many neighbours a thread can take at once, and leave work for so many threads."""
    rows, columns = kernel.rows, kernel.columns
    tensors = [operand for operand in kernel.operands if not operand.by_value]
    large = [o for o in tensors if o.size * 8 >= rows * columns] or tensors
    lanes = min(8, 16 // min(operand.dtype.size for operand in large))
    # A store that took two instructions would write half of each sector at a time.
    stored = (kernel.operands[store.slot] for store in kernel.stores)
    lanes = min([lanes, *(16 // operand.dtype.size for operand in stored if operand in large)])
    while lanes > 1 and rows * columns // lanes < threads:
        lanes //= 2
    return lanes


def choose(kernel: Kernel, most: int) -> Tiling:
    """`most` is how many threads a block may have: a power of two, and 256 at the least."""
    rows, columns, lanes = kernel.rows, kernel.columns, _lanes(kernel, _FULL // 16)
    if columns == 1:
        across = _across(kernel, lanes)
        lanes = lanes if across.stride == 1 else math.gcd(lanes, across.stride)
        return Tiling(256 if rows >= _FULL else 128, 1, 1, lanes, 1, True, across)
    if kernel.run > 1:
        lanes = math.gcd(lanes, kernel.run)
        totals = sum(len(reductions) for reductions, _ in kernel.passes())
        while lanes > 1 and totals * lanes > _TOTALS:
            lanes //= 2
        x = min(32 if rows * columns >= _FULL * 8 else 8, _power_at_least(rows // lanes))
        y = min(256 // x, _power_at_least(columns // 4))
        return Tiling(x, y, max(1, 128 // (x * y)) if x * y <= 32 else 1, lanes, 1, False)

    overlaps = all(o.size < rows * columns for o in kernel.operands if not o.by_value)
    if rows >= _MANY_ROWS and columns <= (_SMALL_WINDOW if overlaps else _SHORT_ROW):
        lanes = math.gcd(lanes, rows)
        while lanes > 1 and (lanes * columns > 2 * _TOTALS or not _are_neighbours(kernel, lanes)):
            lanes //= 2
        return Tiling(128, 1, 1, lanes, columns, True)

    lanes = math.gcd(lanes, columns)
    chunks = columns // lanes
    # Plenty of rows: few threads each, which talk less. Few rows: as many threads as fit.
    y = min(most, 1024 if rows < 256 else 512, _power_at_least(-(-columns // 24)))
    while y < min(chunks, most, 512) and (rows * y < _FULL // 2 or y * lanes < 16):
        y *= 2
    resident = -(-chunks // y) * lanes <= _RESIDENT
    return Tiling(1, y, 128 // y if y <= 32 else 1, 1, lanes, resident)


def in_warps(kernel: Kernel, threads: int) -> Tiling | None:
    """Blocks of one warp, for about so many threads in all. None if a row is too long for one."""
    lanes = _lanes(kernel, threads)
    if kernel.columns == 1:
        return Tiling(32, 1, 1, lanes, 1, True)
    lanes = 1 if kernel.run > 1 else math.gcd(lanes, kernel.columns)
    least = _power_at_least(-(-kernel.columns // lanes // (_RESIDENT // lanes)))
    if least > 32:
        return None
    y = min(32, _power_at_least(kernel.columns // lanes), threads // _power_at_least(kernel.rows))
    y = max(y, least)
    return (
        Tiling(32 // y, y, 1, 1, 1, True)
        if kernel.run > 1
        else Tiling(1, y, 32 // y, 1, lanes, True)
    )


def _large_loads(kernel: Kernel) -> list[Expr]:
    """Where it reads the operands that make up most of its traffic."""
    parts = E.walk(store.value for store in kernel.stores)
    loads = (part for part in parts if part.op == "load")
    return [e.args[0] for e in loads if 2 * kernel.operands[e.attr[0]].size >= kernel.rows]


def _are_neighbours(kernel: Kernel, lanes: int) -> bool:
    """Whether each run of this many rows reads runs of neighbours."""
    group = E.var("g", kernel.rows // lanes)
    first, last = (E.Substitution({"r": E.linear([(group, lanes)], n)}) for n in (0, lanes - 1))
    gaps = (E.linear([(last(at), 1), (first(at), -1)]) for at in _large_loads(kernel))
    return all(gap is E.fixed(lanes - 1) for gap in gaps)


def _across(kernel: Kernel, lanes: int) -> Across:
    for at in _large_loads(kernel) if kernel.rows >= _MANY_ROWS else ():
        for atom, weight in E.terms_of(at)[0].items():
            axis = atom.args[0] if atom.op == "mod" else atom
            if weight == 1 and axis.op == "div" and axis.args[0].op == "var" and axis.attr >= 8:
                size = math.gcd(atom.high + 1, kernel.rows // axis.attr)
                own = math.gcd(size, min(lanes, 4))
                if size >= 8 and kernel.rows % axis.attr == 0:
                    return Across(axis.attr, own, math.gcd(size // own, lanes))
    return Across()


def split(rows: int, columns: int, run: int) -> int:
    """Into how many parts a reduction should be cut, so that its blocks fill the device."""
    if run > 1:
        blocks = -(-rows // 256)
        parts = min(512 // blocks, columns // 64) if columns > 512 and blocks <= 128 else 1
        tiles, rest = divmod(columns, TILE_ROWS)
        return tiles if 1 < parts < tiles <= 512 and not rest else parts
    return min(1024 // rows, columns // 8192) if columns > 32768 and rows <= 128 else 1
