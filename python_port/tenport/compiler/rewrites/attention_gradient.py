"""Finds the gradient of bf16 attention as Nx derives it, op by op and in f32.

Each of its three products becomes a result of one `attention_gradient`, which takes the cotangent
in bf16. The scores are then left with no reader but the forward pass, which fuses as usual.
"""

from functools import partial

from tenport import autodiff
from tenport.compiler.patterns import Match, Pattern, Rewrite, apply, node, one_of
from tenport.compiler.rewrites import attention
from tenport.compiler.rewrites.attention import EXP, PRODUCT, SCALE, SOFTMAX, TOTAL
from tenport.compiler.rewrites.backward import narrowed
from tenport.compiler.rewrites.numbers import Scaled, exactly
from tenport.compiler.simplify import simplify
from tenport.dtypes import bf16, f32
from tenport.graph import Graph, Node
from tenport.ops.build import cast, unary
from tenport.ops.products import flip

# The cotangent of the weights, and from it that of the scores.
_of_weights = node("matmul", where=lambda x: x.dtype is f32)
_slope = node("negate", node("divide", node("divide", exactly(1), TOTAL), TOTAL))
_of_total = node("multiply", attention.by_row("sum", node("multiply", _of_weights, EXP)), _slope)
_direct = node("divide", _of_weights, attention.along_rows(TOTAL))
_of_scores = node("multiply", node("add", _direct, attention.along_rows(_of_total)), EXP)
_scaled = Scaled(_of_scores)
_of_product = one_of(_scaled.pattern, _of_scores)


def _flipped(x: Pattern) -> Pattern:
    return node("transpose", x, where=lambda y: y.attrs["axes"] == (0, 1, 3, 2))


def _origin(x: Node) -> tuple[Node, list[int]]:
    """What `x` is a transpose of, past widening, and by which axes."""
    axes = list(range(x.rank))
    while x.op == "transpose" or (x.op == "cast" and x.dtype is f32):
        axes = [x.attrs["axes"][axis] for axis in axes] if x.op == "transpose" else axes
        x = x.inputs[0]
    return x, axes


def _gradient(match: Match, v: Node, g: Node, position: int) -> Node | None:
    """With respect to q, the transpose of k, or v."""
    product = match[PRODUCT]
    is_plain = product.rank == 4 and match.root.inputs[0].size == product.size
    if not (is_plain and product.dtype is bf16 and _origin(v)[0].dtype is bf16):
        return None
    operands = [unary("watch", x) for x in (*product.inputs, narrowed(v))]
    if (y := attention.attended(match, *operands)) is None or y.shape != g.shape:
        return None
    found = autodiff.pull_back([y], [narrowed(g)], operands)[position]
    return found and cast(found, f32)


def _through_scores(position: int, match: Match) -> Node | None:
    product, (g, values) = match[PRODUCT], match[_of_weights].inputs
    other = product.inputs[0] if position else flip(product.inputs[1])
    is_alike = match[_of_weights].shape == product.shape == match.operand(_of_product).shape
    if not is_alike or _scaled.factor(match) != SCALE.factor(match):
        return None
    if _origin(match.root.inputs[1]) != _origin(other):
        return None
    found = _gradient(match, flip(values), g, position)
    return found and (flip(found) if position else found)


def _of_values(values: dict[Node, Node], match: Match) -> Node | None:
    v = values.get(match[SOFTMAX])
    if v is None or match.root.dtype is not f32:
        return None
    return _gradient(match, v, match.root.inputs[1], 2)


def fuse_gradients(graph: Graph) -> Graph:
    """Gives the same graph if it has none."""
    products = [x for x in graph.nodes if x.op == "matmul" and x.rank == 4]
    if not {bf16, f32} <= {x.dtype for x in products}:
        return graph
    through = attention.is_transparent
    values: dict[Node, Node] = {}

    def note(match: Match) -> None:
        if match.root.dtype is bf16:
            values[match[SOFTMAX]] = match.root.inputs[1]

    table = [
        Rewrite(node("matmul", SOFTMAX), note, through),
        Rewrite(node("matmul", _of_product), partial(_through_scores, 0), through),
        Rewrite(node("matmul", _flipped(_of_product)), partial(_through_scores, 1), through),
        Rewrite(node("matmul", _flipped(SOFTMAX)), partial(_of_values, values), through),
    ]
    fused = apply(table, graph)
    return graph if fused is graph else simplify(apply(attention.TABLE, simplify(fused)))
