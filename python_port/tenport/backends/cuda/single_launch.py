"""Runs a plan that is one launch, as most eager ops are. It has nothing to record or to undo."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from tenport import background
from tenport.backends.base import Completion, Executable, StepReport, Timed
from tenport.backends.cuda import one_block
from tenport.backends.cuda.actions import Generated
from tenport.backends.cuda.checks import Checks
from tenport.backends.cuda.executable import HEAVY_WORK, LONG_WORK
from tenport.backends.cuda.overlap import BACKWARD
from tenport.backends.cuda.render import Source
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


def source_of(plan: Plan, render: Callable[[Kernel], Source]) -> Source | None:
    """The kernel that is all of the plan, if there is one."""
    steps = [step for step in plan.steps if isinstance(step, KernelStep)]
    if not steps or len(steps) < len(plan.steps) or multiplications(plan) > LONG_WORK:
        return None
    if plan.undo or (plan.commit < len(steps) and any(step.checks for step in steps)):
        return None
    kernels = [step.kernel for step in steps]
    return render(*kernels) if len(kernels) == 1 else one_block.render(kernels)


class SingleLaunch:
    def __init__(
        self,
        context: "Context",
        graph: Graph,
        plan: Plan,
        source: Source,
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
        self._alternates = source.blocks > 1 and report(plan.steps[0]).bytes > _CACHED_BYTES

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
        self._kernel = Generated(context, source, [Place(order.index(w), at) for w, at in places])

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        results, completion = self.start(arguments)
        if completion:
            completion.verify()
        return results

    def start(self, arguments: Sequence[Any]) -> tuple[list[Any], Completion | None]:
        context, binding = self._context, self._binding
        pool = context.pool
        context.enter()
        if self._is_heavy:
            context.heavy_runs += 1
            pool.end_epoch()
        memory = [*binding.inputs(arguments), *binding.constants, *map(pool.allocate, self._sizes)]
        words = [*map(_address, memory), self.arena_bytes and pool.arena(self.arena_bytes)]
        if self._plan.scalars:
            words += binding.scalars(arguments)
        if record := self._checks.take() if self._checks.is_needed else None:
            words.append(record.address)
        if self._alternates:
            # Each such kernel starts where the last one ended, on rows that are still in the cache.
            self._kernel.launch.values[-1] = context.direction = context.direction ^ BACKWARD
        self._kernel(words)
        if record:
            record.mark()
        pool.rewritten(results := [*self._results(memory)])
        if self._is_heavy:
            pool.end_epoch(is_heavy=True)
        return results, record

    def steps(self) -> list[StepReport]:
        return [report(step) for step in self._plan.steps]

    def time_steps(self, arguments: Sequence[Any]) -> list[Timed]:
        self._apart = self._apart or background.result(self._build_apart, self)
        return self._apart.time_steps(arguments)
