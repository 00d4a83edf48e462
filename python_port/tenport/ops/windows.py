"""Sliding windows, and the reductions over them that pooling is made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from tenport import dtypes
from tenport.errors import invalid, mismatch, show
from tenport.graph import Node
from tenport.ops.build import (
    add,
    cast,
    count_along,
    div,
    fold,
    full,
    identity,
    move_axis,
    mul,
    per_axis,
    permute,
    reshape_to,
    widen,
)
from tenport.ops.indexing import scatter
from tenport.ops.layout import cut_axis, padded
from tenport.ops.primitives import Cotangents, primitive
from tenport.ops.table import Ints, Rows, choice, example, op

# Up to this size, a window's gradient is a sum of shifted copies, which fuses. Past it, a scatter.
_SHIFTED_COPIES = 16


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
    copies = []
    for k in range(size):
        config = [(0, 0, 0)] * (g.rank - 1)
        config[axis] = (k * dilation, length - k * dilation - span(count, stride), stride - 1)
        copies.append(padded(reshape_to(cut_axis(widen(g), -1, k, 1), g.shape[:-1]), 0, config))
    return cast(functools.reduce(add, copies), g.dtype)


@primitive("window", "view", cost=0)
def _window_rule(y: Node, g: Node) -> Cotangents:
    axis = y.attrs["axis"]
    return [unwindow(g, axis, y.inputs[0].shape[axis], y.attrs["stride"], y.attrs["dilation"])]


def _pool(name: str, noun: str) -> None:
    def function(
        x: Node,
        sizes: Ints,
        *,
        strides: int | Ints = 1,
        padding: str | int | Ints | Rows = "valid",
        dilations: int | Ints = 1,
    ) -> Node:
        rank, fn, dtype = x.rank, "sum" if name == "mean" else name, x.dtype
        sizes = per_axis("sizes", sizes, rank)
        steps, gaps = per_axis("strides", strides, rank), per_axis("dilations", dilations, rank)
        pairs = edges(padding, x.shape, list(map(span, sizes, gaps)), steps)
        x = widen(x) if name == "mean" else x
        x = padded(x, identity(fn, x.dtype), [(*pair, 0) for pair in pairs])
        for axis, (size, step, gap) in enumerate(zip(sizes, steps, gaps)):
            if size * step > 1:
                x = window(x, axis, size, step, gap)
        x = fold(fn, x, range(rank, x.rank))
        return cast(div(x, math.prod(sizes)), dtypes.floating(dtype)) if name == "mean" else x

    function.__doc__ = f"""The {noun} of each window. `sizes` has one entry for every axis.

    `padding` is `:valid`, `:same`, a size, or a size or `{{before, after}}` for each axis.
    """
    op(example([1.0, 3.0, 2.0, 5.0], (2,), strides=2), name=f"window_{name}")(function)


_pool("sum", "sum")
_pool("mean", "mean, with padding counted as zeros,")
_pool("max", "maximum")
_pool("min", "minimum")
