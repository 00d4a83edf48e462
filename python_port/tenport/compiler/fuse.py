"""Groups roots into kernels, and puts kernels and library calls in order.

Two roots share a kernel when they run over the same domain and each reads the other only at the
element, or the row, that it is working on. A group moves only where no step in between cares: a
root is hoisted no further than the last group that it depends on, and a group sinks to one that
comes before all of its readers. So no merge can make a cycle.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from tenport.compiler import expr as E
from tenport.compiler.expr import Expr
from tenport.compiler.lower import Lowering
from tenport.compiler.patterns import past_reshapes
from tenport.compiler.plan import (
    Kernel,
    KernelStep,
    LibraryStep,
    Operand,
    Step,
    Store,
    Target,
    needs,
)
from tenport.compiler.roots import choose_roots, is_buffer, passed_by_value
from tenport.compiler.split import runs_of
from tenport.graph import Flag, Graph, Node, parts_of
from tenport.ops.primitives import PRIMITIVES

_MAX_OPERANDS = 48
_MAX_WORK = 640
# A kernel over this many elements takes no longer than its launch.
_TINY = 4096
# How many of a tensor's latest readers are looked at.
_NEAR = 8


class _Domain:
    """The index space of a kernel: runs of axes, each kept (rows) or folded (columns)."""

    def __init__(self, runs: tuple[tuple[int, bool], ...]) -> None:
        self.runs = runs
        kept = tuple(size for size, folded in runs if not folded)
        folded = tuple(size for size, folded in runs if folded)
        self.rows, self.columns = math.prod(kept), math.prod(folded)
        self.run = 1 if runs[-1][1] else runs[-1][0]
        self.row = E.var("r", self.rows)
        sides = (
            iter(E.unflatten(self.row, kept)),
            iter(E.unflatten(E.var("c", self.columns), folded)),
        )
        at = tuple(next(sides[is_folded]) for _, is_folded in runs)
        self.element = E.flatten(at, tuple(size for size, _ in runs))

    def written_at(self, root: Node) -> Expr:
        return self.row if root.size == self.rows else self.element

    def computed_at(self, root: Node) -> Expr:
        return self.element if root.op == "reduce" else self.written_at(root)

    def joined(self, other: _Domain) -> _Domain | None:
        big, small = (self, other) if self.columns > 1 else (other, self)
        if small.columns > 1:
            return big if big.runs == small.runs else None
        return big if small.rows in (big.rows, big.rows * big.columns) else None


@dataclass(eq=False)
class _Group:
    position: int
    members: list[Node]
    # None for a step that nothing joins.
    domain: _Domain | None = None
    operands: set[Node] = field(default_factory=set)
    work: int = 0


def schedule(graph: Graph, target: Target) -> list[Step]:
    return _Fuser(graph, target).steps()


class _Fuser:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._by_value = passed_by_value(graph)
        self._roots, self._views = choose_roots(graph, target, self._by_value)
        self._by_value -= self._roots
        self._buffers = target.buffers
        self._results = set(map(past_reshapes, graph.outputs))
        self._groups: list[_Group] = []
        # What `remat` computes again must not move ahead of this position.
        self._floor = 0
        self._group_of: dict[Node, _Group] = {}
        self._readers: defaultdict[Node, list[Node]] = defaultdict(list)
        # For each root: what it loads, and where, in terms of its own flat index `i`.
        self._accesses: dict[Node, list[tuple[Node, Expr]]] = {}
        self._parts: dict[tuple[Node, int], Node] = {}
        for node in graph.nodes:
            if node.size == 0:
                continue
            if node.flag is Flag.BARRIER:
                self._floor = len(self._groups)
            if node in self._views:
                self._open(_Group(len(self._groups), [node]))
                for view in self._views[node]:
                    self._readers[view.base].append(node)
            elif node.op == "part":
                self._group_of[node] = self._group_of[node.inputs[0]]
                self._parts[node.inputs[0], node.attrs["index"]] = node
            elif node.op == "overwrite":
                self._open(_Group(len(self._groups), [node]))
                for source in needs(self._overwrite(node)):
                    self._readers[source].append(node)
            elif node in self._roots:
                self._place(node)
        self._gather_tiny()

    def _is_stored(self, node: Node) -> bool:
        return node in self._roots or is_buffer(node)

    def _open(self, group: _Group) -> None:
        self._groups.append(group)
        self._group_of[group.members[0]] = group

    def _place(self, root: Node) -> None:
        domain = _Domain(runs_of(root) if root.op == "reduce" else ((root.size, False),))
        size = domain.rows * domain.columns
        lowering = Lowering(self._is_stored, self._by_value)
        work = sum(1 for _ in E.walk([_lower(lowering, root, E.var("i", size))]))
        self._accesses[root] = lowering.accesses
        home = _Group(len(self._groups), [root], domain, set(lowering.operands), work)
        self._open(home)

        sources = [x for x in lowering.operands if x in self._group_of]
        producers = _latest_first([self._group_of[x] for x in sources])
        # A sibling reads the same large input, or part of the same product.
        large = [x for x in lowering.operands if x.size == size or x.op == "matmul"]
        shared = [x for x in large if x.size >= size and self._readers[x]]
        siblings = _latest_first([self._group_of[self._readers[x][-1]] for x in shared])
        for x in lowering.operands:
            self._readers[x].append(root)

        may_hoist = producers and producers[0].position >= self._floor
        if may_hoist and self._merge(producers[0], home, into=producers[0]):
            home = producers[0]
        elif domain.run > 1 and domain.columns > 1:
            home = self._beside_column_sums(home, shared, producers)
        for other in (*producers, *siblings):
            if other.members and other.position < home.position and self._may_sink(other, home):
                self._merge(other, home, into=home)

    def _beside_column_sums(
        self, home: _Group, shared: list[Node], producers: list[_Group]
    ) -> _Group:
        """Joins sums down one tensor that other readers part, as for a norm's weight and bias."""
        earliest = max([self._floor, *(group.position + 1 for group in producers)])
        readers = [self._group_of[root] for x in shared for root in self._readers[x][-_NEAR:]]
        for other in _latest_first(readers):
            is_alike = other.domain and home.domain and other.domain.runs == home.domain.runs
            fits = is_alike and earliest <= other.position < home.position
            if fits and self._merge(other, home, into=other):
                return other
        return home

    def _gather_tiny(self) -> None:
        """Tiny kernels that wait for no step, as for each batch norm's scale, share launches."""
        latest: dict[int, _Group] = {}
        for group in self._groups:
            domain = group.domain
            if not (group.members and domain and domain.columns == 1 and domain.rows <= _TINY):
                continue
            waits = any(self._group_of.get(x, group) is not group for x in group.operands)
            # A result may be written over an input that later steps still read.
            if waits or not self._results.isdisjoint(group.members):
                continue
            earlier = latest.get(domain.rows)
            if not (earlier and self._merge(earlier, group, into=earlier)):
                latest[domain.rows] = group

    def _may_sink(self, group: _Group, to: _Group) -> bool:
        readers = (self._group_of[r] for member in group.members for r in self._readers[member])
        return all(reader is group or reader.position >= to.position for reader in readers)

    def _merge(self, first: _Group, second: _Group, into: _Group) -> bool:
        domain = first.domain and second.domain and first.domain.joined(second.domain)
        if domain is None or first.work + second.work > _MAX_WORK:
            return False
        operands, members = first.operands | second.operands, first.members + second.members
        touched = operands.union(members)
        if len(touched) > _MAX_OPERANDS:
            return False
        if self._buffers and sum(map(self._is_stored, touched)) > self._buffers:
            return False
        for root in second.members:
            at = E.Substitution({"i": domain.computed_at(root)})
            for source, index in self._accesses[root]:
                if self._group_of.get(source) is first and at(index) is not domain.written_at(
                    source
                ):
                    return False
        work = first.work + second.work
        first.members, second.members = [], []
        into.members, into.domain, into.operands, into.work = members, domain, operands, work
        self._group_of.update(dict.fromkeys(members, into))
        return True

    def steps(self) -> list[Step]:
        """Last first, since a root may have no reader: a slice can miss a piece of a join."""
        needed, steps = set(self._results), []
        for group in reversed(self._groups):
            step: Step
            if group.members and not group.domain:
                step = self._alone(group.members[0])
            elif group.domain and not needed.isdisjoint(group.members):
                step = self._kernel(group, group.domain, needed)
            else:
                continue
            needed.update(needs(step))
            steps.append(step)
        return steps[::-1]

    def _overwrite(self, node: Node) -> KernelStep:
        lowering, update = Lowering(self._is_stored, self._by_value), node.inputs[1]
        at = E.unflatten(E.var("r", update.size), update.shape)
        place, value = lowering.target_of(node, at), lowering.value(update, at)
        stores = (Store(len(lowering.operands), place, value, True),)
        domain = _Domain(((update.size, False),))
        kernel = self._assemble(domain, lowering, stores, (node,))
        inputs, checks = tuple(lowering.operands), tuple(lowering.checks)
        label = "put_rows, in place" if "axes" in node.attrs else "put_slice, in place"
        old = () if node.flag is Flag.SCRATCH else ((node, past_reshapes(node.inputs[0])),)
        return KernelStep(kernel, inputs, (node,), checks, frozenset(), label, old)

    def _assemble(
        self,
        domain: _Domain,
        lowering: Lowering,
        stores: tuple[Store, ...],
        outputs: tuple[Node, ...],
    ) -> Kernel:
        operands = tuple(
            Operand(x.dtype, x.size, by_value=not self._is_stored(x))
            for x in (*lowering.operands, *outputs)
        )
        return Kernel(
            domain.rows, domain.columns, domain.run, operands, stores, len(lowering.checks)
        )

    def _alone(self, node: Node) -> Step:
        if node.op == "overwrite":
            return self._overwrite(node)
        results = [self._parts.get((node, i)) for i in range(len(node.parts))] or [node]
        if node.op == "custom":
            # A user's kernel writes every result, used or not.
            results = [self._parts.get((node, i), y) for i, y in enumerate(parts_of(node))]
            results = [y if y and y.size else None for y in results]
        return LibraryStep(node, self._views[node], tuple(results))

    def _kernel(self, group: _Group, domain: _Domain, needed: set[Node]) -> KernelStep:
        lowering = Lowering(self._is_stored, self._by_value)
        members = sorted(group.members, key=lambda node: node.order)
        for root in members:
            lowering.inside[root] = _lower(lowering, root, domain.computed_at(root))
        inputs = tuple(lowering.operands)
        outputs = tuple(root for root in members if root in needed)
        stores = tuple(
            Store(slot, domain.written_at(x), lowering.inside[x], x.size == domain.rows)
            for slot, x in enumerate(outputs, len(inputs))
        )
        kernel = self._assemble(domain, lowering, stores, outputs)

        # Stores by row come last, so they may overwrite what only that row has read.
        scattered = {x for x, index in lowering.accesses if index is not domain.row}
        in_place = frozenset(
            (new, old)
            for new in outputs
            for old in inputs
            if all(store.per_row for store in stores)
            and self._is_stored(old)
            and old not in scattered
            and (old.size, old.dtype.size) == (new.size, new.dtype.size)
        )
        return KernelStep(kernel, inputs, outputs, tuple(lowering.checks), in_place, _label(stores))


def _latest_first(groups: list[_Group]) -> list[_Group]:
    return sorted(set(groups), key=lambda group: -group.position)


def _lower(lowering: Lowering, root: Node, flat: Expr) -> Expr:
    if root.op != "reduce":
        return lowering.compute(root, E.unflatten(flat, root.shape))
    x = root.inputs[0]
    body = lowering.value(x, E.unflatten(flat, x.shape))
    return E.make("reduce", (body,), root.dtype, root.attrs["fn"])


def _label(stores: tuple[Store, ...]) -> str:
    """The distinct ops of a kernel, in order, as its name."""
    parts = E.walk(store.value for store in stores)
    names = dict.fromkeys(
        f"reduce_{part.attr}" if part.op == "reduce" else part.op
        for part in parts
        if part.op in PRIMITIVES and part.op != "scalar"
    )
    return f"fused({', '.join(names) or 'copy'})"
