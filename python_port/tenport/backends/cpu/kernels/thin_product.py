"""Products with few rows. Packing would cost as much again, so weights are read as they lie."""

from typing import NamedTuple

from tenport.backends.cpu.ir import F32, F64, I64, Function, Pointer, Value, module
from tenport.backends.cpu.isa import Isa
from tenport.backends.cpu.kernels import epilogue, product
from tenport.backends.cpu.kernels.launching import (
    Site,
    Word,
    byte_strides,
    ceiling,
    each_task,
    element,
    entry,
    offset_at,
    offsets,
)
from tenport.backends.cpu.kernels.microkernel import PANEL
from tenport.backends.cpu.kernels.product import Right
from tenport.backends.cpu.sequencer import Launch
from tenport.compiler.roots import strided_view
from tenport.dtypes import DType, f64
from tenport.graph import Node

# The rows that are taken at once, and the most in all where the right side lies by columns.
HEIGHT, _FEW_ROWS = 4, 32
# A task's columns: where those are contiguous, enough for long reads.
_FEWEST_COLUMNS, MOST_COLUMNS = 48, 1024
# How much of a sum is taken before it joins the total.
_DEPTH = 256


class _Parameters(NamedTuple):
    epilogue: Word
    epilogue_table: Word
    rows: Word
    columns: Word
    depth: Word
    task_columns: Word
    left_batches: Word
    left_rows: Word
    right_batches: Word
    right_stride: Word


class _Task(NamedTuple):
    f: Function
    isa: Isa
    dtype: DType
    left: list[Pointer]
    right: Value
    stride: Value
    depth: Value
    columns: Value
    results: list[Pointer]

    @property
    def lanes(self) -> int:
        return self.isa.lanes(element(self.dtype))

    def line(self, line: Value) -> Pointer:
        return (self.right + line * self.stride).pointer(element(self.dtype))

    def load(self, line: Value, at: Value, count: Value | None) -> Value:
        return self.isa.widened((self.line(line) + at).load(self.lanes, count), self.dtype)


def _dot_products(t: _Task, j: Value, group: int, ahead: Value) -> None:
    """Of each row with a few columns from `j` on. Column `ahead` is prefetched."""
    f, kind = t.f, t.left[0].element.times(t.lanes)
    columns = [f.min(j + n, t.columns - 1) for n in range(group)]
    with f.loop(0, t.depth, _DEPTH * t.lanes) as start:
        sums = [[f.variable(0, kind) for _ in columns] for _ in t.left]
        for k, count in f.vectors(f.min(t.depth - start, _DEPTH * t.lanes), t.lanes):
            right = [t.load(column, start + k, count) for column in columns]
            (t.line(ahead) + (start + k)).prefetch()
            for left, row in zip(t.left, sums):
                a = (left + start + k).load(t.lanes, count)
                for b, sum_ in zip(right, row):
                    sum_.set(f.fma(a, b, sum_))
        for result, row in zip(t.results, sums):
            found = _totals([row[n % group].now for n in range(4)])
            result[j] = f.select(start > 0, found + (result + j).load(4), found)


def _totals(vectors: list[Value]) -> Value:
    """The sum of each of four vectors, as the lanes of one."""

    def paired(a: Value, b: Value) -> Value:
        """In each four lanes, what is left of `a` and then of `b`."""
        lanes, picks = a.type.lanes, (0, 2)
        even = [at + side + i for at in range(0, lanes, 4) for side in (0, lanes) for i in picks]
        return a.shuffle(b, even) + a.shuffle(b, [i + 1 for i in even])

    if vectors[0].type.lanes < 4:
        vectors = [x.shuffle(-0.0, range(4)) for x in vectors]
    x = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := x.type.lanes // 2) >= 4:
        x = x.shuffle(x, range(half)) + x.shuffle(x, range(half, 2 * half))
    return x


def _by_rows(t: _Task) -> None:
    """Adds multiples of a few rows at once."""
    f, zero = t.f, t.f.value(0, t.left[0].element.times(t.lanes))
    sums = [f.stack(zero.type.times(1), MOST_COLUMNS) for _ in t.left]

    def add(k: Value, group: int) -> None:
        factors = [[left[k + n] for n in range(group)] for left in t.left]
        for at, count in f.vectors(t.columns, t.lanes):
            right = [t.load(k + n, at, count) for n in range(group)]
            for row, sum_ in zip(factors, sums):
                terms = row[0] * right[0]
                for a, b in zip(row[1:], right[1:]):
                    terms = f.fma(a, b, terms)
                sum_[at] = (sum_ + at).load(t.lanes) + terms

    group = 8 if len(t.left) <= 2 else 4
    with f.loop(0, t.columns, t.lanes) as at:
        for row in (*sums, *t.results):
            row[at] = zero
    with f.loop(0, t.depth, _DEPTH) as start:
        end = f.min(start + _DEPTH, t.depth)
        with f.loop(start, whole := end // group * group, group) as k:
            add(k, group)
        with f.loop(whole, end) as k:
            add(k, 1)
        with f.loop(0, t.columns, t.lanes) as at:
            for sum_, result in zip(sums, t.results):
                result[at], sum_[at] = (result + at).load(t.lanes) + (sum_ + at).load(t.lanes), zero


def _write(isa: Isa, height: int, right: Right, dtype: DType) -> str:
    f, (left, weights), p = entry(2, _Parameters)
    kind, pieces = F64 if dtype is f64 else F32, ceiling(p.columns, p.task_columns)
    width = MOST_COLUMNS if right is Right.BY_ROWS else PANEL
    tile = f.stack(kind, HEIGHT * MOST_COLUMNS)
    with each_task(f) as task:
        batch, j = task // pieces, task % pieces * p.task_columns
        a, columns = left + offset_at(p.left_batches, batch), f.min(p.columns - j, p.task_columns)
        b = weights + offset_at(p.right_batches, batch)
        b += j * (dtype.size if right is Right.BY_ROWS else p.right_stride)

        def from_row(i: Value) -> _Task:
            rows = [i + n for n in range(height)]
            lefts = [(a + p.left_rows.pointer(I64)[row]).pointer(kind) for row in rows]
            results = [tile + row * width for row in rows]
            return _Task(f, isa, dtype, lefts, b, p.right_stride, p.depth, columns, results)

        if right is Right.BY_ROWS:
            _by_rows(from_row(f.value(0)))
        else:
            group = min(4, (isa.registers - 1) // (height + 1))
            with f.loop(0, columns, group) as at, f.loop(0, p.rows, height) as i:
                _dot_products(from_row(i), at, group, at + group + i // height)
        with f.loop(0, p.rows) as i:
            where = batch * p.rows + i, 1, j, columns, p.columns
            f.invoke(p.epilogue, f.arguments[0], p.epilogue_table, tile + i * width, *where)
    return module(f)


def is_thin(rows: int, right: Node) -> bool:
    if not HEIGHT < rows <= _FEW_ROWS:
        return rows <= HEIGHT
    view, depth = strided_view(right), right.shape[-2]
    return view is not None and product.right_layout(view) is Right.BY_COLUMNS and depth >= _DEPTH


def suits(node: Node) -> bool:
    is_plain = not (node.attrs["windows"] or node.attrs["packed"] or node.inputs[0].dtype.is_half)
    return is_plain and is_thin(node.shape[1], node.inputs[1])


def column_share(columns: int, threads: int) -> int:
    """A task's columns, where those are contiguous."""
    tasks = ceiling(columns, threads * MOST_COLUMNS) * threads
    return int(ceiling(columns, tasks * PANEL) * PANEL)


def build(site: Site) -> list[Launch]:
    node, (a, b) = site.step.node, site.step.views
    (count, rows, columns), (first_row, first_depth) = node.shape, node.attrs["axes"]
    right, strides, depth = product.right_layout(b), byte_strides(a), a.shape[-1]
    threads = ceiling(site.jit.threads, count)
    share = column_share(columns, threads) if right is Right.BY_ROWS else _FEWEST_COLUMNS
    starts = offsets(a.shape[first_row:first_depth], strides[first_row:]).tolist()
    parameters = _Parameters(
        *epilogue.load(site),
        *(rows, columns, depth, share),
        site.axes(a.shape[:first_row], strides),
        # The last row fills the last tile.
        site.table(starts + starts[-1:] * HEIGHT),
        site.axes(b.shape[:first_row], byte_strides(b)),
        byte_strides(b)[-2 if right is Right.BY_ROWS else -1],
    )
    kernel = site.routine(_write, min(rows, HEIGHT), right, b.base.dtype)
    cost = count * columns * depth * (rows + 3) / 40
    return [site.launch(kernel, [a, b], parameters, count * ceiling(columns, share), cost)]
