"""The part of running a plan that is the same on every device."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tenport.backends.base import StepReport
from tenport.compiler.lower import register_dtype
from tenport.compiler.plan import Body, KernelStep, LibraryStep, Plan, RegionStep, Step, all_steps
from tenport.dtypes import Array
from tenport.errors import invalid
from tenport.graph import Graph, describe

_MULTIPLIES_A_BYTE = 8


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """As `itemgetter`, but it gives a sequence however few the positions are."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Binding:
    """Finds a plan's tensors and scalars among the arguments of a call."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        literals = [node for node in plan.scalars if node.op == "literal"]
        self._literals = [node.attrs["value"] for node in literals]
        position = {node: i for i, node in enumerate((*graph.inputs, *literals))}
        # The plan's tensors are its inputs, and then its constants.
        self.inputs = picker([position[node] for node in plan.tensors if node.op == "input"])
        self.constants = [node.attrs["data"] for node in plan.tensors if node.op == "constant"]
        self._scalars = [
            (position[node.inputs[0] if node.inputs else node], node.dtype) for node in plan.scalars
        ]
        self._last: tuple[list[Any], list[int]] = ([], [])

    def tensors(self, arguments: Sequence[Any]) -> list[Any]:
        return [*self.inputs(arguments), *self.constants]

    def scalars(self, arguments: Sequence[Any]) -> list[int]:
        """The bits of each number, as the kernel's register holds it."""
        if not self._scalars:
            return []
        if self._literals:
            arguments = [*arguments, *self._literals]
        values = [arguments[i] for i, _ in self._scalars]
        # 0.0 equals -0.0, so zeros are converted every time.
        if values != self._last[0] or not all(values):
            bits = [
                register_dtype(dtype).numpy.type(dtype.scalar(value)).tobytes()
                for value, (_, dtype) in zip(values, self._scalars)
            ]
            self._last = values, [int.from_bytes(b, "little") for b in bits]
        return self._last[1]


class Faults:
    """Where kernels report failed checks: for each check, a flag and the offending value."""

    BYTES = 16

    def __init__(self, plan: Plan) -> None:
        self.messages: list[str] = []
        self._first: dict[Step, int] = {}
        for step in all_steps(plan.steps):
            if isinstance(step, KernelStep) and step.checks:
                self._first[step] = len(self.messages)
                self.messages += step.checks

    def offset(self, step: Step) -> int:
        return self.BYTES * self._first[step]

    def raise_if_set(self, record: Array) -> None:
        """`record` holds two s64 for each check. Clears it."""
        if record.any():
            site = int(np.flatnonzero(record[::2])[0])
            message = self.messages[site].format(int(record[2 * site + 1]))
            record[:] = 0
            raise invalid(message)


def result_bytes(plan: Plan) -> int:
    return sum(node.nbytes for node in plan.fresh)


def multiplications(plan: Body) -> int:
    """A rough measure of how long a run takes. A loop may take any time."""
    if any(isinstance(step, RegionStep) and step.is_loop for step in all_steps(plan.steps)):
        return sys.maxsize
    products = [s.node for s in plan.steps if isinstance(s, LibraryStep) and s.node.op == "matmul"]
    work = sum(node.size * node.inputs[0].shape[-1] for node in products)
    return work + _MULTIPLIES_A_BYTE * sum(report(step).bytes for step in plan.steps)


def report(step: Step) -> StepReport:
    if isinstance(step, RegionStep):
        # For one turn, or the costlier side.
        read, written = max(sum(report(s).bytes for s in body.steps) for body in step.bodies), 0
    elif isinstance(step, LibraryStep):
        written = sum(x.nbytes for x in step.outputs)
        read = sum(x.nbytes for x in step.later_inputs) + sum(
            min(view.base.nbytes, int(np.prod(view.shape)) * view.base.dtype.size)
            for view in step.views
        )
    else:
        most = step.kernel.rows * step.kernel.columns
        read, written = (
            sum(min(x.size, most) * x.dtype.size for x in side)
            for side in (step.inputs, step.outputs)
        )
    outputs = step.outputs[: len(step.node.parts)] if isinstance(step, RegionStep) else step.outputs
    results = [describe(x.shape, x.dtype) for x in outputs]
    return StepReport(step.label, results, read + written)
