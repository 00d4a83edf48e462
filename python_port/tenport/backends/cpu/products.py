"""Rewrites matrix products and convolutions as the nodes that the CPU's product kernels run.

A `tiled_product` gives `[batch, rows, columns]`. Its left side is a view with axes for the batch,
the rows and the depth; `axes` says where the last two groups begin. For a convolution those are the
`windows` of an image, with channels last, so its result has channels last too, under a transpose
that the next convolution undoes. Its right side is `[*batch, depth, columns]`, or that `packed`
into panels.
"""

import math
from collections.abc import Container

from tenport.backends.cpu.isa import Isa
from tenport.backends.cpu.kernels.launching import ceiling, element
from tenport.backends.cpu.kernels.microkernel import PANEL
from tenport.backends.cpu.kernels.thin_product import HEIGHT, is_thin
from tenport.backends.cpu.layouts import before_transposing
from tenport.compiler.roots import strided_view
from tenport.dtypes import bf16, f32
from tenport.graph import Flag, Graph, Node, Renamed, rewrite
from tenport.ops.build import move_axis, permute, reshape_to, widen
from tenport.ops.layout import cut, padded
from tenport.ops.primitives import PRIMITIVES, Primitive
from tenport.ops.products import flip
from tenport.ops.windows import window

PRIMITIVES["tiled_product"] = PRIMITIVES["packed"] = Primitive("library")

# Larger weights are packed as they are used, so that a large model is not held twice.
_MOST_PACKED_BYTES, _MOST_PACKED_IN_ALL = 16 << 20, 256 << 20
# An image with fewer channels is read in the layout that it has.
_FEW_CHANNELS = 8


def is_product(node: Node) -> bool:
    return node.op in ("matmul", "conv") and node.dtype.is_float


def multiplications(node: Node) -> int:
    a, b = node.inputs[:2]
    return node.size * (a.shape[-1] if node.op == "matmul" else math.prod(b.shape[1:]))


def lower(graph: Graph, isa: Isa, fixed: Container[Node] | None = None) -> Graph:
    """With `fixed`, the nodes that are computed only once, it takes just the products by those."""
    known = fixed or ()
    chosen = {
        y for y in graph.nodes if is_product(y) and [x in known for x in y.inputs] == [False, True]
    }
    if sum(x.nbytes for x in {y.inputs[1] for y in chosen}) > _MOST_PACKED_IN_ALL:
        chosen = {y for y in chosen if y.op == "conv"}

    def rule(node: Node, new: Renamed) -> Node | None:
        if node.op == "quantized_matmul" and fixed is None:
            x, *weight = (new[x] for x in node.inputs)
            return node.with_inputs([widen(x), *weight])
        if not is_product(node):
            inputs = [new[x] for x in node.inputs]
            return before_transposing(node.with_inputs(inputs)) if inputs else None
        a, b = (new[x] for x in node.inputs)
        if fixed is not None and node not in chosen:
            return None
        if node.op == "conv":
            return _convolution(node, a, b, isa, node in chosen)
        if node.shape[-1] <= HEIGHT < node.shape[-2]:
            return flip(_product(flip(b), flip(a), isa, False))
        return _product(a, b, isa, node in chosen)

    return Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, rule))


def _is_repeated(b: Node) -> bool:
    view = strided_view(b)
    return view is not None and not any(view.strides[:-2])


def _before_widening(x: Node) -> Node:
    """The same view of the half type that `x` was made from, if it was."""
    if x.op == "cast" and x.dtype is f32 and x.inputs[0].dtype.is_half:
        return x.inputs[0]
    if x.op not in ("reshape", "transpose", "broadcast") or x.dtype is not f32:
        return x
    source = _before_widening(x.inputs[0])
    return x if source is x.inputs[0] else Node(x.op, (source,), x.shape, source.dtype, x.attrs)


def _widened(x: Node) -> Node:
    """In the order that it lies in, and before it is repeated."""
    if x.dtype.is_half and x.op in ("transpose", "broadcast"):
        return Node(x.op, (_widened(x.inputs[0]),), x.shape, f32, x.attrs)
    return widen(x)


def _pairs(isa: Isa, x: Node, run: int) -> bool:
    return isa.multiplies_bf16 and x.dtype is bf16 and run % 2 == 0


def _packed(b: Node, like: Node) -> Node:
    """`[*batch, panels, depth, PANEL]`, in the type of the left side."""
    *batch, depth, columns = b.shape
    panels, together, n = ceiling(columns, PANEL), 2 if like.dtype is bf16 else 1, len(batch)
    b = padded(b, 0, [(0, 0, 0)] * (n + 1) + [(0, panels * PANEL - columns, 0)])
    b = reshape_to(b, (*batch, depth // together, together, panels, PANEL))
    b = permute(b, (*range(n), n + 2, n, n + 3, n + 1))
    return Node("packed", (b,), b.shape, like.dtype)


def _tiled(
    y: Node, a: Node, b: Node, axes: tuple[int, int], packs: bool, depthwise: bool = False
) -> Node:
    shape = math.prod(a.shape[: axes[0]]), math.prod(a.shape[axes[0] : axes[1]]), b.shape[-1]
    if packs and (panels := _packed(b, a)).nbytes <= _MOST_PACKED_BYTES:
        b = panels
    attrs = {"axes": axes, "packed": b.op == "packed", "depthwise": depthwise}
    attrs |= {"windows": y.op == "conv", "name": "conv" if y.op == "conv" else "matmul"}
    return Node("tiled_product", (a, b), shape, y.dtype, attrs)


def _product(a: Node, b: Node, isa: Isa, is_fixed: bool) -> Node:
    y, batch = Node("matmul", (a, b), (*a.shape[:-1], b.shape[-1]), a.dtype), a.rank - 2
    if batch and _is_repeated(b):
        b = reshape_to(cut(b, [0] * b.rank, (1,) * batch + b.shape[-2:]), b.shape[-2:])
        batch = 0
    b = _before_widening(b)
    rows = math.prod(a.shape[batch:-1])
    is_tiled = not is_thin(rows, b)
    a = a if _pairs(isa, a, a.shape[-1]) and is_tiled else _widened(a)
    packs = is_fixed and is_tiled and a.dtype is b.dtype
    return reshape_to(_tiled(y, a, b, (batch, a.rank - 1), packs), y.shape)


def _stored(x: Node) -> Node:
    """It is computed in this very layout, and no transpose moves past it."""
    return Node("cast", (x,), x.shape, x.dtype, flag=Flag.ROOT)


def _convolution(y: Node, x: Node, kernel: Node, isa: Isa, is_fixed: bool) -> Node:
    groups, (outputs, channels, *taps), count = y.attrs["groups"], kernel.shape, y.rank - 2
    is_depthwise = groups == outputs == x.shape[1] > 1
    pairs, image = _pairs(isa, x, channels), move_axis(x, 1, -1)
    edges = [(0, 0, 0), *((n, n, 0) for n in y.attrs["padding"]), (0, 0, 0)]
    if is_depthwise:
        # It reads whole vectors of channels.
        edges[-1] = (0, -outputs % isa.lanes(element(x.dtype)), 0)
    view = strided_view(image)
    is_last = view is not None and (view.strides[-1] == 1 or x.shape[1] == 1)
    if is_last or pairs or is_depthwise or x.shape[1] >= _FEW_CHANNELS:
        image = padded(image if pairs else widen(image), 0, edges)
        image = image if is_last else _stored(image)
    else:
        image = padded(widen(x), 0, [(0, 0, 0), *edges[:-1]])
        image = move_axis(image if strided_view(image) else _stored(image), 1, -1)

    for axis, size in enumerate(taps):
        image = window(image, 1 + axis, size, y.attrs["strides"][axis], y.attrs["dilation"][axis])
    image, kernel = move_axis(image, 1 + count, -1), move_axis(kernel, 1, -1)
    if is_depthwise:
        weights = flip(reshape_to(kernel, (outputs, math.prod(taps))))
        found = _tiled(y, image, weights, (0, 1 + count), is_fixed, depthwise=True)
    else:
        image = move_axis(reshape_to(image, (*image.shape[:-1], groups, channels)), -2, 0)
        filters = reshape_to(kernel, (groups, outputs // groups, kernel.size // outputs))
        # Reordering each filter in itself stays in the cache, which transposing them all would not.
        weights = flip(filters if is_fixed or strided_view(filters) else _stored(filters))
        found = _tiled(y, image, weights, (1, 2 + count), is_fixed)
        found = permute(found, (1, 0, 2)) if groups > 1 else found
    return move_axis(reshape_to(found, (y.shape[0], *y.shape[2:], outputs)), -1, 1)
