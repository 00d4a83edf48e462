"""A product whose result is transposed swaps its operands, which kernels read in either order."""

from tenport.compiler.patterns import Match, Rewrite, node, used_once
from tenport.graph import Node
from tenport.ops.build import permute
from tenport.ops.primitives import PRIMITIVES
from tenport.ops.products import flip, product


def _is_computed(x: Node) -> bool:
    while PRIMITIVES[x.op].kind == "view" or x.op == "cast":
        x = x.inputs[0]
    return x.op not in ("input", "constant")


# Weights stay on the right, where a device may keep them packed.
_product = used_once(node("matmul", where=lambda y: _is_computed(y.inputs[1])))


def _swapped(match: Match) -> Node | None:
    y, axes = match[_product], match.root.attrs["axes"]
    rows, columns = y.rank - 2, y.rank - 1
    if axes[-1] != rows:
        return None
    swapped = product(flip(y.inputs[1]), flip(y.inputs[0]), y.attrs["tf32"])
    return permute(swapped, [{rows: columns, columns: rows}.get(axis, axis) for axis in axes])


TABLE = [Rewrite(node("transpose", _product), _swapped)]
