"""The table from which a device takes its kernels for library nodes."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tenport.compiler.plan import LibraryStep, View
from tenport.graph import Node, signature
from tenport.lru import Lru

# How a device makes something that it can launch for a step.
Build = TypeVar("Build")


def dense(_node: Node, _position: int, view: View) -> bool:
    return view.is_contiguous and view.offset == 0


@dataclass(frozen=True)
class Provider(Generic[Build]):
    name: str
    ops: Collection[str]
    # What it builds knows how to launch, and how much scratch memory that takes.
    build: Build
    suits: Callable[[Node], bool] = lambda _: True
    # Whether it reads the node's i-th input in this layout. Every provider reads a dense one.
    reads: Callable[[Node, int, View], bool] = dense
    # Whether all that it does is to queue work on the device, which can then be recorded.
    capturable: bool = True
    # Whether it takes memory as it runs, and so may run out.
    allocates: bool = False
    # Whether it is built only where no row above it will do, and never timed against those.
    fallback: bool = False
    # Whether it is taken for a node with no trial, since one in a warm cache would mislead.
    preferred: Callable[[Node], bool] = lambda _: False
    # Whether it runs a step's epilogue too.
    epilogues: bool = False


class Declined(Exception):
    """A provider has found, as it was built, that it has no kernel for the step after all."""


class Providers(Generic[Build]):
    """A node that no row suits is expanded to its definition."""

    def __init__(self, rows: Iterable[Provider[Build]]) -> None:
        self._by_op: dict[str, list[Provider[Build]]] = {}
        for row in rows:
            for op in row.ops:
                self._by_op.setdefault(op, []).append(row)
        self._declined: Lru[bool] = Lru(1024)

    def _suiting(self, node: Node) -> list[Provider[Build]]:
        return [row for row in self._by_op.get(node.op, ()) if row.suits(node)]

    def keeps(self, node: Node) -> bool:
        return bool(self._suiting(node)) and not self._declined.get(signature(node))

    def reads(self, node: Node, position: int, view: View) -> bool:
        """The first row that suits a node chooses its layouts."""
        return self._suiting(node)[0].reads(node, position, view)

    def allocates(self, node: Node) -> bool:
        return any(row.allocates for row in self._suiting(node))

    def candidates(self, step: LibraryStep) -> list[Provider[Build]]:
        first, *others = self._suiting(step.node)
        views = list(enumerate(step.views))
        rows = [first, *(row for row in others if all(row.reads(step.node, *v) for v in views))]
        return [row for row in rows if row.epilogues or not step.epilogue]

    def decline(self, node: Node) -> None:
        """From now on, nodes like this one are expanded."""
        self._declined.put(signature(node), True)
