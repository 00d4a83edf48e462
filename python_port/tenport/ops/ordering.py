"""Ops that depend on the order along an axis: running totals and sorting."""

from __future__ import annotations

from collections.abc import Callable

from tenport import dtypes
from tenport.errors import invalid
from tenport.graph import Node
from tenport.ops import layout
from tenport.ops.build import (
    add,
    axis_of,
    binary,
    cast,
    compare,
    count_along,
    fold,
    index_dtype,
    move_axis,
    mul,
    reshape_to,
    unary,
    where,
    widen_integers,
)
from tenport.ops.elementwise import bitcast, bitwise_not, is_nan
from tenport.ops.indexing import pick
from tenport.ops.primitives import PRIMITIVES, Cotangents, Primitive, primitive
from tenport.ops.table import choice, example, op

_SORTED_WHOLE, _LONGEST_RUN = 2048, 256
# In a longer row, values are better moved with their keys than looked up afterwards.
_PICKED_FROM_CACHE = 1 << 16


def _running_sum(x: Node) -> Node:
    return unary("cumsum", x)


def _by_doubling(combine: Callable[[Node, Node], Node]) -> Callable[[Node], Node]:
    """A running `combine` along the last axis, in log2(n) steps that each reach twice as far."""

    def scan(x: Node) -> Node:
        size, reach = x.shape[-1], 1
        while reach < size:
            earlier, later = (layout.cut_axis(x, -1, at, size - reach) for at in (0, reach))
            head = layout.cut_axis(x, -1, 0, reach)
            x = layout.concatenate([head, combine(earlier, later)], axis=-1)
            reach *= 2
        return x

    return scan


def _extreme(largest: bool) -> Callable[[Node, Node], Node]:
    """Of equals it picks the later. `max` would share their gradient anew in every step."""

    def combine(earlier: Node, later: Node) -> Node:
        wins = compare("less_equal", *((earlier, later) if largest else (later, earlier)))
        return where(binary("bitwise_or", wins, is_nan(later)), later, earlier)

    return combine


def _cumulative(name: str, noun: str, scan: Callable[[Node], Node]) -> Callable[..., Node]:
    grows = name in ("sum", "product")

    def function(x: Node, *, axis: int = 0, reverse: bool = False) -> Node:
        axis, x = axis_of(x, axis), widen_integers(x) if grows else x
        line = cast(move_axis(x, axis, -1), dtypes.accumulator(x.dtype))
        flipped = (-1,) if reverse else ()
        line = layout.reverse(scan(layout.reverse(line, axes=flipped)), axes=flipped)
        return move_axis(cast(line, x.dtype), -1, axis)

    note = "Small integers widen." if grows else "NaN wins."
    function.__doc__ = f"The running {noun} along `axis`; from the far end if `reverse`. {note}"
    return op(example([2, 1, 3]), name=f"cumulative_{name}")(function)


cumulative_sum = _cumulative("sum", "sum", _running_sum)
cumulative_product = _cumulative("product", "product", _by_doubling(mul))
_cumulative("max", "maximum", _by_doubling(_extreme(largest=True)))
_cumulative("min", "minimum", _by_doubling(_extreme(largest=False)))


@primitive("cumsum", "library")
def _cumsum_rule(_y: Node, g: Node) -> Cotangents:
    return [cumulative_sum(g, axis=-1, reverse=True)]


def _sort_key(x: Node) -> Node:
    """Integers in the same order as `x`, so that every library sorts NaN and -0.0 alike."""
    x = cast(x, dtypes.accumulator(x.dtype))
    if not x.dtype.is_float:
        return x
    signed = dtypes.BY_NAME[f"s{x.dtype.bits}"]
    size = bitcast(unary("abs", x), signed)
    key = where(compare("less", x, 0), unary("negate", size), size)
    return where(is_nan(x), signed.highest, key)


@op(example([3.0, 1.0, 2.0]))
def argsort(x: Node, *, axis: int = 0, direction: str = "asc") -> Node:
    """The positions that would sort `x` along `axis`. Ties keep their order, and NaN is largest.

    `direction` is `:asc` or `:desc`.
    """
    axis = axis_of(x, axis)
    return move_axis(_positions(_directed_key(move_axis(x, axis, -1), direction)), -1, axis)


def _directed_key(x: Node, direction: str) -> Node:
    is_rising = choice("direction", direction, "asc", "desc") == "asc"
    return _sort_key(x) if is_rising else bitwise_not(_sort_key(x))


def _positions(keys: Node) -> Node:
    return Node("argsort", (keys,), keys.shape, index_dtype(keys.shape[-1]))


PRIMITIVES["argsort"] = Primitive("library", differentiable=False)


@op(example([3.0, 1.0, 2.0], direction="desc"))
def sort(x: Node, *, axis: int = 0, direction: str = "asc") -> Node:
    """Sorts along `axis`, in the order of `argsort`."""
    axis = axis_of(x, axis)
    if x.shape[axis] <= _PICKED_FROM_CACHE:
        return pick(x, argsort(x, axis=axis, direction=direction), axis)
    line = move_axis(x, axis, -1)
    inputs = _directed_key(line, direction), line
    return move_axis(Node("sort_by_key", inputs, line.shape, x.dtype), -1, axis)


def _by_positions(y: Node) -> list[Node]:
    keys, x = y.inputs
    return [pick(x, _positions(keys), x.rank - 1)]


PRIMITIVES["sort_by_key"] = Primitive("library", lambda *_: None, _by_positions)


@op(example([3.0, 1.0, 2.0], k=2))
def top_k(x: Node, *, k: int = 1) -> tuple[Node, Node]:
    """The `k` largest values along the last axis, and their positions."""
    size = x.shape[axis_of(x, -1)]
    if not 0 <= k <= size:
        raise invalid(f"k is {k}, but the last axis of shape {list(x.shape)} has {size}")
    best = _least(bitwise_not(_sort_key(x)), k)
    return pick(x, best, x.rank - 1), best


def _least(keys: Node, k: int) -> Node:
    """The first `k` of `argsort`. In a long row they lie in the `k` runs with the least minima."""
    *lead, size = keys.shape
    axis = len(lead)
    if k == 0 or size <= max(_SORTED_WHOLE, 16 * k):
        return layout.cut_axis(_positions(keys), -1, 0, k)
    run = min(_LONGEST_RUN, 1 << (size // k).bit_length() // 2)
    keys = layout.padded(keys, keys.dtype.highest, [(0, 0, 0)] * axis + [(0, -size % run, 0)])
    runs = _least(
        fold("min", reshape_to(keys, (*lead, keys.shape[-1] // run, run)), (axis + 1,)), k
    )
    # Equal keys must come in the order of their positions.
    starts = mul(cast(sort(runs, axis=-1), index_dtype(keys.shape[-1])), run)
    places = add(reshape_to(starts, (*lead, k, 1)), count_along((run,), 0, starts.dtype))
    places = reshape_to(places, (*lead, k * run))
    return cast(pick(places, _least(pick(keys, places, axis), k), axis), index_dtype(size))
