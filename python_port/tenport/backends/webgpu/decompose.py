"""Replaces the nodes that other devices take from a library, or compute in f64."""

import functools
from collections.abc import Callable

from tenport.backends.webgpu import ordering
from tenport.compiler.simplify import simplify
from tenport.dtypes import f32
from tenport.graph import Graph, Node, Renamed, rewrite
from tenport.ops import decompositions
from tenport.ops.decompositions.matrices import Counter
from tenport.ops.elementwise import erf_inv_through

_REWRITTEN: dict[str, Callable[..., Node]] = {
    "argsort": ordering.merge_sort,
    "sort_by_key": ordering.sort_by_key,
    "cumsum": ordering.running_sum,
    "erf_inv": functools.partial(erf_inv_through, f32),
}


def without_libraries(graph: Graph, count: Counter) -> Graph:
    defined: dict[Node, list[Node]] = {}

    def routines(node: Node, new: Renamed) -> Node | None:
        if node.op == "routine":
            inputs = [new[x] for x in node.inputs]
            defined[node] = decompositions.define(node.with_inputs(inputs), count)
        if node.op == "part" and node.inputs[0] in defined:
            found: Node = defined[node.inputs[0]][node.attrs["index"]]
            return found
        return None

    def others(node: Node, new: Renamed) -> Node | None:
        rewritten = _REWRITTEN.get(node.op)
        return rewritten(*(new[x] for x in node.inputs)) if rewritten else None

    if any(node.op == "routine" for node in graph.nodes):
        graph = simplify(Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, routines)))
    return Graph(graph.inputs, rewrite(graph.nodes, graph.outputs, others))
