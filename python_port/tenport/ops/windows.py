"""Sliding windows, and the reductions over them that pooling is made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tenport import dtypes
from tenport.errors import invalid, mismatch, show
from tenport.graph import Node
from tenport.ops.build import (
    Operand,
    add,
    cast,
    compare,
    count_along,
    div,
    expand,
    fold,
    full,
    identity,
    move_axis,
    mul,
    need_scalar,
    per_axis,
    permute,
    reshape_to,
    where,
    widen,
    widen_integers,
)
from tenport.ops.indexing import scatter
from tenport.ops.layout import cut_axis, padded
from tenport.ops.primitives import Cotangents, primitive
from tenport.ops.table import Ints, Rows, choice, example, op

# Up to this size, a window's gradient is a sum of shifted copies, which fuses. Past it, a scatter.
_SHIFTED_COPIES = 16
_SUMMED_WHOLE, _RUN = 32, 8


def span(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1


def edges(
    padding: str | int | Ints | Rows, sizes: Sequence[int], spans: Sequence[int], strides: Ints
) -> Rows:
    """The padding before and after each axis. Checks that a window fits."""
    if isinstance(padding, str):
        same = choice("padding", padding, "valid", "same") == "same"
        totals = [
            max((-(-n // step) - 1) * step + reach - n, 0) if same else 0
            for n, reach, step in zip(sizes, spans, strides)
        ]
        pairs: Rows = tuple((total // 2, total - total // 2) for total in totals)
    else:
        listed = (padding,) * len(sizes) if isinstance(padding, int) else padding
        pairs = tuple((p, p) if isinstance(p, int) else p for p in listed)
    if len(pairs) != len(sizes) or any(len(pair) != 2 for pair in pairs):
        raise invalid(f"padding must have {len(sizes)} {{before, after}}, got {show(padding)}")
    grown = [n + sum(pair) for n, pair in zip(sizes, pairs)]
    if any(not 0 < reach <= n for n, reach in zip(grown, spans)):
        raise mismatch(f"a window that spans {list(spans)} does not fit in padded sizes {grown}")
    return pairs


def window(x: Node, axis: int, size: int, stride: int, dilation: int) -> Node:
    """`axis` now counts windows, and a new last axis runs through each window."""
    shape = [*x.shape, size]
    shape[axis] = (x.shape[axis] - span(size, dilation)) // stride + 1
    attrs = {"axis": axis, "stride": stride, "dilation": dilation}
    return Node("window", (x,), tuple(shape), x.dtype, attrs)


def unwindow(g: Node, axis: int, length: int, stride: int, dilation: int) -> Node:
    """The transpose of `window`: adds each window back where it came from."""
    count, size = g.shape[axis], g.shape[-1]
    if size > _SHIFTED_COPIES:
        places = add(
            mul(count_along((count, size), 0), stride), mul(count_along((count, size), 1), dilation)
        )
        moved = permute(g, [axis, g.rank - 1, *(a for a in range(g.rank - 1) if a != axis)])
        total = scatter("sum", full((length, *moved.shape[2:]), 0, g.dtype), places, moved)
        return move_axis(total, 0, axis)
    # Neighbours in a window may go back together, as long as they meet no other window's.
    together = min(stride, size) if dilation == 1 else 1
    plain, wide, copies = [(0, 0, 0)] * (g.rank - 1), widen(g), []
    for k in range(0, size, together):
        taps = cut_axis(wide, -1, k, min(together, size - k))
        runs = move_axis(padded(taps, 0, [*plain, (0, stride - taps.shape[-1], 0)]), -1, axis + 1)
        line = reshape_to(runs, (*g.shape[:axis], count * stride, *g.shape[axis + 1 : -1]))
        ends = k * dilation, length - k * dilation - count * stride, 0
        copies.append(padded(line, 0, [*plain[:axis], ends, *plain[axis + 1 :]]))
    return cast(functools.reduce(add, copies), g.dtype)


@primitive("window", "view", cost=0)
def _window_rule(y: Node, g: Node) -> Cotangents:
    axis = y.attrs["axis"]
    return [unwindow(g, axis, y.inputs[0].shape[axis], y.attrs["stride"], y.attrs["dilation"])]


def _by_axis(
    x: Node,
    sizes: Ints,
    strides: int | Ints,
    padding: str | int | Ints | Rows,
    dilations: int | Ints,
) -> tuple[Ints, Ints, Rows, Ints]:
    sizes = per_axis("sizes", sizes, x.rank)
    steps, gaps = per_axis("strides", strides, x.rank), per_axis("dilations", dilations, x.rank)
    return sizes, steps, edges(padding, x.shape, list(map(span, sizes, gaps)), steps), gaps


def _unfolded(
    x: Node,
    fill: Operand,
    sizes: Ints,
    strides: int | Ints,
    padding: str | int | Ints | Rows,
    dilations: int | Ints,
) -> Node:
    """One axis that counts windows for each axis of `x`, then the axes of a window."""
    sizes, steps, pairs, gaps = _by_axis(x, sizes, strides, padding, dilations)
    x = padded(x, fill, [(*pair, 0) for pair in pairs])
    for axis, (size, step, gap) in enumerate(zip(sizes, steps, gaps)):
        if size * step > 1:
            x = window(x, axis, size, step, gap)
    return x


def _window_sum(
    x: Node,
    sizes: Ints,
    strides: int | Ints,
    padding: str | int | Ints | Rows,
    dilations: int | Ints,
) -> Node:
    """Long windows that slide by one are summed from shorter ones, which neighbours share."""
    sizes, steps, pairs, gaps = _by_axis(x, sizes, strides, padding, dilations)
    y, left = padded(widen(x) if x.dtype.is_float else x, 0, [(*p, 0) for p in pairs]), list(sizes)
    for axis, (size, step, gap) in enumerate(zip(sizes, steps, gaps)):
        if step == 1 and size > _SUMMED_WHOLE and 2 * span(size, gap) <= y.shape[axis]:
            y, left[axis] = _sliding_sum(y, axis, size, gap), 1
    spread = _unfolded(y, 0, tuple(left), steps, "valid", gaps)
    return cast(fold("sum", spread, range(x.rank, spread.rank)), x.dtype)


def _sliding_sum(x: Node, axis: int, size: int, gap: int) -> Node:
    if size <= _SUMMED_WHOLE:
        return fold("sum", window(x, axis, size, 1, gap), (x.rank,))
    count, (runs, rest) = x.shape[axis] - span(size, gap) + 1, divmod(size, _RUN)
    whole = _sliding_sum(_sliding_sum(x, axis, _RUN, gap), axis, runs, gap * _RUN)
    if not rest:
        return whole
    tail = cut_axis(x, axis, runs * _RUN * gap, count + (rest - 1) * gap)
    return add(cut_axis(whole, axis, 0, count), _sliding_sum(tail, axis, rest, gap))


def _pool(name: str, noun: str) -> None:
    grows = name in ("sum", "product")

    def function(
        x: Node,
        sizes: Ints,
        *,
        strides: int | Ints = 1,
        padding: str | int | Ints | Rows = "valid",
        dilations: int | Ints = 1,
    ) -> Node:
        fn, wide = ("sum", widen(x)) if name == "mean" else (name, x)
        wide = widen_integers(wide) if grows else wide
        if fn == "sum":
            y = _window_sum(wide, sizes, strides, padding, dilations)
        else:
            spread = _unfolded(wide, identity(fn, wide.dtype), sizes, strides, padding, dilations)
            y = fold(fn, spread, range(x.rank, spread.rank))
        return cast(div(y, math.prod(sizes)), dtypes.floating(x.dtype)) if name == "mean" else y

    note = " Small integers widen." if grows else ""
    function.__doc__ = f"""The {noun} of each window. `sizes` has one entry for every axis.{note}

    `padding` is `:valid`, `:same`, a size, or a size or `{{before, after}}` for each axis.
    """
    op(example([1.0, 3.0, 2.0, 5.0], (2,), strides=2), name=f"window_{name}")(function)


_pool("sum", "sum")
_pool("product", "product")
_pool("mean", "mean, with padding counted as zeros,")
_pool("max", "maximum")
_pool("min", "minimum")


def _pooled(
    name: str,
    x: Node,
    size: int | Ints,
    stride: int | Ints | None,
    padding: str | int | Ints | Rows,
) -> Node:
    if x.rank < 3:
        raise mismatch(f"the input must be [batch, channels, ...], got {list(x.shape)}")
    sizes = per_axis("size", size, x.rank - 2)
    steps = sizes if stride is None else per_axis("stride", stride, x.rank - 2)
    pairs = edges(padding, x.shape[2:], sizes, steps)
    if any(max(pair) >= n for pair, n in zip(pairs, sizes)):
        raise invalid(f"padding {show(pairs)} must be less than the size {list(sizes)}")
    fill, pairs = identity(name, x.dtype), ((0, 0), (0, 0), *pairs)
    spread = _unfolded(x, fill, (1, 1, *sizes), (1, 1, *steps), pairs, 1)
    return fold(name, spread, range(x.rank, spread.rank))


_SIGNAL = [[[1.0, 3.0, 2.0, 5.0]]]


@op(example(_SIGNAL, size=2), module="NN")
def max_pool(
    x: Node,
    *,
    size: int | Ints,
    stride: int | Ints | None = None,
    padding: str | int | Ints | Rows = "valid",
) -> Node:
    """The maximum of each window over the spatial axes of `x`, which is `[batch, channels, ...]`.

    `stride` is `size` by default, and `padding` is as in `conv`. Equal maxima share the gradient.
    """
    return _pooled("max", x, size, stride, padding)


@op(example(_SIGNAL, size=2), module="NN")
def avg_pool(
    x: Node,
    *,
    size: int | Ints,
    stride: int | Ints | None = None,
    padding: str | int | Ints | Rows = "valid",
    count_padding: bool = True,
) -> Node:
    """The mean of each window, with the options of `max_pool`.

    Padding counts as zeros. With `count_padding: false`, it is left out of the mean.
    """
    totals = _pooled("sum", widen(x), size, stride, padding)
    counts: Operand = math.prod(per_axis("size", size, x.rank - 2))
    if not count_padding:
        counts = _pooled("sum", full((1, 1, *x.shape[2:]), 1, totals.dtype), size, stride, padding)
    return cast(div(totals, counts), dtypes.floating(x.dtype))


@op(example([1, 2, 3], 0, (2,)), module="Nx")
def windows(
    x: Node,
    fill: Node,
    sizes: Ints,
    *,
    strides: int | Ints = 1,
    padding: str | int | Ints | Rows = "valid",
    dilations: int | Ints = 1,
) -> Node:
    """Every window, flattened into a new last axis. Padding holds `fill`."""
    spread = _unfolded(x, need_scalar("fill", fill), sizes, strides, padding, dilations)
    return reshape_to(spread, (*spread.shape[: x.rank], math.prod(sizes)))


@op(example([1, 3, 2], [5, 7], 0, (2,)), module="Nx")
def window_scatter(
    x: Node,
    source: Node,
    initial: Node,
    sizes: Ints,
    *,
    pick: str = "max",
    strides: int | Ints = 1,
    padding: str | int | Ints | Rows = "valid",
) -> Node:
    """`initial`, plus each element of `source` at the last extreme of its window in `x`."""
    name, dtype = choice("pick", pick, "max", "min"), source.dtype
    values = windows(
        x, cast(identity(name, x.dtype), x.dtype), sizes, strides=strides, padding=padding
    )
    if source.shape != values.shape[:-1]:
        raise mismatch(
            f"the source must have shape {list(values.shape[:-1])}, got {list(source.shape)}"
        )
    places = reshape_to(count_along((x.size,), 0), x.shape)
    places = windows(places, cast(-1, places.dtype), sizes, strides=strides, padding=padding)
    best = compare("equal", values, fold(name, values, (x.rank,), keep=True))
    chosen = fold("max", where(best, places, -1), (x.rank,))
    # A window with no winner writes to a spare place at the end.
    chosen = where(compare("less", chosen, 0), x.size, chosen)
    start = expand(cast(need_scalar("initial", initial), dtype), (x.size + 1,))
    return reshape_to(cut_axis(scatter("sum", start, chosen, source), 0, 0, x.size), x.shape)
