"""What the compiler takes from a backend, and what it hands back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tenport.compiler.expr import Expr, Substitution, walk
from tenport.dtypes import DType
from tenport.graph import Node, Shape


class View(NamedTuple):
    """Elements of the stored node `base`, as a library reads them. Units are elements."""

    base: Node
    offset: int
    shape: Shape
    strides: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        expected = 1
        for size, stride in zip(reversed(self.shape), reversed(self.strides)):
            if size > 1 and stride != expected:
                return False
            expected *= size
        return True


@dataclass(frozen=True)
class Target:
    # Whether the device runs this library node itself. If not, the node is expanded.
    keeps: Callable[[Node], bool]
    # Whether that kernel reads its i-th input in this layout. If not, the input is copied.
    reads: Callable[[Node, int, View], bool]
    # (rows, columns, run) of a reduction -> into how many parts to split it, to fill the device.
    split: Callable[[int, int, int], int]
    # Whether matrix products take a bias, a residual and a ReLU.
    epilogues: bool = False
    # The most tensors that one kernel may read and write, if the device has a bound.
    buffers: int | None = None
    # If the arena is made of blocks, their size. No value lies across two.
    block: int | None = None
    # Whether this library node takes memory as it runs, and so may run out.
    allocates: Callable[[Node], bool] = lambda _: False
    # Whether failed checks are seen only once the whole plan has run.
    late_checks: bool = False
    # How many turns of a small loop to run at a time, where going round is slow.
    unroll: int = 1
    # In a loop, an f32 product of up to this many multiplications is fused with its neighbours.
    fused_in_loops: int = 0
    # Whether this convolution runs best with its channels last.
    channels_last: Callable[[Node], bool] = lambda _: False
    # Of these steps, each with an epilogue, those that are faster as one kernel than as two.
    anchors: Callable[[Sequence["LibraryStep"]], Iterable["LibraryStep"]] = lambda _: ()
    # Whether two products in TF32 take much less time than one in f32.
    fast_tf32: bool = False


class Store(NamedTuple):
    slot: int
    at: Expr
    value: Expr
    per_row: bool

    def through(self, change: Substitution) -> "Store":
        return Store(self.slot, change(self.at), change(self.value), self.per_row)


class Operand(NamedTuple):
    dtype: DType
    size: int
    by_value: bool


class Kernel(NamedTuple):
    """A loop over `rows` (variable `r`) and `columns` (variable `c`), which reductions fold.

    With no reduction there is one column. `run` is how many consecutive rows are neighbours in
    memory; it is 1 when the columns are. Equal kernels compare equal, so they compile once.
    """

    rows: int
    columns: int
    run: int
    operands: tuple[Operand, ...]
    stores: tuple[Store, ...]
    checks: int

    def passes(self) -> list[tuple[list[Expr], list[Store]]]:
        """The passes over the columns: the reductions that each folds, and the stores it makes."""
        reductions = [e for e in walk(store.value for store in self.stores) if e.op == "reduce"]
        stores = [store for store in self.stores if not store.per_row]
        count = max([0, *(r.stage for r in reductions), *(s.value.stage + 1 for s in stores)])
        return [
            ([r for r in reductions if r.stage == n + 1], [s for s in stores if s.value.stage == n])
            for n in range(count)
        ]

    def with_rows(self, *rows: Expr) -> "Kernel":
        """The stores once for each of `rows`, with that index in the place of `r`."""
        changes = [Substitution({"r": row}) for row in rows]
        stores = [store.through(change) for store in self.stores for change in changes]
        return self._replace(stores=tuple(stores))


Overwrites = tuple[tuple[Node, Node], ...]


@dataclass(frozen=True, eq=False)
class KernelStep:
    kernel: Kernel
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    checks: tuple[str, ...]
    # (output, input) pairs that may share memory.
    in_place: frozenset[tuple[Node, Node]]
    label: str
    # (output, operand) pairs that must: the step writes only part of that output.
    overwrites: Overwrites = ()


@dataclass(frozen=True, eq=False)
class LibraryStep:
    node: Node
    views: tuple[View, ...]
    # One for each result of the node; None where nothing uses it.
    results: tuple[Node | None, ...]
    overwrites: Overwrites = ()
    # A kernel that takes the node's result straight from where it is computed.
    epilogue: KernelStep | None = None

    @property
    def later_inputs(self) -> tuple[Node, ...]:
        """What the epilogue reads besides."""
        return tuple(x for x in self.epilogue.inputs if x is not self.node) if self.epilogue else ()

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*(view.base for view in self.views), *self.later_inputs)

    @property
    def outputs(self) -> tuple[Node, ...]:
        own = tuple(node for node in self.results if node is not None)
        return own + self.epilogue.outputs if self.epilogue else own

    def deliver(self, found: Any, arrays: Sequence[Any]) -> None:
        """Copies what a library returned into the array of each output."""
        values = found if self.node.parts else [found]
        used = (value for value, node in zip(values, self.results) if node is not None)
        for array, value in zip(arrays, used):
            array[...] = value

    @property
    def label(self) -> str:
        extras = [name for name in ("bias", "residual", "relu") if self.node.attrs.get(name)]
        extras += [self.epilogue.label] if self.epilogue else []
        return "+".join([self.node.attrs.get("name", self.node.op), *extras])


class Place(NamedTuple):
    """A byte offset from one of the plan's words."""

    word: int
    offset: int


@dataclass(frozen=True)
class Body:
    """Steps in order, and where each value lives."""

    steps: tuple["Step", ...]
    places: dict[Node, Place]


@dataclass(frozen=True, eq=False)
class RegionStep:
    """A loop, which runs its one body while `flag` is not 0, or a branch between two bodies.

    A body leaves its results at the places of the step's first outputs. Its working memory is the
    last output, if it needs any.
    """

    node: Node
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    overwrites: Overwrites
    bodies: tuple[Body, ...]
    # What the bodies' words stand for, until the plan around them has given them its own.
    words: tuple[Node, ...]

    @property
    def is_loop(self) -> bool:
        return self.node.op == "loop"

    @property
    def flag(self) -> Node:
        return self.outputs[0] if self.is_loop else self.inputs[0]

    @property
    def label(self) -> str:
        sides = ("; ".join(step.label for step in body.steps) for body in self.bodies)
        return f"{'while' if self.is_loop else 'cond'} {{{'} else {'.join(sides)}}}"


Step = KernelStep | LibraryStep | RegionStep


def needs(step: Step) -> tuple[Node, ...]:
    return (*step.inputs, *(old for _, old in step.overwrites))


def by_value(step: Step) -> list[Node]:
    """The inputs that are numbers, and lie in no memory."""
    fused = step.epilogue if isinstance(step, LibraryStep) else step
    if not isinstance(fused, KernelStep):
        return []
    return [x for x, operand in zip(fused.inputs, fused.kernel.operands) if operand.by_value]


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps, each followed by those in its bodies."""
    for step in steps:
        yield step
        for body in step.bodies if isinstance(step, RegionStep) else ():
            yield from all_steps(body.steps)


@dataclass(frozen=True)
class Plan(Body):
    """The body that is a whole graph.

    A call supplies a list of 64-bit words: an address for each of `tensors` (graph inputs and
    constants), the bits of each of `scalars`, an address for each of `fresh` (the results that it
    allocates), and the address of the arena, which holds everything in between.

    A run commits at step `commit`. If it fails before that, it runs the `undo` steps of those that
    it has run, last first, and its donated inputs are whole. No step from there on can fail, and
    none may start until the checks before it are known to have passed.
    """

    tensors: tuple[Node, ...]
    scalars: tuple[Node, ...]
    fresh: tuple[Node, ...]
    arena_bytes: int
    # For each output of the graph, the word that holds it.
    results: tuple[int, ...]
    commit: int
    undo: dict[Step, KernelStep]

    def rollback(self, done: int) -> list[KernelStep]:
        """What puts back the donated inputs, after the first `done` steps have run."""
        return [self.undo[step] for step in reversed(self.steps[:done]) if step in self.undo]

    @property
    def arena_word(self) -> int:
        return len(self.tensors) + len(self.scalars) + len(self.fresh)
