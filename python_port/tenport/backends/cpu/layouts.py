"""Keeps work in the order that its operands lie in, and transposes in tiles where it cannot."""

from tenport.backends.cpu.kernels.transpose import extents
from tenport.compiler.channels_last import permuted, pooled
from tenport.compiler.patterns import past_reshapes
from tenport.compiler.plan import Target
from tenport.compiler.roots import is_buffer, strided_view
from tenport.graph import Graph, Node, Renamed, rewrite
from tenport.ops.build import permute, reshape_to
from tenport.ops.primitives import PRIMITIVES, Primitive
from tenport.regions import regions_of

# A dense copy of a view whose last axis is not the one that is contiguous.
PRIMITIVES["tiled_transpose"] = Primitive("library")

# Below these, a fused kernel's strided loads do as well.
_LEAST_SIZE, _LEAST_EXTENT = 1 << 12, 8


def _has_windows(x: Node) -> bool:
    while x.op in ("transpose", "cast"):
        x = x.inputs[0]
    return x.op == "window"


def before_transposing(node: Node) -> Node:
    """The node with a transpose of its operands moved to its result, where that can be done.

    So a convolution's channels stay last through norms, activations, joins and pooling.
    """
    if node.flag or not node.inputs:
        return node
    if node.op == "transpose":
        return permuted(x, node.attrs["axes"]) if (x := node.inputs[0]).op == "transpose" else node
    is_map = PRIMITIVES[node.op].kind == "map" and node.op != "check"
    operands = node.inputs if is_map or node.op == "concatenate" else node.inputs[:1]
    orders = {x.op == "transpose" and x.attrs["axes"] for x in operands if x.op != "broadcast"}
    if len(orders) != 1 or not (axes := orders.pop()):
        return node
    if axes[-1] == len(axes) - 1 and not _has_windows(operands[0]):
        return node
    back = tuple(map(axes.index, range(len(axes))))
    inputs, attrs = [permuted(x, back) for x in operands], dict(node.attrs)
    if node.op in ("window", "reduce"):
        return pooled(node, inputs[0], axes)
    if node.op == "concatenate":
        attrs["axis"] = axes[attrs["axis"]]
    elif node.op == "slice":
        inputs += [node.inputs[1 + axis] for axis in back]
        attrs = {name: tuple(attrs[name][axis] for axis in back) for name in ("lengths", "strides")}
    elif not is_map:
        return node
    shape = tuple(node.shape[axis] for axis in back)
    return permute(Node(node.op, inputs, shape, node.dtype, attrs), axes)


def is_worth_tiling(x: Node) -> bool:
    if x.size < _LEAST_SIZE or x.op != "transpose" or (view := strided_view(x)) is None:
        return False
    strides = [stride for stride, size in zip(view.strides, view.shape) if size > 1]
    return min(extents(view)) >= _LEAST_EXTENT and strides[-1] > 1 and x.size <= view.base.size


def _follows_product(x: Node, steps: int = 8) -> bool:
    x = past_reshapes(x)
    if PRIMITIVES[x.op].kind == "map" and steps:
        return any(_follows_product(y, steps - 1) for y in x.inputs)
    return x.op == "tiled_product"


def _is_stored_anyway(x: Node) -> bool:
    """Other work is left to fuse with what follows its transpose, and takes no memory."""
    while PRIMITIVES[x.op].kind == "view":
        x = x.inputs[0]
    return is_buffer(x) or _follows_product(x)


def tile_transposes(graph: Graph, target: Target) -> Graph:
    """Gives a kernel of its own to each large transpose that is not read where it lies."""
    copies: dict[Node, Node] = {}

    def dense(x: Node) -> Node:
        if (base := past_reshapes(x)) not in copies:
            copy = Node("tiled_transpose", (base,), base.shape, base.dtype, {"name": "transpose"})
            copies[base] = copy if is_worth_tiling(base) else base
        return x if copies[base] is base else reshape_to(copies[base], x.shape)

    def operand(node: Node, position: int) -> Node:
        x = node.inputs[position]
        if past_reshapes(x).op != "transpose" or (node.op == "gather" and position == 0):
            return x
        if PRIMITIVES[node.op].kind != "library":
            return dense(x) if _is_stored_anyway(past_reshapes(x).inputs[0]) else x
        view = None if regions_of(node) else strided_view(x)
        return x if view and target.reads(node, position, view) else dense(x)

    def rule(node: Node, new: Renamed) -> Node | None:
        if not node.inputs or PRIMITIVES[node.op].kind == "view":
            return None
        node = node.with_inputs([new[x] for x in node.inputs])
        return node.with_inputs([operand(node, i) for i in range(len(node.inputs))])

    return Graph(graph.inputs, [dense(x) for x in rewrite(graph.nodes, graph.outputs, rule)])
