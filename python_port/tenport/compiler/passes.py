"""The passes, in order."""

from collections.abc import Iterable
from dataclasses import replace

from tenport.compiler.anchors import join_epilogues
from tenport.compiler.buffer_assignment import moved, plan_body, plan_memory
from tenport.compiler.channels_last import to_channels_last
from tenport.compiler.fuse import schedule
from tenport.compiler.in_place import past_writes, write_in_place
from tenport.compiler.loops import unroll
from tenport.compiler.patterns import apply, past_reshapes
from tenport.compiler.plan import LibraryStep, Place, Plan, RegionStep, Step, Target
from tenport.compiler.reorder import reorder
from tenport.compiler.rewrites import epilogues, precision
from tenport.compiler.simplify import expand, simplify
from tenport.compiler.split import split_concatenations, split_reductions
from tenport.dtypes import f32, u8
from tenport.graph import Graph, Node, Renamed, placeholder, rewrite
from tenport.ops.primitives import PRIMITIVES
from tenport.regions import regions_of


def make_plan(graph: Graph, target: Target, donated: frozenset[int]) -> Plan:
    """Plans a graph that has been simplified."""
    return plan_memory(*_scheduled(graph, target, donated), donated, target)


def _scheduled(graph: Graph, target: Target, donated: Iterable[int]) -> tuple[Graph, list[Step]]:
    if target.unroll > 1 and (unrolled := unroll(graph, target.unroll)) is not graph:
        graph = simplify(unrolled)
    if (relaid := to_channels_last(graph, target.channels_last)) is not graph:
        graph = simplify(relaid)
    if target.fast_tf32 and (in_parts := apply(precision.TABLE, graph)) is not graph:
        graph = simplify(in_parts)
    graph = expand(graph, target.keeps)
    if target.epilogues:
        graph = apply(epilogues.TABLE, graph)
    graph = write_in_place(_store_numbers(split_reductions(graph, target)), donated)
    if target.buffers:
        graph = split_concatenations(graph, target.buffers - 1)
    results = {*map(past_reshapes, graph.outputs)}
    steps = reorder(join_epilogues(schedule(graph, target), results, target))
    return graph, [
        _planned(step, target) if isinstance(step, LibraryStep) and regions_of(step.node) else step
        for step in steps
    ]


def _planned(step: LibraryStep, target: Target) -> RegionStep:
    """Plans the regions of a node. Some results take the places of inputs: for a loop, all."""
    node, regions = step.node, regions_of(step.node)
    slots = [y or placeholder(*type_) for y, type_ in zip(step.results, node.parts)]
    aliases = {i: i for i in range(len(slots))} if node.op == "loop" else _passed_on(node)
    rest = [i for i in range(len(node.inputs)) if i not in aliases.values()]
    plans, target = [], _in_loop(target) if node.op == "loop" else target
    for region in regions:
        first = [
            region.inputs[aliases[i]] if i in aliases else placeholder(*type_)
            for i, type_ in enumerate(node.parts)
        ]
        graph = Graph([*first, *(region.inputs[i] for i in rest)], region.outputs)
        plans.append(plan_body(*_scheduled(graph, target, range(len(slots))), target))

    inputs = tuple(step.inputs[i] for i in rest)
    size = max(plan.arena_bytes for plan in plans)
    scratch = [placeholder((size,), u8)] * bool(size)
    words = list(dict.fromkeys(x for plan in plans for x in plan.scalars))
    words = [*slots, *inputs, *words, *scratch]
    bodies = []
    for plan in plans:
        own = [*range(len(plan.tensors)), *map(words.index, (*plan.scalars, *scratch))]
        bodies.append(moved(plan, [Place(word, 0) for word in own]))
    overwrites = tuple((slots[i], step.inputs[at]) for i, at in aliases.items())
    return RegionStep(node, inputs, (*slots, *scratch), overwrites, tuple(bodies), tuple(words))


def _in_loop(target: Target) -> Target:
    def keeps(node: Node) -> bool:
        is_product = node.op == "matmul" and node.dtype is f32
        is_small = is_product and node.size * node.inputs[0].shape[-1] <= target.fused_in_loops
        return not is_small and target.keeps(node)

    return replace(target, keeps=keeps) if target.fused_in_loops else target


def _passed_on(branch: Node) -> dict[int, int]:
    """For each result that one side takes from an input, whole or updated, that input."""
    found: dict[int, int] = {}
    for region in regions_of(branch):
        position = {x: at for at, x in enumerate(region.inputs) if at}
        for i, result in enumerate(region.outputs):
            at = position.get(past_writes(result))
            if at and i not in found and at not in found.values():
                found[i] = at
    return found


def _store_numbers(graph: Graph) -> Graph:
    """A run-time number is passed by value. Where one must be in memory, a copy of it is."""

    def stored(node: Node) -> Node:
        if past_reshapes(node).op not in ("number", "scalar"):
            return node
        return Node("reverse", (node,), node.shape, node.dtype, {"axes": ()})

    def rule(node: Node, new: Renamed) -> Node | None:
        if PRIMITIVES[node.op].kind != "library":
            return None
        return node.with_inputs([stored(new[x]) for x in node.inputs])

    return Graph(graph.inputs, [stored(x) for x in rewrite(graph.nodes, graph.outputs, rule)])
