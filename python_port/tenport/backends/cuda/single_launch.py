"""Runs a plan that is one launch, as most eager ops are. It has nothing to record or to undo."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tenport import background
from tenport.backends.base import Completion, Executable, StepReport, Timed
from tenport.backends.cuda import echo, one_block
from tenport.backends.cuda.actions import Generated
from tenport.backends.cuda.checks import Checks
from tenport.backends.cuda.executable import HEAVY_WORK, LONG_WORK
from tenport.backends.cuda.render import Source, render
from tenport.backends.execution.planned import (
    Binding,
    Faults,
    multiplications,
    picker,
    report,
    result_bytes,
)
from tenport.compiler.plan import Kernel, KernelStep, Place, Plan
from tenport.graph import Graph

if TYPE_CHECKING:
    from tenport.backends.cuda.context import Context

# A kernel that moves more than this leaves only its last rows in the L2 cache.
_CACHED_BYTES = 16 << 20
_address = operator.attrgetter("ptr")


def _echoed(graph: Graph, plan: Plan) -> list[int]:
    """The positions of the results that it echoes. That takes a kernel of one block."""
    scalars = [i for i, node in enumerate(graph.outputs) if not node.shape]
    return scalars[: echo.SLOTS] if len(plan.steps) > 1 else []


def sources_of(graph: Graph, plan: Plan, forward: Callable[[Kernel], Source]) -> list[Source]:
    """The kernel that is all of the plan, if there is one. A large one comes backward too."""
    steps = [step for step in plan.steps if isinstance(step, KernelStep)]
    if not steps or len(steps) < len(plan.steps) or multiplications(plan) > LONG_WORK:
        return []
    if plan.undo or (plan.commit < len(steps) and any(step.checks for step in steps)):
        return []
    if len(steps) > 1:
        echoed = [graph.outputs[i].dtype for i in _echoed(graph, plan)]
        source = one_block.render([step.kernel for step in steps], echoed)
        return [source] if source else []
    (step,) = steps
    if step.checks or report(step).bytes <= _CACHED_BYTES:
        return [forward(step.kernel)]
    return [forward(step.kernel), render(step.kernel, backward=True)]


class SingleLaunch(Executable):
    def __init__(
        self,
        context: "Context",
        graph: Graph,
        plan: Plan,
        sources: Sequence[Source],
        apart: Callable[[], Executable],
    ) -> None:
        """`apart` builds the plan with a launch for each step, which only a profile needs."""
        self.result_bytes = result_bytes(plan)
        self.arena_bytes = self.working_bytes = plan.arena_bytes
        self._context, self._plan, self._build_apart = context, plan, apart
        self._apart: Executable | None = None
        self._binding, faults = Binding(graph, plan), Faults(plan)
        self._checks = Checks(context, faults, may_stop=False)
        self._sizes = [node.nbytes for node in plan.fresh]
        self._is_heavy = multiplications(plan) > HEAVY_WORK

        # A run's words are those of its memory, the arena, its scalars, and the fault record.
        first, last = len(plan.tensors), len(plan.tensors) + len(plan.scalars)
        record = plan.arena_word + 1
        order = [*range(first), *range(last, record), *range(first, last), record]
        self._results = picker([*map(order.index, plan.results)])
        places = []
        for step in plan.steps:
            assert isinstance(step, KernelStep)
            places += [plan.places[node] for node in (*step.inputs, *step.outputs)]
            places += [Place(record, faults.offset(step))] if step.checks else []
        self._echoed = _echoed(graph, plan)
        places += [Place(plan.results[i], 0) for i in self._echoed]
        places = [Place(order.index(word), at) for word, at in places]
        if self._echoed:
            sources = [s._replace(sizes=(context.pool.echo.address, *s.sizes)) for s in sources]
        for source in sources:
            context.prepare(source.text)
        self._forward, *self._backward = (Generated(context, source, places) for source in sources)

    def start(self, arguments: Sequence[Any]) -> tuple[list[Any], Completion | None]:
        context, binding = self._context, self._binding
        pool = context.pool
        context.enter()
        if self._is_heavy:
            context.heavy_runs += 1
            pool.end_epoch()
        arena = self.arena_bytes and pool.arena(self.arena_bytes)
        tensors, taken = binding.tensors(arguments), [*map(pool.take, self._sizes)]
        words = [*map(_address, tensors + taken), arena]
        if self._plan.scalars:
            words += binding.scalars(arguments)
        if record := self._checks.take() if self._checks.is_needed else None:
            words.append(record.address)
        kernel = self._forward
        if self._backward:
            # Each such kernel starts where the last one ended, on rows that are still in the cache.
            context.went_backward = not context.went_backward
            kernel = self._backward[0] if context.went_backward else kernel
        kernel(words)
        if record:
            record.mark()
        results = [*self._results(tensors + pool.blocks(taken, self._sizes))]
        pool.rewritten(results)
        if self._echoed:
            pool.echo.hold(map(results.__getitem__, self._echoed))
        if self._is_heavy:
            pool.end_epoch(is_heavy=True)
        return results, record

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        self._apart = self._apart or background.result(self._build_apart, self)
        return self._apart.time_steps(arguments)
