"""Moves the steps that nothing waits for, in a plan that has many, such as a training step.

The updates go last, where a GPU runs them side by side. Each gradient is taken as soon as its
operands exist, which frees those while they are still in the cache.
"""

from collections import defaultdict
from collections.abc import Sequence

from tenport.compiler.plan import KernelStep, RegionStep, Step, needs
from tenport.graph import Node
from tenport.ops.primitives import can_fail

_MANY = 32


def _is_movable(step: Step) -> bool:
    if isinstance(step, KernelStep):
        return not (step.checks or step.overwrites)
    return not (isinstance(step, RegionStep) or step.overwrites or can_fail(step.node))


def reorder(steps: Sequence[Step]) -> list[Step]:
    makers = {x: step for step in steps for x in step.outputs}
    readers: defaultdict[Step, set[Step]] = defaultdict(set)
    for step in steps:
        for x in makers.keys() & needs(step):
            readers[makers[x]].add(step)
    # A reader that came after the write would need a copy.
    overwritten = {old for step in steps for _, old in step.overwrites}

    def held(nodes: Sequence[Node]) -> int:
        return sum(x.nbytes for x in makers.keys() & nodes)

    def is_update(step: Step) -> bool:
        """It keeps alive no more than it makes, or else next to nothing."""
        is_leaf = isinstance(step, KernelStep) and not readers[step] and _is_movable(step)
        is_light = held(step.inputs) <= max(held(step.outputs), 1 << 20)
        return is_leaf and is_light and overwritten.isdisjoint(step.inputs)

    last = dict.fromkeys(filter(is_update, steps))
    if len(last) < _MANY:
        return list(steps)
    places: dict[Step, tuple[int, ...]] = {}
    for when, step in enumerate(steps):
        shrinks = 2 * held(step.outputs) <= held(step.inputs) and _is_movable(step)
        if step in last:
            places[step] = len(steps), when
        elif shrinks and readers[step] and readers[step] <= last.keys():
            latest = max(places[makers[x]] for x in makers.keys() & step.inputs)
            places[step] = *latest, not isinstance(step, KernelStep), when
        else:
            places[step] = (when,)
    return sorted(steps, key=places.__getitem__)
