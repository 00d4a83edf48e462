"""The gradient products of a bf16 product, in bf16.

Nx keeps every cotangent in f32, so the backward pass of a mixed-precision model would never reach
the tensor cores. Here the cotangent of a bf16 product is rounded as that product was, which is what
Tenport's own gradients and PyTorch's autocast do. In f16, small cotangents would underflow.
"""

from collections import defaultdict

from tenport.dtypes import bf16, f32
from tenport.graph import Graph, Node, Renamed, rewrite
from tenport.ops.build import cast
from tenport.ops.products import product

_VIEWS = ("reshape", "transpose")
# A product with fewer multiplications gains too little.
_LEAST_WORK = 1 << 26


def _source(x: Node) -> Node:
    """Past views, and past the widening of bf16."""
    while x.op in _VIEWS or (x.op == "cast" and x.inputs[0].dtype is bf16 and x.dtype is f32):
        x = x.inputs[0]
    return x


def narrowed(x: Node) -> Node:
    """The cast goes under the views, so that two products can share it."""
    if x.op in _VIEWS:
        return Node(x.op, [narrowed(x.inputs[0])], x.shape, bf16, x.attrs, flag=x.flag)
    return x.inputs[0] if x.op == "cast" and x.inputs[0].dtype is bf16 else cast(x, bf16)


def _backward_products(graph: Graph) -> set[Node]:
    """One operand is a bf16 product's. The other has that product's size, and comes after it."""
    # Sets of bf16 products, with a bit for each.
    upstream: dict[Node, int] = {}
    readers: defaultdict[tuple[Node, int], int] = defaultdict(int)
    found, bit = set(), 1
    for y in graph.nodes:
        upstream[y] = 0
        for x in y.inputs:
            upstream[y] |= upstream[x]
        if y.op != "matmul" or y.size * y.inputs[0].shape[-1] < _LEAST_WORK:
            continue
        if y.dtype is bf16:
            upstream[y] |= bit
            for x in y.inputs:
                readers[_source(x), y.size] |= bit
            bit <<= 1
        elif y.dtype is f32:
            for x, g in (y.inputs, y.inputs[::-1]):
                if readers[_source(x), g.size] & upstream[g]:
                    found.add(y)
    return found


def round_cotangents(graph: Graph) -> Graph:
    """Gives the same graph if it has none."""
    if not (chosen := _backward_products(graph)):
        return graph

    def rule(y: Node, new: Renamed) -> Node | None:
        if y not in chosen:
            return None
        a, b = (narrowed(new[x]) for x in y.inputs)
        return cast(product(a, b), f32)

    return Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, rule))
