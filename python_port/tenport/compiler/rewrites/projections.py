"""Puts the gradients of queries, keys and values side by side, for one product to take back.

A `joined` attention gradient has one result, `[batch * tokens, 3 * heads * dim]`. Where one product
made the three, that spares a copy. Where three did, their six gradient products become two.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable

from tenport.compiler.patterns import Match, Rewrite, apply, count_uses, is_float_cast, node
from tenport.compiler.roots import strided_view
from tenport.compiler.simplify import simplify, uniform_value
from tenport.graph import Flag, Graph, Node, Renamed, rewrite, several
from tenport.ops.build import full, reshape_to
from tenport.ops.layout import concatenate, cut_axis
from tenport.ops.products import flip, product


def _thirds(x: Node) -> list[Node]:
    width = x.shape[1] // 3
    return [cut_axis(x, 1, i * width, width) for i in range(3)]


def _join(match: Match) -> list[Node] | None:
    x = match.root
    if x.parts != x.parts[:1] * 3:
        return None
    shape, dtype = x.parts[0]
    types = [((shape[0] * shape[1], 3 * shape[2] * shape[3]), dtype)]
    (joined,) = several(x.op, x.inputs, types, {**x.attrs, "joined": True})
    return [reshape_to(third, shape) for third in _thirds(joined)]


def _as_third(x: Node) -> tuple[Node, int] | None:
    """The joined gradient of which `x` is a third, with a row for each token, and which third."""
    view = strided_view(reshape_to(x, (x.size // x.shape[-1], x.shape[-1])))
    if view is None or view.base.op != "part" or "joined" not in view.base.inputs[0].attrs:
        return None
    (rows, columns), (at, rest) = view.base.shape, divmod(view.offset, x.shape[-1])
    is_third = view.shape == (rows, columns // 3) and view.strides == (columns, 1) and not rest
    return (view.base, at) if is_third else None


_terms = [node("put_slice", where=lambda x: uniform_value(x.inputs[0]) == 0) for _ in range(3)]


def _whole(match: Match) -> Node | None:
    """The gradient of a tensor that was cut in three."""
    found, shape = {}, match.root.shape
    for _, values, *_, start in (match[term].inputs for term in _terms):
        third = _as_third(values) if values.shape[:-1] == shape[:-1] else None
        if third is None or uniform_value(start) != third[1] * values.shape[-1]:
            return None
        found[third[1]] = third[0]
    is_whole = len(found) == 3 and len({*found.values()}) == 1 and found[0].size == match.root.size
    return reshape_to(found[0], shape) if is_whole else None


def _sums(graph: Graph) -> dict[Node, Node]:
    """For each node, the largest sum of which it is a term that nothing else reads."""
    uses, sums = count_uses(graph), dict[Node, Node]()
    for y in reversed(graph.nodes):
        if y.op in ("add", "reshape") or is_float_cast(y):
            sums |= {x: sums.get(y, y) for x in y.inputs if uses[x] == 1}
    return sums


def _merge_products(graph: Graph) -> Graph:
    sums = _sums(graph)
    trios: defaultdict[tuple[int, Node, Hashable], dict[int, Node]] = defaultdict(dict)
    for y in (y for y in graph.nodes if y.op == "matmul" and y.rank == 2):
        a, b = y.inputs
        if y in sums and (third := _as_third(a)):
            trios[0, third[0], (sums[y], y.shape)][third[1]] = y
        elif third := _as_third(b):
            trios[1, third[0], a][third[1]] = y
    chosen = {
        y: (key, trio) for key, trio in trios.items() if len(trio) == 3 for y in trio.values()
    }
    by_weights: dict[Hashable, list[Node]] = {}

    def rule(y: Node, new: Renamed) -> Node | None:
        if y not in chosen:
            return None
        key, trio = chosen[y]
        side, joined, _ = key
        if side == 1:
            if key not in by_weights:
                by_weights[key] = _thirds(product(new[y.inputs[0]], new[joined]))
            return by_weights[key][next(at for at in trio if trio[at] is y)]
        # The last term stands for all three.
        if any(other.order > y.order for other in trio.values()):
            return full(y.shape, -0.0, y.dtype)
        weights = concatenate([flip(new[trio[at].inputs[1]]) for at in range(3)], axis=1)
        return product(new[joined], flip(weights.flagged(Flag.TRANSIENT)))

    return Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, rule))


def join_gradients(graph: Graph, suits: Callable[[Node], bool]) -> Graph:
    """`suits` says whether the device has a kernel for an attention gradient."""
    joined = apply([Rewrite(node("attention_gradient", where=suits), _join)], graph)
    if joined is graph:
        return graph
    whole = Rewrite(node("add", node("add", *_terms[:2]), _terms[2]), _whole)
    return simplify(_merge_products(apply([whole], simplify(joined))))
