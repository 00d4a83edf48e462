"""Merges products that share their left operand, such as those for queries, keys and values.

The merged product needs its weights side by side, which is a copy. So products are merged only
where that copy is short-lived or small:

- A tall product hides the time to make the copy on every call, in working memory.
- In a loop the copy is made once a call, ahead of the loop.
- Captured weights are joined once and kept, up to a fixed size for the whole graph.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tenport.compiler.patterns import past_reshapes
from tenport.compiler.rewrites.epilogues import bias_along
from tenport.graph import Flag, Graph, Node, Renamed, rewrite
from tenport.ops.build import add, full, reshape_to
from tenport.ops.layout import concatenate, cut_axis
from tenport.ops.primitives import PRIMITIVES
from tenport.ops.products import flip
from tenport.regions import all_nodes, everywhere, regions_of

_TALL_ROWS = 4096
# Products with more weights than this fill the device well enough apart.
_GROUP_BYTES = 16 << 20
# What may be copied for a whole graph: this many bytes, or in loops this share of its tensors.
_KEPT_BYTES, _SHARE_IN_LOOPS = 32 << 20, 1 / 8
# Kernels read a slice of the result in vectors, so it must start at a multiple of this.
_ALIGNED_COLUMNS = 8


class _Layer(NamedTuple):
    product: Node
    bias: Node | None
    # The product, or its sum with the bias.
    result: Node

    @property
    def weights(self) -> Node:
        """As they lie in memory."""
        b = self.product.inputs[1]
        return b.inputs[0] if b.op == "transpose" else b


# A user of None is an output of the graph.
_Users = dict[Node, list[Node | None]]


def _readers(x: Node, users: _Users) -> list[tuple[Node, Node | None]]:
    """Each user past any reshapes, after the node that it reads."""
    return [
        pair
        for user in users[x]
        for pair in (_readers(user, users) if user and user.op == "reshape" else [(x, user)])
    ]


def _is_given(x: Node, casts: bool) -> bool:
    return x.op in ("input", "constant") or (casts and x.op == "cast" and x.inputs[0].op == "input")


def _layer(product: Node, users: _Users, casts: bool) -> _Layer | None:
    """None if the result is better stored whole, or goes into an epilogue."""
    layer, found = _Layer(product, None, product), _readers(product, users)
    (mine, user), *others = found
    if user and user.op == "add" and not others:
        term = user.inputs[user.inputs[0] is mine]
        if (bias := bias_along(term, product, 1)) and _is_given(past_reshapes(bias), casts):
            layer, found = _Layer(product, bias, user), _readers(user, users)

    def reads_views(x: Node | None) -> bool:
        if x is None or x.op in ("add", "relu"):
            return False
        return x.op.startswith("attention") or PRIMITIVES[x.op].kind != "library"

    return layer if all(reads_views(user) for _, user in found) else None


def _groups(graph: Graph, casts: bool) -> list[list[_Layer]]:
    users: defaultdict[Node, list[Node | None]] = defaultdict(list)
    for x in graph.outputs:
        users[x].append(None)
    for user in graph.nodes:
        for x in user.inputs:
            users[x].append(user)
    groups: defaultdict[Hashable, list[_Layer]] = defaultdict(list)
    for x in graph.nodes:
        is_aligned = x.op == "matmul" and x.rank == 2 and x.shape[1] % _ALIGNED_COLUMNS == 0
        if is_aligned and (layer := _layer(x, users, casts)) and _is_given(layer.weights, casts):
            a, b = x.inputs
            groups[a, b.op, layer.weights.op, x.attrs["tf32"]].append(layer)
    return [group for group in groups.values() if len(group) > 1]


def _merged(group: list[_Layer], a: Node, is_transient: bool) -> list[Node]:
    first, widths = group[0].product, [layer.product.shape[1] for layer in group]
    is_flipped = first.inputs[1].op == "transpose"
    b = concatenate([layer.weights for layer in group], axis=0 if is_flipped else 1)
    b = b.flagged(Flag.TRANSIENT) if is_transient else b
    shape = (first.shape[0], sum(widths))
    y = Node("matmul", (a, flip(b) if is_flipped else b), shape, first.dtype, first.attrs)
    if any(layer.bias for layer in group):
        y = add(
            y,
            concatenate(
                [
                    x.bias or full((n,), -0.0 if y.dtype.is_float else 0, y.dtype)
                    for x, n in zip(group, widths)
                ]
            ),
        )
    return [
        reshape_to(cut_axis(y, 1, sum(widths[:i]), widths[i]), layer.result.shape)
        for i, layer in enumerate(group)
    ]


def merge_siblings(graph: Graph, casts: bool = False) -> Graph:
    """With `casts`, weights may be arguments in another dtype."""
    loops = [(x, regions_of(x)[0]) for x in all_nodes(graph) if x.op == "loop"]
    invariant = {x for loop, body in loops for x in body.inputs[len(loop.parts) :]}
    tensors = sum(x.nbytes for x in graph.nodes if x.op in ("input", "constant"))
    room = {"kept": _KEPT_BYTES, "loops": max(_KEPT_BYTES, _SHARE_IN_LOOPS * tensors)}

    def in_region(region: Graph) -> Graph:
        chosen: dict[Node, tuple[list[_Layer], bool]] = {}
        # Queries, keys and values come before the larger pairs, such as gate and up.
        for group in sorted(_groups(region, casts), key=_bytes):
            size, first = _bytes(group), group[0]
            if size > _GROUP_BYTES:
                break
            kind = "kept" if first.weights.op == "constant" else None
            kind = "loops" if all(layer.weights in invariant for layer in group) else kind
            if kind and size <= room[kind]:
                room[kind] -= size
            elif first.product.shape[0] >= _TALL_ROWS and kind != "loops":
                kind = None
            else:
                continue
            chosen |= {layer.result: (group, kind != "kept") for layer in group}
        if not chosen:
            return region
        results: dict[Node, Node] = {}

        def rule(x: Node, new: Renamed) -> Node | None:
            if x in chosen and x not in results:
                group, is_transient = chosen[x]
                merged = _merged(group, new[group[0].product.inputs[0]], is_transient)
                results.update(zip((layer.result for layer in group), merged))
            return results.get(x)

        return Graph(region.inputs, rewrite(region.nodes, region.outputs, rule))

    return everywhere(in_region)(graph)


def _bytes(group: list[_Layer]) -> int:
    return sum(layer.weights.nbytes for layer in group)
