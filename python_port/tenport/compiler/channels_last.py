"""Gives convolutions their channels last, and keeps them so through the ops in between."""

from collections.abc import Callable

from tenport.graph import Flag, Graph, Node, Renamed, rewrite
from tenport.ops.build import cast, expand, fold, move_axis, permute, reshape_to
from tenport.ops.convolution import CONVOLUTIONS
from tenport.ops.layout import concatenate, padded
from tenport.ops.primitives import PRIMITIVES
from tenport.ops.windows import window

# Tensor cores take channels in runs of this many. An image has fewer.
_RUN = 8
# The copy engine is several times slower on pixels that are not aligned to this many.
_ALIGNED_RUN = 32


def to_channels_last(graph: Graph, wanted: Callable[[Node], bool]) -> Graph:
    """A convolution or its gradient gets the attribute `channels_last`, between transposes."""
    chosen = {node for node in graph.nodes if node.op in CONVOLUTIONS and wanted(node)}
    if not chosen:
        return graph

    def rule(node: Node, new: Renamed) -> Node | None:
        inputs = [new[x] for x in node.inputs]
        # Grouped ones gain too little to pay for a transpose.
        if node in chosen and (node.attrs["groups"] == 1 or _was_last(inputs[0])):
            x, kernel = (permuted(x, _last(x.rank)) for x in inputs)
            return move_axis(_convolved(node, x, kernel), -1, 1)
        if node.op == "transpose":
            return permuted(inputs[0], node.attrs["axes"])
        if node.op in ("window", "cast", "reduce") and _is_pooled(node, inputs[0]):
            return pooled(node, inputs[0].inputs[0], tuple(inputs[0].attrs["axes"]))
        if node.rank >= 3 and any(map(_was_last, inputs)):
            return _sunk(node, inputs)
        return None

    return Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, rule))


def _last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def _was_last(x: Node) -> bool:
    return x.op == "transpose" and tuple(x.attrs["axes"]) == (0, x.rank - 1, *range(1, x.rank - 1))


def _is_pooled(node: Node, x: Node) -> bool:
    """Whether it takes windows of a channels-last image, or works on those windows."""
    if x.op != "transpose":
        return False
    source = x.inputs[0].inputs[0] if x.inputs[0].op == "cast" else x.inputs[0]
    return source.op == "window" or (node.op == "window" and _was_last(x))


def pooled(node: Node, source: Node, axes: tuple[int, ...]) -> Node:
    """A cast, window or reduction of `permute(source, axes)`, with the transpose after it."""
    attrs = node.attrs
    if node.op == "cast":
        return permute(cast(source, node.dtype), axes)
    if node.op == "window":
        sizes = node.shape[-1], attrs["stride"], attrs["dilation"]
        return permute(window(source, axes[attrs["axis"]], *sizes), (*axes, len(axes)))
    folded = [axes[axis] for axis in attrs["axes"]]
    kept = [axis for axis in axes if axis not in folded]
    return permute(fold(attrs["fn"], source, folded), [*map(sorted(kept).index, kept)])


def permuted(x: Node, axes: tuple[int, ...]) -> Node:
    """As `permute`, but it merges with a transpose and passes under a broadcast."""
    if x.op == "transpose":
        return permute(x.inputs[0], [x.attrs["axes"][axis] for axis in axes])
    if x.op == "broadcast":
        return expand(permute(x.inputs[0], axes), tuple(x.shape[axis] for axis in axes))
    return permute(x, axes)


def _sunk(node: Node, inputs: list[Node]) -> Node | None:
    """The node on channels-last inputs, with the transpose after it."""
    axes = _last(node.rank)
    if PRIMITIVES[node.op].kind == "map":
        shape = tuple(node.shape[axis] for axis in axes)
        moved = Node(node.op, [permuted(x, axes) for x in inputs], shape, node.dtype, node.attrs)
    elif node.op == "concatenate":
        axis = axes.index(node.attrs["axis"])
        moved = concatenate([permuted(x, axes) for x in inputs], axis=axis)
    else:
        return None
    return move_axis(moved, -1, 1)


def _convolved(node: Node, x: Node, kernel: Node) -> Node:
    attrs = {**node.attrs, "channels_last": True}
    if node.op == "conv" and x.shape[-1] < _RUN and attrs["groups"] == 1:
        # The taps along the last spatial axis become channels.
        stride, pad, gap = (attrs[name][-1] for name in ("strides", "padding", "dilation"))
        # Stored with a power of two of channels, the pixels can be moved as vectors.
        width = 1 << (x.shape[-1] - 1).bit_length()
        x = padded(x, 0, [(0, 0, 0)] * (x.rank - 2) + [(pad, pad, 0), (0, 0, 0)])
        x, kernel = _in_runs(x, width), _in_runs(kernel, width)
        x = x.flagged(Flag.ROOT) if x.op == "concatenate" else x
        x = move_axis(window(x, x.rank - 2, kernel.shape[-2], stride, gap), -1, -2)
        x = _in_runs(reshape_to(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])))
        kernel = _in_runs(
            reshape_to(kernel, (*kernel.shape[:-2], 1, kernel.shape[-2] * kernel.shape[-1]))
        )
        for name, plain in (("strides", 1), ("padding", 0), ("dilation", 1)):
            attrs[name] = (*attrs[name][:-1], plain)
    shape = tuple(node.shape[axis] for axis in _last(node.rank))
    return Node(node.op, (x, kernel), shape, node.dtype, attrs)


def _in_runs(x: Node, run: int = _ALIGNED_RUN) -> Node:
    return padded(x, 0, [(0, 0, 0)] * (x.rank - 1) + [(0, -x.shape[-1] % run, 0)])
