"""Large f32 products as two on TF32 tensor cores, where one operand has just been rounded to half.

Nx takes the gradient of an f16 model in f32, so every product in it is of this kind.
TF32 holds the half operand exactly, and the other as the sum of two parts, to within 3 ulps.
"""

from tenport.compiler.patterns import Match, Rewrite, node
from tenport.dtypes import f32, u32
from tenport.graph import Node
from tenport.ops.build import add, binary, compare, sub, where
from tenport.ops.elementwise import bitcast
from tenport.ops.products import product

# With a shorter side, memory bounds the product, and the parts would only add to its traffic.
_SHORTEST_SIDE = 512
_TF32_BITS = 0xFFFFE000
_VIEWS = ("reshape", "transpose")


def _past_views(x: Node) -> Node:
    while x.op in _VIEWS:
        x = x.inputs[0]
    return x


def _is_rounded(x: Node) -> bool:
    """Half values that were given are exact. Beside those, f32's own rounding is all there is."""
    if (x := _past_views(x)).op != "cast" or not x.inputs[0].dtype.is_half:
        return False
    return _past_views(x.inputs[0]).op not in ("input", "constant")


def _parts(x: Node) -> list[Node]:
    """Both have the sign of `x`, and are 0 only if it is. So an infinity multiplies as it would."""
    if x.op in _VIEWS:
        return [x.with_inputs([part]) for part in _parts(x.inputs[0])]
    below = binary("bitwise_and", sub(bitcast(x, u32), 1), _TF32_BITS)
    high = where(compare("equal", x, 0), x, bitcast(below, f32))
    return [sub(x, high), high]


def _is_large(y: Node) -> bool:
    is_full = y.dtype is f32 and not y.attrs["tf32"]
    return is_full and min(*y.shape[-2:], y.inputs[0].shape[-1]) >= _SHORTEST_SIDE


def _in_parts(match: Match) -> Node | None:
    a, b = match.root.inputs
    match _is_rounded(a), _is_rounded(b):
        case True, True:
            return product(a, b, tf32=True)
        case True, False:
            return add(*(product(a, part, tf32=True) for part in _parts(b)))
        case False, True:
            return add(*(product(part, b, tf32=True) for part in _parts(a)))
    return None


TABLE = [Rewrite(node("matmul", where=_is_large), _in_parts)]
