"""Chooses the roots: the nodes that are computed once. All others are inlined where used.

A root is not always written to memory. If the fuser puts all of its users in its own kernel, it
lives in a register. A node with the flag `ROOT` is always one.
"""

from collections import Counter
from dataclasses import dataclass, field

from tenport.compiler import expr as E
from tenport.compiler.lower import Lowering
from tenport.compiler.patterns import count_uses, past_reshapes
from tenport.compiler.plan import Target, View
from tenport.graph import Flag, Graph, Node, exact
from tenport.ops.primitives import PRIMITIVES
from tenport.regions import regions_of

# With several users, a node is computed again in each while it stays within both of these: its
# cost, and the bytes that it reads over the bytes that it would take. This is what keeps a
# training step from saving f32 intermediates for the backward pass.
_RECOMPUTE_COST = 32
_RECOMPUTE_READS = 1.25
# A node that is broadcast to this many elements is computed once, unless it is this cheap.
_REPEATED_SIZE = 1 << 14
_REPEATED_COST = 6
# So is one that is cut into more slices than this, each of which would be a copy of its code.
_MANY_SLICES = 32
# A node of which no more than this share is read, as a row of a mask, is computed only there.
_BARELY_READ = 1 / 8
# Bounds on any inlined expression.
_MAX_COST = 160
_MAX_DEPTH = 48
_MAX_READS = 24
_MAX_NUMBERS = 32
# A concatenation may pass them by this factor.
_WIDEST_JOIN = 3
# In a graph with more different literals than this, those with few uses are passed by value.
_MANY_LITERALS = 256
_FEW_USES = 16


def is_buffer(node: Node) -> bool:
    """Whether the node is in memory whatever the fuser does."""
    return node.op in ("input", "constant", "part") or PRIMITIVES[node.op].kind == "library"


def passed_by_value(graph: Graph) -> set[Node]:
    """The literals that tell one round of an unrolled loop from the next, such as slices' starts.

    With these as operands, the rounds have equal kernels, which compile once.
    """
    literals = [node for node in graph.nodes if node.op == "literal"]
    values = [(node.dtype, exact(node.attrs["value"])) for node in literals]
    if len(set(values)) <= _MANY_LITERALS:
        return set()
    uses, total = count_uses(graph), Counter[object]()
    for node, value in zip(literals, values):
        total[value] += uses[node]
    return {node for node, value in zip(literals, values) if total[value] <= _FEW_USES}


@dataclass
class _Inlined:
    cost: int = 0
    depth: int = 0
    reads: dict[Node, int] = field(default_factory=dict)
    # The operands that are passed by value.
    numbers: frozenset[Node] = frozenset()


def _inline(node: Node, inlined: dict[Node, _Inlined]) -> _Inlined:
    mine = _Inlined(PRIMITIVES[node.op].cost)
    for part in (inlined[x] for x in node.inputs if not x.weak):
        mine.cost += part.cost
        mine.depth = max(mine.depth, part.depth + 1)
        mine.numbers |= part.numbers
        for source, count in part.reads.items():
            count = min(count, node.size * source.dtype.size)
            mine.reads[source] = max(count, mine.reads.get(source, 0))
    return mine


def _load(inlined: _Inlined) -> float:
    """The share that an expression takes of the tightest of its bounds."""
    return max(
        inlined.cost / _MAX_COST,
        len(inlined.reads) / _MAX_READS,
        len(inlined.numbers) / _MAX_NUMBERS,
    )


def choose_roots(
    graph: Graph, target: Target, by_value: set[Node]
) -> tuple[set[Node], dict[Node, tuple[View, ...]]]:
    """The roots, and how each library node reads its inputs."""
    barely_read = _barely_read(graph)
    views = {
        node: tuple(_operand(node, i, target, barely_read) for i in range(len(node.inputs)))
        for node in graph.nodes
        if PRIMITIVES[node.op].kind == "library"
    }
    needed = [*map(past_reshapes, graph.outputs), *(v.base for vs in views.values() for v in vs)]
    needed += [node for node in graph.nodes if node.op == "overwrite" or node.flag is Flag.ROOT]
    needed += [past_reshapes(node.inputs[0]) for node in graph.nodes if node.op == "overwrite"]
    roots = {node for node in needed if not is_buffer(node)}
    users, repeated = _usage(graph, roots)
    slices = _count_slices(graph)

    inlined: dict[Node, _Inlined] = {}
    for node in graph.nodes:
        primitive = PRIMITIVES[node.op]
        if node.op in ("number", "scalar") or node in by_value:
            inlined[node] = _Inlined(numbers=frozenset({node}))
            continue
        if node.op == "concatenate" and _load(_inline(node, inlined)) > _WIDEST_JOIN:
            # A root keeps its inputs inlined, and a join has many. Each element computes them all.
            for x in node.inputs:
                if _load(inlined[x]) > _WIDEST_JOIN / len(node.inputs):
                    roots.add(base := past_reshapes(x))
                    inlined[x] = inlined[base] = _Inlined(reads={base: base.nbytes})
        if not is_buffer(node) and node not in roots:
            mine = _inline(node, inlined)
            shared = users[node] > 1 and (
                mine.cost > _RECOMPUTE_COST
                or sum(mine.reads.values()) > _RECOMPUTE_READS * max(node.nbytes, 64)
            )
            wasteful = shared or (node in repeated and mine.cost > _REPEATED_COST)
            wasteful = (wasteful and node not in barely_read) or slices[node] > _MANY_SLICES
            too_big = _load(mine) > 1 or mine.depth > _MAX_DEPTH
            if not (primitive.kind == "reduce" or too_big or (wasteful and primitive.cost)):
                inlined[node] = mine
                continue
            roots.add(node)
        inlined[node] = _Inlined(reads={node: node.nbytes})
    while target.buffers and _bound_reads(graph, roots, target.buffers - 1):
        pass
    return roots, views


def _bound_reads(graph: Graph, roots: set[Node], most: int) -> bool:
    """Adds roots until no node reads more than `most` tensors. Says whether it added any.

    A new root changes what its earlier users read, so the caller asks again.
    """
    before = len(roots)
    reads: dict[Node, frozenset[Node]] = {}

    def through(x: Node) -> frozenset[Node]:
        while x not in roots and _only_moves(x):
            x = x.inputs[0]
        return frozenset({x}) if x in roots or is_buffer(x) else reads[x]

    for node in graph.nodes:
        while not is_buffer(node):
            reads[node] = frozenset().union(*map(through, node.inputs))
            widest = max(node.inputs, key=lambda x: len(through(x)), default=node)
            if len(reads[node]) <= most or len(through(widest)) == 1:
                break
            # What lies under a broadcast is smaller than the broadcast.
            while _only_moves(widest):
                widest = widest.inputs[0]
            roots.add(widest)
    return len(roots) > before


def _only_moves(node: Node) -> bool:
    return node.op in ("broadcast", "reshape")


def _count_slices(graph: Graph) -> Counter[Node]:
    """Into how many pieces each node is cut in the end, seen through views."""
    slices: Counter[Node] = Counter()
    for node in reversed(graph.nodes):
        if PRIMITIVES[node.op].kind == "view":
            slices[node.inputs[0]] += max(slices[node], int(node.op == "slice"))
    return slices


def _barely_read(graph: Graph) -> set[Node]:
    """The elementwise nodes of which all users together ask for only a small part."""
    read, found = Counter({x: x.size for x in graph.outputs}), set()
    for node in reversed(graph.nodes):
        kind = PRIMITIVES[node.op].kind
        may_skip = kind == "map" and node.op != "check" and not node.flag
        if may_skip and read[node] <= _BARELY_READ * node.size:
            found.add(node)
        is_inlined = node in found or (kind == "view" and node.flag is not Flag.ROOT)
        for x in set(node.inputs):
            read[x] += read[node] if is_inlined else max(node.size, x.size)
    return found


def _usage(graph: Graph, roots: set[Node]) -> tuple[Counter[Node], set[Node]]:
    """How many nodes use each node, seen through views, and which are read many times over."""
    users: Counter[Node] = Counter()
    repeated: set[Node] = set()
    for node in reversed(graph.nodes):
        kind = PRIMITIVES[node.op].kind
        passes = kind == "view" and node not in roots
        for x in set(node.inputs):
            users[x] += users[node] if passes else 1
            grows = kind in ("view", "mix") and node.size >= max(_REPEATED_SIZE, 2 * x.size)
            if grows or (passes and node in repeated):
                repeated.add(x)
    return users, repeated


def _operand(node: Node, position: int, target: Target, barely_read: set[Node]) -> View:
    x = node.inputs[position]
    for base in () if regions_of(node) else _bases(x):
        view = strided_view(x, base)
        if view is not None and base not in barely_read and target.reads(node, position, view):
            return view
    return dense_view(past_reshapes(x), x.shape)


def _bases(x: Node) -> list[Node]:
    """What `x` may be a view of: the node under all its views, or else a transposed copy."""
    found = []
    while PRIMITIVES[x.op].kind == "view":
        found += [x] * (x.op == "transpose")
        x = x.inputs[0]
    return [x, *found[:0:-1]]


def dense_view(base: Node, shape: tuple[int, ...]) -> View:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return View(base, 0, shape, tuple(strides))


def strided_view(x: Node, last: Node | None = None) -> View | None:
    """`x` as an offset and strides into `last` or the node under its views, if it is regular."""
    axes = tuple(E.var(f"d{axis}", size) for axis, size in enumerate(x.shape))
    base, at, lowering = x, axes, Lowering(lambda node: node.op != "literal")
    while base is not last and PRIMITIVES[base.op].kind == "view":
        source = lowering.source_of(base, at)
        assert source is not None
        base, at = base.inputs[0], source
    terms, offset = E.terms_of(E.flatten(at, base.shape))
    regular = all(atom.op == "var" and weight > 0 for atom, weight in terms.items())
    if not regular or base.op in ("number", "scalar"):
        return None
    return View(base, offset, x.shape, tuple(terms.get(axis, 0) for axis in axes))
